"""Reads the prompts of `generate --input`. A whole file is checked before any model loads."""

import csv
import io
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from jaxserve.core import limits
from jaxserve.core.errors import InvalidArgument, brief
from jaxserve.core.files import parse_number, plain_name, read_text
from jaxserve.core.params import Prompt, SamplingParams, check_prompt

logger = logging.getLogger(__name__)

PROMPT_KEYS = "prompt", "messages", "tokens"
_SAMPLING = {entry.name: entry for entry in fields(SamplingParams)}
_NO_SEPARATOR = "\0"

type Records = Iterator[tuple[int, list[tuple[str, Any]]]]  # a line's number, and its (key, value) pairs


class Entry(NamedTuple):
    place: str
    prompt: Prompt
    params: SamplingParams
    extra: dict[str, Any]  # keys that mean nothing to us, such as an id


def read_prompts(name: str, defaults: SamplingParams) -> list[Entry]:
    readers = {".txt": _lines, ".jsonl": _json_lines, ".ndjson": _json_lines, ".csv": _table, ".tsv": _table}
    if (reader := readers.get(Path(name).suffix.lower())) is None:
        raise InvalidArgument(f"--input {name} must end in .txt, .jsonl or .csv")
    text, entries = read_text(name), []
    if _NO_SEPARATOR in text:
        raise InvalidArgument(f"{name} is not UTF-8 text; save it again as UTF-8")
    try:
        for number, pairs in reader(text):
            try:
                entries.append(_entry(f"line {number}", pairs, defaults))
            except InvalidArgument as error:
                raise InvalidArgument(f"line {number}: {error}") from None
    except InvalidArgument as error:
        raise InvalidArgument(f"{name}: {error}") from None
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
    try:
        if allowed:
            return parse_number(str(value), allowed.kind)
        if isinstance(value, str) and (name in ("stop_token_ids", "logit_bias") or value.startswith('["')):
            value = json.loads(value)
        return msgspec.convert(value, _SAMPLING[name].type, strict=False, str_keys=True)
    except (ValueError, msgspec.MsgspecError) as error:
        raise InvalidArgument(f"{name} cannot be {brief(value, 40)!r}: {error}") from None


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _lines(text: str) -> Records:
    return ((number, [("prompt", line)]) for number, line in _numbered(text))


def _json_lines(text: str) -> Records:
    for number, line in _numbered(text):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", brief(error))
            raise InvalidArgument(f"line {number} is not one whole JSON value: {reason}") from None
        yield number, list(value.items()) if isinstance(value, dict) else [("prompt", value)]


def _table(text: str) -> Records:
    """The header is the first row with a cell `prompt`. Whatever stands above it is a title."""
    csv.field_size_limit(limits.MESSAGE_BYTES)
    lines = text.split("\n")
    start, separator, header = _find_header(lines)
    rows = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for row in rows:
            cells = _trimmed(row, "\n".join(lines[number - 1 : start + rows.line_num]))
            if len(cells) > len(header):
                raise InvalidArgument(f"line {number} has more cells than the header; put quotes round its text")
            if number > start + 1 and any(map(str.strip, cells)) and (cells != header or len(header) == 1):
                yield number, [(name, cell) for name, cell in zip_longest(header, cells, fillvalue="") if name]
            number = start + rows.line_num + 1
    except csv.Error as error:
        raise InvalidArgument(f"line {number} has a stray or unclosed quote ({error})") from None


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    # With a single column no separator is tried, so that a prompt may have commas without quotes.
    for index, line in enumerate(lines):
        for separator in _NO_SEPARATOR, *",;\t|":
            cells = _trimmed(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            if "prompt" in map(plain_name, cells):
                return index, separator, cells
    raise InvalidArgument("no row has a column named prompt; add a header, or use a .txt file with one prompt a line")


def _trimmed(row: list[str], source: str = "") -> list[str]:
    """Without spaces round a cell, unless `source` has them in quotes, or the empty cells at a row's end."""
    cells = [cell if '"' + cell.replace('"', '""') + '"' in source else cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
