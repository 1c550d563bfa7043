"""The formats in which models write tool calls and thoughts, and the choice among them."""

import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from string import Template
from typing import Literal, NamedTuple

from jaxserve.text.markers import markers_in
from jaxserve.text.tool_parsers import harmony_reader as harmony
from jaxserve.text.tool_parsers.call_reader import CallReader, Markers
from jaxserve.text.tool_parsers.gemma_reader import GemmaReader
from jaxserve.text.tool_parsers.glm_reader import GlmReader
from jaxserve.text.tool_parsers.named_readers import DeepSeekReader, KimiReader, MistralReader, PythonicReader
from jaxserve.utils.errors import InvalidArgument

type Words = tuple[str, ...]


class HistoryRules(NamedTuple):
    """What a format's chat templates, and its models, demand of a conversation."""

    one_call_a_turn: bool = False
    id_length: int = 0  # the only length of id that they take, if there is one
    numbered_ids: bool = False  # an id is `functions.NAME:N`, where N counts the conversation's calls
    calls_as_text: bool = False  # the templates show results, but fail on calls or garble them
    sorted_tools: bool = False  # the keys of the tools' schemas are in alphabetical order
    thought_key: str = "reasoning_content"
    efforts: Words = ()  # all the values of `reasoning_effort` that the models know, if the templates take any
    escapes_markers: bool = False  # a marker that a message spells out is tokenized as text

    def call_id(self, id: str) -> str:
        """Returns an id that the template takes, and always the same one for this id."""
        return sha256(id.encode()).hexdigest()[: self.id_length] if self.id_length not in (0, len(id)) else id


class CallFormat(NamedTuple):
    """All that jaxserve knows of one way to write tool calls."""

    signs: Words  # the texts by which, together, a chat template shows that it uses this format
    markers: Markers
    written: tuple[str, str, str]  # what stands before, between and after forced calls
    call: str = '{"name": "$name", "arguments": $arguments}'  # one forced call, which may also have a $number
    parser: type[CallReader] = CallReader
    syntax: Literal["json_schema", "gemma", "glm"] = "json_schema"  # of a forced call's arguments
    history: HistoryRules = HistoryRules()
    ends: Words = ()  # the tokens that end a reply, which a model's configs may not all list

    def write(self, calls: Sequence[tuple[str, str]], first_number: int = 0) -> str:
        """Returns the text of calls, each given as a name and the JSON of its arguments."""
        before, between, after = self.written
        texts = [
            Template(self.call).substitute(name=name, arguments=arguments, number=number)
            for number, (name, arguments) in enumerate(calls, first_number)
        ]
        return before + between.join(texts) + after if calls else ""


# Qwen3.5 has <function=NAME> and <parameter=KEY> tags between the same markers. It reads JSON there too, so a forced
# call is JSON. The same goes for Python's syntax.
QWEN = CallFormat(
    signs=("<tool_call>",),
    markers=Markers("<tool_call>", "</tool_call>"),
    written=("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
)
LLAMA = CallFormat(
    signs=("ipython",),
    markers=Markers("<|python_tag|>", bare=True),
    written=("", "; ", ""),
    call='{"name": "$name", "parameters": $arguments}',
    history=HistoryRules(one_call_a_turn=True),
)
PYTHONIC = CallFormat(
    signs=(),
    markers=Markers("<|python_start|>", "<|python_end|>", bare=True),
    written=("[", ", ", "]"),
    parser=PythonicReader,
)
MISTRAL = CallFormat(
    signs=("[ARGS]",),
    markers=Markers("[TOOL_CALLS]", after_name="[ARGS]"),
    written=("[TOOL_CALLS]", "[TOOL_CALLS]", ""),
    call="$name[ARGS]$arguments",
    parser=MistralReader,
    history=HistoryRules(id_length=9),
)
MISTRAL_LIST = CallFormat(
    signs=("[TOOL_CALLS]",),
    markers=Markers("[TOOL_CALLS]"),
    written=("[TOOL_CALLS][", ", ", "]"),
    history=MISTRAL.history,
)
HARMONY = CallFormat(
    signs=(harmony.START, harmony.CHANNEL, harmony.MESSAGE),
    markers=Markers(harmony.CHANNEL, harmony.CALL, call_closers=harmony.ENDS),
    written=("", harmony.CALL + harmony.NEW_MESSAGE, ""),
    call=harmony.CALL_SPELLINGS[0],
    parser=harmony.HarmonyReader,
    history=HistoryRules(
        one_call_a_turn=True, thought_key="thinking", efforts=("low", "medium", "high"), escapes_markers=True
    ),
    ends=(harmony.CALL, harmony.RETURN),
)
GEMMA = CallFormat(
    signs=("<|tool_call>",),
    markers=Markers("<|tool_call>", "<tool_call|>"),
    written=("<|tool_call>", "<tool_call|><|tool_call>", "<tool_call|>"),
    call="call:$name$arguments",
    parser=GemmaReader,
    syntax="gemma",
    history=HistoryRules(escapes_markers=True),
    ends=("<turn|>", "<|tool_response>"),
)
GLM_47 = CallFormat(
    signs=("<tool_call>", "<arg_key>"),
    markers=QWEN.markers,
    written=("<tool_call>", "</tool_call><tool_call>", "</tool_call>"),
    call="$name$arguments",
    parser=GlmReader,
    syntax="glm",
    history=HistoryRules(escapes_markers=True),
    ends=("<|user|>", "<|observation|>"),
)
GLM_45 = GLM_47._replace(
    signs=("<tool_call>", "</arg_key>\n<arg_value>"),
    written=("<tool_call>", "</tool_call>\n<tool_call>", "</tool_call>"),
)
KIMI = CallFormat(
    signs=("<|tool_calls_section_begin|>",),
    markers=Markers(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        after_name="<|tool_call_argument_begin|>",
        call_opener="<|tool_call_begin|>",
        call_closers=("<|tool_call_end|>",),
    ),
    written=("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
    call="<|tool_call_begin|>functions.$name:$number<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    parser=KimiReader,
    history=HistoryRules(numbered_ids=True, sorted_tools=True, escapes_markers=True),
    ends=("<|im_end|>",),
)


def _deepseek(words: str) -> str:
    """DeepSeek's markers have full-width bars, and a low block for each space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALLS, _END_CALLS = _deepseek("tool calls begin"), _deepseek("tool calls end")
_CALL, _END_CALL = _deepseek("tool call begin"), _deepseek("tool call end")
_SEPARATOR = _deepseek("tool sep")
DEEPSEEK_V31 = CallFormat(
    signs=(_CALLS,),
    markers=Markers(_CALLS, _END_CALLS, _SEPARATOR, call_opener=_CALL, call_closers=(f"```{_END_CALL}", _END_CALL)),
    written=(_CALLS, "", _END_CALLS),
    call=f"{_CALL}$name{_SEPARATOR}$arguments{_END_CALL}",
    parser=DeepSeekReader,
    history=HistoryRules(calls_as_text=True, escapes_markers=True),
)
DEEPSEEK_V3 = DEEPSEEK_V31._replace(
    signs=(_CALLS, "```json"),
    written=(_CALLS, "\n", _END_CALLS),
    call=f"{_CALL}function{_SEPARATOR}$name\n```json\n$arguments\n```{_END_CALL}",
)
# A template may show these with no place for tools, as DeepSeek's do. They then count if the tokenizer has the opener.
_SHOWN_WITHOUT_TOOLS = HARMONY, DEEPSEEK_V3, DEEPSEEK_V31
# A template is searched for the formats in this order.
CALL_FORMATS = *_SHOWN_WITHOUT_TOOLS, KIMI, GEMMA, GLM_45, GLM_47, QWEN, MISTRAL, MISTRAL_LIST, LLAMA, PYTHONIC

# Each is the text that opens a thought, and the marker that closes it.
TAGGED_THOUGHT = "<think>", "</think>"
BRACKETED_THOUGHT = "[THINK]", "[/THINK]"
GEMMA_THOUGHT = "<|channel>thought", "<channel|>"
HARMONY_THOUGHT = f"{harmony.CHANNEL}analysis{harmony.MESSAGE}", harmony.END

# The flags' values, which are vLLM's. Of several formats, the template's is taken, or else the last.
TOOL_CALL_PARSERS: dict[str, Sequence[CallFormat]] = {
    **dict.fromkeys(["hermes", "qwen3_coder", "qwen3_xml"], (QWEN,)),
    **dict.fromkeys(["llama3_json", "llama4_json"], (LLAMA,)),
    **dict.fromkeys(["pythonic", "llama4_pythonic"], (PYTHONIC,)),
    "mistral": (MISTRAL, MISTRAL_LIST),
    "openai": (HARMONY,),
    "gemma4": (GEMMA,),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "kimi_k2": (KIMI,),
    "glm45": (GLM_45,),
    "glm47": (GLM_47,),
}
REASONING_PARSERS = {
    **dict.fromkeys(["qwen3", "deepseek_r1", "deepseek_v3", "kimi_k2", "glm45", "glm47"], TAGGED_THOUGHT),
    "mistral": BRACKETED_THOUGHT,
    "gemma4": GEMMA_THOUGHT,
    "openai_gptoss": HARMONY_THOUGHT,
}


class ToolFormat(NamedTuple):
    """How one model writes its calls and its thoughts."""

    calls: CallFormat
    knows_tools: bool  # if not, `chat_template.py` tells the model of them
    think: tuple[str, str] | None
    tokens: Mapping[str, int]  # the markers that are one token
    end_ids: tuple[int, ...] = ()

    @property
    def has_channels(self) -> bool:
        """Whether a reply is a series of Harmony's messages."""
        return self.think == HARMONY_THOUGHT


def find_tool_format(
    template: str, added_tokens: Mapping[str, int], tool_call_parser: str = "auto", reasoning_parser: str = "auto"
) -> ToolFormat:
    """Returns the formats that the flags name, or else those that the template shows. Calls default to Qwen's."""
    has_tools = bool(re.search(r"\btools\b", template))
    known = [format for format in _SHOWN_WITHOUT_TOOLS if format.markers.opener in added_tokens]
    suggested = _shown_by(template, CALL_FORMATS if has_tools else known)
    think = REASONING_PARSERS.get(reasoning_parser)
    named = TOOL_CALL_PARSERS.get(tool_call_parser, (HARMONY,) if think == HARMONY_THOUGHT else None)
    calls = (_shown_by(template, named) or named[-1]) if named else (suggested or QWEN)
    if think and (think == HARMONY_THOUGHT) != (calls is HARMONY):
        raise InvalidArgument(
            "Harmony has both thoughts and calls, so --tool-call-parser openai and --reasoning-parser openai_gptoss "
            "go only with each other"
        )
    shown = (pair for pair in (TAGGED_THOUGHT, BRACKETED_THOUGHT, GEMMA_THOUGHT) if pair[1] in template)
    think = think or (HARMONY_THOUGHT if calls is HARMONY else next(shown, None))
    if suggested:  # what the template demands of a history holds whoever reads the replies
        calls = calls._replace(history=suggested.history)
    opener, closer, *_, call_closers = calls.markers
    markers = markers_in(opener, closer, *call_closers, calls.call, *calls.parser.other_markers, *(think or ()))
    tokens = {word: added_tokens[word] for word in markers if word in added_tokens}
    end_ids = tuple(added_tokens[word] for word in calls.ends if word in added_tokens)
    return ToolFormat(calls, has_tools and bool(named or suggested), think, tokens, end_ids)


def _shown_by(template: str, formats: Sequence[CallFormat]) -> CallFormat | None:
    return next((one for one in formats if one.signs and all(sign in template for sign in one.signs)), None)
