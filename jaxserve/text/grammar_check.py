"""Checks grammars by running `grammar_worker.py`. Requests with one grammar share a check, until the last leaves.

Nobody knows what a grammar costs until it has compiled. So each gets a brief first try, the short ones apart from the
long, and one that needs more starts again among the slow. A quick grammar therefore never waits for a slow one.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import NamedTuple

from jaxserve.text import grammar_worker
from jaxserve.utils import limits
from jaxserve.utils.errors import Error, InvalidArgument, QueueFull, brief

SHORT = 2**15  # characters
FIRST_TRY_SECONDS = 0.25  # of processor time
PATIENCE_SECONDS = 120  # on the clock; a check gives way to the engine
WAITING = 512  # in each lane
REMEMBERED_BYTES = 2**24
REMEMBERED_SECONDS = 60  # since a refusal may have been for a busy machine


class Grammar(NamedTuple):
    """A grammar that has passed its check."""

    text: str  # in llguidance's form
    slow: bool  # whether it needed more than the first try


type CheckResult = Grammar | Error


class _Lane:
    """A queue of checks, and the threads that each watch one check's process."""

    def __init__(self, at_once: int, niceness: int) -> None:
        self.threads = ThreadPoolExecutor(at_once)
        self.niceness = niceness
        self.checks: set[_Check] = set()


class _Check:
    def __init__(self, key: bytes, request: str) -> None:
        self.key = key
        self.request = request  # emptied when the check ends, since a lane's queue may hold it for longer
        self.future: Future[CheckResult] = Future()
        self.future.set_running_or_notify_cancel()  # so that no caller can cancel it for the others
        self.callers = 0
        self.process: subprocess.Popen[bytes] | None = None


class GrammarChecker:
    """Compiles each grammar in a process of its own before the engine sees it. It is safe to use from any thread."""

    def __init__(self) -> None:
        self._short = _Lane(at_once=8, niceness=5)
        self._long = _Lane(at_once=2, niceness=15)
        self._slow = _Lane(at_once=2, niceness=15)
        self._lock = threading.Lock()
        self._live: dict[bytes, _Check] = {}
        self._remembered: dict[bytes, tuple[float, int, Future[CheckResult]]] = {}  # expiry, size, result; oldest first
        self._remembered_bytes = 0

    @contextmanager
    def join(self, request: str) -> Iterator[Future[CheckResult]]:
        """Starts the check of what `describe_grammar` wrote, unless it is under way or its result is remembered."""
        key = sha256(request.encode()).digest()
        with self._lock:
            self._forget_old()
            check = None
            if key in self._remembered:
                future = self._remembered[key][-1]
            else:
                check = self._live.get(key) or self._begin(key, request)
                check.callers += 1
                future = check.future
        try:
            yield future
        finally:
            if check:
                self._leave(check)

    def _begin(self, key: bytes, request: str) -> _Check:
        check = _Check(key, request)
        self._queue(check, self._short if len(request) <= SHORT else self._long)
        self._live[key] = check
        return check

    def _queue(self, check: _Check, lane: _Lane) -> None:
        if len(lane.checks) >= WAITING:
            raise QueueFull(f"{WAITING} grammars are waiting to be compiled; try again shortly", retry_seconds=1)
        lane.checks.add(check)
        lane.threads.submit(self._try, check, lane)

    def _leave(self, check: _Check) -> None:
        with self._lock:
            check.callers -= 1
            if not check.callers and check.request:
                self._end(check)
                if check.process:
                    check.process.kill()

    def _end(self, check: _Check) -> None:
        del self._live[check.key]
        check.request = ""
        for lane in self._short, self._long, self._slow:
            lane.checks.discard(check)

    def _try(self, check: _Check, lane: _Lane) -> None:
        slow = lane is self._slow
        seconds = limits.GRAMMAR_SECONDS if slow else min(FIRST_TRY_SECONDS, limits.GRAMMAR_SECONDS)
        result: CheckResult
        try:
            status, output = self._run(check, seconds, lane.niceness)
            if status == -signal.SIGPROF and not slow:
                with self._lock:
                    if check.request:
                        lane.checks.discard(check)
                        self._queue(check, self._slow)
                return
            result = _read_result(status, output, slow)
        except QueueFull as error:
            result = error
        except subprocess.TimeoutExpired:
            result = Error("the machine is too busy to compile the grammar; try again later", "UNAVAILABLE")
        except Exception as error:  # whatever it is, the callers must not wait for ever
            result = Error(f"the grammar cannot be compiled now: {brief(error)}", "UNAVAILABLE")
        with self._lock:
            if check.request:
                self._end(check)
                if isinstance(result, Grammar | InvalidArgument):
                    self._remember(check, len(result.text if isinstance(result, Grammar) else str(result)))
        check.future.set_result(result)

    def _run(self, check: _Check, seconds: float, niceness: int) -> tuple[int, bytes]:
        """Returns the exit status and the output."""
        if not (request := check.request):
            return -signal.SIGKILL, b""
        command = [sys.executable, "-P", grammar_worker.__file__, str(seconds), str(os.getpid())]
        pipe = subprocess.PIPE
        # In a group of its own, since Ctrl-C is for the front.
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0) as process:
            try:
                with self._lock:
                    check.process = process
                    if not check.request:
                        process.kill()
                with suppress(OSError):  # it has ended, or is already as nice as that
                    os.setpriority(os.PRIO_PROCESS, process.pid, niceness)
                output, _ = process.communicate(request.encode(), PATIENCE_SECONDS)
            finally:
                check.process = None
                process.kill()
        return process.returncode, output

    def _remember(self, check: _Check, characters: int) -> None:
        size = 2000 + characters
        self._remembered[check.key] = time.monotonic() + REMEMBERED_SECONDS, size, check.future
        self._remembered_bytes += size
        self._forget_old()

    def _forget_old(self) -> None:
        while self._remembered:
            key, (expiry, size, _) = next(iter(self._remembered.items()))
            if expiry > time.monotonic() and self._remembered_bytes <= REMEMBERED_BYTES:
                return
            del self._remembered[key]
            self._remembered_bytes -= size


def _read_result(status: int, output: bytes, slow: bool) -> CheckResult:
    if status == grammar_worker.REFUSED:
        return InvalidArgument(brief(json.loads(output), 400))
    if status == -signal.SIGPROF:
        return InvalidArgument(f"the grammar takes over {limits.GRAMMAR_SECONDS} s to compile; simplify it")
    if status:
        return InvalidArgument("the grammar is too large or too deeply nested to compile; simplify it")
    return Grammar(output.decode(), slow)
