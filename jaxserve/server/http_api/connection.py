"""Reads a JSON body, writes to a slow client, and notices that it has left, for every HTTP protocol."""

import asyncio
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar
from urllib.parse import quote

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jaxserve.processing import sizes
from jaxserve.processing.memory_budget import Account, current_account
from jaxserve.server.security import Keys, bearer_key
from jaxserve.server.state import ServerState
from jaxserve.utils import limits
from jaxserve.utils.errors import Error, InvalidArgument, QueueFull, brief

logger = logging.getLogger(__name__)

JSON = "application/json"
EVENTS = "text/event-stream"
SLICE = 2**18  # bytes written at once
STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "FAILED_PRECONDITION": 400,
    "UNIMPLEMENTED": 405,
    "ALREADY_EXISTS": 409,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
}
ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    500: {"x-should-retry": "false"},  # or the SDKs send a request that kills engines twice more
}

type Handler = Callable[[ServerState, Any], Awaitable[None]]  # which takes its own protocol's connection


class _TooLarge(InvalidArgument):
    pass


def http_status(error: Error) -> int:
    return 413 if isinstance(error, _TooLarge) else STATUSES[error.code]


class HttpConnection(ABC):
    """One request and its reply. A protocol's subclass says how events and errors are written."""

    protocol: ClassVar[str]  # its label in the metrics and the log
    key_header: ClassVar[str]  # shown to a client whose key is missing or wrong
    request_id_headers: ClassVar[tuple[str, ...]] = ("x-request-id",)  # of a reply

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request = Request(scope, receive)
        self.request_id = self.request.headers.get("x-request-id", "")
        self._send = send
        self._content_type = ""  # of the reply, once it has begun
        self._torn = False  # whether the reply stands in the middle of an event
        self._account: Account | None = None

    @abstractmethod
    def error_body(self, error: Error) -> dict[str, Any]:
        """Returns the error as a whole reply."""

    @abstractmethod
    async def end_events_with_error(self, error: Error) -> None:
        """Ends a stream of events so that the client cannot take it for a whole answer."""

    def api_key(self) -> str:
        """Returns the key that the client sent, or "". Any route takes either header, since the SDKs share some."""
        headers = self.request.headers
        return bearer_key(headers.get("authorization", "")) or headers.get("x-api-key", "")

    def tenant(self, keys: Keys) -> str:
        tls = self.request.state.transport.get_extra_info("ssl_object")
        certificate = tls and tls.getpeercert(binary_form=True)
        return keys.tenant(self.api_key(), certificate or b"")

    @contextmanager
    def while_connected(self, account: Account) -> Iterator[None]:
        """Ends the account's call as soon as the client leaves, whatever it is doing."""

        def end(_: object) -> None:
            account.end(ConnectionError())

        self._account = account
        self.request.state.closed.add_done_callback(end)
        try:
            yield
        finally:
            self.request.state.closed.remove_done_callback(end)

    async def read(self) -> dict[str, Any]:
        """Returns the body as JSON, whatever its content type says, since `curl -d` calls JSON a form."""
        body = bytearray()
        await self._receive(body)
        commas = body.count(b",")
        brackets = body.count(b"[") + body.count(b"{")
        # The decoder holds up every stream, and a list or an object costs it about ten times as much as a number.
        if commas > limits.JSON_VALUES or brackets > limits.JSON_BRACKETS:
            raise _TooLarge(f"the body has over {limits.JSON_VALUES} commas or {limits.JSON_BRACKETS} brackets")
        current_account().reserve(sizes.of_json(body, commas, brackets) - len(body))
        try:
            return msgspec.json.decode(body.decode("utf-8-sig"), type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidArgument(f"the body must be a JSON object in UTF-8: {brief(error)}") from None

    async def _receive(self, body: bytearray) -> None:
        account = current_account()
        declared = int(self.request.headers.get("content-length", 0))
        parts = self.request.stream()
        while max(declared, len(body)) <= limits.MESSAGE_BYTES:
            try:
                part = await account.wait_for_client(anext(parts))
            except StopAsyncIteration:
                return
            except ClientDisconnect:
                raise ConnectionError from None
            account.reserve(len(part))
            body += part
        raise _TooLarge(f"the body is larger than the limit of {limits.MESSAGE_BYTES} bytes")

    async def reply(self, content: Any, status: int = 200, headers: dict[str, str] | None = None) -> None:
        """Sends a whole reply in JSON. Bytes are taken for JSON that is already encoded."""
        body = content if isinstance(content, bytes) else msgspec.json.encode(content)
        await self._start(status, JSON, {"content-length": str(len(body))} | (headers or {}))
        await self._write_slices(body)
        await self._write(b"", last=True)  # this waits for a slow reader, so that a drain does too

    async def write_event(self, data: bytes, last: bool = False) -> None:
        """Writes a server-sent event. The headers wait for the first, so that a failure before it has its status."""
        if not self._content_type:
            await self._start(200, EVENTS, {"cache-control": "no-cache", "x-accel-buffering": "no"})
        if last or len(data) <= SLICE:
            await self._write(data, last)
            return
        with current_account().holding(len(data)):
            await self._write_slices(data)

    async def typed_event(self, type: str, **fields: Any) -> None:
        """Writes an event that has its type both as its name and in its data."""
        await self.write_event(
            b"event: %b\ndata: %b\n\n" % (type.encode(), msgspec.json.encode({"type": type} | fields))
        )

    async def end_events(self) -> None:
        await self.write_event(b"", last=True)

    async def fail(self, error: Error) -> None:
        """Tells the client of the error, or hangs up if the reply has gone too far for that."""
        if not self._content_type:
            headers = {"retry-after": str(math.ceil(error.retry_seconds))} if isinstance(error, QueueFull) else {}
            status = http_status(error)
            await self.reply(self.error_body(error), status, ERROR_HEADERS.get(status, {}) | headers)
        elif self._content_type == EVENTS and not self._torn:
            await self.end_events_with_error(error)
        else:
            self.request.state.transport.abort()
            await asyncio.shield(self.request.state.closed)  # or the server logs an unfinished reply

    async def _start(self, status: int, content_type: str, headers: dict[str, str]) -> None:
        headers["content-type"] = content_type
        if self.request_id:
            quoted = quote(self.request_id[: limits.LABEL_CHARACTERS], safe="/:;=@+,")
            headers |= dict.fromkeys(self.request_id_headers, quoted)
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})
        self._content_type = content_type

    async def _write_slices(self, data: bytes) -> None:
        """Writes little at a time to keep the transport's buffer small, since no account could free that."""
        for start in range(0, len(data), SLICE):
            await self._write(data[start : start + SLICE])
            self._torn = start + SLICE < len(data)

    async def _write(self, body: bytes, last: bool = False) -> None:
        sending = self._send({"type": "http.response.body", "body": body, "more_body": not last})
        await (self._account.wait_for_client(sending) if self._account else sending)


@dataclass
class Endpoint:
    """An ASGI endpoint that checks the key, and runs a handler with an account in the memory budget."""

    server_state: ServerState
    connection_type: type[HttpConnection]
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = self.connection_type(scope, receive, send)
        try:
            self.server_state.check_key(connection.api_key(), connection.key_header)
            with suppress(ConnectionError):
                async with self.server_state.budget.account() as account:
                    with connection.while_connected(account):
                        await self.handler(self.server_state, connection)
            return
        except Error as error:
            failure = error.with_traceback(None)  # whose frames would keep a large body while the client stalls
        except Exception:
            logger.exception("A call failed")
            failure = Error("the server failed; its log has the cause")
        await connection.fail(failure)
