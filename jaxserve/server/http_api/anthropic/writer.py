"""Writes an answer as a message's content blocks, and as the events that build them."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec

from jaxserve.core.outputs import Chunk, FinishReason
from jaxserve.engine_client.stream import OutputStream
from jaxserve.server.http_api.answer_writer import AnswerWriter, Part
from jaxserve.server.http_api.anthropic.connection import AnthropicConnection
from jaxserve.server.http_api.anthropic.protocol import Create
from jaxserve.server.http_api.call import Call
from jaxserve.server.http_api.conversation import ChatRequest, pack_thought
from jaxserve.server.response_store import new_id

# The type of each kind's delta, and the key of its text.
DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(AnswerWriter):
    def __init__(self, connection: AnthropicConnection, call: Call, request: ChatRequest, body: Create) -> None:
        super().__init__(call, request)
        self._connection = connection
        self._max_tokens = body.max_tokens
        self._hides_thoughts = body.thinking.display == "omitted"
        self._message: dict[str, Any] = {}

    async def _begin(self) -> None:
        record = self._call.record
        self._message = {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            **self._call.provenance(),
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": record.prompt_tokens - record.cached_tokens,  # Anthropic counts the two apart
                "cache_read_input_tokens": record.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": 0,
            },
        }
        await self._event("message_start", message=self._message)

    async def _read(self, stream: OutputStream) -> AsyncIterator[Chunk]:
        """A `max_tokens` of 0 only fills the prefix cache, so the one token that the engine made is dropped."""
        async for chunk in super()._read(stream):
            yield Chunk(finish_reason=FinishReason.LENGTH, usage=chunk.usage) if self._max_tokens == 0 else chunk

    async def _open(self, part: Part) -> None:
        await self._event("content_block_start", index=part.index, content_block=_block(part, "", ""))

    async def _extend(self, part: Part, new: str) -> None:
        if not (part.kind == "thought" and self._hides_thoughts):
            type, key = DELTAS[part.kind]
            await self._event("content_block_delta", index=part.index, delta={"type": type, key: new})

    async def _close(self, part: Part, out_of_tokens: bool) -> None:
        if part.kind == "thought":
            delta = {"type": "signature_delta", "signature": self._signature(part)}
            await self._event("content_block_delta", index=part.index, delta=delta)
        await self._event("content_block_stop", index=part.index)

    async def _finish(self, last: Chunk) -> None:
        assert last.usage
        reason = self._stop_reason(last)
        stop = {"stop_reason": reason, "stop_sequence": last.matched_stop if reason == "stop_sequence" else None}
        usage = self._message["usage"] | {
            "output_tokens": 0 if self._max_tokens == 0 else last.usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": await self._count_thought_tokens(last)},
        }
        if self._streamed:
            await self._event("message_delta", delta=stop, usage=usage, **self._made_by())
            await self._event("message_stop")
            await self._connection.end_events()
        else:
            content = list(map(self._whole_block, self._parts))
            await self._connection.reply(self._message | self._made_by() | stop | {"content": content, "usage": usage})

    def _stop_reason(self, last: Chunk) -> str:
        assert last.usage
        if last.finish_reason == FinishReason.LENGTH:
            is_full = last.usage.prompt_tokens + last.usage.completion_tokens >= self._call.engine.ready.shapes.context
            is_short = self._max_tokens is None or last.usage.completion_tokens < self._max_tokens
            return "model_context_window_exceeded" if is_full and is_short else "max_tokens"
        if any(part.kind == "call" for part in self._parts):
            return "tool_use"
        return "end_turn" if last.matched_stop is None else "stop_sequence"

    def _signature(self, part: Part) -> str:
        """A hidden thought travels in its signature. Clients drop a thought that has none, so a shown one has too."""
        return pack_thought(part.text if self._hides_thoughts else "")

    def _whole_block(self, part: Part) -> dict[str, Any]:
        if part.kind == "call":
            return _block(part, part.text if part.is_whole_json else "", "")
        if part.kind == "thought":
            return _block(part, "" if self._hides_thoughts else part.text, self._signature(part))
        return _block(part, part.text, "")

    async def _event(self, type: str, **fields: Any) -> None:
        if self._streamed:
            await self._connection.typed_event(type, **fields)


def _block(part: Part, text: str, signature: str) -> dict[str, Any]:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.call.id, "name": part.call.name, "input": msgspec.Raw(text or "{}")}
    if part.kind == "thought":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}
