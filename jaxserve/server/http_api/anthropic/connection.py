"""Defines how Anthropic's API uses HTTP: its headers, its events and its errors."""

from typing import Any

from jaxserve.server.http_api.connection import HttpConnection
from jaxserve.utils import limits
from jaxserve.utils.errors import ContextLengthExceeded, Error, InvalidArgument

ERROR_TYPES = {
    "UNAUTHENTICATED": "authentication_error",
    "PERMISSION_DENIED": "permission_error",
    "NOT_FOUND": "not_found_error",
    "RESOURCE_EXHAUSTED": "rate_limit_error",
    "CANCELLED": "api_error",
    "INTERNAL": "api_error",
    "UNAVAILABLE": "overloaded_error",
}
TOO_LONG = "prompt is too long: "  # by which Anthropic's clients know that they must shorten a chat


class ThreadUnsupported(InvalidArgument):
    """Tells Anthropic's SDK that the server keeps no conversations. Its tool runner then sends each one whole."""


class AnthropicConnection(HttpConnection):
    protocol = "anthropic"
    key_header = "x-api-key: KEY"
    request_id_headers = "x-request-id", "request-id"

    def error_body(self, error: Error) -> dict[str, Any]:
        message = (TOO_LONG if isinstance(error, ContextLengthExceeded) else "") + str(error)
        cause: dict[str, Any] = {"type": ERROR_TYPES.get(error.code, "invalid_request_error"), "message": message}
        if isinstance(error, ThreadUnsupported):
            cause["details"] = {"error_code": "thread_unsupported_request", "unsupported": []}
        return {"type": "error", "error": cause, "request_id": self.request_id[: limits.LABEL_CHARACTERS] or None}

    async def end_events_with_error(self, error: Error) -> None:
        await self.typed_event(**self.error_body(error))
        await self.end_events()
