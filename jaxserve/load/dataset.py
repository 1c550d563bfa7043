"""Reads requests from ShareGPT JSON, JSON Lines or a CSV trace."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dateutil.parser import parse as parse_date

from jaxserve.core import limits
from jaxserve.core.errors import InvalidArgument, brief
from jaxserve.core.files import parse_number, plain_name, read_text, user_path
from jaxserve.core.params import Prompt, check_prompt
from jaxserve.core.records import Records, located, readers

logger = logging.getLogger(__name__)

MOST_NAMED = 20  # unknown keys
# Each meaning of a key or column, with the names that it goes by in lower case and without underscores.
_NAMES = {
    "prompt": ["prompt", "messages", "tokens"],
    "conversations": ["conversations"],
    "input_len": ["inputlen", "inputlength", "inputtokens", "promptlen", "prompttokens", "contexttokens"],
    "output_len": ["outputlen", "outputlength", "outputtokens", "maxtokens", "completiontokens", "generatedtokens"],
    "timestamp": ["timestamp", "arrivaltime"],
    "priority": ["priority"],
}
_MEANING = {name: meaning for meaning, names in _NAMES.items() for name in names}


class Line(NamedTuple):
    """A request as a file has it. A length of 0 means that it has nothing to send."""

    prompt: int | Prompt  # a length, or the thing itself
    answer: int | str | None = None  # likewise, if the file says
    time: float | None = None  # in seconds
    priority: int = 0


def read_dataset(name: str) -> Iterator[Line]:
    """Lines are checked as they are taken, so that the start of a large file is quick to use."""
    missing = "no row has a column named ContextTokens, input_len or prompt; add a header"
    by_ending = readers(lambda cell: _meaning(cell) in ("prompt", "input_len"), missing) | {".json": _json_array}
    if (reader := by_ending.get(Path(name).suffix.lower())) is None:
        raise InvalidArgument(f"--dataset {name} must end in .json, .jsonl or .csv")
    with suppress(OSError):  # which reading it reports
        if user_path(name).stat().st_size > limits.DATASET_BYTES:
            raise InvalidArgument(f"{name} is larger than {limits.DATASET_BYTES >> 30} GiB; use a part of it")
    text, timed, ignored = read_text(name), None, {"id"}
    with located(name):
        for number, pairs in reader(text):
            if unknown := [key for key, _ in pairs if key not in ignored and not _meaning(key)]:
                if len(ignored) < MOST_NAMED:
                    logger.warning("%s: ignoring %s; known are %s", name, brief(unknown, 80), ", ".join(_NAMES))
                ignored.update(unknown)
            with located(f"{'entry' if reader is _json_array else 'line'} {number}"):
                line = _line(pairs)
                if timed not in (None, timed := line.time is not None):
                    raise InvalidArgument("either every request has a timestamp or none has")
            yield line


def _meaning(key: object) -> str | None:
    return _MEANING.get(plain_name(key).replace("_", ""))


def _json_array(text: str) -> Records:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"it is not one JSON value ({brief(error)}); JSON Lines must end in .jsonl") from None
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        yield number, list(entry.items()) if isinstance(entry, dict) else [("prompt", entry)]


def _line(pairs: list[tuple[str, Any]]) -> Line:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if (meaning := _meaning(key)) is None:
            continue
        if value in (None, ""):
            if meaning in ("input_len", "output_len"):
                raise InvalidArgument(f"{key} is empty")
            continue
        try:
            value = _CONVERT.get(meaning, lambda same: same)(value)
        except ValueError as error:
            raise InvalidArgument(f"{key} cannot be {brief(value, 40)!r}: {error}") from None
        if values.setdefault(meaning, value) != value:
            raise InvalidArgument(f"{key} contradicts another value with the same meaning; keep one")
    answer = None
    if "conversations" in values:
        prompt, answer = values["conversations"]
    elif "prompt" in values:
        check_prompt(prompt := values["prompt"])
    elif (prompt := values.get("input_len")) is None:
        raise InvalidArgument("expected one of conversations, prompt, messages, tokens, input_len or ContextTokens")
    return Line(prompt, values.get("output_len", answer), values.get("timestamp"), values.get("priority", 0))


def _whole(value: Any, low: int, high: int) -> int:
    if not low <= (number := int(parse_number(str(value), int))) <= high:
        raise ValueError(f"it must be from {low} to {high}")
    return number


def _seconds(value: Any) -> float:
    with suppress(ValueError):
        if math.isfinite(seconds := float(parse_number(str(value), float))):
            return seconds
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        moment = _written_date(str(value))
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _written_date(text: str) -> datetime:
    remedy = "expected seconds, or a date and time such as 2023-11-16 18:15:46.68"
    try:
        readings = {parse_date(text, dayfirst=first) for first in (False, not text[:4].isdigit())}
    except (ValueError, OverflowError):
        raise ValueError(remedy) from None
    if len(readings) > 1:
        raise ValueError(f"the day and the month are ambiguous; {remedy}")
    if str((moment := readings.pop()).year) not in text:  # a spreadsheet may have kept only minutes and seconds
        raise ValueError(remedy)
    return moment


def _first_exchange(turns: Any) -> tuple[str | int, str | int]:
    """A conversation's first question, and its answer."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError('expected a list of {"from", "value"}')
    texts = [turn.get("value", turn.get("content")) for turn in turns]
    for index, turn in enumerate(turns[:-1]):
        asked = plain_name(turn.get("from", turn.get("role"))) in ("human", "user")
        if asked and isinstance(question := texts[index], str) and isinstance(answer := texts[index + 1], str):
            return question, answer
    return 0, 0


_CONVERT: dict[str, Callable[[Any], Any]] = {
    "conversations": _first_exchange,
    "input_len": partial(_whole, low=0, high=limits.LOAD_TOKENS),
    "output_len": partial(_whole, low=0, high=limits.LOAD_TOKENS),
    "timestamp": _seconds,
    "priority": partial(_whole, low=-limits.INT32, high=limits.INT32),
}
