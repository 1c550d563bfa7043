"""Builds the one grammar that holds all that a request demands of its output: its answer's form and its calls."""

import json
import re

from jaxserve.core.chat import Tool
from jaxserve.core.params import ANY_OBJECT, CONSTRAINTS, SamplingParams
from jaxserve.text.markers import spell, without
from jaxserve.text.reply_parser import ReplyForm
from jaxserve.text.tool_parsers import harmony_reader as harmony

# With none of these keywords and no properties, a tool takes no arguments.
_ALLOW_KEYS = {"additionalProperties", "patternProperties", "propertyNames", "minProperties", "required"}
_ALLOW_KEYS |= {"$ref", "allOf", "anyOf", "oneOf", "const", "enum"}
_LINE_ENDS = '"\\n"~0..2'  # after a thought


def describe_grammar(params: SamplingParams, form: ReplyForm | None) -> str:
    """Returns the JSON that `grammar_worker.py` reads, or an empty string if the output is free."""
    tools, forced = (form.chat.callable, bool(form.chat.forced)) if form else ([], False)
    parts = [] if forced else [(name, name, text) for name in CONSTRAINTS if (text := getattr(params, name))]
    if not (parts or (form and form.chat.checked)):
        return ""
    answers = ["@part0"] * len(parts)
    among_text = not (forced or parts)
    rules = []
    if form and tools:
        format = form.tool_format.calls
        patterns = harmony.CALL_SPELLINGS if form.tool_format.has_channels else [format.call]
        numbered = enumerate(tools, len(parts))
        calls = [_call(form, pattern, tool, f"@part{number}") for number, tool in numbered for pattern in patterns]
        rules.append(f"call: {' | '.join(calls)}")
        parts += [(f"the parameters of the tool {tool.name}", format.syntax, _schema(tool, forced)) for tool in tools]
    if form and form.tool_format.has_channels:
        rules += _in_channels(form, answers, may_call=bool(tools), among_text=among_text)
    else:
        calling, call_rules = _calls(form, among_text=among_text) if form and tools else ([], [])
        thought, thought_rules = _thought(form) if form else ("", [])
        rules += [f"start: {thought} ({' | '.join(answers + calling)})", *call_rules, *thought_rules]
    tokens = form.tool_format.tokens if form else {}
    return json.dumps({"root": "\n".join(rules), "parts": parts, "tokens": tokens})


def _schema(tool: Tool, forced: bool) -> str:
    if not (forced or tool.strict):
        return ANY_OBJECT
    schema = {"type": "object", **tool.parameters}
    if not (schema.get("properties") or any(schema.get(key, []) != [] for key in _ALLOW_KEYS)):
        schema["additionalProperties"] = False
    return json.dumps(schema)


def _spell(form: ReplyForm, text: str) -> str:
    return spell(text, form.tool_format.tokens)


def _up_to(form: ReplyForm, name: str, marker: str) -> list[str]:
    """Returns a rule for any text and then the marker, and under its name in capitals, one for text without it."""
    kept_out = harmony.ENDS if form.tool_format.has_channels else (marker,)
    text = f"{name.upper()}: /(?s:.+)/ {without(*kept_out)}"
    if marker in form.tool_format.tokens:
        return [f"{name}: {name.upper()}? {_spell(form, marker)}", text]
    return [f"{name}[lazy]: {name.upper()}? {json.dumps(marker)}", text]


def _call(form: ReplyForm, pattern: str, tool: Tool, arguments: str) -> str:
    """The `pattern` is a `CallFormat.call`."""
    places = {"$arguments": arguments, "$number": "/[0-9]{1,6}/"}
    pieces = re.split(r"(\$arguments|\$number)", pattern.replace("$name", tool.name))
    return " ".join(places.get(piece) or _spell(form, piece) for piece in pieces)


def _calls(form: ReplyForm, *, among_text: bool) -> tuple[list[str], list[str]]:
    """Returns the answers that are allowed, and the rules that they use."""
    calls, opener = form.tool_format.calls, form.tool_format.calls.markers.opener
    before, between, after = calls.written
    rest = f"call {f'({_spell(form, between)} call)*' if form.chat.several else ''} {_spell(form, after)}"
    if not among_text:
        return [f"{_spell(form, before)} {rest}"], []
    if calls.markers.bare:
        starts = r"{\[" if calls.parser.pythonic else "{"
        text = rf"PROSE: /\s*[^\s{starts}](?s:.*)/ {without(opener)}"
        return ["PROSE", f"({_spell(form, opener)})? {_spell(form, before)} {rest}"], [text]
    return ["LEAD", f"lead {_spell(form, before.removeprefix(opener))} {rest}"], _up_to(form, "lead", opener)


def _thought(form: ReplyForm) -> tuple[str, list[str]]:
    """Returns the start and the rules that let a model think freely before it answers."""
    if not (form.tool_format.think and form.thinks):
        return "", []
    if form.thinks == "done":
        return _LINE_ENDS, []
    opener, closer = form.tool_format.think
    whole = f"thought {_LINE_ENDS}"
    # GLM-4.5 begins its reply with a line end.
    start = whole if form.thinks == "already" else f'("\\n"? {_spell(form, opener)} {whole})?'
    return start, _up_to(form, "thought", closer)


def _in_channels(form: ReplyForm, answers: list[str], *, may_call: bool, among_text: bool) -> list[str]:
    """Returns the rules for Harmony's messages. One call ends a reply, and an answer goes in the final channel."""

    def header(channel: str) -> str:
        return _spell(form, f"{harmony.CHANNEL}{channel}{harmony.MESSAGE}")

    rules = _up_to(form, "body", harmony.END)
    if not form.thinks and not form.chat.forced:  # the prompt has begun the answer
        return [f"start: {' | '.join(answers) or 'BODY?'}", *rules]
    as_json = _spell(form, f"{harmony.CHANNEL}final {harmony.CONSTRAIN}json{harmony.MESSAGE}")
    last = [f"({header('final')} | {as_json}) {answer}" for answer in answers] + ["call"] * may_call
    earlier = [header("analysis")]
    if among_text:
        last.append(f"{header('final')} BODY?")
        earlier.append(header("commentary"))
    rest = f"body {_spell(form, harmony.NEW_MESSAGE)}"
    opened = "" if form.thinks == "perhaps" else rest
    return [f"start: {opened} (({' | '.join(earlier)}) {rest})* ({' | '.join(last)})", *rules]
