"""Runs one function in throwaway processes, for work that must stop when its caller leaves.

A thread cannot be stopped, and one that runs Python slows the event loop. So the first task starts this module as a
program, the parent, which loads the function once and then forks a worker for each task:

    front -- control socket --> parent      the pickled loader, then one socket's descriptor for each task
    front <- a task's socket --> worker     the pickled arguments, then the result

Each process exits as soon as its socket to the front closes. That is how a task is cancelled, and why none outlives the
front, however it dies.
"""

import asyncio
import gc
import inspect
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from jaxserve.core import wire
from jaxserve.engine_client.connection import read_frame, spawn_python
from jaxserve.utils.errors import Error, brief
from jaxserve.utils.processes import die_with_parent

NICENESS = 10  # a worker gives way to the front and the engine


class Workers[**P, T]:
    def __init__(self, load: Callable[[], Callable[P, T]]) -> None:
        """`load` makes the function. It, and the function's arguments, result and any `Error`, must be picklable."""
        self._load = load
        self._starting: asyncio.Task[socket.socket] | None = None
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    async def run(self, *arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            result = pickle.loads(await self._run_in_worker((arguments, keywords)))
        except (OSError, asyncio.IncompleteReadError) as error:
            cause = brief(error) if isinstance(error, OSError) else "it was killed, perhaps for want of memory"
            raise Error(f"the process that tokenizes long prompts failed: {cause}", "UNAVAILABLE") from None
        if isinstance(result, Error):
            raise result
        return result

    def close(self) -> None:
        """Ends the parent. Workers end with their tasks."""
        if self._parent:
            process, control = self._parent
            self._parent = None
            control.close()
            process.kill()
            process.wait()

    async def _run_in_worker(self, task: object) -> bytes:
        control = await self._control()
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=2**20)
            try:
                socket.send_fds(control, [b"j"], [theirs.fileno()])
                theirs.close()
                writer.write(wire.frame(pickle.dumps(task)))
                return await read_frame(reader)
            finally:
                writer.transport.abort()

    async def _control(self) -> socket.socket:
        """Returns the socket to a parent that is ready, and starts one if there is none."""
        alive = self._parent and self._parent[0].poll() is None
        if self._starting is None or (self._starting.done() and not alive):
            self._starting = asyncio.create_task(self._start_parent())
        return await asyncio.shield(self._starting)  # a start serves later tasks too

    async def _start_parent(self) -> socket.socket:
        self.close()
        loaded = await asyncio.to_thread(_Pickler.dumps, self._load)
        process, control = spawn_python(["-m", __name__], TOKENIZERS_PARALLELISM="false")  # a fork would lose threads
        self._parent = process, control
        control.setblocking(False)
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(control, wire.frame(loaded))
        await loop.sock_recv(control, 1)
        return control


class _Pickler(pickle.Pickler):
    """Also pickles a method that an object has wrapped in `functools.cache`, and gives it an empty cache."""

    @classmethod
    def dumps(cls, value: object) -> bytes:
        cls(buffer := io.BytesIO()).dump(value)
        return buffer.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type(cache(len))) and inspect.ismethod(obj.__wrapped__):
            return cache, (obj.__wrapped__,)
        return NotImplemented


def _fork_workers(control: socket.socket) -> None:
    die_with_parent()  # the socket is not watched while the function loads, which takes seconds
    control.setblocking(True)
    with control.makefile("rb") as stream:  # it cannot read ahead, since the front waits for our answer
        if (loaded := next(wire.read_frames(stream), None)) is None:
            return
    function = pickle.loads(loaded)()
    del loaded
    gc.freeze()  # or a worker's first collection would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the system reaps the workers
    control.sendall(b"r")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as link:
            if os.fork() == 0:
                control.close()
                _work(function, link)


def _work(function: Callable[..., Any], link: socket.socket) -> NoReturn:
    try:
        os.nice(NICENESS)
        link.setblocking(True)
        for task in wire.read_frames(link.makefile("rb")):
            threading.Thread(target=_exit_when_closed, args=(link,), daemon=True).start()
            link.sendall(wire.frame(pickle.dumps(_outcome(function, task))))
            break
    finally:
        os._exit(0)


def _outcome(function: Callable[..., Any], task: bytes) -> Any:
    arguments, keywords = pickle.loads(task)
    try:
        return function(*arguments, **keywords)
    except Error as error:
        return error
    except Exception:
        traceback.print_exc()
        return Error("the server failed; its log has the cause")


def _exit_when_closed(link: socket.socket) -> NoReturn:
    with suppress(OSError):
        link.recv(1)
    os._exit(0)


if __name__ == "__main__":
    with suppress(ConnectionError):
        _fork_workers(socket.socket(fileno=int(sys.argv[1])))
