"""Reads and writes files that the user named."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from jaxserve.utils.errors import InvalidArgument


def user_path(name: str | Path) -> Path:
    return Path(os.path.expanduser(name))  # `Path.expanduser` raises for an unknown user


@contextmanager
def open_lines(path: str | Path) -> Iterator[Iterator[str]]:
    """Gives a text file's lines one at a time. Whatever ended a line, it now ends in a line feed."""

    def checked(line: str) -> str:
        if "\0" in line:
            raise UnicodeError
        return line

    try:
        with user_path(path).open(encoding="utf-8-sig") as file:
            yield map(checked, file)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidArgument(f"{path} is not UTF-8 text; save it again as UTF-8") from None


def read_text(path: str | Path) -> str:
    with open_lines(path) as lines:
        return "".join(lines)


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InvalidArgument(f"{path} must hold a JSON object")
    return content


def parse_number(text: str, kind: type) -> Any:
    """Reads a number as someone typed it, with a decimal point or comma. The `ValueError` says what is wrong."""
    if kind is int and re.search(r"[.,]\d{3}\b", text):
        raise ValueError("it is ambiguous, so write it without separators")
    with suppress(ArithmeticError):
        number = Decimal(text.replace(",", "."))
        if kind is float or (abs(number) < 10**30 and number == int(number)):
            return kind(number)
    raise ValueError("expected a whole number" if kind is int else "expected a number")


def parse_in_range(kind: type, low: float, high: float, value: object) -> Any:
    if not low <= (number := parse_number(str(value), kind)) <= high:
        raise ValueError(f"it must be from {low} to {high}")
    return number


def plain_name(name: object) -> str:
    """Returns a key or column name in one spelling, so that `Max-Tokens ` becomes `max_tokens`."""
    return "_".join(str(name).lower().replace("-", " ").split())


def make_writable(folder: Path) -> None:
    """Creates a folder if need be. Raises `OSError` now, and not at first use, if it takes no files."""
    folder.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=folder).close()


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file atomically: a reader finds the old one or the new one, and never a part."""
    temporary = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
