"""Serves `/v1/completions` and `/v1/chat/completions`."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import msgspec

from jaxserve.core.outputs import Chunk, FinishReason
from jaxserve.core.params import Prompt, SamplingParams, tokens_to_keep
from jaxserve.engine_client.stream import OutputStream
from jaxserve.processing import sizes
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.server.http_api.call import Call, check_not_aborted, open_call, token_versions
from jaxserve.server.http_api.fields import take
from jaxserve.server.http_api.openai import protocol
from jaxserve.server.http_api.openai.connection import OpenAIConnection
from jaxserve.server.http_api.openai.render import ChatChoices, Choices, TextChoices
from jaxserve.server.http_api.reply_memory import INLINE_ENTRIES, ReplyMemory
from jaxserve.server.state import ServerState
from jaxserve.text.tokenizer import Encoding, Tokenizer
from jaxserve.utils import limits
from jaxserve.utils.checks import Range
from jaxserve.utils.errors import InvalidArgument

DEFAULT_MAX_TOKENS = 16  # of a completion, as at OpenAI and in vLLM; null fills the context
TEXT_URL, CHAT_URL = "/v1/completions", "/v1/chat/completions"


class _ParsedBody(NamedTuple):
    prompts: Sequence[Prompt]
    encoding: Encoding
    params: SamplingParams
    choices: Choices
    prompt_only: bool = False  # for a max_tokens of 0; the engine makes one token, which is dropped


def _read_completion(given: dict[str, Any], request: protocol.Generate, tokenizer: Tokenizer | None) -> _ParsedBody:
    body = take(given, protocol.Completion)
    if prompt_only := type(given.get("max_tokens")) is int and given["max_tokens"] == 0:
        given["max_tokens"] = 1
    params = protocol.take_sampling(given, max_tokens=None if "max_tokens" in given else DEFAULT_MAX_TOKENS)
    prompts = body.prompts()
    choices = TextChoices(request, params, tokenizer, prompts if body.echo else ())
    if body.echo and params.logprobs is not None:
        params = replace(params, prompt_logprobs=max(params.logprobs, params.prompt_logprobs or 0))
    return _ParsedBody(prompts, body.encoding(), params, choices, prompt_only)


def _read_chat(given: dict[str, Any], request: protocol.Generate, tokenizer: Tokenizer | None) -> _ParsedBody:
    body = take(given, protocol.ChatCompletion)
    if Range(int, 0, limits.ALTERNATIVES).check("top_logprobs", body.top_logprobs) and not body.logprobs:
        raise InvalidArgument("top_logprobs needs logprobs to be true")
    if body.max_completion_tokens is not None:
        given["max_tokens"] = Range(int, 1, limits.INT32).check("max_completion_tokens", body.max_completion_tokens)
    params = protocol.take_sampling(given, logprobs=body.top_logprobs if body.logprobs else None)
    chat = body.chat()
    encoding = body.encoding()
    last = chat.messages[-1]
    echo = last["content"] if body.echo and (last["role"] == "assistant" or not encoding.add_generation_prompt) else ""
    return _ParsedBody([chat], encoding, params, ChatChoices(request, params, tokenizer, echo, bool(body.functions)))


READERS = {TEXT_URL: _read_completion, CHAT_URL: _read_chat}


def _parse(url: str, given: dict[str, Any], request: protocol.Generate, tokenizer: Tokenizer | None) -> _ParsedBody:
    parsed = READERS[url](given, request, tokenizer)
    protocol.refuse_rest(given)
    if (count := len(parsed.prompts) * (parsed.params.n or 1)) > limits.HTTP_CHOICES:
        raise InvalidArgument(f"the prompts times n make {count} choices; the limit is {limits.HTTP_CHOICES}")
    return parsed


def check_body(url: str, given: dict[str, Any]) -> None:
    """Raises what the route would, as far as that needs no model. It uses up `given`."""
    _parse(url, given, take(given, protocol.Generate), None)


async def complete(url: str, server_state: ServerState, connection: OpenAIConnection) -> None:
    async with open_call(server_state, connection, protocol.Generate) as call:
        body = call.fields
        parsed = _parse(url, call.given, body, call.engine.model.tokenizer)
        writer = _ReplyWriter(connection, call, parsed)
        keep = tokens_to_keep(body.truncate_prompt_tokens, parsed.params, call.engine.ready.shapes.context)
        encoding = parsed.encoding._replace(keep=keep, keep_start=body.truncation_side == "right")
        async with call.generate(parsed.prompts, parsed.params, encoding, writer.reserve) as stream:
            await writer.send(stream)


class _ReplyWriter:
    def __init__(self, connection: OpenAIConnection, call: Call[protocol.Generate], parsed: _ParsedBody) -> None:
        body = call.fields
        self._connection = connection
        self._engine = call.engine
        self._streamed = body.stream
        self._choices = parsed.choices
        self._prompt_only = parsed.prompt_only
        self._samples = parsed.params.n or 1
        self._options = protocol.parse(body.stream_options, protocol.StreamOptions, "stream_options.")
        self._memory = ReplyMemory(call.engine, body.stream)
        self._head: dict[str, Any] = {
            "id": f"{parsed.choices.prefix}-{connection.request_id}",
            "object": parsed.choices.objects[body.stream],
            "created": int(time.time()),
            **call.provenance(),
        }
        self._prompt_tokens = self._generated = self._cached = 0

    async def reserve(self, request: ProcessedRequest) -> None:
        length = len(request.spec.prompt)
        self._prompt_tokens += length
        self._choices.prompt_ids.append(request.spec.prompt)
        measure = partial(self._choices.repeated_bytes, len(self._choices.prompt_ids) - 1)
        inline = length <= INLINE_ENTRIES or not self._choices.echoes
        repeated = measure() if inline else await self._engine.run_in_thread(sizes.NAMED_TOKEN * length, measure)
        self._memory.reserve(request, repeated)

    async def send(self, stream: OutputStream) -> None:
        await (self._stream if self._streamed else self._send_whole)(self._read(stream))

    async def _read(self, stream: OutputStream) -> AsyncIterator[Chunk]:
        """Yields the stream's chunks, and counts their usage."""
        async for chunk in stream:
            check_not_aborted(chunk)
            self._head["weights_version"] = chunk.weights_version
            if self._prompt_only:
                chunk = Chunk(chunk.index, "", [], [], chunk.prompt_logprobs, FinishReason.LENGTH, usage=chunk.usage)
            self._generated += len(chunk.token_ids)
            if chunk.usage and chunk.index % self._samples == 0:
                self._cached += chunk.usage.cached_tokens
            yield chunk

    async def _stream(self, chunks: AsyncIterator[Chunk]) -> None:
        async for chunk in chunks:
            unsent = len(chunk.token_ids)
            for part in self._choices.events(chunk):
                unsent -= len(part.token_ids)
                event = self._envelope([await self._render(part)])
                if self._options.include_usage:
                    event["usage"] = self._usage(unsent) if self._options.continuous_usage_stats else None
                await self._connection.event(event)
        if self._options.include_usage:
            await self._connection.event(self._head | {"choices": [], "usage": self._usage()})
        await self._connection.end_events()

    async def _send_whole(self, chunks: AsyncIterator[Chunk]) -> None:
        samples = deque(await self._memory.collect(chunks))
        choices: list[msgspec.Raw] = []
        while samples:
            choices.append(await self._render(await self._memory.unpack(samples.popleft())))
            await asyncio.sleep(0)  # there may be thousands
        body = msgspec.json.encode(self._envelope(choices) | {"usage": self._usage()})
        del choices
        await self._connection.reply(body)

    async def _render(self, chunk: Chunk) -> msgspec.Raw:
        def render() -> msgspec.Raw:
            versions = token_versions(chunk.token_versions, self._head["weights_version"])
            return msgspec.Raw(msgspec.json.encode(self._choices.render(chunk) | versions))

        return await self._memory.render(self._choices.size(chunk), render)

    def _envelope(self, choices: list[msgspec.Raw]) -> dict[str, Any]:
        outer = self._choices.outer
        self._choices.outer = {}
        return self._head | {"choices": choices} | outer

    def _usage(self, unsent: int = 0) -> dict[str, Any]:
        generated = self._generated - unsent
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
