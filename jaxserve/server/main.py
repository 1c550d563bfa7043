"""Runs the server from start to end: binds the ports, serves, drains and stops."""

import asyncio
import logging
import resource
import signal
from contextlib import suppress

from jaxserve.config.cluster import check_cluster, listen
from jaxserve.config.options import Options
from jaxserve.processing.tenants import key_name
from jaxserve.server.grpc_api.server import add_port, make_server
from jaxserve.server.http_api.browsers import BrowserPolicy
from jaxserve.server.http_api.server import serve_http
from jaxserve.server.metrics import log_status
from jaxserve.server.security import read_tls, warn_if_exposed
from jaxserve.server.state import ServerState
from jaxserve.server.supervisor import supervise
from jaxserve.utils.errors import Error, InvalidArgument
from jaxserve.utils.tasks import first

logger = logging.getLogger(__name__)

GOODBYE_SECONDS = 2  # for the last statuses to reach their clients
OPEN_FILES = 65536


async def serve(options: Options) -> None:
    """Serves until SIGINT or SIGTERM. Raises if the server cannot start, or cannot keep an engine."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    if options.port == options.http_port != 0:
        raise InvalidArgument(f"--port is for gRPC and --http-port for HTTP, and both are {options.port}; change one")
    if 0 < options.drain_delay_seconds >= options.drain_seconds:
        raise InvalidArgument("--drain-delay-seconds is part of --drain-seconds, so it must be the smaller")
    check_cluster(options)
    tls = read_tls(options)
    browsers = BrowserPolicy(options)
    _allow_many_connections()

    # The ports come first, so that a busy one is reported at once and probes get an answer during the start.
    server_state = ServerState(options)
    grpc_server = make_server(server_state)
    await server_state.refuse("the server is warming up")
    with listen(options.host, options.http_port, "--http-port or --host") as http_socket:
        listen(options.host, options.port, "--port or --host").close()  # gRPC's own error does not give the cause
        host = f"[{options.host}]" if ":" in options.host else options.host
        port = add_port(grpc_server, f"{host}:{options.port}", tls)
        addresses = f"gRPC on {host}:{port}, HTTP on {host}:{http_socket.getsockname()[1]}"
        await grpc_server.start()
        logger.info("Starting %s%s: %s", options.model, " with TLS" if tls else "", addresses)
        if len(options.api_key) > 1:
            logger.info("The keys' tenants are, in order: %s", " ".join(map(key_name, options.api_key)))
        warn_if_exposed(options, http_socket.getsockname()[0])
        async with serve_http(server_state, http_socket, tls, browsers):
            reason = "the server is stopping"
            try:
                engines = supervise(options, server_state, addresses)
                await first(engines, log_status(server_state.metrics), _await_stop(signals, server_state, options))
            except Error as error:
                reason = str(error)
                raise
            finally:
                await server_state.close(reason)
                await grpc_server.stop(GOODBYE_SECONDS)


async def _await_stop(signals: asyncio.Queue[int], server_state: ServerState, options: Options) -> None:
    if await signals.get() == signal.SIGTERM:
        logger.info("Draining for up to %g s; another signal stops at once", options.drain_seconds)
        await first(server_state.drain(), signals.get(), asyncio.sleep(options.drain_seconds))
    logger.info("Stopping")
    await server_state.close("the server is stopping")


def _allow_many_connections() -> None:
    """Raises the limit on open files, since each HTTP stream has a socket and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
