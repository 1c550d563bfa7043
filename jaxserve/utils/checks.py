"""Checks of a caller's values, whose errors name the field and the limit."""

import json
import math
import re
import sys
from collections.abc import Iterable, Sized
from itertools import accumulate
from numbers import Integral, Real
from typing import Any, NamedTuple, cast

import msgspec

from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument, brief

_NOT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)
_LEVELS = {"[": 1, "{": 1, "]": -1, "}": -1}


class Range(NamedTuple):
    """The values that a number may take."""

    kind: type
    low: float
    high: float = math.inf
    above_low: bool = False

    def check(self, name: str, value: Any) -> Any:
        """Returns the value as a plain `int` or `float`."""
        typed = isinstance(value, Integral if self.kind is int else Real) and not isinstance(value, bool)
        if typed and abs(value) <= sys.float_info.max:  # so neither NaN nor infinite
            number = self.kind(value)
            if self.low <= number <= self.high and not (self.above_low and number == self.low):
                return number
        noun = "a whole number" if self.kind is int else "a finite number"
        low = f"above {self.low}" if self.above_low else f"at least {self.low}"
        high = "" if self.high == math.inf else f" and at most {self.high}"
        given = brief(value, 30) if typed else type(value).__name__
        raise InvalidArgument(f"{name} must be {noun}, {low}{high}, not {given}")


def at_most(name: str, items: Any, limit: int) -> tuple[Any, ...]:
    if items is None:
        return ()
    if not isinstance(items, Sized):
        raise InvalidArgument(f"{name} must be a list")
    if len(items) > limit:
        raise InvalidArgument(f"{name} has {len(items)} entries; the limit is {limit}")
    return tuple(cast(Iterable[Any], items))


def check_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise InvalidArgument(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{name} is not valid Unicode at character {error.start}") from None
    return text


def check_json(name: str, value: Any, most_bytes: int) -> str:
    """Returns a value's JSON, or a string as it is. Nothing is parsed, so that too much is refused at once."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
    except RecursionError:
        text = "[" * (limits.JSON_DEPTH + 1)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} must be JSON: {brief(error)}") from None
    levels = map(_LEVELS.__getitem__, _NOT_BRACKETS.sub("", check_size(name, text, most_bytes)))
    if max(accumulate(levels), default=0) > limits.JSON_DEPTH:
        raise InvalidArgument(f"{name} is nested more than {limits.JSON_DEPTH} deep")
    return text


def check_size(name: str, text: Any, most_bytes: int) -> str:
    if len(check_text(name, text).encode()) > most_bytes:
        raise InvalidArgument(f"{name} is larger than {most_bytes} bytes")
    return str(text)


def read_object(name: str, value: Any, most_bytes: int) -> dict[str, Any]:
    """Returns the JSON object in a dictionary or a JSON text."""
    try:
        return msgspec.json.decode(check_json(name, value, most_bytes), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise InvalidArgument(f"{name} must be a JSON object: {brief(error)}") from None
