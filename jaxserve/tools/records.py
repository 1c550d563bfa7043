"""Reads the rows of a JSON Lines or CSV file, as people save them. Only one row is in memory at a time."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument, brief

_NO_SEPARATOR = "\0"  # `open_lines` lets none through
_TITLE_LINES = 1000

type Records = Iterator[tuple[int, list[tuple[str, Any]]]]  # a line's number, and its (key, value) pairs
type Reader = Callable[[Iterable[str]], Records]  # takes lines with their endings


def readers(is_known: Callable[[str], bool], missing: str) -> dict[str, Reader]:
    """Returns a reader for each file ending. The arguments are those of `_table_rows`."""
    table = partial(_table_rows, is_known=is_known, missing=missing)
    return {".csv": table, ".tsv": table, ".jsonl": _json_lines, ".ndjson": _json_lines}


@contextmanager
def located(location: str) -> Iterator[None]:
    """Puts a file's name, or a line's number, before a mistake found there."""
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{location}: {error}") from None


def _numbered(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(map(str.strip, lines), 1) if line)


def text_lines(lines: Iterable[str]) -> Records:
    return ((number, [("prompt", line)]) for number, line in _numbered(lines))


def _json_lines(lines: Iterable[str]) -> Records:
    for number, line in _numbered(lines):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", brief(error))
            raise InvalidArgument(f"line {number} is not one whole JSON value: {reason}") from None
        yield number, list(value.items()) if isinstance(value, dict) else [("prompt", value)]


def _table_rows(lines: Iterable[str], is_known: Callable[[str], bool], missing: str) -> Records:
    """The header is the first row with a known cell; what stands above is a title. With none, `missing` is raised."""
    csv.field_size_limit(limits.MESSAGE_BYTES)
    lines = iter(lines)
    start, header_line, separator, header = _find_header(lines, is_known, missing)
    source: list[str] = []  # the lines of the row that is being read

    def noted(line: str) -> str:
        source.append(line)
        return line

    rows = csv.reader(map(noted, chain([header_line], lines)), delimiter=separator, skipinitialspace=True, strict=True)
    number = start
    try:
        for row in rows:
            cells = _trimmed(row, "".join(source))
            source.clear()
            if len(cells) > len(header):
                raise InvalidArgument(f"line {number} has more cells than the header; put quotes round its text")
            if number > start and any(map(str.strip, cells)) and (cells != header or len(header) == 1):
                yield number, [(name, cell) for name, cell in zip_longest(header, cells, fillvalue="") if name]
            number = start + rows.line_num
    except csv.Error as error:
        raise InvalidArgument(f"line {number} has a stray or unclosed quote ({error})") from None


def _find_header(
    lines: Iterator[str], is_known: Callable[[str], bool], missing: str
) -> tuple[int, str, str, list[str]]:
    """Reads up to the header, and returns its line's number, that line, the separator and its cells."""
    # With a single column no separator is tried, so that a prompt may have commas without quotes.
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        for separator in _NO_SEPARATOR, *",;\t|":
            cells = _trimmed(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            if any(map(is_known, cells)):
                return number, line, separator, cells
    raise InvalidArgument(missing)


def _trimmed(row: list[str], source: str = "") -> list[str]:
    """Drops the spaces round each cell, unless `source` has them in quotes, and the empty cells at a row's end."""
    cells = [cell if '"' + cell.replace('"', '""') + '"' in source else cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
