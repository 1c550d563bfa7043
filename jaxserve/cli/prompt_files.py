"""Reads the prompts of `generate --input`. A whole file is checked before any model loads."""

import json
import logging
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from jaxserve.core.errors import InvalidArgument, brief
from jaxserve.core.files import open_lines, parse_number, plain_name
from jaxserve.core.params import CONSTRAINTS, Prompt, SamplingParams, check_prompt
from jaxserve.core.records import located, readers, text_lines

logger = logging.getLogger(__name__)

PROMPT_KEYS = "prompt", "messages", "tokens"
_SAMPLING = {entry.name: entry for entry in fields(SamplingParams)}


class Entry(NamedTuple):
    place: str
    prompt: Prompt
    params: SamplingParams
    extra: dict[str, Any]  # keys that mean nothing to us, such as an id


def read_prompts(name: str, defaults: SamplingParams) -> list[Entry]:
    missing = "no row has a column named prompt; add a header, or use a .txt file with one prompt a line"
    by_ending = readers(lambda cell: plain_name(cell) == "prompt", missing) | {".txt": text_lines}
    if (reader := by_ending.get(Path(name).suffix.lower())) is None:
        raise InvalidArgument(f"--input {name} must end in .txt, .jsonl or .csv")
    entries = []
    with open_lines(name) as lines, located(name):
        for number, pairs in reader(lines):
            with located(place := f"line {number}"):
                entries.append(_entry(place, pairs, defaults))
    if not entries:
        raise InvalidArgument(f"{name} has no prompts")
    if extra := sorted({key for entry in entries for key in entry.extra}):
        logger.info("These are not sampling fields, and are copied to the output as they are: %s", brief(extra))
    return entries


def _entry(place: str, pairs: list[tuple[str, Any]], defaults: SamplingParams) -> Entry:
    known = [(plain_name(key), value) for key, value in pairs if plain_name(key) in (*PROMPT_KEYS, *_SAMPLING)]
    if twice := [name for name, count in Counter(name for name, _ in known).items() if count > 1]:
        raise InvalidArgument(f"{twice[0]} is given twice; keep one")
    prompts = [value for name, value in known if name in PROMPT_KEYS and value is not None]
    if len(prompts) != 1:
        raise InvalidArgument(f"expected exactly one of {', '.join(PROMPT_KEYS)}, and found {len(prompts)}")
    check_prompt(prompts[0])
    sampling = {name: _value(name, value) for name, value in known if name in _SAMPLING and value not in (None, "")}
    extra = {key: value for key, value in pairs if plain_name(key) not in (*PROMPT_KEYS, *_SAMPLING)}
    return Entry(place, prompts[0], replace(defaults, **sampling), extra)


def _value(name: str, value: Any) -> Any:
    """A sampling value from JSON or from a cell, where everything is text."""
    allowed = _SAMPLING[name].metadata["range"]
    if name in CONSTRAINTS:
        return value
    try:
        if allowed:
            return parse_number(str(value), allowed.kind)
        if isinstance(value, str) and (name in ("stop_token_ids", "logit_bias") or value.startswith('["')):
            value = json.loads(value)
        return msgspec.convert(value, _SAMPLING[name].type, strict=False, str_keys=True)
    except (ValueError, msgspec.MsgspecError) as error:
        raise InvalidArgument(f"{name} cannot be {brief(value, 40)!r}: {error}") from None
