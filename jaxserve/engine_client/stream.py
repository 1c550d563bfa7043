"""The chunks of one call's requests, as they come."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from jaxserve.core.outputs import Chunk
from jaxserve.processing import sizes
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.memory_budget import Account
from jaxserve.processing.output_processor import RequestState


class OutputStream:
    """With several prompts, the indices run on: sample `s` of prompt `p` has `p * n + s`.

    A chunk counts in the account from its arrival until the reader asks for the next, and its token ids, which are
    kept for a replay, until their sample has ended.
    """

    def __init__(self, jobs: Sequence[ProcessedRequest], account: Account) -> None:
        self._account = account
        self._counted: dict[RequestState, int] = {}  # each one's backlog, as the account has it
        self._lent = 0  # the bytes to take off when the reader has done with its chunk
        self.prompts = [job.spec.prompt for job in jobs]  # as token ids
        self._first_index: dict[RequestState, int] = {}  # of the calls that have more to give
        self._woken: dict[RequestState, None] = {}  # longest waiting first
        self._news = asyncio.Event()

    def add(self, call: RequestState) -> None:
        self._first_index[call] = len(self._first_index) * call.job.samples
        self._counted[call] = 0

    def close(self) -> None:
        """The calls refer to the stream, so otherwise all that they hold would wait for the garbage collector."""
        for calls in self._first_index, self._woken, self._counted:
            calls.clear()

    def wake(self, call: RequestState) -> None:
        self._woken[call] = None
        self._news.set()
        self._account.add(call.backlog - self._counted[call])
        self._counted[call] = call.backlog

    def __aiter__(self) -> "OutputStream":
        return self

    async def __anext__(self) -> Chunk:
        self._account.add(-self._lent)
        self._lent = 0
        if not self._first_index:
            raise StopAsyncIteration
        while not self._woken:
            self._news.clear()
            await self._news.wait()
        del self._woken[call := next(iter(self._woken))]
        chunk, first = call.read(), self._first_index[call]
        assert chunk  # a call wakes its stream only with a chunk or an error
        self._lent = self._counted[call] - call.backlog - sizes.TOKEN * len(chunk.token_ids)
        self._lent += sizes.TOKEN * chunk.usage.completion_tokens if chunk.usage else 0
        self._counted[call] = call.backlog
        if call.done:
            del self._first_index[call]
        elif call.unread or call.error:
            self._woken[call] = None
        return replace(chunk, index=first + chunk.index) if first else chunk
