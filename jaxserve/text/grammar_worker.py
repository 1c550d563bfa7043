"""A program that puts a request's grammar together, and compiles it once to check it.

It is a process of its own because a grammar can overflow llguidance's stack, and a thread cannot be stopped. It reads
`{"root": Lark, "parts": [[label, kind, text]]}`, and prints llguidance's form, or exits with `REFUSED` and the reason.
Its arguments are the seconds after which SIGPROF ends it, and the id of the process that it must not outlive.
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


def assemble(root: str, parts: list[tuple[str, Any, str]]) -> str:
    """Returns one grammar in llguidance's form. The root refers to part i as `@part{i}`."""
    grammars = [{"lark_grammar": root}]
    for number, (label, kind, text) in enumerate(parts):
        try:
            alone = _from_schema(text) if kind == "json_schema" else grammar_from(kind, text)
            failed, reasons = LLMatcher.validate_grammar_with_warnings(alone)
            if failed:
                raise ValueError(reasons[0])
        except ValueError as error:
            reason = next((ours for theirs, ours in REASONS.items() if theirs in str(error)), error)
            raise ValueError(f"{label} cannot be used: {reason}") from None
        own = {"lark_grammar": alone} if kind == "grammar" else json.loads(alone)["grammars"][0]
        grammars.append(own | {"name": f"part{number}"})
    return json.dumps({"grammars": grammars})


def _from_schema(text: str) -> str:
    from jaxserve.text.schemas.rewriter import enforceable  # a regex need not wait for the package to load

    schema = json.loads(text)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return LLMatcher.grammar_from_json_schema(enforceable(schema), overrides=JSON)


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
