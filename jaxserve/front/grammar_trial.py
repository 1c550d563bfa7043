"""A program that puts a request's grammar together, and compiles it once on trial.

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
# llguidance's dates include the year 0 and any 29 February, which clients cannot parse.
_YEAR, _FOURTH = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])", "(0[48]|[2468][048]|[13579][26])"
REAL_DAY = f"^({_YEAR}-(0[^2]|1|02-[01]|02-2[^9])|(..{_FOURTH}|{_FOURTH}00)-02-29)"


def assemble(root: str, parts: list[tuple[str, Any, str]]) -> str:
    """The root calls part i `@part{i}`."""
    grammars = [{"lark_grammar": root}]
    for number, (label, kind, text) in enumerate(parts):
        try:
            alone = _from_schema(text) if kind == "json_schema" else grammar_from(kind, text)
            failed, reasons = LLMatcher.validate_grammar_with_warnings(alone)
            if failed:
                raise ValueError(reasons[0])
        except ValueError as error:
            raise ValueError(f"{label} cannot be used: {error}") from None
        own = {"lark_grammar": alone} if kind == "grammar" else json.loads(alone)["grammars"][0]
        grammars.append(own | {"name": f"part{number}"})
    return json.dumps({"grammars": grammars})


def _with_real_days(schema: dict[str, Any]) -> dict[str, Any]:
    dated = schema.get("format") in ("date", "date-time") and "type" in schema
    return {"pattern": REAL_DAY} | schema if dated else schema


def _from_schema(text: str) -> str:
    schema = json.loads(text, object_hook=_with_real_days)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return LLMatcher.grammar_from_json_schema(schema, overrides=JSON)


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
