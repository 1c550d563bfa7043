"""Queues work that is too slow for the event loop by its size, so that a small task never waits for a large one."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from jaxserve.processing.memory_budget import current_account

AT_ONCE = 2  # tasks of one lane
LANE_BITS = 3  # the sizes in a lane differ by less than a factor of 8


class Lanes:
    """A task's size is the bytes that it works in. One that is cancelled while it waits is dropped at once."""

    def __init__(self) -> None:
        self._turns: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(AT_ONCE))
        self._threads: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(AT_ONCE))

    def turn(self, size: int) -> asyncio.Semaphore:
        """Returns what a task holds while it runs, which makes it wait for earlier tasks of about its size."""
        return self._turns[_lane(size)]

    async def in_thread[T](self, size: int, work: Callable[[], T]) -> T:
        """Runs the work, and counts its size in the call's account. A thread cannot be stopped, so it must be brief."""
        async with self.turn(size):
            with current_account().holding(size):
                return await asyncio.wrap_future(self._threads[_lane(size)].submit(work))


def _lane(size: int) -> int:
    return size.bit_length() // LANE_BITS
