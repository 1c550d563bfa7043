"""The server's life: bind the ports, start the engine, serve, stop."""

import asyncio
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from jaxserve.core.errors import Error, InvalidArgument
from jaxserve.core.messages import Ready
from jaxserve.core.options import Options
from jaxserve.front.engine_client import EngineClient
from jaxserve.front.engine_process import EngineProcess, spawn_engine
from jaxserve.front.grpc_service import make_server
from jaxserve.front.http_service import serve_http
from jaxserve.front.model import open_model
from jaxserve.front.readiness import Readiness

logger = logging.getLogger(__name__)

ENGINE = "-m", "jaxserve.launch"
GOODBYE_SECONDS = 2  # for the last statuses to reach their clients


async def serve(options: Options) -> None:
    """Serve until SIGINT or SIGTERM. Raises if the server cannot start, or loses its engine."""
    stop = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    if options.port == options.http_port != 0:
        raise InvalidArgument(f"--port is for gRPC and --http-port for HTTP, and both are {options.port}; change one")
    # The ports come first, so that a busy one is reported at once and probes get an answer during the start.
    readiness = Readiness()
    await readiness.set("the server is warming up")
    grpc_server = make_server(readiness)
    with _listen(options.host, options.http_port, "--http-port") as http_socket:
        _listen(options.host, options.port, "--port").close()  # gRPC's own error does not give the cause
        host = f"[{options.host}]" if ":" in options.host else options.host
        port = grpc_server.add_insecure_port(f"{host}:{options.port}")
        addresses = f"gRPC on {host}:{port}, HTTP on {host}:{http_socket.getsockname()[1]}"
        await grpc_server.start()
        logger.info("Starting %s: %s", options.model, addresses)
        async with serve_http(readiness, http_socket), spawn_engine(ENGINE) as process:
            reason = "the server is stopping"
            try:
                await _first(stop.wait(), _run(options, process, readiness, addresses))
                logger.info("Stopping")
            except Error as error:
                reason = str(error)
                raise
            finally:
                await readiness.set(reason)
                await grpc_server.stop(GOODBYE_SECONDS)


async def _run(options: Options, process: EngineProcess, readiness: Readiness, addresses: str) -> None:
    began = time.monotonic()
    model = await _in_daemon_thread(lambda: open_model(options))
    process.send(model.start)
    ready = await process.receive()
    assert isinstance(ready, Ready)
    engine = EngineClient(process, model, ready)
    await readiness.set(engine)
    logger.info(
        "SERVING %s after %.0f s, with %s attention: %s",
        model.name,
        time.monotonic() - began,
        ready.attention,
        addresses,
    )
    try:
        await _first(engine.listen(), engine.watch())
    except Error as error:
        raise Error(f"the server lost its engine and is stopping: {error}") from None


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InvalidArgument(f"cannot listen on port {port} of {host}: {cause}; change {flag} or --host") from None


async def _first(*coroutines: Coroutine[Any, Any, Any]) -> None:
    """Run until one returns or raises, and cancel the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()


async def _in_daemon_thread[T](function: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, this does not make Ctrl-C wait for a download to end."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
