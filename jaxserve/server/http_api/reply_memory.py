"""Counts a generated reply in its call's memory account, so that one that could not fit is refused early."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial

import msgspec

from jaxserve.core.outputs import Chunk, join
from jaxserve.engine_client.client import EngineClient
from jaxserve.processing import sizes
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.memory_budget import current_account

PACKED_TOGETHER = 16  # small chunks of a whole answer
INLINE_BYTES = 2**16  # more are unpacked in a thread
INLINE_ENTRIES = 256  # tokens and alternatives; more are rendered in a thread
UNPACKED_GROWTH = 6


class ReplyMemory:
    def __init__(self, engine: EngineClient, streamed: bool) -> None:
        self._engine = engine
        self._streamed = streamed
        self._account = current_account()
        self._sure_output = 0  # the bytes that the output of the requests so far is certain to take

    def reserve(self, request: ProcessedRequest, repeated_bytes: int) -> None:
        """Reserves what each sample's answer repeats of the prompt, and raises if the reply is sure to be too large."""
        copies = 1 if self._streamed else request.samples
        # What is written is held twice while it is joined. The request has already reserved room for its logprobs.
        self._account.reserve(max(2 * copies * repeated_bytes - sizes.of_prompt_logprobs(request), 0))
        if not self._streamed:
            self._account.reserve(request.samples * PACKED_TOGETHER * sizes.CHUNK)
            logprobs = 0 if request.params.logprobs is None else 1 + request.params.logprobs
            token = sizes.WRITTEN_TOKEN + sizes.WRITTEN_LOGPROB * logprobs
            self._sure_output += 2 * request.samples * request.least_tokens * token
            self._account.check(self._sure_output)

    async def collect(self, chunks: AsyncIterator[Chunk]) -> list[list[bytes]]:
        """Reads a stream to its end, and returns each sample's chunks in the form that `unpack` takes."""
        # Packed, a chunk takes a sixth of the memory and none of the garbage collector's time.
        samples: dict[int, list[bytes]] = defaultdict(list)
        recent: dict[int, list[Chunk]] = defaultdict(list)
        async for chunk in chunks:
            recent[chunk.index].append(chunk)
            large = chunk.logprobs or chunk.prompt_logprobs or len(chunk.token_ids) > PACKED_TOGETHER
            if large or chunk.finish_reason or len(recent[chunk.index]) == PACKED_TOGETHER:
                samples[chunk.index].append(self._pack(join(recent.pop(chunk.index))))
        return [samples[index] for index in sorted(samples)]

    async def unpack(self, parts: list[bytes]) -> Chunk:
        """Returns one sample's whole answer."""
        if (size := sum(map(len, parts))) <= INLINE_BYTES:
            return _unpack(parts)
        return await self._engine.run_in_thread(UNPACKED_GROWTH * size, partial(_unpack, parts))

    async def render[T](self, entries: int, work: Callable[[], T]) -> T:
        """Runs work that writes out so many tokens and alternatives, in a thread if they are many."""
        if entries <= INLINE_ENTRIES:
            return work()
        return await self._engine.run_in_thread(sizes.RENDERED_LOGPROB * entries, work)

    def _pack(self, chunk: Chunk) -> bytes:
        """Reserves room for the written form, which replaces the packed one and is held twice while joined."""
        packed = msgspec.msgpack.encode(chunk)
        own = 0 if chunk.prompt_logprobs else len(packed)  # those are reserved already
        self._account.reserve(2 * max(own, sizes.WRITTEN_LOGPROB * sizes.count_logprobs(chunk.logprobs)))
        return packed


def _unpack(parts: list[bytes]) -> Chunk:
    return join([msgspec.msgpack.decode(part, type=Chunk) for part in parts])
