"""Rows of a JSON Lines or CSV file, as people save them."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any

from jaxserve.core import limits
from jaxserve.core.errors import InvalidArgument, brief

_NO_SEPARATOR = "\0"  # `read_text` lets none through
_TITLE_LINES = 1000

type Records = Iterator[tuple[int, list[tuple[str, Any]]]]  # a line's number, and its (key, value) pairs
type Reader = Callable[[str], Records]


def readers(is_known: Callable[[str], bool], missing: str) -> dict[str, Reader]:
    """By a file's ending. The arguments are those of `_table_rows`."""
    table = partial(_table_rows, is_known=is_known, missing=missing)
    return {".csv": table, ".tsv": table, ".jsonl": _json_lines, ".ndjson": _json_lines}


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put a file's name, or a line's number, before a mistake found there."""
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{place}: {error}") from None


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def text_lines(text: str) -> Records:
    return ((number, [("prompt", line)]) for number, line in _numbered(text))


def _json_lines(text: str) -> Records:
    for number, line in _numbered(text):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", brief(error))
            raise InvalidArgument(f"line {number} is not one whole JSON value: {reason}") from None
        yield number, list(value.items()) if isinstance(value, dict) else [("prompt", value)]


def _table_rows(text: str, is_known: Callable[[str], bool], missing: str) -> Records:
    """The header is the first row with a known cell; what stands above is a title. With none, `missing` is raised."""
    csv.field_size_limit(limits.MESSAGE_BYTES)
    lines = text.split("\n")
    start, separator, header = _find_header(lines, is_known, missing)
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


def _find_header(lines: list[str], is_known: Callable[[str], bool], missing: str) -> tuple[int, str, list[str]]:
    # With a single column no separator is tried, so that a prompt may have commas without quotes.
    for index, line in enumerate(lines[:_TITLE_LINES]):
        for separator in _NO_SEPARATOR, *",;\t|":
            cells = _trimmed(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            if any(map(is_known, cells)):
                return index, separator, cells
    raise InvalidArgument(missing)


def _trimmed(row: list[str], source: str = "") -> list[str]:
    """Without spaces round a cell, unless `source` has them in quotes, or the empty cells at a row's end."""
    cells = [cell if '"' + cell.replace('"', '""') + '"' in source else cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
