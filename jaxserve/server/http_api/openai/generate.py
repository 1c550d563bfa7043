"""`/v1/completions` and `/v1/chat/completions`."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import msgspec

from jaxserve.core.outputs import Chunk, FinishReason, join
from jaxserve.core.params import Prompt, SamplingParams, tokens_to_keep
from jaxserve.engine_client.stream import OutputStream
from jaxserve.processing import sizes
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.memory_budget import current_account
from jaxserve.server.http_api.connection import HttpConnection
from jaxserve.server.http_api.openai import protocol
from jaxserve.server.http_api.openai.lookups import check_model
from jaxserve.server.http_api.openai.render import ChatChoices, Choices, TextChoices
from jaxserve.server.request_tracker import RequestTracker
from jaxserve.server.state import ServerState
from jaxserve.text.tokenizer import Encoding, Tokenizer
from jaxserve.utils import limits
from jaxserve.utils.checks import Range
from jaxserve.utils.errors import Error, InvalidArgument

DEFAULT_MAX_TOKENS = 16  # of a completion, as at OpenAI and in vLLM; null fills the context
INLINE_ENTRIES = 256  # tokens and alternatives; more are rendered in a thread
INLINE_BYTES = 2**16
PACKED_TOGETHER = 16  # small chunks of a whole answer
UNPACKED_GROWTH = 6
TEXT_URL, CHAT_URL = "/v1/completions", "/v1/chat/completions"


class _Order(NamedTuple):
    prompts: Sequence[Prompt]
    encoding: Encoding
    params: SamplingParams
    choices: Choices
    prompt_only: bool = False  # for a max_tokens of 0; the engine makes one token, which is dropped


type _Reader = Callable[[dict[str, Any], protocol.Generate, Tokenizer | None], _Order]


def _read_completion(given: dict[str, Any], request: protocol.Generate, tokenizer: Tokenizer | None) -> _Order:
    body = protocol.take(given, protocol.Completion)
    if prompt_only := type(given.get("max_tokens")) is int and given["max_tokens"] == 0:
        given["max_tokens"] = 1
    params = protocol.take_sampling(given, max_tokens=None if "max_tokens" in given else DEFAULT_MAX_TOKENS)
    prompts = body.prompts()
    choices = TextChoices(request, params, tokenizer, prompts if body.echo else ())
    if body.echo and params.logprobs is not None:
        params = replace(params, prompt_logprobs=max(params.logprobs, params.prompt_logprobs or 0))
    return _Order(prompts, body.encoding(), params, choices, prompt_only)


def _read_chat(given: dict[str, Any], request: protocol.Generate, tokenizer: Tokenizer | None) -> _Order:
    body = protocol.take(given, protocol.ChatCompletion)
    if Range(int, 0, limits.ALTERNATIVES).check("top_logprobs", body.top_logprobs) and not body.logprobs:
        raise InvalidArgument("top_logprobs needs logprobs to be true")
    if body.max_completion_tokens is not None:
        given["max_tokens"] = Range(int, 1, limits.INT32).check("max_completion_tokens", body.max_completion_tokens)
    params = protocol.take_sampling(given, logprobs=body.top_logprobs if body.logprobs else None)
    chat, encoding = body.chat(), body.encoding()
    last = chat.messages[-1]
    echo = last["content"] if body.echo and (last["role"] == "assistant" or not encoding.add_generation_prompt) else ""
    return _Order([chat], encoding, params, ChatChoices(request, params, tokenizer, echo, bool(body.functions)))


READERS: dict[str, _Reader] = {TEXT_URL: _read_completion, CHAT_URL: _read_chat}


def _read_order(
    given: dict[str, Any], request: protocol.Generate, read: _Reader, tokenizer: Tokenizer | None
) -> _Order:
    order = read(given, request, tokenizer)
    protocol.refuse_rest(given)
    if (count := len(order.prompts) * (order.params.n or 1)) > limits.HTTP_CHOICES:
        raise InvalidArgument(f"the prompts times n make {count} choices; the limit is {limits.HTTP_CHOICES}")
    return order


def check_body(url: str, given: dict[str, Any]) -> None:
    """Raises what the route would, as far as that needs no model. It uses up `given`."""
    _read_order(given, protocol.take(given, protocol.Generate), READERS[url], None)


def complete_text(server_state: ServerState, connection: HttpConnection) -> Awaitable[None]:
    return _complete(server_state, connection, _read_completion)


def complete_chat(server_state: ServerState, connection: HttpConnection) -> Awaitable[None]:
    return _complete(server_state, connection, _read_chat)


async def _complete(server_state: ServerState, connection: HttpConnection, read: _Reader) -> None:
    with server_state.tracker("openai", connection.tenant(server_state.keys), connection.request_id) as tracker:
        connection.request_id = tracker.request_id
        given = await connection.read()
        request = protocol.take(given, protocol.Generate)
        connection.request_id = tracker.request_id = request.request_id or tracker.request_id
        check_model(request, tracker.engine.model)
        order = _read_order(given, request, read, tracker.engine.model.tokenizer)
        await _Answer(connection, tracker, request, order).send()


class _Answer:
    def __init__(
        self, connection: HttpConnection, tracker: RequestTracker, request: protocol.Generate, order: _Order
    ) -> None:
        self._connection, self._tracker, self._request, self._order = connection, tracker, request, order
        self._options = protocol.parse(request.stream_options, protocol.StreamOptions, "stream_options.")
        self._head = {
            "id": f"{order.choices.prefix}-{tracker.request_id}",
            "object": order.choices.objects[request.stream],
            "created": int(time.time()),
            "model": tracker.engine.model.name,
        }
        self._samples = order.params.n or 1
        self._prompt_tokens = self._generated = self._cached = 0
        self._account = current_account()
        self._lanes = tracker.engine.lanes
        self._sure_output = 0  # the bytes that the output of the jobs so far is certain to take

    async def send(self) -> None:
        order, request, context = self._order, self._request, self._tracker.engine.ready.shapes.context
        keep = tokens_to_keep(request.truncate_prompt_tokens, order.params, context)
        async with self._tracker.generate(
            order.prompts,
            order.params,
            priority=request.priority,
            cache_salt=request.cache_salt,
            encoding=order.encoding._replace(keep=keep, keep_start=request.truncation_side == "right"),
            estimate=self._reserve,
        ) as stream:
            self._prompt_tokens = sum(map(len, stream.prompts))
            await (self._stream if request.stream else self._send_whole)(self._read(stream))

    async def _reserve(self, job: ProcessedRequest) -> None:
        """Counts what the answer will repeat of this job's prompt, and refuses one that is sure to be too large."""
        choices, length = self._order.choices, len(job.spec.prompt)
        choices.prompt_ids.append(job.spec.prompt)
        measure = partial(choices.repeated_bytes, len(choices.prompt_ids) - 1)
        inline = length <= INLINE_ENTRIES or not choices.echoes
        each = measure() if inline else await self._lanes.in_thread(sizes.NAMED_TOKEN * length, measure)
        copies = 1 if self._request.stream else job.samples
        # What is written is held twice while it is joined. The job has already reserved room for its logprobs.
        self._account.reserve(max(2 * copies * each - sizes.of_prompt_logprobs(job), 0))
        if not self._request.stream:
            self._account.reserve(job.samples * PACKED_TOGETHER * sizes.CHUNK)
            logprobs = 0 if job.params.logprobs is None else 1 + job.params.logprobs
            token = sizes.WRITTEN_TOKEN + sizes.WRITTEN_LOGPROB * logprobs
            self._sure_output += 2 * job.samples * job.least_tokens * token
            self._account.check(self._sure_output)

    async def _read(self, stream: OutputStream) -> AsyncIterator[Chunk]:
        """Counts the usage."""
        async for chunk in stream:
            if chunk.finish_reason == FinishReason.ABORT:  # for which OpenAI has no finish_reason
                raise Error("the request was aborted", "CANCELLED")
            if self._order.prompt_only:
                chunk = Chunk(chunk.index, "", [], [], chunk.prompt_logprobs, FinishReason.LENGTH, usage=chunk.usage)
            self._generated += len(chunk.token_ids)
            if chunk.usage and chunk.index % self._samples == 0:
                self._cached += chunk.usage.cached_tokens
            yield chunk

    async def _stream(self, chunks: AsyncIterator[Chunk]) -> None:
        async for chunk in chunks:
            unsent = len(chunk.token_ids)
            for part in self._order.choices.events(chunk):
                unsent -= len(part.token_ids)
                event = self._envelope([await self._render(part)])
                if self._options.include_usage:
                    event["usage"] = self._usage(unsent) if self._options.continuous_usage_stats else None
                await self._connection.event(event)
        if self._options.include_usage:
            await self._connection.event(self._head | {"choices": [], "usage": self._usage()})
        await self._connection.end_events()

    async def _send_whole(self, chunks: AsyncIterator[Chunk]) -> None:
        # Packed, a chunk takes a sixth of the memory and none of the garbage collector's time.
        samples: dict[int, list[bytes]] = defaultdict(list)
        recent: dict[int, list[Chunk]] = defaultdict(list)
        async for chunk in chunks:
            recent[chunk.index].append(chunk)
            large = chunk.logprobs or chunk.prompt_logprobs or len(chunk.token_ids) > PACKED_TOGETHER
            if large or chunk.finish_reason or len(recent[chunk.index]) == PACKED_TOGETHER:
                samples[chunk.index].append(self._pack(join(recent.pop(chunk.index))))
        choices: list[msgspec.Raw] = []
        for index in sorted(samples):
            choices.append(await self._render(await self._unpack(samples.pop(index))))
            await asyncio.sleep(0)  # there may be thousands
        body = msgspec.json.encode(self._envelope(choices) | {"usage": self._usage()})
        del choices
        await self._connection.reply(body)

    async def _render(self, chunk: Chunk) -> msgspec.Raw:
        def render() -> msgspec.Raw:
            return msgspec.Raw(msgspec.json.encode(self._order.choices.render(chunk)))

        if (entries := self._order.choices.size(chunk)) <= INLINE_ENTRIES:
            return render()
        return await self._lanes.in_thread(sizes.RENDERED_LOGPROB * entries, render)

    def _pack(self, chunk: Chunk) -> bytes:
        """Reserves room for the written form, which takes the packed one's place and is held twice while joined."""
        packed = msgspec.msgpack.encode(chunk)
        own = 0 if chunk.prompt_logprobs else len(packed)  # those are reserved already
        self._account.reserve(2 * max(own, sizes.WRITTEN_LOGPROB * sizes.count_logprobs(chunk.logprobs)))
        return packed

    async def _unpack(self, parts: list[bytes]) -> Chunk:
        if (size := sum(map(len, parts))) <= INLINE_BYTES:
            return _unpack(parts)
        return await self._lanes.in_thread(UNPACKED_GROWTH * size, partial(_unpack, parts))

    def _envelope(self, choices: list[msgspec.Raw]) -> dict[str, Any]:
        outer, self._order.choices.outer = self._order.choices.outer, {}
        return self._head | {"choices": choices} | outer

    def _usage(self, unsent: int = 0) -> dict[str, Any]:
        generated = self._generated - unsent
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }


def _unpack(parts: list[bytes]) -> Chunk:
    return join([msgspec.msgpack.decode(part, type=Chunk) for part in parts])
