"""Runs `grammar_trial.py`. Requests with the same grammar share one trial, which ends when the last of them leaves.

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
PATIENCE_SECONDS = 120  # on the clock; a trial gives way to the engine
WAITING = 512  # in each lane
REMEMBERED_BYTES = 2**24
REMEMBERED_SECONDS = 60  # since a refusal may have been for a busy machine


class Grammar(NamedTuple):
    """A grammar that has passed its trial."""

    text: str  # in llguidance's form
    slow: bool  # whether it needed more than the first try


type Verdict = Grammar | Error


class _Lane:
    """A queue of trials, and the threads that each watch one trial's process."""

    def __init__(self, at_once: int, niceness: int) -> None:
        self.threads = ThreadPoolExecutor(at_once)
        self.niceness = niceness
        self.trials: set[_Trial] = set()


class _Trial:
    def __init__(self, key: bytes, request: str) -> None:
        self.key = key
        self.request = request  # emptied when the trial ends, since a lane's queue may hold it for longer
        self.verdict: Future[Verdict] = Future()
        self.verdict.set_running_or_notify_cancel()  # so that no caller can cancel it for the others
        self.callers = 0
        self.process: subprocess.Popen[bytes] | None = None


class GrammarChecker:
    """Safe to use from several threads."""

    def __init__(self) -> None:
        self._short = _Lane(at_once=8, niceness=5)
        self._long = _Lane(at_once=2, niceness=15)
        self._slow = _Lane(at_once=2, niceness=15)
        self._lock = threading.Lock()
        self._live: dict[bytes, _Trial] = {}
        self._remembered: dict[bytes, tuple[float, int, Future[Verdict]]] = {}  # expiry, size, verdict; oldest first
        self._remembered_bytes = 0

    @contextmanager
    def join(self, request: str) -> Iterator[Future[Verdict]]:
        """Starts the trial of what `describe_grammar` wrote, unless it is under way or its verdict is remembered."""
        key = sha256(request.encode()).digest()
        with self._lock:
            self._forget_old()
            trial = None
            if key in self._remembered:
                verdict = self._remembered[key][-1]
            else:
                trial = self._live.get(key) or self._begin(key, request)
                trial.callers += 1
                verdict = trial.verdict
        try:
            yield verdict
        finally:
            if trial:
                self._leave(trial)

    def _begin(self, key: bytes, request: str) -> _Trial:
        trial = _Trial(key, request)
        self._queue(trial, self._short if len(request) <= SHORT else self._long)
        self._live[key] = trial
        return trial

    def _queue(self, trial: _Trial, lane: _Lane) -> None:
        if len(lane.trials) >= WAITING:
            raise QueueFull(f"{WAITING} grammars are waiting to be compiled; try again shortly", retry_seconds=1)
        lane.trials.add(trial)
        lane.threads.submit(self._try, trial, lane)

    def _leave(self, trial: _Trial) -> None:
        with self._lock:
            trial.callers -= 1
            if not trial.callers and trial.request:
                self._end(trial)
                if trial.process:
                    trial.process.kill()

    def _end(self, trial: _Trial) -> None:
        del self._live[trial.key]
        trial.request = ""
        for lane in self._short, self._long, self._slow:
            lane.trials.discard(trial)

    def _try(self, trial: _Trial, lane: _Lane) -> None:
        slow = lane is self._slow
        seconds = limits.GRAMMAR_SECONDS if slow else min(FIRST_TRY_SECONDS, limits.GRAMMAR_SECONDS)
        verdict: Verdict
        try:
            status, output = self._run(trial, seconds, lane.niceness)
            if status == -signal.SIGPROF and not slow:
                with self._lock:
                    if trial.request:
                        lane.trials.discard(trial)
                        self._queue(trial, self._slow)
                return
            verdict = _read_verdict(status, output, slow)
        except QueueFull as error:
            verdict = error
        except subprocess.TimeoutExpired:
            verdict = Error("the machine is too busy to compile the grammar; try again later", "UNAVAILABLE")
        except Exception as error:  # whatever it is, the callers must not wait for ever
            verdict = Error(f"the grammar cannot be compiled now: {brief(error)}", "UNAVAILABLE")
        with self._lock:
            if trial.request:
                self._end(trial)
                if isinstance(verdict, Grammar | InvalidArgument):
                    self._remember(trial, len(verdict.text if isinstance(verdict, Grammar) else str(verdict)))
        trial.verdict.set_result(verdict)

    def _run(self, trial: _Trial, seconds: float, niceness: int) -> tuple[int, bytes]:
        """Returns the exit status and the output."""
        if not (request := trial.request):
            return -signal.SIGKILL, b""
        command = [sys.executable, "-P", grammar_worker.__file__, str(seconds), str(os.getpid())]
        pipe = subprocess.PIPE
        # In a group of its own, since Ctrl-C is for the front.
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0) as process:
            try:
                with self._lock:
                    trial.process = process
                    if not trial.request:
                        process.kill()
                with suppress(OSError):  # it has ended, or is already as nice as that
                    os.setpriority(os.PRIO_PROCESS, process.pid, niceness)
                output, _ = process.communicate(request.encode(), PATIENCE_SECONDS)
            finally:
                trial.process = None
                process.kill()
        return process.returncode, output

    def _remember(self, trial: _Trial, characters: int) -> None:
        size = 2000 + characters
        self._remembered[trial.key] = time.monotonic() + REMEMBERED_SECONDS, size, trial.verdict
        self._remembered_bytes += size
        self._forget_old()

    def _forget_old(self) -> None:
        while self._remembered:
            key, (expiry, size, _) = next(iter(self._remembered.items()))
            if expiry > time.monotonic() and self._remembered_bytes <= REMEMBERED_BYTES:
                return
            del self._remembered[key]
            self._remembered_bytes -= size


def _read_verdict(status: int, output: bytes, slow: bool) -> Verdict:
    if status == grammar_worker.REFUSED:
        return InvalidArgument(brief(json.loads(output), 400))
    if status == -signal.SIGPROF:
        return InvalidArgument(f"the grammar takes over {limits.GRAMMAR_SECONDS} s to compile; simplify it")
    if status:
        return InvalidArgument("the grammar is too large or too deeply nested to compile; simplify it")
    return Grammar(output.decode(), slow)
