"""Defines how the Responses API streams. Its keys, limits and whole errors are those of OpenAI's other routes."""

from typing import Any

from starlette.types import Receive, Scope, Send

from jaxserve.server.http_api.connection import HttpConnection
from jaxserve.server.http_api.openai.connection import OpenAIConnection, error_body
from jaxserve.utils.errors import Error

FAILURE_CODES = {"INVALID_ARGUMENT": "invalid_prompt", "RESOURCE_EXHAUSTED": "rate_limit_exceeded"}


class ResponsesConnection(OpenAIConnection):
    protocol = "responses"

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope, receive, send)
        self.outline: dict[str, Any] = {}  # the response without its large fields, to send if it fails
        self._sent = 0  # events

    async def numbered_event(self, type: str, **fields: Any) -> None:
        number = self._sent
        self._sent += 1
        await self.typed_event(type, sequence_number=number, **fields)

    async def end_events(self) -> None:
        """This API has no `[DONE]`, since its last event says how the response ended."""
        await HttpConnection.end_events(self)

    async def end_events_with_error(self, error: Error) -> None:
        """The published event has the error's fields at its top, but OpenAI's SDK raises only if they are nested."""
        nested = error_body(error)["error"]
        await self.numbered_event("error", code=nested["code"], message=nested["message"], param=None, error=nested)
        cause = {"code": FAILURE_CODES.get(error.code, "server_error"), "message": nested["message"]}
        await self.numbered_event("response.failed", response=self.outline | {"status": "failed", "error": cause})
        await self.end_events()
