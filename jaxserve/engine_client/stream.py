"""Gives the chunks of one call's requests to its reader, as they come."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from jaxserve.core.outputs import Chunk, PooledChunk
from jaxserve.processing import sizes
from jaxserve.processing.memory_budget import Account
from jaxserve.processing.output_processor import RequestState
from jaxserve.utils.errors import Error


class OutputStream:
    """An iterator of chunks. With several prompts the indices run on: sample `s` of prompt `p` has `p * n + s`.

    A chunk counts in the account from its arrival until the reader asks for the next, and its token ids, which are
    kept for recovery, until their sample has ended.
    """

    def __init__(self, account: Account) -> None:
        self.prompts: list[list[int]] = []  # as token ids
        self._account = account
        self._counted: dict[RequestState, int] = {}  # each request's backlog, as the account has it
        self._lent = 0  # the bytes to take off when the reader has done with its chunk
        self._first_index: dict[RequestState, int] = {}  # of the requests that have more to give
        self._woken: dict[RequestState, None] = {}  # longest waiting first
        self._news = asyncio.Event()

    def add(self, state: RequestState) -> None:
        self._first_index[state] = len(self.prompts) * state.request.samples
        self._counted[state] = 0
        self.prompts.append(state.request.spec.prompt)

    def wake(self, state: RequestState) -> None:
        self._woken[state] = None
        self._news.set()
        self._account.add(state.backlog - self._counted[state])
        self._counted[state] = state.backlog

    async def collect_pooled[T](self, convert: Callable[[PooledChunk], T]) -> list[T]:
        """Reads a stream of `PoolingInput`s to its end. Returns their chunks in order, each converted as it came."""
        converted = {}
        async for chunk in self:
            if not isinstance(chunk, PooledChunk):
                raise Error("the request was aborted", "CANCELLED")
            converted[chunk.index] = convert(chunk)
            await asyncio.sleep(0)  # one step may bring hundreds
        return [converted[index] for index in sorted(converted)]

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
        del self._woken[state := next(iter(self._woken))]
        chunk = state.read()
        first = self._first_index[state]
        assert chunk  # a request is woken only for a chunk or an error
        self._lent = self._counted[state] - state.backlog - sizes.TOKEN * len(chunk.token_ids)
        self._lent += sizes.TOKEN * chunk.usage.completion_tokens if chunk.usage else 0
        self._counted[state] = state.backlog
        if state.done:
            del self._first_index[state]
        elif state.unread or state.error:
            self._woken[state] = None
        return replace(chunk, index=first + chunk.index) if first else chunk
