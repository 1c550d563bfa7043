"""Defines how OpenAI's API uses HTTP: its key's header, its events and its errors."""

from typing import Any

import msgspec

from jaxserve.server.http_api.connection import HttpConnection
from jaxserve.server.security import BEARER_HEADER
from jaxserve.utils.errors import ContextLengthExceeded, Error

ERROR_TYPES = {
    "INVALID_ARGUMENT": "invalid_request_error",
    "FAILED_PRECONDITION": "invalid_request_error",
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


def error_body(error: Error) -> dict[str, Any]:
    code = "context_length_exceeded" if isinstance(error, ContextLengthExceeded) else error.code.lower()
    return {"error": {"message": str(error), "type": ERROR_TYPES[error.code], "param": None, "code": code}}


class OpenAIConnection(HttpConnection):
    protocol = "openai"
    key_header = BEARER_HEADER

    def error_body(self, error: Error) -> dict[str, Any]:
        return error_body(error)

    async def event(self, content: Any) -> None:
        await self.write_event(b"data: %b\n\n" % msgspec.json.encode(content))

    async def end_events(self) -> None:
        await self.write_event(b"data: [DONE]\n\n", last=True)

    async def end_events_with_error(self, error: Error) -> None:
        await self.event(error_body(error))
        await self.end_events()
