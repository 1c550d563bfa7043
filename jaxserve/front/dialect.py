"""How a model writes tool calls and thoughts, as its chat template shows."""

import re
from collections.abc import Mapping
from typing import NamedTuple

type Words = tuple[str, ...]


class CallFormat(NamedTuple):
    opener: str
    written: tuple[Words, Words, Words]  # before, between and after forced calls
    closer: str = ""
    bare: bool = False  # whether an answer that begins as JSON may be a call, with no opener
    arguments_key: str = "arguments"
    after_name: str = ""  # if the name stands outside the JSON
    one_a_turn: bool = False  # the template refuses a message of several calls
    id_length: int = 0  # and ids of any other length


# Qwen3.5 has <function=NAME> and <parameter=KEY> tags between the same markers. It reads JSON there too, and a forced
# call is JSON, since a schema cannot be held over tags.
QWEN = CallFormat(
    "<tool_call>",
    (("<tool_call>", "\n"), ("\n", "</tool_call>", "\n", "<tool_call>", "\n"), ("\n", "</tool_call>")),
    closer="</tool_call>",
)
LLAMA = CallFormat("<|python_tag|>", ((), ("; ",), ()), bare=True, arguments_key="parameters", one_a_turn=True)
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", (("[TOOL_CALLS]", "["), (", ",), ("]",)), id_length=9)
MISTRAL = CallFormat("[TOOL_CALLS]", (("[TOOL_CALLS]",), ("[TOOL_CALLS]",), ()), after_name="[ARGS]", id_length=9)
CALL_ID = "[CALL_ID]"
BRACKETED_THOUGHT = "[THINK]", "[/THINK]"

_SIGNS = {"<tool_call>": QWEN, "[ARGS]": MISTRAL, "[TOOL_CALLS]": MISTRAL_LIST, "ipython": LLAMA}
_THINKS = ("<think>", "</think>"), BRACKETED_THOUGHT


class Dialect(NamedTuple):
    calls: CallFormat
    knows_tools: bool  # if not, `history.py` tells the model of them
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
