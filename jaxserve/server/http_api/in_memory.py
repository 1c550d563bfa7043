"""Answers a request of OpenAI's API with no socket under it, for the rows of a file and for gRPC's `Complete`."""

import asyncio
from typing import Any, NamedTuple

from starlette.types import Message, Receive, Send

from jaxserve.server.http_api.call import CommonFields
from jaxserve.server.http_api.openai.connection import OpenAIConnection
from jaxserve.server.http_api.routes import ROUTES
from jaxserve.server.security import Keys
from jaxserve.server.state import ServerState
from jaxserve.utils.errors import InvalidArgument, brief

# OpenAI's routes that use the engine.
HANDLERS = {
    route.path: route.handler
    for route in ROUTES[OpenAIConnection]
    if any(issubclass(fields, CommonFields) for fields in route.body)
}


class Reply(NamedTuple):
    body: bytes
    fingerprint: str  # of the model with its adapter, or empty if that changed while the answer was made


class _InMemory(OpenAIConnection):
    """A connection whose caller is known already, and takes only whole answers."""

    def __init__(self, server_state: ServerState, tenant: str, receive: Receive, send: Send) -> None:
        super().__init__({"type": "http", "headers": []}, receive, send)
        self._server_state = server_state
        self._tenant = tenant
        self._model = ""  # that the body asks for
        self._first_fingerprint = ""

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the model that the body asks for, or nothing if it has changed since the body was read."""
        return self._first_fingerprint if self._first_fingerprint == self._take_fingerprint() else ""

    def tenant(self, keys: Keys) -> str:
        return self._tenant

    async def read(self) -> dict[str, Any]:
        given = await super().read()
        self._model = str(given.get("model") or "")
        self._first_fingerprint = self._take_fingerprint()
        return given | {"stream": False, "stream_options": None}

    def _take_fingerprint(self) -> str:
        engine = self._server_state.started_engine
        return engine.model.fingerprint(engine.ready.identity, self._model)


def check_url(url: object) -> str:
    if not isinstance(url, str) or url not in HANDLERS:
        raise InvalidArgument(f"url must be {' or '.join(HANDLERS)}, not {brief(url, 60)!r}")
    return url


async def post(server_state: ServerState, tenant: str, url: str, body: bytes) -> Reply:
    """Returns the route's reply, or raises its `Error`. The caller has checked any key, and opened an account."""
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    parts: list[bytes] = []

    async def send(message: Message) -> None:
        parts.append(message.get("body", b""))

    connection = _InMemory(server_state, tenant, incoming.get, send)
    await HANDLERS[check_url(url)](server_state, connection)
    return Reply(b"".join(parts), connection.fingerprint)
