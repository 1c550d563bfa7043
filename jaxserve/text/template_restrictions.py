"""Finds what a chat template refuses or leaves out, by rendering small sample chats with it."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

type JsonObject = dict[str, Any]
# It takes `messages`, `tools` and the template's other variables.
type Render = Callable[[list[JsonObject], list[JsonObject] | None, JsonObject], str]

ROLES = frozenset({"system", "user", "assistant", "tool"})
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # a value of `reasoning_effort`
EFFORTS: tuple[str, ...] = get_args(Effort)
_ID = "abcdefghi"  # Mistral's templates want nine characters
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any"}}, "required": ["text"]}
_TOOL = {"name": "sample", "description": "SampleDescription", "parameters": _PARAMETERS}
_WITH_DEFAULT = _TOOL | {"parameters": {"type": "object", "properties": {"size": {"enum": [1], "default": 1}}}}


class Restrictions(NamedTuple):
    """What `chat_template.py` has to work round. The defaults are those of a template that takes any chat."""

    no_tools: bool = False  # it does not show the tools on offer
    no_calls: bool = False  # it does not show calls and their results
    no_stray_results: bool = False  # it shows a result only after a call
    text_defaults: bool = False  # the default of a parameter that lists its values must be a string
    whole_tools: bool = False  # a tool must have a description and parameters
    repeats_tools: bool = False  # it shows the tools beside each message that equals the user's last
    no_system: bool = False
    one_system: bool = False  # and only as the first message
    system_if_user_last: bool = False  # otherwise it leaves the system prompt out
    needs_user: bool = False
    user_first: bool = False
    alternates: bool = False  # no two turns in a row have one role
    calls_are_no_turn: bool = False  # user and assistant must alternate even across calls and their results
    no_text_with_calls: bool = False
    shows_thinking: bool = False  # it shows the `thinking` of a call that no answer has followed yet
    no_empty_turn: bool = False
    cuts_at_thought_end: bool = False  # it drops an answer's text before </think>, even if the thought is given apart
    thinking_switch: bool = False  # its name for `enable_thinking` is `thinking`
    efforts: tuple[str, ...] = EFFORTS  # all that it takes
    roles: frozenset[str] | None = None  # all that it can show, if it cannot show just any


def find_restrictions(render: Render, source: str, knows_tools: bool, with_tools: bool) -> Restrictions:
    """A template may treat a chat differently when tools are on offer, so `with_tools` says which case to try."""

    def text_of(messages: list[JsonObject], function: JsonObject | None, **variables: str) -> str:
        with suppress(Exception):  # a template is a program, and may raise anything
            return render(messages, [{"type": "function", "function": function}] if function else None, variables)
        return ""

    def shows(*chats: str) -> bool:
        """Returns whether every text of these chats, each a list of kinds of message, reaches the prompt."""
        for chat in chats:
            messages = [_sample(kind, index) for index, kind in enumerate(chat.split())]
            text = text_of(messages, tool)
            if not all(word in text for word in re.findall(r"Sample\d[a-z]+", str(messages))):
                return False
        return True

    def shows_text_before_call() -> bool:
        kinds = "user", "text_and_call", "tool", "assistant", "user"
        text = text_of([_sample(kind, index) for index, kind in enumerate(kinds)], tool)
        return 0 <= text.find("Sample1text") < text.find("Sample2text")

    user, assistant = _sample("user", 0), _sample("assistant", 1)
    no_tools = not knows_tools or (with_tools and "SampleDescription" not in text_of([user], _TOOL))
    tool = _TOOL if with_tools and not no_tools else None
    if not shows("user"):  # it may need a variable from the request, so the samples tell nothing
        return Restrictions(no_tools=not knows_tools, no_calls=not knows_tools)
    no_calls = no_tools or not shows("user call tool assistant user")
    return Restrictions(
        no_tools=no_tools,
        no_calls=no_calls,
        no_stray_results=not shows("user assistant tool assistant user"),
        text_defaults=bool(tool) and not text_of([user], _WITH_DEFAULT),
        whole_tools=bool(tool) and not text_of([user], {"name": "sample"}),
        repeats_tools=text_of([user, assistant, user], tool).count("SampleDescription") > 1,
        no_system=not shows("system user"),
        one_system=not shows("system system user", "user system user", "user assistant system user"),
        system_if_user_last=not shows("system user assistant"),
        needs_user=not shows("system", "assistant"),
        user_first=not shows("assistant user") or not (no_calls or shows("call tool assistant user")),
        alternates=not shows("user user", "user assistant assistant user"),
        calls_are_no_turn=not (no_calls or shows("user call tool user")),
        no_text_with_calls=not (no_calls or (shows("user text_and_call tool") and shows_text_before_call())),
        shows_thinking=not no_calls and shows("user thinking_and_call tool"),
        no_empty_turn=not text_of([user | {"content": ""}, assistant | {"content": ""}, user], tool),
        cuts_at_thought_end=not shows("user thought_end user"),
        thinking_switch=bool(re.search(r"(?<![\w.'\"])thinking is (not )?(defined|undefined|false)", source)),
        efforts=tuple(effort for effort in EFFORTS if text_of([user], tool, reasoning_effort=effort)),
        roles=None if shows("user other user") else ROLES.union(re.findall(r"""["']([\w-]+)["']""", source)),
    )


def _sample(kind: str, index: int) -> JsonObject:
    """Returns a message whose texts are found in no other."""
    text = f"Sample{index}text"
    if kind in ("call", "text_and_call"):
        function = {"name": "sample", "arguments": {"text": f"Sample{index}argument"}}
        calls = [{"id": _ID, "type": "function", "function": function}]
        return {"role": "assistant", "content": "" if kind == "call" else text, "tool_calls": calls}
    if kind == "thinking_and_call":
        return _sample("call", index) | {"thinking": text}
    if kind == "thought_end":
        return {"role": "assistant", "content": f"{text} </think> .", "reasoning_content": ""}
    return {"role": kind, "content": text} | ({"tool_call_id": _ID} if kind == "tool" else {})
