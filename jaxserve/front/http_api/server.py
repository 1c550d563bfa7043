"""The HTTP server."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.applications import Starlette

from jaxserve.core import limits
from jaxserve.front.access import Tls

IDLE_SECONDS = 620  # above the 600 of Google's load balancers, so that it is the client that closes


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for `front/server.py`."""
        yield


@asynccontextmanager
async def serve_http(app: Starlette, listener: socket.socket, tls: Tls | None) -> AsyncIterator[None]:
    # Connections inherit these, by which a vanished client is noticed.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in ("TCP_KEEPIDLE", limits.QUIET_SECONDS), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4):
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    config = uvicorn.Config(
        app,
        http="h11",  # httptools is faster, but takes headers of any size
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        backlog=8192,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    config.load()
    config.ssl = tls.context if tls else None
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task
