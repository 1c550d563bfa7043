"""One HTTP request and its reply: the key, the body's limits, a client that leaves, and our errors as statuses."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jaxserve.processing import sizes
from jaxserve.processing.memory_budget import Account, current_account
from jaxserve.server.security import Keys
from jaxserve.server.state import ServerState
from jaxserve.utils import limits
from jaxserve.utils.errors import ContextLengthExceeded, Error, InvalidArgument, QueueFull, brief

logger = logging.getLogger(__name__)

EVENTS = "text/event-stream"
SLICE = 2**18  # bytes written at once
# code: (status, OpenAI's type of error)
STATUSES = {
    "INVALID_ARGUMENT": (400, "invalid_request_error"),
    "UNAUTHENTICATED": (401, "authentication_error"),
    "PERMISSION_DENIED": (403, "permission_error"),
    "NOT_FOUND": (404, "not_found_error"),
    "UNIMPLEMENTED": (405, "invalid_request_error"),
    "ALREADY_EXISTS": (409, "conflict_error"),
    "RESOURCE_EXHAUSTED": (429, "rate_limit_error"),
    "CANCELLED": (499, "cancelled_error"),
    "INTERNAL": (500, "server_error"),
    "UNAVAILABLE": (503, "server_error"),
}


class _TooLarge(InvalidArgument):
    pass


def describe_error(error: Error) -> tuple[int, dict[str, Any]]:
    """Returns the status and the body that tell a client of it."""
    status, kind = STATUSES[error.code]
    code = "context_length_exceeded" if isinstance(error, ContextLengthExceeded) else error.code.lower()
    content = {"error": {"message": str(error), "type": kind, "param": None, "code": code}}
    return 413 if isinstance(error, _TooLarge) else status, content


class HttpConnection:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self.request_id = self.request.headers.get("x-request-id", "")
        self._content_type = ""  # of the reply, once it has begun
        self._torn = False  # whether the reply stands in the middle of an event
        self._account: Account | None = None

    def tenant(self, keys: Keys) -> str:
        tls = self.request.state.transport.get_extra_info("ssl_object")
        certificate = tls and tls.getpeercert(binary_form=True)
        return keys.tenant(self.request.headers.get("authorization", ""), certificate or b"")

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
        """The body, whatever its content type says, since `curl -d` calls JSON a form."""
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
        declared, parts = int(self.request.headers.get("content-length", 0)), self.request.stream()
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
        """Bytes are taken for JSON that is already encoded."""
        body = content if isinstance(content, bytes) else msgspec.json.encode(content)
        await self._start(status, "application/json", {"content-length": str(len(body))} | (headers or {}))
        await self._write_slices(body)
        await self._write(b"", last=True)  # this waits for a slow reader, so that a drain does too

    async def event(self, content: Any) -> None:
        """The headers wait for the first event, so that a failure up to then still has its status."""
        if not self._content_type:
            await self._start(200, EVENTS, {"cache-control": "no-cache", "x-accel-buffering": "no"})
        data = b"data: %b\n\n" % msgspec.json.encode(content)
        if len(data) <= SLICE:
            await self._write(data)
            return
        with current_account().holding(len(data)):
            await self._write_slices(data)

    async def end_events(self) -> None:
        await self._write(b"data: [DONE]\n\n", last=True)

    async def fail(self, error: Error) -> None:
        status, content = describe_error(error)
        # OpenAI's SDK takes a stream that just ends for a whole answer.
        if self._content_type == EVENTS and not self._torn:
            await self.event(content)
            await self.end_events()
            return
        if self._content_type:
            self.request.state.transport.abort()
            await asyncio.shield(self.request.state.closed)  # or the server logs an unfinished reply
            return
        headers = {
            401: {"www-authenticate": "Bearer"},
            500: {"x-should-retry": "false"},  # or the SDK sends a request that kills engines twice more
        }.get(status, {})
        if isinstance(error, QueueFull):
            headers["retry-after"] = str(math.ceil(error.retry_seconds))
        await self.reply(content, status, headers)

    async def _start(self, status: int, content_type: str, headers: dict[str, str]) -> None:
        headers["content-type"] = content_type
        if self.request_id:
            headers["x-request-id"] = quote(self.request_id[: limits.LABEL_CHARACTERS], safe="/:;=@+,")
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})
        self._content_type = content_type

    async def _write_slices(self, data: bytes) -> None:
        """Keeps the transport's buffer small, since no account could free that."""
        for start in range(0, len(data), SLICE):
            await self._write(data[start : start + SLICE])
            self._torn = start + SLICE < len(data)

    async def _write(self, body: bytes, last: bool = False) -> None:
        sending = self._send({"type": "http.response.body", "body": body, "more_body": not last})
        await (self._account.wait_for_client(sending) if self._account else sending)


class Guarded:
    """A handler as an ASGI endpoint that needs the key."""

    def __init__(
        self, server_state: ServerState, handler: Callable[[ServerState, HttpConnection], Awaitable[None]]
    ) -> None:
        self._server_state, self._handler = server_state, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HttpConnection(scope, receive, send)
        try:
            self._server_state.check_key(connection.request.headers.get("authorization", ""))
            with suppress(ConnectionError):
                async with self._server_state.budget.account() as account:
                    with connection.while_connected(account):
                        await self._handler(self._server_state, connection)
            return
        except Error as error:
            failure = error.with_traceback(None)  # whose frames would keep a large body while the client stalls
        except Exception:
            logger.exception("A call failed")
            failure = Error("the server failed; its log has the cause")
        await connection.fail(failure)
