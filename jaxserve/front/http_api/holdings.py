"""Bounds the memory that HTTP clients can tie up, in bodies half sent and in whole answers not yet read."""

import asyncio

from jaxserve.core import limits
from jaxserve.core.errors import Error

type Holder = asyncio.Future[None]  # gets an exception when its exchange has to end


class Holdings:
    def __init__(self, most: int = limits.HTTP_HELD_BYTES) -> None:
        self._most, self._total = most, 0
        self._bytes: dict[Holder, int] = {}  # longest without progress first

    def set(self, holder: Holder, size: int) -> None:
        """Call it whenever the holder makes progress. Over the limit, those that have made none give way first."""
        self._total += size - self._bytes.pop(holder, 0)
        if size:
            self._bytes[holder] = size
        while self._total > self._most:
            message = (
                f"unread answers and unfinished bodies hold more than {self._most} bytes; this one was the stalest"
            )
            self._end(next(iter(self._bytes)), Error(message, "RESOURCE_EXHAUSTED"))

    def end_all(self, error: Error) -> None:
        for holder in list(self._bytes):
            self._end(holder, error)

    def _end(self, holder: Holder, error: Error) -> None:
        self._total -= self._bytes.pop(holder)
        if not holder.done():
            holder.set_exception(error)
