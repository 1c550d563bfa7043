"""Keeps the steps that one caller of `WatchSteps` has yet to read."""

import asyncio
import time

from msgspec.structs import replace

from jaxserve.core.step_stats import Step
from jaxserve.processing import sizes
from jaxserve.processing.memory_budget import current_account
from jaxserve.utils import limits
from jaxserve.utils.errors import Error

MOST_MERGED = 256  # steps in a message
LINGER = 0.05  # seconds; a message for each step of a fast chip would take the front's time from the streams


class StepWatch:
    def __init__(self) -> None:
        self._began = time.monotonic()  # the engine is on this machine, so it has the same clock
        self._account = current_account()
        self._unread: list[Step] = []
        self._error: Error | None = None
        self._news = asyncio.Event()

    def add(self, step: Step) -> None:
        if len(self._unread) >= limits.UNREAD_STEPS:
            self.fail(Error(f"the reader is {limits.UNREAD_STEPS} steps behind; read sooner", "RESOURCE_EXHAUSTED"))
        elif not self._error:
            self._unread.append(step)
            self._account.add(sizes.of_step(step))
            self._news.set()

    def fail(self, error: Error) -> None:
        self._error = error
        self._news.set()

    async def read(self) -> list[Step]:
        """Waits for some steps. An error is raised after those that came before it."""
        while not self._unread:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        if len(self._unread) < MOST_MERGED:
            await asyncio.sleep(LINGER)
        steps = self._unread[:MOST_MERGED]
        self._unread = self._unread[MOST_MERGED:]
        self._account.add(-sum(map(sizes.of_step, steps)))
        return [replace(step, end=step.end - self._began) for step in steps]
