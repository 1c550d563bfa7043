"""A conversation, with the tools that the model may call in it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from jaxserve.utils import limits
from jaxserve.utils.checks import at_most, check_json, check_text, read_object
from jaxserve.utils.errors import InvalidArgument

type Message = Mapping[str, Any]

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
# OpenAI's newer and older words for two roles, which templates lack.
ROLES = {"developer": "system", "function": "tool"}
# The types of a content's parts, each with the key of its text.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# These keys of a message ask for what we cannot do. Other unknown ones are ignored, as by OpenAI and vLLM.
REFUSED_KEYS = "audio", "images", "prefix", "partial"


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
        messages = at_most("messages", self.messages, limits.INT32)
        tools = at_most("tools", self.tools, limits.TOOLS)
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
        if isinstance(self.tool_choice, Mapping) and self.tool_choice.get("type") == "allowed_tools":
            self._keep_allowed_tools(self.tool_choice.get("allowed_tools"))
        if self.tool_choice not in ("auto", "none") and not self.forced:
            raise InvalidArgument(f"tool_choice {'names none of the' if self.tool_name else 'needs'} tools")

    def _keep_allowed_tools(self, allowed: Any) -> None:
        """Turns a choice among some of the tools into the same choice with only those on offer."""
        where = "tool_choice.allowed_tools"
        if not isinstance(allowed, Mapping) or allowed.get("mode") not in ("auto", "required"):
            raise InvalidArgument(f"{where} must have a mode of auto or required, and a list of tools")
        listed = at_most(f"{where}.tools", allowed.get("tools"), limits.TOOLS)
        names = {_function(tool, f"{where}.tools[{index}]")["name"] for index, tool in enumerate(listed)}
        kept = [tool for tool in self.tools if tool["function"]["name"] in names]
        if len(kept) < len(names):
            raise InvalidArgument(f"{where} names a tool that is not among the tools")
        object.__setattr__(self, "tools", kept)
        object.__setattr__(self, "tool_choice", allowed["mode"])

    @cached_property
    def tool_name(self) -> str:
        """The name of the one tool that must be called, or an empty string."""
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
        """The tools that the answer must consist of calls to."""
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
        """Roughly how many characters the chat has."""
        return sum(len(str(value)) for entry in (*self.messages, *self.tools) for value in entry.values())


def _check_message(message: Any, where: str) -> dict[str, Any]:
    """Returns the checked message. A call's arguments become text, which is parsed only once the prompt has fitted."""
    if not isinstance(message, Mapping):
        raise InvalidArgument(f"{where} must be an object with a role and a content")
    for key in REFUSED_KEYS:
        if message.get(key):
            raise InvalidArgument(f"the field {where}.{key} is not supported; leave it out")
    role = check_text(f"{where}.role", message.get("role"))
    role = ROLES.get(role, role)
    content = message.get("content")
    if content is None and role in ("assistant", "tool"):
        content = ""
    texts = _texts(content, f"{where}.content")
    if refusal := message.get("refusal"):
        texts = [*filter(None, texts), check_text(f"{where}.refusal", refusal)]
    checked: dict[str, Any] = {"role": role, "content": "\n".join(texts)}
    checked |= {key: check_text(f"{where}.{key}", message[key]) for key in ("name", "tool_call_id") if message.get(key)}
    if thought := message.get("reasoning") or message.get("reasoning_content"):
        checked["reasoning_content"] = check_text(f"{where}.reasoning", thought)
    given = at_most(f"{where}.tool_calls", message.get("tool_calls"), limits.TOOLS)
    calls = [_check_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(given)]
    if not calls and message.get("function_call"):  # OpenAI's older form
        calls = [_check_call({"function": message["function_call"]}, f"{where}.function_call")]
    return checked | {"tool_calls": calls} if calls else checked


def _texts(content: Any, where: str) -> list[str]:
    """Returns the text of each part of a content, which may be one string."""
    if not isinstance(content, list | tuple):
        return [check_text(where, content)]
    texts = []
    for part in content:
        if isinstance(part, Mapping):
            if not isinstance(kind := part.get("type"), str) or kind not in TEXT_PARTS:
                raise InvalidArgument(f'{where} may only have parts of the form {{"type": "text", "text": "..."}}')
            part = part.get(TEXT_PARTS[kind])
        texts.append(check_text(f"each text in {where}", part))
    return texts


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
    if isinstance(call, Mapping) and isinstance(custom := call.get("custom"), Mapping):  # which has one free text
        text = json.dumps({"input": check_text(f"the input in {where}", custom.get("input"))}, ensure_ascii=False)
        call = {"id": call.get("id"), "function": {"name": custom.get("name"), "arguments": text}}
    function = _function(call, where)
    name = f"the arguments in {where}"
    given = function.get("arguments") or "{}"
    arguments = check_text(name, given) if isinstance(given, str) else check_json(name, given, limits.GRAMMAR_BYTES)
    id = check_text(f"the id in {where}", call.get("id") or "")
    return {"id": id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
