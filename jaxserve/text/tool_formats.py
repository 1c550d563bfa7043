"""How a model writes tool calls and thoughts, as its chat template shows or as the options say."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

type Words = tuple[str, ...]


class CallFormat(NamedTuple):
    opener: str
    written: tuple[Words, Words, Words]  # before, between and after forced calls
    closer: str = ""
    bare: bool = False  # whether a call may stand at the answer's start, with no opener
    pythonic: bool = False  # whether calls may be a list in Python's syntax
    arguments_key: str = "arguments"
    after_name: str = ""  # if the name stands outside the JSON
    one_a_turn: bool = False  # the template refuses a message of several calls
    id_length: int = 0  # and ids of any other length

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Returns the text of calls, each given as a name and the JSON of its arguments."""
        before, between, after = map("".join, self.written)
        texts = [
            name + self.after_name + arguments
            if self.after_name
            else f'{{"name": {json.dumps(name)}, "{self.arguments_key}": {arguments}}}'
            for name, arguments in calls
        ]
        return before + between.join(texts) + after if calls else ""


# Qwen3.5 has <function=NAME> and <parameter=KEY> tags between the same markers. It reads JSON there too, and a forced
# call is JSON, since a schema cannot be held over tags. The same goes for Python's syntax.
QWEN = CallFormat(
    "<tool_call>",
    (("<tool_call>", "\n"), ("\n", "</tool_call>", "\n", "<tool_call>", "\n"), ("\n", "</tool_call>")),
    closer="</tool_call>",
)
LLAMA = CallFormat("<|python_tag|>", ((), ("; ",), ()), bare=True, arguments_key="parameters", one_a_turn=True)
PYTHONIC = CallFormat("<|python_start|>", (("[",), (", ",), ("]",)), closer="<|python_end|>", bare=True, pythonic=True)
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", (("[TOOL_CALLS]", "["), (", ",), ("]",)), id_length=9)
MISTRAL = CallFormat("[TOOL_CALLS]", (("[TOOL_CALLS]",), ("[TOOL_CALLS]",), ()), after_name="[ARGS]", id_length=9)
CALL_ID = "[CALL_ID]"
TAGGED_THOUGHT = "<think>", "</think>"
BRACKETED_THOUGHT = "[THINK]", "[/THINK]"

# The names are vLLM's.
TOOL_CALL_PARSERS = {
    "hermes": QWEN,
    "qwen3_coder": QWEN,
    "qwen3_xml": QWEN,
    "llama3_json": LLAMA,
    "llama4_json": LLAMA,
    "pythonic": PYTHONIC,
    "llama4_pythonic": PYTHONIC,
    "mistral": MISTRAL_LIST,
}
REASONING_PARSERS = {"qwen3": TAGGED_THOUGHT, "deepseek_r1": TAGGED_THOUGHT, "mistral": BRACKETED_THOUGHT}

_SIGNS = {"<tool_call>": QWEN, "[ARGS]": MISTRAL, "[TOOL_CALLS]": MISTRAL_LIST, "ipython": LLAMA}


class ToolFormat(NamedTuple):
    calls: CallFormat
    knows_tools: bool  # if not, `history.py` tells the model of them
    think: tuple[str, str] | None
    tokens: Mapping[str, int]  # the markers that are one token


def find_tool_format(
    template: str, added_tokens: Mapping[str, int], tool_call_parser: str = "auto", reasoning_parser: str = "auto"
) -> ToolFormat:
    """A parser that is named overrides what the template suggests."""
    has_tools = bool(re.search(r"\btools\b", template))
    suggested = next((calls for sign, calls in _SIGNS.items() if sign in template and has_tools), None)
    named = TOOL_CALL_PARSERS.get(tool_call_parser)
    if named is MISTRAL_LIST and MISTRAL.after_name in template:  # one name stands for both of Mistral's formats
        named = MISTRAL
    calls = named or suggested or QWEN
    if suggested:  # what the template demands of a history holds whoever reads the replies
        calls = calls._replace(one_a_turn=suggested.one_a_turn, id_length=suggested.id_length)
    think = REASONING_PARSERS.get(reasoning_parser) or next(
        (pair for pair in (TAGGED_THOUGHT, BRACKETED_THOUGHT) if pair[1] in template), None
    )
    markers = calls.opener, calls.closer, calls.after_name, CALL_ID, *(think or ())
    tokens = {word: added_tokens[word] for word in markers if word in added_tokens}
    return ToolFormat(calls, has_tools and bool(named or suggested), think, tokens)
