"""Fits a conversation in OpenAI's form to a chat template, so that all of its text reaches the prompt.

Each step takes linear time, and changes only what the template would refuse, leave out or misread.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from itertools import count, takewhile, zip_longest
from typing import Any

from jaxserve.core.chat import Chat
from jaxserve.text.markers import escape_markers
from jaxserve.text.template_restrictions import EFFORTS, JsonObject, Restrictions
from jaxserve.text.tool_formats import BRACKETED_THOUGHT, CallFormat, ToolFormat
from jaxserve.text.tool_parsers import harmony_reader as harmony
from jaxserve.utils import limits
from jaxserve.utils.checks import read_object
from jaxserve.utils.errors import InvalidArgument, brief

RESULT_TAGS = "<tool_response>", "</tool_response>"


def for_template(
    chat: Chat, tool_format: ToolFormat, restrictions: Restrictions, continued: bool, escaped: Collection[str] = ()
) -> tuple[list[JsonObject], list[JsonObject] | None]:
    """Returns the template's `messages` and `tools`. If `continued`, the model will go on with the last message.

    The `escaped` markers stay text wherever the chat spells them out.
    """
    history = tool_format.calls.history
    for index, message in enumerate(chat.messages):
        if restrictions.roles and message["role"] not in restrictions.roles:
            role = brief(message["role"], 40)
            raise InvalidArgument(f"messages[{index}] has the role {role!r}, which the model's chat template lacks")
    functions = [_function(tool["function"], restrictions) for tool in chat.tools]
    messages = _results_in_order([_message(dict(message), tool_format) for message in chat.messages])
    if escaped:
        functions = escape_markers(functions, escaped)
        messages = _with_markers_escaped(messages, escaped, tool_format, continued)
    if history.numbered_ids:
        _number_calls(messages)
    if restrictions.no_calls or history.calls_as_text:
        messages = _calls_as_text(messages, tool_format.calls)
    if restrictions.no_stray_results or (restrictions.no_calls and not history.calls_as_text):
        messages = _results_as_text(messages)
    if history.one_call_a_turn:
        messages = _call_by_call(messages)
    if tool_format.has_channels and restrictions.shows_thinking:
        _write_preambles(messages)
    if restrictions.no_tools and functions:
        messages, functions = _introduced(messages, functions, tool_format.calls), []
    messages = _fit_turns(messages, restrictions)
    for index, message in enumerate(messages):
        if restrictions.repeats_tools:
            message["index"] = index  # so that no two are equal
        if not (continued and index == len(messages) - 1):
            _guard_content(message, tool_format, restrictions)
        if "reasoning_content" in message:
            message[history.thought_key] = message["reasoning_content"]
    tools = [{"type": "function", "function": function} for function in functions]
    return messages, (json.loads(json.dumps(tools, sort_keys=True)) if history.sorted_tools else tools) or None


def template_variables(chat: Chat, tool_format: ToolFormat, restrictions: Restrictions) -> JsonObject:
    """A `reasoning_effort` that the model lacks becomes the nearest that it has, or the higher of two."""
    variables = dict(chat.chat_template_kwargs)
    asked = variables.get("reasoning_effort")
    efforts = tool_format.calls.history.efforts or restrictions.efforts
    thinking = [effort for effort in reversed(efforts) if effort != "none"]
    if asked in EFFORTS and asked not in efforts and thinking:
        variables["reasoning_effort"] = min(thinking, key=lambda one: abs(EFFORTS.index(one) - EFFORTS.index(asked)))
    if restrictions.thinking_switch and "enable_thinking" in variables:
        variables.setdefault("thinking", variables["enable_thinking"])
    return variables


def _function(function: JsonObject, restrictions: Restrictions) -> JsonObject:
    shown = {key: value for key, value in function.items() if key != "strict"}
    if restrictions.whole_tools:
        shown.setdefault("description", "")
        shown["parameters"] = {"type": "object", "properties": {}} | shown.get("parameters", {})
    if restrictions.text_defaults and isinstance(properties := shown.get("parameters", {}).get("properties"), dict):
        properties = {key: _with_text_default(schema) for key, schema in properties.items()}
        shown["parameters"] = shown["parameters"] | {"properties": properties}
    return shown


def _with_text_default(schema: Any) -> Any:
    lists_values = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if lists_values and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


def _with_markers_escaped(
    messages: list[JsonObject], markers: Collection[str], tool_format: ToolFormat, continued: bool
) -> list[JsonObject]:
    """Markers still count in a text that the model goes on with, and round a thought that opens an answer."""
    escaped = escape_markers(messages, markers)
    for message, own in zip(messages, escaped, strict=True):
        if message["role"] == "assistant" and tool_format.think and not tool_format.has_channels:
            opener, closer = tool_format.think
            thought, closed, answer = message["content"].partition(closer)
            if closed and thought.lstrip().startswith(opener):
                thought = escape_markers(thought.lstrip().removeprefix(opener), markers)
                own["content"] = opener + thought + closer + escape_markers(answer, markers)
    if continued and messages[-1]["role"] == "assistant":
        escaped[-1]["content"] = escape_markers(messages[-1]["content"], ())
    return list(escaped)


def _number_calls(messages: list[JsonObject]) -> None:
    """Kimi was trained on ids of this form alone, and after others it writes calls that cannot be read."""
    numbers = count()
    for message, results in _with_results(messages):
        unanswered: dict[str, list[str]] = {}  # the new ids for each old one, which a client may have repeated
        for call in message.get("tool_calls", ()):
            id = f"functions.{call['function']['name']}:{next(numbers)}"
            unanswered.setdefault(call["id"], []).append(id)
            call["id"] = id
        for result in results:
            if ids := unanswered.get(result["tool_call_id"]):
                result["tool_call_id"] = ids.pop(0)


def _message(message: JsonObject, tool_format: ToolFormat) -> JsonObject:
    history = tool_format.calls.history
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [
            call | {"id": history.call_id(call["id"]), "function": _parsed(call["function"])} for call in calls
        ]
    if message["role"] == "tool":
        message["tool_call_id"] = history.call_id(message.get("tool_call_id", ""))
    if tool_format.think == BRACKETED_THOUGHT and (thought := message.pop("reasoning_content", None)):
        message["content"] = thought.join(BRACKETED_THOUGHT) + message["content"]
    return message


def _parsed(function: JsonObject) -> JsonObject:
    """A model may write broken arguments, and a client then sends them back with an error for it to see."""
    try:
        return function | {"arguments": read_object("arguments", function["arguments"], limits.MESSAGE_BYTES)}
    except InvalidArgument:
        return function | {"arguments": {"invalid_json": function["arguments"]}}


def _guard_content(message: JsonObject, tool_format: ToolFormat, restrictions: Restrictions) -> None:
    content = message["content"]
    if restrictions.no_empty_turn and not content and message["role"] != "tool" and "tool_calls" not in message:
        message["content"] = " "
    if message["role"] == "assistant" and tool_format.think:
        opener, closer = tool_format.think
        if closer in content and not content.lstrip().startswith(opener):
            message.setdefault("reasoning_content", "")  # or Qwen's templates drop the text before it, as a thought
            if restrictions.cuts_at_thought_end:
                message["content"] = content.replace(closer, f"{closer[:-1]} {closer[-1]}")


def _with_results(messages: list[JsonObject]) -> Iterator[tuple[JsonObject, list[JsonObject]]]:
    """Yields each message with the tools' results that follow it."""
    head, results = messages[0], list[JsonObject]()
    for message in messages[1:]:
        if message["role"] == "tool":
            results.append(message)
        else:
            yield head, results
            head, results = message, []
    yield head, results


def _results_in_order(messages: list[JsonObject]) -> list[JsonObject]:
    """Sorts results by call. Most templates show no ids, so only the order tells which call a result answers."""
    turns: list[JsonObject] = []
    for message, results in _with_results(messages):
        order = {call["id"]: index for index, call in enumerate(message.get("tool_calls", ()))}
        turns += [message, *sorted(results, key=lambda result: order.get(result["tool_call_id"], limits.TOOLS))]
    return turns


def _call_by_call(messages: list[JsonObject]) -> list[JsonObject]:
    """Makes a turn of several calls into a turn for each, just before its result."""
    turns: list[JsonObject] = []
    for message, results in _with_results(messages):
        answered = {result["tool_call_id"] for result in results}
        calls = sorted(message.get("tool_calls", ()), key=lambda call: call["id"] not in answered)
        first = message | {"tool_calls": calls[:1]} if calls else message
        others = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:]]
        turns += [turn for pair in zip_longest([first, *others], results) for turn in pair if turn]
    return turns


def _write_preambles(messages: list[JsonObject]) -> None:
    """Puts the text before each call since the last answer in the commentary channel, where the model wrote it.

    gpt-oss's template has no field for it. As an answer, it would make the template drop the thoughts before it.
    """
    header = f"{harmony.END}{harmony.NEW_MESSAGE}{harmony.CHANNEL}commentary{harmony.MESSAGE}"
    turns = (message for message in reversed(messages) if message["role"] == "assistant")
    for turn in takewhile(lambda turn: "tool_calls" in turn, turns):
        if turn["content"]:
            turn["reasoning_content"] = turn.get("reasoning_content", "") + header + turn["content"]
            turn["content"] = ""


def _calls_as_text(messages: list[JsonObject], format: CallFormat) -> list[JsonObject]:
    turns = []
    number = 0
    for message in messages:
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [(one["name"], json.dumps(one["arguments"], ensure_ascii=False)) for one in functions]
        text = _join([message["content"], format.write(calls, number)], "" if format.history.calls_as_text else "\n")
        turns.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": text})
        number += len(calls)
    return turns


def _results_as_text(messages: list[JsonObject]) -> list[JsonObject]:
    """Joins the results that follow no call to the user's turn."""
    runs: list[list[JsonObject]] = []
    after_call = after_result = False
    for message in messages:
        is_result = message["role"] == "tool" and not after_call
        after_call = "tool_calls" in message or (after_call and message["role"] == "tool")
        turn = {"role": "user", "content": f"\n{message['content']}\n".join(RESULT_TAGS)} if is_result else message
        if runs and runs[-1][0]["role"] == turn["role"] == "user" and (is_result or after_result):
            runs[-1].append(turn)
        else:
            runs.append([turn])
        after_result = is_result
    return [_merged(run, "\n") for run in runs]


def _introduced(messages: list[JsonObject], functions: list[JsonObject], format: CallFormat) -> list[JsonObject]:
    """Tells the model of the tools in the system prompt."""
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = format.write([("NAME", "{...}")])
    text = f"You have these tools:\n{listed}\n\nTo call one, write:\n{example}"
    opening = messages[:1] if messages[0]["role"] == "system" else []
    return [_merged([*opening, {"role": "system", "content": text}]), *messages[len(opening) :]]


def _fit_turns(messages: list[JsonObject], restrictions: Restrictions) -> list[JsonObject]:
    """Gives the roles an order that the template takes."""
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    turns = messages[len(system) :]
    if system and (restrictions.one_system or restrictions.user_first):
        system = [_merged(system)]
    if restrictions.one_system:  # a later one stays in its place, and so keeps the cached prefix before it
        turns = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]
    if not turns:
        if not restrictions.needs_user:
            return system
        system, turns = [], [_merged(system) | {"role": "user"}]
    opens_wrongly = restrictions.user_first and turns[0]["role"] != "user"
    if opens_wrongly or (restrictions.needs_user and not any(map(_is_question, turns))):
        turns = [_empty("user"), *turns]
    if restrictions.alternates:
        turns = _merge_repeats(turns)
    if restrictions.no_text_with_calls:
        turns = [part for turn in turns for part in _text_apart(turn)]
    if restrictions.calls_are_no_turn:
        turns = _fill_missing_turns(turns)
    users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    loses_system = restrictions.no_system or (restrictions.system_if_user_last and turns[-1]["role"] != "user")
    if system and users and loses_system:
        index = users[0 if restrictions.no_system else -1]
        turns[index] = turns[index] | {"content": _merged([*system, turns[index]])["content"]}
        return turns
    return system + turns


def _is_question(turn: JsonObject) -> bool:
    """Qwen's templates take a user's turn that is all in these tags for a tool's result."""
    if turn["role"] != "user":
        return False
    text = turn["content"].strip()
    return not (text.startswith(RESULT_TAGS[0]) and text.endswith(RESULT_TAGS[1]))


def _merge_repeats(turns: list[JsonObject]) -> list[JsonObject]:
    runs: list[list[JsonObject]] = []
    for turn in turns:
        if runs and turn["role"] == runs[-1][-1]["role"] != "tool" and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return list(map(_merged, runs))


def _text_apart(turn: JsonObject) -> list[JsonObject]:
    if "tool_calls" not in turn or not turn["content"].strip():
        return [turn]
    return [{"role": turn["role"], "content": turn["content"]}, turn | {"content": ""}]


def _fill_missing_turns(turns: list[JsonObject]) -> list[JsonObject]:
    """Puts an empty turn between two of one role that have only calls and results between them."""
    filled: list[JsonObject] = []
    last_role = None
    for turn in turns:
        if turn["role"] != "tool" and "tool_calls" not in turn:
            if turn["role"] == last_role:
                filled.append(_empty("assistant" if last_role == "user" else "user"))
            last_role = turn["role"]
        filled.append(turn)
    return filled


def _merged(run: list[JsonObject], separator: str = "\n\n") -> JsonObject:
    """Returns one turn with the texts of all. Only the last may have calls."""
    merged = run[0] | run[-1] | {"content": _join((turn["content"] for turn in run), separator)}
    if thought := _join((turn.get("reasoning_content", "") for turn in run), separator):
        merged["reasoning_content"] = thought
    return merged


def _join(texts: Iterable[str], separator: str) -> str:
    return separator.join(filter(None, texts))


def _empty(role: str) -> JsonObject:
    return {"role": role, "content": ""}
