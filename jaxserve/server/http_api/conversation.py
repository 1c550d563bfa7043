"""Turns a request of the Responses or the Messages API into a chat, as the Chat Completions route would read it."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from jaxserve.core.chat import Chat
from jaxserve.core.params import SamplingParams
from jaxserve.engine_client.client import EngineClient
from jaxserve.processing import sizes
from jaxserve.server.http_api.fields import UnreadFields
from jaxserve.server.http_api.openai import protocol
from jaxserve.text.tokenizer import Encoding
from jaxserve.utils import limits

INLINE_VALUES = 1024  # a few milliseconds of work; a longer history is converted in a thread
PACKED_THOUGHT = "jaxserve:"
# These replies have one answer, and no place for what these sampling fields ask for.
UNANSWERABLE = {"n": (1,), "logprobs": (), "prompt_logprobs": ()}
SAMPLING_FIELDS = protocol.sampling_fields("SingleSampling", *UNANSWERABLE), protocol.Constraints


class ChatRequest(NamedTuple):
    chat: Chat
    encoding: Encoding
    params: SamplingParams


class History:
    """Gathers items or blocks into messages. All that the assistant says between two other turns is one message."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []

    def add_texts(self, role: str, texts: list[str]) -> None:
        if role == "assistant":
            self._assistant()["content"] += filter(None, texts)
        else:
            self._messages.append({"role": role, "content": texts})

    def add_thought(self, thought: str) -> None:
        if thought:
            self._assistant()["reasoning"].append(thought)

    def add_call(self, id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._assistant()["tool_calls"].append({"id": id, "function": {"name": name, "arguments": arguments}})

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": texts})

    def messages(self) -> list[dict[str, Any]]:
        return [message | {"reasoning": "\n".join(message.get("reasoning", ()))} for message in self._messages]

    def _assistant(self) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": [], "reasoning": [], "tool_calls": []})
        return self._messages[-1]


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> dict[str, Any]:
    return {"function": {"name": name, "description": description, "parameters": parameters, "strict": strict}}


def take_sampling(given: dict[str, Any], **own: Any) -> SamplingParams:
    """Removes the sampling fields from `given`. `own` has those that the protocol spells in another way."""
    UnreadFields(neutral=UNANSWERABLE).refuse({name: given.pop(name, None) for name in UNANSWERABLE})
    given |= {name: value for name, value in own.items() if value is not None}
    return protocol.take_sampling(given)


async def work_on_history[T](engine: EngineClient, history: object, work: Callable[[], T]) -> T:
    """Runs work whose time grows with a history, off the event loop if that has many turns or many blocks."""
    count = _count_values(history, INLINE_VALUES)
    return await engine.run_in_thread(sizes.JSON_CONTAINER * count, work) if count > INLINE_VALUES else work()


def _count_values(root: object, most: int) -> int:
    """Counts the entries of lists and dictionaries at every depth, but stops once it is past `most`."""
    count = 0
    unvisited = [root]
    while unvisited:
        if isinstance(value := unvisited.pop(), list | dict):
            count += len(value)
            if count > most:
                break
            unvisited += value.values() if isinstance(value, dict) else value
    return count


async def count_tokens(engine: EngineClient, tenant: str, request: ChatRequest) -> int:
    return len(await engine.tokenize(request.chat, tenant, request.encoding._replace(room=limits.TOKENIZED)))


def pack_thought(thought: str) -> str:
    """Returns the thought as the opaque text that a client sends back in its place. It is encoded, and not secret."""
    return PACKED_THOUGHT + b64encode(thought.encode()).decode()


def unpack_thought(packed: str | None) -> str:
    """Returns "" for another provider's text, which only that provider can read."""
    if packed and packed.startswith(PACKED_THOUGHT):
        with suppress(ValueError):
            return b64decode(packed.removeprefix(PACKED_THOUGHT)).decode()
    return ""
