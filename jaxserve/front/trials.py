"""Runs `grammar_trial.py`. Requests with the same grammar share one trial, and its verdict."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from jaxserve.core import limits
from jaxserve.core.errors import Error, InvalidArgument, QueueFull, brief
from jaxserve.front import grammar_trial

AT_ONCE, WAITING, REMEMBERED = 8, 512, 64
PATIENCE_SECONDS = 120  # on the clock; a trial gives way to the engine
REMEMBERED_SECONDS = 60  # since a refusal may have been for a busy machine

type Trial = Future[str | Error]  # the grammar in llguidance's form, or why there is none


class Trials:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(AT_ONCE)
        self._unfinished: set[Trial] = set()
        self._shared = lru_cache(REMEMBERED)(self._begin)

    def begin(self, request: str) -> Trial:
        return self._shared(request, time.monotonic() // REMEMBERED_SECONDS)

    def _begin(self, request: str, _: float) -> Trial:
        if len(self._unfinished) >= WAITING:
            raise QueueFull(f"{WAITING} grammars are waiting to be compiled; try again shortly", retry_seconds=1)
        self._unfinished.add(trial := self._threads.submit(_run, request))
        trial.add_done_callback(self._unfinished.discard)
        return trial


def _run(request: str) -> str | Error:
    command = [sys.executable, "-P", grammar_trial.__file__, str(limits.GRAMMAR_SECONDS), str(os.getpid())]
    try:
        ended = subprocess.run(command, input=request, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return Error("the machine is too busy to compile the grammar; try again later", "UNAVAILABLE")
    except OSError as error:
        return Error(f"the grammar cannot be compiled now: {brief(error)}", "UNAVAILABLE")
    if ended.returncode == grammar_trial.REFUSED:
        return InvalidArgument(brief(json.loads(ended.stdout), 400))
    if ended.returncode == -signal.SIGPROF:
        return InvalidArgument(f"the grammar takes over {limits.GRAMMAR_SECONDS} s to compile; simplify it")
    if ended.returncode:
        return InvalidArgument("the grammar is too large or too deeply nested to compile; simplify it")
    return ended.stdout
