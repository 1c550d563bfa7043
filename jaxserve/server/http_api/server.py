"""Runs the HTTP application on uvicorn, and adapts uvicorn so that a client that leaves is noticed."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from jaxserve.server.http_api.app import make_app
from jaxserve.server.http_api.browsers import BrowserPolicy
from jaxserve.server.security import Tls
from jaxserve.server.state import ServerState
from jaxserve.utils import limits
from jaxserve.utils.errors import Error

GOODBYE_SECONDS = 1  # for the last errors to reach their clients
PIPELINED_BYTES = 2**18  # of later requests, kept while one is answered
REQUEST_READ = h11.DONE, h11.MUST_CLOSE
IDLE_SECONDS = 620  # above the 600 of Google's load balancers, so that it is the client that closes


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves the signals to `server/main.py`."""
        yield


class _Protocol(H11Protocol):
    """HTTP by h11. httptools is faster, but takes headers of any size."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._closed = asyncio.Future[None]()
        # ASGI has no way to hang up on a client that does not read, or to hear of its leaving without a task.
        self.app_state = {"transport": transport, "closed": self._closed}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._closed.set_result(None)

    def handle_events(self) -> None:
        """Keeps reading after a request. uvicorn stops at the next byte, and would not see the client leave."""
        super().handle_events()
        if self.conn.their_state in REQUEST_READ:
            self.flow.resume_reading()

    def data_received(self, data: bytes) -> None:
        """Drops what there is no room for. The connection then ends after this answer, so the client knows."""
        if self.conn.their_state in REQUEST_READ and not self.cycle.response_complete:
            full = len(self.conn.trailing_data[0]) + len(data) > PIPELINED_BYTES
            if full or self.conn.their_state is h11.MUST_CLOSE or not self.cycle.keep_alive:
                self.cycle.keep_alive = False
                return
        super().data_received(data)


@asynccontextmanager
async def serve_http(
    server_state: ServerState, listener: socket.socket, tls: Tls | None, browsers: BrowserPolicy
) -> AsyncIterator[None]:
    # Connections inherit these, by which a vanished client is noticed.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in ("TCP_KEEPIDLE", limits.QUIET_SECONDS), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4):
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    config = uvicorn.Config(
        make_app(server_state, browsers),
        http=_Protocol,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        backlog=8192,
        timeout_keep_alive=IDLE_SECONDS,
    )
    config.load()
    config.ssl = tls.context if tls else None
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server_state.budget.end_all(Error("the server is stopping", "UNAVAILABLE"))
        server.should_exit = True
        await asyncio.wait([task], timeout=GOODBYE_SECONDS)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await task
