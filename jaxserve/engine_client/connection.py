"""Starts the engine's process, and carries frames to and from it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NoReturn

from jaxserve.config.cluster import HOST_LOST
from jaxserve.core import wire
from jaxserve.core.messages import EngineOutputs, Failed, Ready, Start, ToEngine
from jaxserve.utils.errors import Error, error_for


class EngineProcess:
    """The front's end of one engine's socket. Every coroutine raises the reason if the engine has failed or is gone."""

    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self.silent_seconds = 0.0  # for which it has had work and reported nothing
        self._unanswered = False  # the engine sends outputs after every command
        self._prompts = wire.SharedPrompts()

    def send(self, message: ToEngine) -> None:
        if not self._writer.is_closing():  # otherwise `read_outputs` is about to say why
            self._writer.write(wire.encode(self._prompts.shorten(message)))
        self._unanswered = True

    async def start(self, start: Start) -> Ready:
        self.send(start)
        return await self._receive(Ready)

    async def read_outputs(self) -> EngineOutputs:
        outputs = await self._receive(EngineOutputs)
        self.silent_seconds = 0
        self._unanswered = False
        return outputs

    def kill(self) -> None:
        self._process.kill()

    async def stop(self) -> None:
        """Ends the process, which holds the devices until this returns. It is safe to repeat."""
        self._writer.close()
        self.kill()
        await asyncio.to_thread(self._process.wait)

    async def watch(self, patience: float, busy: Callable[[], bool]) -> NoReturn:
        """Raises when the engine stays silent over work. It counts ticks, so a suspended machine is no stall."""
        tick = min(patience / 4, 1)
        while self.silent_seconds <= patience:
            await asyncio.sleep(tick)
            # A stall goes on counting after its callers have given up, as long as the engine holds their requests.
            self.silent_seconds += tick if busy() or self._unanswered or self.silent_seconds > 0 else 0
        raise Error(f"the engine finished no step in {patience:g} s (--watchdog-seconds)")

    async def _receive[T](self, kind: type[T]) -> T:
        try:
            message = wire.decode_for_front(await read_frame(self._reader))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise Error(_describe_exit(await asyncio.to_thread(self._process.wait))) from None
        if isinstance(message, Failed):
            raise error_for(message.code, message.message)
        if not isinstance(message, kind):
            raise Error(f"the engine sent {type(message).__name__} in place of {kind.__name__}")
        return message


def _describe_exit(status: int) -> str:
    if status == HOST_LOST:
        return "another of the server's hosts has stopped, and its log has the cause"
    if status >= 0:
        return f"the engine's process exited with status {status}"
    hint = ", which often means that the machine ran out of memory" if -status == signal.SIGKILL else ""
    return f"the engine's process was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


def spawn_python(arguments: Sequence[str], **variables: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Runs Python with `arguments` and a socket's descriptor. Returns the process and the socket's other end."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", *arguments, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)},  # the same modules as ours
            process_group=0,  # Ctrl-C is for the front
        )
    return process, ours


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(wire.body_size(await reader.readexactly(wire.HEADER.size)))


@asynccontextmanager
async def spawn_engine(arguments: Sequence[str]) -> AsyncIterator[EngineProcess]:
    """Starts an engine's process, which ends by itself if its socket closes."""
    process, ours = spawn_python(arguments)
    engine = EngineProcess(process, *await asyncio.open_unix_connection(sock=ours, limit=2**20))
    try:
        yield engine
    finally:
        await engine.stop()
