"""Writes an answer as a run of thoughts, texts and calls, which is the form of the Responses and Messages APIs."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import msgspec

from jaxserve.core.outputs import Chunk, FinishReason, ToolCall
from jaxserve.engine_client.stream import OutputStream
from jaxserve.engine_client.tokenizing import is_short
from jaxserve.processing import sizes
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.memory_budget import current_account
from jaxserve.server.http_api.call import Call, check_not_aborted, token_versions
from jaxserve.server.http_api.conversation import ChatRequest
from jaxserve.server.http_api.reply_memory import ReplyMemory
from jaxserve.text.tokenizer import Encoding
from jaxserve.utils import limits

COPIES = 4  # of a part's text that are alive while the last event or the whole reply is written
PART_BYTES = 2000  # without its text
COUNTED_TOGETHER = 2**14  # characters of a thought

type PartKind = Literal["thought", "text", "call"]


@dataclass
class Part:
    """A stretch of the answer, which is an output item in one protocol and a content block in the other."""

    kind: PartKind
    index: int
    call: ToolCall  # which has the id and the name, if this is a call
    data: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        return self.data.decode()

    @property
    def is_whole_json(self) -> bool:
        """Says whether a call's arguments are complete. `max_tokens` may have cut them off."""
        try:
            msgspec.json.decode(self.data, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):
            return False
        return True


class AnswerWriter(ABC):
    """Runs one chat. A protocol's subclass is told as each part opens, grows and closes, streamed or not."""

    def __init__(self, call: Call, request: ChatRequest) -> None:
        self._call = call
        self._request = request
        self._streamed = call.fields.stream
        self._memory = ReplyMemory(call.engine, streamed=False)  # the end of a stream repeats the answer
        self._parts: list[Part] = []
        self._versions: list[int] = []  # of the weights that made each token

    @abstractmethod
    async def _begin(self) -> None:
        """Starts the reply. It waits for the first token, so that a failure before that has its own status."""

    @abstractmethod
    async def _open(self, part: Part) -> None: ...

    @abstractmethod
    async def _extend(self, part: Part, new: str) -> None: ...

    @abstractmethod
    async def _close(self, part: Part, out_of_tokens: bool) -> None: ...

    @abstractmethod
    async def _finish(self, last: Chunk) -> None: ...

    async def answer(self) -> None:
        chat, encoding, params = self._request
        # Agents' SDKs send a large limit whatever the model is, and both APIs take it for an upper bound.
        async with self._call.generate([chat], params, encoding, self._reserve, clip_max_tokens=True) as stream:
            last = None
            async for chunk in self._read(stream):
                if last is None:
                    await self._begin()
                last = chunk
                self._versions += chunk.token_versions
                await self._add(chunk)
        assert last  # a stream ends with a chunk or an error
        out_of_tokens = last.finish_reason == FinishReason.LENGTH
        if not out_of_tokens and all(part.kind == "thought" for part in self._parts):
            await self._start_part("text")  # clients wait for a text or a call
        if self._parts:
            await self._close(self._parts[-1], out_of_tokens)
        await self._finish(last)

    def _made_by(self) -> dict[str, Any]:
        """Returns the fields that say which weights made the whole answer, since an update may have paused it."""
        version = self._call.record.weights_version
        return {"weights_version": version} | token_versions(self._versions, version)

    async def _reserve(self, request: ProcessedRequest) -> None:
        self._memory.reserve(request, repeated_bytes=0)

    async def _read(self, stream: OutputStream) -> AsyncIterator[Chunk]:
        """Yields the chunks as they come, or the whole answer as one."""
        if self._streamed:
            async for chunk in stream:
                check_not_aborted(chunk)
                yield chunk
        else:
            (packed,) = await self._memory.collect(stream)
            whole = await self._memory.unpack(packed)
            check_not_aborted(whole)
            yield whole

    async def _add(self, chunk: Chunk) -> None:
        for kind, new, call in _in_order(chunk):
            if call or not self._parts or self._parts[-1].kind != kind:
                await self._start_part(kind, call)
            if new:
                data = new.encode()
                current_account().reserve(COPIES * len(data))
                self._parts[-1].data += data
                await self._extend(self._parts[-1], new)

    async def _start_part(self, kind: PartKind, call: ToolCall | None = None) -> None:
        if self._parts:
            await self._close(self._parts[-1], out_of_tokens=False)
        current_account().reserve(PART_BYTES)
        self._parts.append(Part(kind, len(self._parts), call or ToolCall(0)))
        await self._open(self._parts[-1])

    async def _count_thought_tokens(self, last: Chunk) -> int:
        """Tokenizes the thoughts again, since a chunk does not say which of its tokens made which of its texts."""
        tokenizer = self._call.engine.model.tokenizer
        assert tokenizer and last.usage  # a chat has been rendered, and has ended
        thought = "".join(part.text for part in self._parts if part.kind == "thought")
        count = 0
        for start in range(0, len(thought), COUNTED_TOGETHER):
            text = thought[start : start + COUNTED_TOGETHER]
            encode = partial(tokenizer.encode, text, limits.INT32, Encoding(add_special_tokens=False))
            size = sizes.TOKENIZED_CHARACTER * len(text)
            ids = encode() if is_short(text) else await self._call.engine.run_in_thread(size, encode)
            count += len(ids or ())
        return min(count, last.usage.completion_tokens)


def _in_order(chunk: Chunk) -> Iterator[tuple[PartKind, str, ToolCall | None]]:
    """Yields each new text with its kind, and with the call that it begins, if any.

    The rest of an open call goes first, because a part cannot be added to once another has opened.
    """
    for call in chunk.tool_calls:
        if not call.name:
            yield "call", call.arguments, None
    if chunk.reasoning:
        yield "thought", chunk.reasoning, None
    if chunk.text:
        yield "text", chunk.text, None
    for call in chunk.tool_calls:
        if call.name:
            yield "call", call.arguments, call
