"""Renders chunks as the `choices` of OpenAI's replies. A whole answer is its chunks joined, so both take one path."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from jaxserve.core.outputs import Chunk, FinishReason, Logprob, ToolCall
from jaxserve.core.params import Prompt, SamplingParams
from jaxserve.processing import sizes
from jaxserve.server.http_api.openai.protocol import Generate
from jaxserve.text.tokenizer import Tokenizer, TokenText

LEAST_LOGPROB = -9999.0  # OpenAI's figure for a token that cannot be drawn


class Choices:
    """Renders one reply. It needs each sample's chunks in order, and a prompt's sample 0 before its others."""

    prefix: str  # of the reply's id
    objects: tuple[str, str]  # of a whole reply, and of an event
    _calls_key = "tool_calls"  # where a message has its calls, which is then its finish_reason too

    def __init__(
        self, request: Generate, params: SamplingParams, tokenizer: Tokenizer | None, echoed: Sequence[Prompt] = ()
    ) -> None:
        self.prompt_ids: list[list[int]] = []  # once the prompts are tokenized
        self.outer: dict[str, Any] = {}  # what `render` has left for the object that holds the choices
        self._request = request
        self._params = params
        self._tokenizer = tokenizer
        self._echoed = echoed
        self._samples = params.n or 1
        self._begun: set[int] = set()
        self._calling: set[int] = set()
        self._prompt_logprobs: dict[int, list[Logprob]] = {}  # of each prompt; only its sample 0 brings them
        self._offsets: dict[int, int] = defaultdict(int)  # characters so far, by index

    def events(self, chunk: Chunk) -> list[Chunk]:
        """Returns the parts in which to stream the chunk."""
        return [chunk]

    def size(self, chunk: Chunk) -> int:
        """Returns about how many tokens and alternatives `render` will write out one by one."""
        prompt = len(self.prompt_ids[self._prompt_of(chunk)]) if chunk.index not in self._begun else 0
        scored = self._echoed or self._params.prompt_logprobs is not None
        scores = prompt * (1 + (self._params.prompt_logprobs or 0)) if scored else 0
        return scores + len(chunk.logprobs) * (1 + (self._params.logprobs or 0))

    @property
    def echoes(self) -> bool:
        """Says whether `repeated_bytes` may have to decode a prompt."""
        return bool(self._echoed)

    def repeated_bytes(self, prompt: int) -> int:
        """Returns how much each of a prompt's choices writes about the prompt."""
        raise NotImplementedError

    def render(self, chunk: Chunk) -> dict[str, Any]:
        prompt = self._prompt_of(chunk)
        if first := chunk.index not in self._begun:
            self._begun.add(chunk.index)
            self._prompt_logprobs.setdefault(prompt, chunk.prompt_logprobs)
        text = chunk.text
        stop: str | int | None = chunk.matched_stop
        if chunk.finish_reason == FinishReason.STOP:
            stop_ids = chunk.token_ids[-1:] if stop is None else []
            stop = next((id for id in stop_ids if id in (self._params.stop_token_ids or ())), stop)
            if self._request.include_stop_str_in_output:
                text += chunk.matched_stop or "".join(self._token_text(id).text for id in stop_ids if self._shows(id))
        if chunk.tool_calls:
            self._calling.add(chunk.index)
        called = chunk.finish_reason == FinishReason.STOP and chunk.index in self._calling
        choice = {"index": chunk.index, **self._content(chunk, text, first)}
        choice |= {"finish_reason": self._calls_key if called else chunk.finish_reason, "stop_reason": stop}
        if self._request.return_token_ids:
            choice["token_ids"] = chunk.token_ids
        elif not self._request.stream:
            choice["token_ids"] = None
        if first:
            self._add_prompt_fields(choice, prompt)
            if self._begun.issuperset(range(prompt * self._samples, (prompt + 1) * self._samples)):
                del self._prompt_logprobs[prompt]
        return choice

    def _add_prompt_fields(self, fields: dict[str, Any], prompt: int) -> None:
        """Adds the prompt's ids and logprobs. Unasked they are null, as in vLLM, or the SDK raises on reading them."""
        fields["prompt_token_ids"] = self.prompt_ids[prompt] if self._request.return_token_ids else None
        fields["prompt_logprobs"] = None
        if (count := self._params.prompt_logprobs) is not None:
            ranked = self._ranked(self._prompt_logprobs[prompt], count)
            fields["prompt_logprobs"] = msgspec.Raw(msgspec.json.encode(ranked))

    def _content(self, chunk: Chunk, text: str, first: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _prompt_of(self, chunk: Chunk) -> int:
        return chunk.index // self._samples

    def _token_text(self, id: int) -> TokenText:
        return self._tokenizer.token_text(id) if self._tokenizer else TokenText("", b"", False)

    def _shows(self, id: int) -> bool:
        return not (self._token_text(id).special and self._params.skip_special_tokens)

    def _name(self, id: int) -> str:
        as_id = self._request.return_tokens_as_token_ids or not self._tokenizer
        return f"token_id:{id}" if as_id else self._token_text(id).text

    def _ranked(self, entries: Sequence[Logprob], count: int) -> list[dict[int, Any] | None]:
        """Returns `prompt_logprobs` in vLLM's form. A token that is not among the alternatives has no rank."""

        def position(entry: Logprob) -> dict[int, Any]:
            ranked = [(None, entry), *enumerate(entry.top[:count], 1)]
            return {
                one.token_id: {"logprob": _logprob(one), "rank": rank, "decoded_token": self._name(one.token_id)}
                for rank, one in ranked
            }

        return [None if entry.logprob is None else position(entry) for entry in entries]


class ChatChoices(Choices):
    prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(
        self, request: Generate, params: SamplingParams, tokenizer: Tokenizer | None, echo: str, functions: bool
    ) -> None:
        """Each answer starts with `echo`. With `functions`, a call is given in OpenAI's older form."""
        super().__init__(request, params, tokenizer)
        self._echo = echo
        if functions:
            self._calls_key = "function_call"

    def repeated_bytes(self, prompt: int) -> int:
        return len(msgspec.json.encode(self._echo))

    def events(self, chunk: Chunk) -> list[Chunk]:
        """Sends the role alone, since OpenAI's SDK counts the logprobs of a choice's first event twice."""
        if chunk.index in self._begun:
            return [chunk]
        return [Chunk(chunk.index, prompt_logprobs=chunk.prompt_logprobs), replace(chunk, prompt_logprobs=[])]

    def _content(self, chunk: Chunk, text: str, first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"content": text}
        if first:
            message = {"role": "assistant", "content": self._echo + text}
        if not self._request.stream:
            message |= {"refusal": None, "reasoning": None, "reasoning_content": None}
        if chunk.reasoning and self._request.include_reasoning:  # clients differ in which name they read
            message |= {"reasoning": chunk.reasoning, "reasoning_content": chunk.reasoning}
        if chunk.tool_calls:
            calls = list(map(self._call, chunk.tool_calls))
            message["content"] = message["content"] or None
            message[self._calls_key] = calls if self._calls_key == "tool_calls" else calls[0]["function"]
        content: dict[str, Any] = {"delta" if self._request.stream else "message": message, "logprobs": None}
        if self._params.logprobs is not None:
            entries = [self._entry(one) | {"top_logprobs": list(map(self._entry, one.top))} for one in chunk.logprobs]
            content["logprobs"] = {"content": entries, "refusal": None}
        return content

    def _add_prompt_fields(self, fields: dict[str, Any], prompt: int) -> None:
        """A chat has one prompt, so vLLM gives its fields once, beside the choices."""
        if len(self._begun) == 1:
            super()._add_prompt_fields(self.outer, prompt)

    def _call(self, call: ToolCall) -> dict[str, Any]:
        entry: dict[str, Any] = {"index": call.index} if self._request.stream else {}
        if not call.name:
            return entry | {"function": {"arguments": call.arguments}}
        return entry | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _entry(self, entry: Logprob) -> dict[str, Any]:
        id = entry.token_id
        return {"token": self._name(id), "logprob": _logprob(entry), "bytes": list(self._token_text(id).data)}


class TextChoices(Choices):
    prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def repeated_bytes(self, prompt: int) -> int:
        token = sizes.WRITTEN_TOKEN if self._request.return_token_ids else 0
        if self._params.prompt_logprobs is not None:
            token += sizes.WRITTEN_LOGPROB * (1 + self._params.prompt_logprobs)
        if self._echoed and self._params.logprobs is not None:
            token += sizes.WRITTEN_LOGPROB * (1 + self._params.logprobs) // 2  # which is the shorter form
        echo = len(msgspec.json.encode(self._echo(prompt))) if self._echoed else 0
        return echo + token * len(self.prompt_ids[prompt])

    def _content(self, chunk: Chunk, text: str, first: bool) -> dict[str, Any]:
        content: dict[str, Any] = {"logprobs": None}
        echo = ""
        entries = []
        offsets = []
        if first and self._echoed:
            echo = self._echo(prompt := self._prompt_of(chunk))
            entries = self._prompt_logprobs[prompt]
            offsets = [min(offset, len(echo)) for offset in self._advance(chunk.index, entries, echo)]
            self._offsets[chunk.index] = len(echo)
        if self._params.logprobs is not None:
            entries = entries + chunk.logprobs
            content["logprobs"] = {
                "tokens": [self._name(entry.token_id) for entry in entries],
                "token_logprobs": list(map(_logprob, entries)),
                "top_logprobs": [None if entry.logprob is None else self._top(entry) for entry in entries],
                "text_offset": offsets + self._advance(chunk.index, chunk.logprobs),
            }
        return {"text": echo + text} | content

    def _echo(self, prompt: int) -> str:
        if isinstance(given := self._echoed[prompt], str) and not self._request.truncate_prompt_tokens:
            return given
        ids = self.prompt_ids[prompt]
        skip_special_tokens = isinstance(given, str) and self._params.skip_special_tokens  # which the caller never sent
        return self._tokenizer.decode(ids, skip_special_tokens) if self._tokenizer else ""

    def _advance(self, index: int, entries: Sequence[Logprob], echo: str = "") -> list[int]:
        """Returns where each token's text starts. A character that is split over tokens counts with its first byte."""
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            token = self._token_text(entry.token_id)
            if self._shows(entry.token_id) or echo.startswith(token.text, offsets[-1]):
                self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token.data)
            if echo and token.text.startswith(" ") and not echo.startswith(" ", offsets[-1]):
                self._offsets[index] -= 1  # SentencePiece puts a space before a text, which the echo does not have
        return offsets

    def _top(self, entry: Logprob) -> dict[str, float | None]:
        """Returns the alternatives and the token itself. Of two with one name, the likelier stays."""
        top: dict[str, float | None] = {}
        for one in *entry.top[: self._params.logprobs], entry:
            top.setdefault(self._name(one.token_id), _logprob(one))
        return top


def _logprob(entry: Logprob) -> float | None:
    return None if entry.logprob is None else max(entry.logprob, LEAST_LOGPROB)
