"""A program that puts a request's grammar together, and compiles it once to check it.

It is a process of its own because a grammar can overflow llguidance's stack, and a thread cannot be stopped. It reads
the arguments of `assemble` as JSON, and prints llguidance's form, or exits with `REFUSED` and the reason. Its own
arguments are the seconds after which SIGPROF ends it, and the id of the process that it must not outlive.
"""

import ctypes
import json
import os
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, grammar_from

REFUSED = 3
SET_PARENT_DEATH_SIGNAL = 1
STACK_BYTES = 2**20  # an eighth of the engine's, so that what fits here is safe there
MEMORY_BYTES = 2**31
# A model that may write any amount of space tends never to stop.
JSON: Any = {"whitespace_flexible": False, "whitespace_pattern": None, "item_separator": ", ?", "key_separator": ": ?"}
JSON |= {"lenient": False, "coerce_one_of": False}  # either would let an output break its schema
# What llguidance says, which may advise an option of its own, and what a client can do about it.
REASONS = {
    "coerce_one_of": 'a value may match several choices of a "oneOf"; use "anyOf", or give each choice a tag',
    "Unable to determine if regex is empty": "a string's format, pattern and length are too much at once; drop one",
    "initial_lexer_fuel": "its regexes are too large; simplify them",
    "max_grammar_size": "it is too large; simplify it",
}


def assemble(root: str, parts: list[tuple[str, Any, str]], tokens: dict[str, int] | None = None) -> str:
    """Returns one grammar in llguidance's form. The root is in Lark, and refers to part i as `@part{i}`.

    A part is a label, a kind and a text. The kind is a constraint's name, or for a tool's schema a call format's
    `syntax`, whose markers may be among the `tokens`.
    """
    grammars = [{"lark_grammar": root}]
    for number, (label, kind, text) in enumerate(parts):
        try:
            alone = grammar_from(kind, text) if kind in ("regex", "grammar") else _from_schema(text)
            failed, reasons = LLMatcher.validate_grammar_with_warnings(alone)
            if failed:
                raise ValueError(reasons[0])
        except ValueError as error:
            reason = next((ours for theirs, ours in REASONS.items() if theirs in str(error)), error)
            raise ValueError(f"{label} cannot be used: {reason}") from None
        own = {"lark_grammar": alone} if kind == "grammar" else json.loads(alone)["grammars"][0]
        if kind not in ("regex", "grammar", "json_schema"):
            own = _in_syntax(kind, text, tokens or {}) or own
        grammars.append(own | {"name": f"part{number}"})
    return json.dumps({"grammars": grammars})


def _from_schema(text: str) -> str:
    from jaxserve.text.schemas.rewriter import enforceable  # a regex need not wait for the package to load

    schema = json.loads(text)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return LLMatcher.grammar_from_json_schema(enforceable(schema), overrides=JSON)


def _in_syntax(syntax: str, text: str, tokens: dict[str, int]) -> dict[str, str] | None:
    """Returns the grammar of a valid schema in a format's own syntax, or None if only JSON can enforce it."""
    from jaxserve.text.schemas.argument_grammars import SYNTAXES, NoSpelling
    from jaxserve.text.schemas.rewriter import enforceable

    try:
        lark = SYNTAXES[syntax](enforceable(json.loads(text)), tokens, JSON).lark()
    except (NoSpelling, RecursionError):
        return None
    failed, _ = LLMatcher.validate_grammar_with_warnings(lark)
    return None if failed else {"lark_grammar": lark}


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != int(sys.argv[2]):  # it died before that
        return
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))  # processor time: a busy machine blames no grammar
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    try:
        print(ThreadPoolExecutor(1).submit(assemble, **json.load(sys.stdin)).result())
    except ValueError as error:
        print(json.dumps(str(error)))
        sys.exit(REFUSED)


if __name__ == "__main__":
    main()
