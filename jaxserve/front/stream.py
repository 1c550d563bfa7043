"""The chunks of one call's requests, as they come."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from jaxserve.core.outputs import Chunk
from jaxserve.front.calls import Call
from jaxserve.front.intake import Job


class Stream:
    """With several prompts, the indices run on: sample `s` of prompt `p` has `p * n + s`."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.prompts = [job.spec.prompt for job in jobs]  # as token ids
        self._first_index: dict[Call, int] = {}  # of the calls that have more to give
        self._woken: dict[Call, None] = {}  # longest waiting first
        self._news = asyncio.Event()

    def add(self, call: Call) -> None:
        self._first_index[call] = len(self._first_index) * call.job.samples

    def wake(self, call: Call) -> None:
        self._woken[call] = None
        self._news.set()

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Chunk:
        if not self._first_index:
            raise StopAsyncIteration
        while not self._woken:
            self._news.clear()
            await self._news.wait()
        del self._woken[call := next(iter(self._woken))]
        chunk, first = call.read(), self._first_index[call]
        assert chunk  # a call wakes its stream only with a chunk or an error
        if call.done:
            del self._first_index[call]
        elif call.unread or call.error:
            self._woken[call] = None
        return replace(chunk, index=first + chunk.index) if first else chunk
