"""A conversation in OpenAI's form, as each family's chat template can take it."""

import json
from hashlib import sha256
from typing import Any

from jaxserve.core import limits
from jaxserve.core.chat import Chat
from jaxserve.core.checks import read_object
from jaxserve.core.errors import InvalidArgument
from jaxserve.front.dialect import BRACKETED_THOUGHT, Dialect

type Entry = dict[str, Any]


def for_template(chat: Chat, dialect: Dialect) -> tuple[list[Entry], list[Entry] | None]:
    """The template's `messages` and `tools`."""
    messages = [_message(dict(message), dialect) for message in chat.messages]
    functions = [{key: value for key, value in tool["function"].items() if key != "strict"} for tool in chat.tools]
    if not dialect.knows_tools:
        return _introduced(_as_text(messages), functions), None
    tools = [{"type": "function", "function": function} for function in functions]
    return _call_by_call(messages) if dialect.calls.one_a_turn else messages, tools or None


def _message(message: Entry, dialect: Dialect) -> Entry:
    def spelt(id: str) -> str:
        length = dialect.calls.id_length
        return sha256(id.encode()).hexdigest()[:length] if length and len(id) != length else id

    if calls := message.get("tool_calls"):
        message["tool_calls"] = [
            call | {"id": spelt(call["id"]), "function": _parsed(call["function"])} for call in calls
        ]
    if message["role"] == "tool":
        message["tool_call_id"] = spelt(message.get("tool_call_id", ""))
    if dialect.think == BRACKETED_THOUGHT and (thought := message.pop("reasoning_content", None)):
        message["content"] = thought.join(BRACKETED_THOUGHT) + message["content"]
    return message


def _parsed(function: Entry) -> Entry:
    """A model may write broken arguments, and a client then sends them back with an error for it to see."""
    try:
        return function | {"arguments": read_object("arguments", function["arguments"], limits.MESSAGE_BYTES)}
    except InvalidArgument:
        return function | {"arguments": {"invalid_json": function["arguments"]}}


def _call_by_call(messages: list[Entry]) -> list[Entry]:
    """A turn of several calls becomes a turn for each, just before its result."""
    turns: list[Entry] = []
    unanswered: list[Entry] = []
    for message in messages:
        if message["role"] == "tool" and unanswered:
            ids = [turn["tool_calls"][0]["id"] for turn in unanswered]
            turns += [unanswered.pop(ids.index(id) if (id := message["tool_call_id"]) in ids else 0), message]
            continue
        turns += unanswered
        unanswered = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
        turns += [] if unanswered else [message]
    return turns + unanswered


def _as_text(messages: list[Entry]) -> list[Entry]:
    """Calls are written out, and results join the user's turn, since some templates insist that turns alternate."""
    turns: list[Entry] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        text = "\n".join(filter(None, [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))
        turn = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}
        if message["role"] == "tool":
            turn = {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
        if turns and turns[-1]["role"] == turn["role"] == "user" and "tool" in (before["role"], message["role"]):
            turns[-1]["content"] += "\n" + turn["content"]
        else:
            turns.append(turn)
    return turns


def _introduced(messages: list[Entry], functions: list[Entry]) -> list[Entry]:
    if not functions:
        return messages
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'
    opening = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
    text = "\n\n".join([*opening, f"You have these tools:\n{listed}", f"To call one, write:\n{example}"])
    return [{"role": "system", "content": text}, *messages]
