"""A conversation, with the tools that the model may call in it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from jaxserve.core import limits
from jaxserve.core.checks import at_most, check_json, check_text, read_object
from jaxserve.core.errors import InvalidArgument

type Message = Mapping[str, Any]

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


class Tool(NamedTuple):
    name: str
    parameters: Mapping[str, Any]
    strict: bool


@dataclass(frozen=True)
class Chat:
    """A prompt of chat messages, for when a plain list of them is not enough. All is in the form of OpenAI's API.

    Raises:
        InvalidArgument: A value has another form, or is past a stated limit.
    """

    messages: Sequence[Message]
    _: KW_ONLY
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        messages, tools = at_most("messages", self.messages, limits.INT32), at_most("tools", self.tools, limits.TOOLS)
        if not messages:
            raise InvalidArgument("the chat has no messages, so the prompt is empty")
        check_json("tools", tools, limits.GRAMMAR_BYTES)
        variables = read_object("chat_template_kwargs", self.chat_template_kwargs, limits.TEMPLATE_VARIABLE_BYTES)
        checked = {
            "messages": [_check_message(message, f"messages[{index}]") for index, message in enumerate(messages)],
            "tools": [_check_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)],
            "chat_template_kwargs": variables,
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if len({tool["function"]["name"] for tool in self.tools}) < len(tools):
            raise InvalidArgument("two of the tools have one name")
        if self.tool_choice not in ("auto", "none") and not self.forced:
            raise InvalidArgument(f"tool_choice {'names none of the' if self.tool_name else 'needs'} tools")

    @cached_property
    def tool_name(self) -> str:
        """That of the one tool to call, or nothing."""
        if self.tool_choice in ("auto", "none", "required"):
            return ""
        if isinstance(self.tool_choice, str):
            raise InvalidArgument("tool_choice must be auto, none or required, or an object that names a tool")
        return str(_function(self.tool_choice, "tool_choice")["name"])

    @cached_property
    def callable(self) -> list[Tool]:
        functions = [] if self.tool_choice == "none" else [tool["function"] for tool in self.tools]
        tools = [Tool(one["name"], one.get("parameters", {}), bool(one.get("strict"))) for one in functions]
        return [tool for tool in tools if self.tool_name in ("", tool.name)]

    @property
    def forced(self) -> list[Tool]:
        """The tools of which the answer must be calls."""
        return [] if self.tool_choice == "auto" else self.callable

    @property
    def checked(self) -> bool:
        """Whether a call's arguments may have to match its schema."""
        return bool(self.forced) or any(tool.strict for tool in self.callable)

    @property
    def several(self) -> bool:
        return self.parallel_tool_calls and not self.tool_name

    @cached_property
    def size(self) -> int:
        """About its characters."""
        return sum(len(str(value)) for entry in (*self.messages, *self.tools) for value in entry.values())


def _check_message(message: Any, where: str) -> dict[str, Any]:
    """Each call's arguments become text, which is parsed only once the whole prompt is known not to be too long."""
    if not isinstance(message, Mapping):
        raise InvalidArgument(f"{where} must be an object with a role and a content")
    calls = at_most(f"{where}.tool_calls", message.get("tool_calls"), limits.TOOLS)
    content = "" if calls and message.get("content") is None else message.get("content")
    texts = {"role": message.get("role"), "content": content}
    texts |= {key: message[key] for key in ("name", "tool_call_id") if message.get(key)}
    if thought := message.get("reasoning") or message.get("reasoning_content"):
        texts["reasoning_content"] = thought
    checked: dict[str, Any] = {key: check_text(f"a message's {key}", text) for key, text in texts.items()}
    if calls:
        checked["tool_calls"] = [_check_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return checked


def _function(entry: Any, where: str) -> dict[str, Any]:
    function = entry.get("function") if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or entry.get("type") not in ("function", None):
        raise InvalidArgument(f'{where} must have the form {{"type": "function", "function": {{"name": ...}}}}')
    if not TOOL_NAME.fullmatch(check_text(f"the name in {where}", function.get("name"))):
        raise InvalidArgument(f"the name in {where} must have 1 to 128 letters, digits or any of _ . : / -")
    return {key: value for key, value in function.items() if value is not None}


def _check_tool(tool: Any, where: str) -> dict[str, Any]:
    function = _function(tool, where)
    check_text(f"the description in {where}", function.get("description", ""))
    if "parameters" in function:
        function["parameters"] = read_object(f"the parameters in {where}", function["parameters"], limits.GRAMMAR_BYTES)
    return {"type": "function", "function": function}


def _check_call(call: Any, where: str) -> dict[str, Any]:
    function = _function(call, where)
    name, given = f"the arguments in {where}", function.get("arguments") or "{}"
    arguments = check_text(name, given) if isinstance(given, str) else check_json(name, given, limits.GRAMMAR_BYTES)
    id = check_text(f"the id in {where}", call.get("id") or "")
    return {"id": id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
