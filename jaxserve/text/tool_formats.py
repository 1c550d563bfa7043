"""The formats in which models write tool calls and thoughts, and the choice among them."""

import json
import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import NamedTuple

from jaxserve.text.tool_parsers.call_reader import CALL_ID, CallReader, Markers, MistralReader, PythonicReader

type Words = tuple[str, ...]


class HistoryRules(NamedTuple):
    """What a format's chat templates demand of the calls in a conversation."""

    one_call_a_turn: bool = False
    id_length: int = 0  # the only length of id that they take, if there is one

    def call_id(self, id: str) -> str:
        """Returns an id that the template takes, and always the same one for this id."""
        return sha256(id.encode()).hexdigest()[: self.id_length] if self.id_length not in (0, len(id)) else id


class CallFormat(NamedTuple):
    """All that jaxserve knows of one way to write tool calls."""

    sign: str  # the text by which a chat template shows that it uses this format, if any does
    markers: Markers
    written: tuple[Words, Words, Words]  # what stands before, between and after forced calls
    parser: type[CallReader] = CallReader
    arguments_key: str = "arguments"
    history: HistoryRules = HistoryRules()

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Returns the text of calls, each given as a name and the JSON of its arguments."""
        before, between, after = map("".join, self.written)
        texts = [
            name + self.markers.after_name + arguments
            if self.markers.after_name
            else f'{{"name": {json.dumps(name)}, "{self.arguments_key}": {arguments}}}'
            for name, arguments in calls
        ]
        return before + between.join(texts) + after if calls else ""


# Qwen3.5 has <function=NAME> and <parameter=KEY> tags between the same markers. It reads JSON there too, and a forced
# call is JSON, since a schema cannot be held over tags. The same goes for Python's syntax.
QWEN = CallFormat(
    sign="<tool_call>",
    markers=Markers("<tool_call>", "</tool_call>"),
    written=(("<tool_call>", "\n"), ("\n", "</tool_call>", "\n", "<tool_call>", "\n"), ("\n", "</tool_call>")),
)
LLAMA = CallFormat(
    sign="ipython",
    markers=Markers("<|python_tag|>", bare=True),
    written=((), ("; ",), ()),
    arguments_key="parameters",
    history=HistoryRules(one_call_a_turn=True),
)
PYTHONIC = CallFormat(
    sign="",
    markers=Markers("<|python_start|>", "<|python_end|>", bare=True),
    written=(("[",), (", ",), ("]",)),
    parser=PythonicReader,
)
MISTRAL = CallFormat(
    sign="[ARGS]",
    markers=Markers("[TOOL_CALLS]", after_name="[ARGS]"),
    written=(("[TOOL_CALLS]",), ("[TOOL_CALLS]",), ()),
    parser=MistralReader,
    history=HistoryRules(id_length=9),
)
MISTRAL_LIST = CallFormat(
    sign="[TOOL_CALLS]",
    markers=Markers("[TOOL_CALLS]"),
    written=(("[TOOL_CALLS]", "["), (", ",), ("]",)),
    history=MISTRAL.history,
)
CALL_FORMATS = QWEN, MISTRAL, MISTRAL_LIST, LLAMA, PYTHONIC  # in the order in which a template is searched for them
TAGGED_THOUGHT = "<think>", "</think>"
BRACKETED_THOUGHT = "[THINK]", "[/THINK]"

# The flags' values, which are vLLM's. Of several formats, the template's is taken, or else the last.
TOOL_CALL_PARSERS: dict[str, Sequence[CallFormat]] = {
    **dict.fromkeys(["hermes", "qwen3_coder", "qwen3_xml"], (QWEN,)),
    **dict.fromkeys(["llama3_json", "llama4_json"], (LLAMA,)),
    **dict.fromkeys(["pythonic", "llama4_pythonic"], (PYTHONIC,)),
    "mistral": (MISTRAL, MISTRAL_LIST),
}
REASONING_PARSERS = {"qwen3": TAGGED_THOUGHT, "deepseek_r1": TAGGED_THOUGHT, "mistral": BRACKETED_THOUGHT}


class ToolFormat(NamedTuple):
    """How one model writes its calls and its thoughts."""

    calls: CallFormat
    knows_tools: bool  # if not, `chat_template.py` tells the model of them
    think: tuple[str, str] | None
    tokens: Mapping[str, int]  # the markers that are one token


def find_tool_format(
    template: str, added_tokens: Mapping[str, int], tool_call_parser: str = "auto", reasoning_parser: str = "auto"
) -> ToolFormat:
    """Returns the formats that the flags name, or else those that the template shows. Calls default to Qwen's."""
    has_tools = bool(re.search(r"\btools\b", template))
    suggested = _shown_by(template, CALL_FORMATS) if has_tools else None
    named = TOOL_CALL_PARSERS.get(tool_call_parser)
    calls = (_shown_by(template, named) or named[-1]) if named else (suggested or QWEN)
    if suggested:  # what the template demands of a history holds whoever reads the replies
        calls = calls._replace(history=suggested.history)
    think = REASONING_PARSERS.get(reasoning_parser) or next(
        (pair for pair in (TAGGED_THOUGHT, BRACKETED_THOUGHT) if pair[1] in template), None
    )
    markers = calls.markers.opener, calls.markers.closer, calls.markers.after_name, CALL_ID, *(think or ())
    tokens = {word: added_tokens[word] for word in markers if word in added_tokens}
    return ToolFormat(calls, has_tools and bool(named or suggested), think, tokens)


def _shown_by(template: str, formats: Sequence[CallFormat]) -> CallFormat | None:
    return next((format for format in formats if format.sign and format.sign in template), None)
