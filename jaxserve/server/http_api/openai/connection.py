"""Defines how OpenAI's API uses HTTP: its key's header, its limits on a body, its events and its errors."""

from typing import Any

import msgspec

from jaxserve.server.http_api.connection import BodyLimits, HttpConnection, http_status
from jaxserve.server.security import BEARER_HEADER, bearer_key
from jaxserve.utils import limits
from jaxserve.utils.errors import ContextLengthExceeded, Error

ERROR_TYPES = {
    "INVALID_ARGUMENT": "invalid_request_error",
    "UNAUTHENTICATED": "authentication_error",
    "PERMISSION_DENIED": "permission_error",
    "NOT_FOUND": "not_found_error",
    "UNIMPLEMENTED": "invalid_request_error",
    "ALREADY_EXISTS": "conflict_error",
    "RESOURCE_EXHAUSTED": "rate_limit_error",
    "CANCELLED": "cancelled_error",
    "INTERNAL": "server_error",
    "UNAVAILABLE": "server_error",
}
ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    500: {"x-should-retry": "false"},  # or the SDK sends a request that kills engines twice more
}


def error_body(error: Error) -> dict[str, Any]:
    code = "context_length_exceeded" if isinstance(error, ContextLengthExceeded) else error.code.lower()
    return {"error": {"message": str(error), "type": ERROR_TYPES[error.code], "param": None, "code": code}}


class OpenAIConnection(HttpConnection):
    protocol = "openai"
    key_header = BEARER_HEADER
    body_limits = BodyLimits(limits.MESSAGE_BYTES, limits.JSON_VALUES, limits.JSON_BRACKETS)

    def api_key(self) -> str:
        return bearer_key(self.request.headers.get("authorization", ""))

    async def event(self, content: Any) -> None:
        await self.write_event(b"data: %b\n\n" % msgspec.json.encode(content))

    async def end_events(self) -> None:
        await self.write_event(b"data: [DONE]\n\n", last=True)

    async def reply_with_error(self, error: Error, headers: dict[str, str]) -> None:
        status = http_status(error)
        await self.reply(error_body(error), status, ERROR_HEADERS.get(status, {}) | headers)

    async def end_events_with_error(self, error: Error) -> None:
        await self.event(error_body(error))
        await self.end_events()
