"""Builds the one grammar that holds all that a request demands of its output: its answer's form and its calls."""

import json

from jaxserve.core.chat import Tool
from jaxserve.core.params import ANY_OBJECT, CONSTRAINTS, SamplingParams
from jaxserve.text.reply_parser import ReplyForm

# With none of these keywords and no properties, a tool takes no arguments.
_ALLOW_KEYS = {"additionalProperties", "patternProperties", "propertyNames", "minProperties", "required"}
_ALLOW_KEYS |= {"$ref", "allOf", "anyOf", "oneOf", "const", "enum"}


def describe_grammar(params: SamplingParams, form: ReplyForm | None) -> str:
    """Returns the JSON that `grammar_worker.py` reads, or an empty string if the output is free."""
    tools, forced = (form.chat.callable, bool(form.chat.forced)) if form else ([], False)
    parts = [] if forced else [(name, name, text) for name in CONSTRAINTS if (text := getattr(params, name))]
    if not (parts or (form and form.chat.checked)):
        return ""
    answers = ["@part0"] * len(parts)
    rules = ["ANY: /(?s:.*)/"]
    if form and tools:
        calls = [_call(form, tool, f"@part{number}") for number, tool in enumerate(tools, len(parts))]
        own, more = _calls(form, among_text=not (forced or parts))
        answers += own
        rules += [f"call: {' | '.join(calls)}", *more]
        parts += [(f"the parameters of the tool {tool.name}", "json_schema", _schema(tool, forced)) for tool in tools]
    thought, more = _thought(form) if form else ("", [])
    root = "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules, *more])
    return json.dumps({"root": root, "parts": parts})


def _schema(tool: Tool, forced: bool) -> str:
    if not (forced or tool.strict):
        return ANY_OBJECT
    schema = {"type": "object", **tool.parameters}
    if not (schema.get("properties") or any(schema.get(key, []) != [] for key in _ALLOW_KEYS)):
        schema["additionalProperties"] = False
    return json.dumps(schema)


def _spell(form: ReplyForm, *words: str) -> str:
    """llguidance keeps a marker that is a token of its own apart from the same text."""
    tokens = form.tool_format.tokens
    return " ".join(f"<[{tokens[word]}]>" if word in tokens else json.dumps(word) for word in words)


def _up_to(form: ReplyForm, name: str, marker: str) -> list[str]:
    """Returns a rule for any text and then the marker, and under its name in capitals, one for text without it."""
    text = f"{name.upper()}: /(?s:.+)/ & ~(ANY {json.dumps(marker)} ANY)"
    if marker in form.tool_format.tokens:
        return [f"{name}: {name.upper()}? {_spell(form, marker)}", text]
    return [f"{name}[lazy]: ANY {json.dumps(marker)}", text]


def _call(form: ReplyForm, tool: Tool, arguments: str) -> str:
    calls = form.tool_format.calls
    if calls.markers.after_name:
        return f"{json.dumps(tool.name)} {_spell(form, calls.markers.after_name)} {arguments}"
    opening = f'{{"name": {json.dumps(tool.name)}, "{calls.arguments_key}": '
    return f'{json.dumps(opening)} {arguments} "}}"'


def _calls(form: ReplyForm, *, among_text: bool) -> tuple[list[str], list[str]]:
    """Returns the answers that are allowed, and the rules that they use."""
    calls, opener = form.tool_format.calls, form.tool_format.calls.markers.opener
    before, between, after = calls.written
    rest = f"call {f'({_spell(form, *between)} call)*' if form.chat.several else ''} {_spell(form, *after)}"
    if not among_text:
        return [f"{_spell(form, *before)} {rest}"], []
    if calls.markers.bare:
        starts = r"{\[" if calls.parser.pythonic else "{"
        text = rf"PROSE: /\s*[^\s{starts}](?s:.*)/ & ~(ANY {json.dumps(opener)} ANY)"
        return ["PROSE", f"({_spell(form, opener)})? {_spell(form, *before)} {rest}"], [text]
    return ["LEAD", f"lead {_spell(form, *before[1:])} {rest}"], _up_to(form, "lead", opener)


def _thought(form: ReplyForm) -> tuple[str, list[str]]:
    """Returns the start and the rules that let a model think freely before it answers."""
    if not (form.tool_format.think and form.thinks):
        return "", []
    opener, closer = form.tool_format.think
    whole = 'thought "\\n"~0..2'
    start = whole if form.thinks == "already" else f"({_spell(form, opener)} {whole})?"
    return start, _up_to(form, "thought", closer)
