"""The HTTP port."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from jaxserve.core.errors import Error
from jaxserve.front.readiness import Readiness


def make_app(readiness: Readiness) -> Starlette:
    async def health(request: Request) -> JSONResponse:
        try:
            return JSONResponse({"status": "SERVING", "model": readiness.engine.model.name})
        except Error as error:
            return JSONResponse({"status": "NOT_SERVING", "reason": str(error)}, 503)

    return Starlette(routes=[Route("/health", health)])


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for `server.py`."""
        yield


@asynccontextmanager
async def serve_http(readiness: Readiness, listener: socket.socket) -> AsyncIterator[None]:
    server = _Server(
        uvicorn.Config(make_app(readiness), log_level="warning", lifespan="off", timeout_graceful_shutdown=1)
    )
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task
