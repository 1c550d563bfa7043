"""Writes an answer as a response's output items, and as the events that build them."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from jaxserve.core.outputs import Chunk, FinishReason, Logprob
from jaxserve.processing import sizes
from jaxserve.processing.memory_budget import current_account
from jaxserve.server.http_api.answer_writer import COPIES, AnswerWriter, Part
from jaxserve.server.http_api.call import Call
from jaxserve.server.http_api.conversation import ChatRequest, pack_thought
from jaxserve.server.http_api.openai.render import LEAST_LOGPROB
from jaxserve.server.http_api.responses.connection import ResponsesConnection
from jaxserve.server.http_api.responses.items import Item, to_stored
from jaxserve.server.http_api.responses.protocol import Create
from jaxserve.server.response_store import StoredItem, new_id


class _ItemForm(NamedTuple):
    """The API's names for one kind of output item. The item's text stands in a content part, unless it is a call."""

    id_prefix: str
    text_events: str  # the subject of the events about the text
    content_events: str = ""  # the subject of those about the content part
    content_type: str = ""
    index_key: str = ""  # under which an event numbers the content part


FORMS = {
    "thought": _ItemForm("rs", "reasoning_text", "content_part", "reasoning_text", "content_index"),
    "text": _ItemForm("msg", "output_text", "content_part", "output_text", "content_index"),
    "call": _ItemForm("fc", "function_call_arguments"),
}
SUMMARY = _ItemForm("rs", "reasoning_summary_text", "reasoning_summary_part", "summary_text", "summary_index")

# It takes a response's id, its JSON and its output, and returns whether it has kept them.
type Save = Callable[[str, bytes, list[StoredItem]], bool]


class _WrittenLogprob(NamedTuple):
    in_item: msgspec.Raw
    in_event: msgspec.Raw  # which has no bytes


class ResponseWriter(AnswerWriter):
    def __init__(
        self, connection: ResponsesConnection, call: Call, request: ChatRequest, body: Create, save: Save
    ) -> None:
        super().__init__(call, request)
        self._connection = connection
        self._body = body
        self._save = save
        # Some clients show only summaries. One that asks for a summary gets the thought itself as that.
        self._summarized = bool(body.reasoning.summary or body.reasoning.generate_summary)
        self._forms = FORMS | ({"thought": SUMMARY} if self._summarized else {})
        self._response: dict[str, Any] = {}
        self._output: list[dict[str, Any]] = []  # the items that have closed
        self._item_id = ""  # of the open item
        self._logprobs: list[_WrittenLogprob] = []  # since the last text closed
        self._logprobs_sent = 0

    async def _begin(self) -> None:
        body = self._body
        params = self._request.params
        self._connection.outline = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            **self._call.provenance(),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "background": False,
            "store": False,
            "previous_response_id": body.previous_response_id,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": body.reasoning,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": body.top_logprobs,
            "truncation": body.truncation,
        }
        echoed = "instructions", "metadata", "tools", "tool_choice", "text", "store"
        self._response = self._connection.outline | {name: getattr(body, name) for name in echoed}
        await self._event("created", response=self._response)
        await self._event("in_progress", response=self._response)

    async def _add(self, chunk: Chunk) -> None:
        if chunk.logprobs:
            entries = sizes.count_logprobs(chunk.logprobs)
            current_account().reserve(COPIES * sizes.WRITTEN_LOGPROB * entries)
            self._logprobs += await self._memory.render(entries, partial(self._render_logprobs, chunk.logprobs))
        await super()._add(chunk)

    async def _open(self, part: Part) -> None:
        form = self._forms[part.kind]
        self._item_id = new_id(form.id_prefix)
        await self._event("output_item.added", output_index=part.index, item=self._item(part, "in_progress", []))
        if part.kind != "call":
            await self._item_event(part, f"{form.content_events}.added", part=self._content(part, logprobs=[]))

    async def _extend(self, part: Part, new: str) -> None:
        more = {}
        if part.kind == "text":
            more["logprobs"] = [entry.in_event for entry in self._logprobs[self._logprobs_sent :]]
            self._logprobs_sent = len(self._logprobs)
        await self._item_event(part, f"{self._forms[part.kind].text_events}.delta", delta=new, **more)

    async def _close(self, part: Part, out_of_tokens: bool) -> None:
        form = self._forms[part.kind]
        if part.kind == "call":
            item = self._item(part, "completed" if part.is_whole_json else "incomplete", [])
            await self._item_event(part, f"{form.text_events}.done", arguments=item["arguments"])
        else:
            content = self._content(part, [entry.in_item for entry in self._logprobs])
            item = self._item(part, "incomplete" if out_of_tokens else "completed", [content])
            more = {"logprobs": [entry.in_event for entry in self._logprobs]} if part.kind == "text" else {}
            await self._item_event(part, f"{form.text_events}.done", text=content["text"], **more)
            await self._item_event(part, f"{form.content_events}.done", part=content)
        if part.kind == "text":
            self._logprobs = []
            self._logprobs_sent = 0
        self._output.append(item)
        await self._event("output_item.done", output_index=part.index, item=item)

    async def _finish(self, last: Chunk) -> None:
        assert last.usage
        response: dict[str, Any] = self._response | self._made_by() | {"output": self._output}
        response |= {"status": "completed", "completed_at": int(time.time())}
        if last.finish_reason == FinishReason.LENGTH:
            details = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": details, "completed_at": None}
        response["usage"] = {
            "input_tokens": last.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": last.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": last.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": await self._count_thought_tokens(last)},
            "total_tokens": last.usage.prompt_tokens + last.usage.completion_tokens,
        }
        encoded = msgspec.json.encode(response)
        with current_account().holding(len(encoded)):
            # It is saved before it is sent, since the client may go on from it at once.
            outputs = [to_stored(item) for item in msgspec.convert(self._output, list[Item])]
            if self._body.store and not self._save(response["id"], encoded, outputs):
                encoded = msgspec.json.encode(response | {"store": False})
            if self._streamed:
                await self._event(response["status"], response=msgspec.Raw(encoded))
                await self._connection.end_events()
            else:
                await self._connection.reply(encoded)

    def _item(self, part: Part, status: str, content: list[dict[str, Any]]) -> dict[str, Any]:
        item: dict[str, Any] = {"id": self._item_id, "status": status}
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        if part.kind == "call":
            call = part.call
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": part.text}
        item |= {"type": "reasoning", "summary": [], "summary" if self._summarized else "content": content}
        # Without this, clients that store nothing leave the thought out of their next request.
        if content and (not self._body.store or "reasoning.encrypted_content" in self._body.include):
            item["encrypted_content"] = pack_thought(part.text)
        return item

    def _content(self, part: Part, logprobs: list[msgspec.Raw]) -> dict[str, Any]:
        content: dict[str, Any] = {"type": self._forms[part.kind].content_type, "text": part.text}
        return content | {"annotations": [], "logprobs": logprobs} if part.kind == "text" else content

    async def _item_event(self, part: Part, type: str, /, **fields: Any) -> None:
        """Sends an event about what is inside the open item, which has at most one content part."""
        if key := self._forms[part.kind].index_key:
            fields[key] = 0
        await self._event(type, item_id=self._item_id, output_index=part.index, **fields)

    async def _event(self, type: str, **fields: Any) -> None:
        if self._streamed:
            await self._connection.numbered_event(f"response.{type}", **fields)

    def _render_logprobs(self, entries: list[Logprob]) -> list[_WrittenLogprob]:
        tokenizer = self._call.engine.model.tokenizer
        assert tokenizer  # a chat has been rendered

        def describe(entry: Logprob, with_bytes: bool) -> dict[str, Any]:
            token = tokenizer.token_text(entry.token_id)
            fields = {"token": token.text, "logprob": max(entry.logprob or 0, LEAST_LOGPROB)}
            return fields | {"bytes": list(token.data)} if with_bytes else fields

        def render(entry: Logprob, with_bytes: bool) -> msgspec.Raw:
            top = [describe(alternative, with_bytes) for alternative in entry.top]
            return msgspec.Raw(msgspec.json.encode(describe(entry, with_bytes) | {"top_logprobs": top}))

        return [_WrittenLogprob(render(entry, with_bytes=True), render(entry, with_bytes=False)) for entry in entries]
