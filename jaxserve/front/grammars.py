"""The one grammar that holds all that a request demands of its output: a form for the answer, and forced calls."""

import json
import subprocess
import sys
from functools import lru_cache

from jaxserve.core import limits
from jaxserve.core.chat import Chat, Tool
from jaxserve.core.errors import Error, InvalidArgument, brief
from jaxserve.core.params import CONSTRAINTS, SamplingParams
from jaxserve.front import grammar_trial
from jaxserve.front.replies import ReplyForm

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def is_constrained(chat: object, params: SamplingParams) -> bool:
    return any(getattr(params, name) for name in CONSTRAINTS) or (isinstance(chat, Chat) and bool(chat.forced))


def make_grammar(params: SamplingParams, form: ReplyForm | None) -> str:
    """Slow the first time, and safe to call from any thread."""
    forced = form.chat.forced if form else []
    parts = [] if forced else [(name, name, text) for name in CONSTRAINTS if (text := getattr(params, name))]
    choices, rules = ["@part0"] * len(parts), []
    if form and (tools := forced or form.chat.callable):
        calls = [_call(form, tool, f"@part{number}") for number, tool in enumerate(tools, len(parts))]
        parts += [(f"the parameters of the tool {tool.name}", "json_schema", _schema(tool)) for tool in tools]
        rules += [f"call: {' | '.join(calls)}", f"calls: {_calls(form)}"]
        choices.append("calls")
    thought, more = _thought(form) if form else ("", [])
    root = "\n".join([f"start: {thought} ({' | '.join(choices)})", *rules, *more])
    return _tried(json.dumps({"root": root, "parts": parts}))


def _schema(tool: Tool) -> str:
    return json.dumps({"type": "object", **(tool.parameters or NO_ARGUMENTS)})


def _spell(form: ReplyForm, marker: str) -> str:
    """llguidance keeps a marker that is a token of its own apart from the same text."""
    return f"<[{form.dialect.tokens[marker]}]>" if marker in form.dialect.tokens else json.dumps(marker)


def _call(form: ReplyForm, tool: Tool, arguments: str) -> str:
    calls = form.dialect.calls
    if calls.after_name:
        return f"{json.dumps(tool.name)} {_spell(form, calls.after_name)} {arguments}"
    opening = f'{{"name": {json.dumps(tool.name)}, "{calls.arguments_key}": '
    return f'{json.dumps(opening)} {arguments} "}}"'


def _calls(form: ReplyForm) -> str:
    calls = form.dialect.calls
    before, between, after = (" ".join(_spell(form, word) for word in words) for words in calls.written)
    return f"{before} call {f'({between} call)*' if form.chat.several else ''} {after}"


def _thought(form: ReplyForm) -> tuple[str, list[str]]:
    """A model may think freely first."""
    if not (form.dialect.think and form.thinks):
        return "", []
    opener, closer = form.dialect.think
    if closer in form.dialect.tokens:
        spelt_out = f"ANY {json.dumps(closer)} ANY"  # which the reader would take for the end
        rules = [f"thought: FREE? {_spell(form, closer)}", f"FREE: /(?s:.+)/ & ~({spelt_out})"]
    else:
        rules = [f"thought[lazy]: ANY {json.dumps(closer)}"]
    whole = 'thought "\\n"~0..2'
    return whole if form.thinks == "already" else f"({_spell(form, opener)} {whole})?", [*rules, "ANY: /(?s:.*)/"]


@lru_cache(64)
def _tried(request: str) -> str:
    command = [sys.executable, "-P", grammar_trial.__file__]
    try:
        trial = subprocess.run(command, input=request, capture_output=True, text=True, timeout=limits.GRAMMAR_SECONDS)
    except subprocess.TimeoutExpired:
        raise InvalidArgument(f"the grammar takes over {limits.GRAMMAR_SECONDS} s to compile; simplify it") from None
    except OSError as error:
        raise Error(f"the grammar cannot be compiled now: {brief(error)}", "UNAVAILABLE") from None
    if trial.returncode == grammar_trial.REFUSED:
        raise InvalidArgument(brief(json.loads(trial.stdout), 400))
    if trial.returncode:
        raise InvalidArgument("the grammar is too large or too deeply nested to compile; simplify it")
    return trial.stdout
