"""The engine's side of the socket to the front."""

import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from jaxserve.core import wire
from jaxserve.core.messages import AdapterMatrix, Failed, KVChunk, Ready, Start
from jaxserve.engine.loop import Engine
from jaxserve.utils.errors import Error, brief
from jaxserve.utils.logs import show_logs
from jaxserve.utils.processes import die_with_parent

logger = logging.getLogger(__name__)

HEARTBEAT = 0.1  # seconds between reports while a batch fills, so that the watchdog sees no stall
CHUNK_BYTES = 2**25  # of KV chunks that are taken in between two steps, since streams wait meanwhile
ADAPTER_COST = 8  # each byte of an adapter counts as so many of those, since it is converted and not only copied


class Follower(NamedTuple):
    """Stands in for the engine on a host that follows another."""

    ready: Ready
    follow: Callable[[], None]


def run_engine(descriptor: int, build: Callable[[Start], Engine | Follower]) -> NoReturn:
    """Builds the engine that the front asks for, and steps it until the front goes away."""
    die_with_parent()  # `_listen` needs Python to run, which a stopped or wedged process would not
    link = socket.socket(fileno=descriptor)
    link.setblocking(True)
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(link, inbox), daemon=True).start()
    try:
        start = inbox.get()
        show_logs(start.options.log_format)
        engine = build(start)
        if isinstance(engine, Follower):
            link.sendall(wire.encode(engine.ready))
            engine.follow()
        else:
            engine.weights_version = start.weights.version
            _step(engine, link, inbox)
    except ConnectionError:
        pass
    except Error as error:
        link.sendall(wire.encode(Failed(error.code, str(error))))
    except Exception as error:
        logger.exception("The engine failed")
        link.sendall(wire.encode(Failed("INTERNAL", f"{type(error).__name__}: {brief(error)}")))
    os._exit(1)


def _step(engine: Engine, link: socket.socket, inbox: SimpleQueue[Any]) -> NoReturn:
    identity = engine.identity
    link.sendall(wire.encode(replace(engine.ready, identity=identity)))
    while True:
        report = engine.step()
        if engine.identity != identity:
            identity = engine.identity
            report = replace(report, identity=identity)
        with engine.stage("report"):
            link.sendall(wire.encode(report))
        if pause := engine.pause:
            with suppress(Empty):
                engine.handle(inbox.get(timeout=None if engine.idle else min(pause, HEARTBEAT)))
        with engine.stage("take requests"):
            room = CHUNK_BYTES
            for _ in range(inbox.qsize()):
                engine.handle(command := inbox.get())
                if (room := room - _cost(command)) <= 0:
                    break


def _cost(command: object) -> int:
    if isinstance(command, AdapterMatrix):
        return ADAPTER_COST * (len(command.down) + len(command.up))
    return len(command.data) if isinstance(command, KVChunk) else 0


def _listen(link: socket.socket, inbox: SimpleQueue[Any]) -> NoReturn:
    """Queues the front's messages. When it is gone the engine ends, even in the middle of a compile or a step."""
    try:
        for message in wire.read_for_engine(link.makefile("rb")):
            inbox.put(message)
    except ConnectionError:
        pass
    except Exception:
        logger.exception("The engine could not read the front's message")
        os._exit(1)
    os._exit(0)
