"""How a model writes tool calls and thoughts, as its chat template shows."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxserve.core.chat import Chat

type Words = tuple[str, ...]


class CallFormat(NamedTuple):
    opener: str
    written: tuple[Words, Words, Words]  # before, between and after forced calls
    closer: str = ""
    bare: bool = False  # whether an answer that begins as JSON may be a call, with no opener
    arguments_key: str = "arguments"
    after_name: str = ""  # if the name stands outside the JSON


# Qwen3.5 has <function=NAME> and <parameter=KEY> tags between the same markers. It reads JSON there too, and a forced
# call is JSON, since a schema cannot be held over tags.
QWEN = CallFormat(
    "<tool_call>",
    (("<tool_call>", "\n"), ("\n", "</tool_call>", "\n", "<tool_call>", "\n"), ("\n", "</tool_call>")),
    closer="</tool_call>",
)
LLAMA = CallFormat("<|python_tag|>", ((), ("; ",), ()), bare=True, arguments_key="parameters")
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", (("[TOOL_CALLS]", "["), (", ",), ("]",)))
MISTRAL = CallFormat("[TOOL_CALLS]", (("[TOOL_CALLS]",), ("[TOOL_CALLS]",), ()), after_name="[ARGS]")
CALL_ID = "[CALL_ID]"

_SIGNS = {"<tool_call>": QWEN, "[ARGS]": MISTRAL, "[TOOL_CALLS]": MISTRAL_LIST, "ipython": LLAMA}
_THINKS = ("<think>", "</think>"), ("[THINK]", "[/THINK]")


class Dialect(NamedTuple):
    calls: CallFormat
    knows_tools: bool  # if not, `spell_out_tools` tells the model of them
    think: tuple[str, str] | None
    tokens: Mapping[str, int]  # the markers that are one token


def find_dialect(template: str, added_tokens: Mapping[str, int]) -> Dialect:
    own = next(
        (calls for sign, calls in _SIGNS.items() if sign in template and re.search(r"\btools\b", template)), None
    )
    calls, think = own or QWEN, next((pair for pair in _THINKS if pair[1] in template), None)
    markers = calls.opener, calls.closer, calls.after_name, CALL_ID, *(think or ())
    return Dialect(
        calls, own is not None, think, {word: added_tokens[word] for word in markers if word in added_tokens}
    )


def spell_out_tools(chat: Chat) -> list[dict[str, Any]]:
    """The conversation for a template that knows no tools: they, their calls and their results become plain text."""
    messages: list[dict[str, Any]] = []
    for message in chat.messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        text = "\n".join(filter(None, [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))
        if message["role"] == "tool":
            message, text = {"role": "user"}, f"<tool_response>\n{text}\n</tool_response>"
            if messages and messages[-1]["role"] == "user":  # some templates insist on turns
                text = f"{messages.pop()['content']}\n{text}"
        messages.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": text})
    if chat.tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
        example = '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'
        opening = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        text = "\n\n".join([*opening, f"You have these tools:\n{listed}", f"To call one, write:\n{example}"])
        messages.insert(0, {"role": "system", "content": text})
    return messages
