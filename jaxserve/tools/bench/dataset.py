"""Reads requests from ShareGPT JSON, JSON Lines or a CSV trace. A timestamp of doubtful unit is refused."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dateutil.parser import parse as parse_date

from jaxserve.core.params import Prompt, check_prompt
from jaxserve.tools.bench.settings import TIME_UNITS
from jaxserve.tools.records import Records, located, readers
from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import open_lines, parse_in_range, parse_number, plain_name, user_path

logger = logging.getLogger(__name__)

MOST_NAMED = 20  # unknown keys
# Each meaning of a key or column, with the names that it goes by in lower case and without underscores.
_NAMES = {
    "prompt": ["prompt", "messages", "tokens"],
    "conversations": ["conversations"],
    "input_len": [
        *("inputlen", "inputlength", "inputtokens", "promptlen", "prompttokens"),
        *("contexttokens", "requesttokens"),  # Azure's and BurstGPT's
    ],
    "output_len": [
        *("outputlen", "outputlength", "outputtokens", "maxtokens", "maxcompletiontokens", "completiontokens"),
        *("generatedtokens", "responsetokens"),
    ],
    "timestamp": ["timestamp", "arrivaltime"],
    "priority": ["priority"],
    "tenant": ["tenant"],
}
_MEANING = {name: meaning for meaning, names in _NAMES.items() for name in names}

_YEAR_2000, _YEAR_2100 = 946_684_800, 4_102_444_800  # in Unix seconds
_SERIAL_1990, _SERIAL_2060 = 32_874, 58_441  # in a spreadsheet's days
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+(0[6-9]|[1-9]\d)")  # how a spreadsheet shows a long number, and saves it
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")  # a thousands separator, or a decimal comma
_REMEDY = "expected seconds, or a date and time such as 2023-11-16 18:15:46.68"


class DatasetRecord(NamedTuple):
    """A request as a file has it. A length of 0 means that it has nothing to send."""

    prompt: int | Prompt  # a length, or the prompt itself
    answer: int | str | None = None  # a length or the answer's text, if the file has either
    time: float | None = None  # in seconds
    priority: int = 0
    tenant: int | None = None  # from 1


def read_dataset(name: str, timestamp_unit: str | None = None) -> Iterator[DatasetRecord]:
    """Yields a file's requests. Each is checked as it is taken, so that the start of a large file is quick to use."""
    missing = "no row has a column named ContextTokens, Request tokens, input_len or prompt; add a header"
    by_ending = readers(lambda cell: _meaning(cell) in ("prompt", "input_len"), missing) | {".json": _json_array}
    if (reader := by_ending.get(Path(name).suffix.lower())) is None:
        raise InvalidArgument(f"--dataset {name} must end in .json, .jsonl or .csv")
    with suppress(OSError):  # which reading it reports
        if user_path(name).stat().st_size > limits.DATASET_BYTES:
            raise InvalidArgument(f"{name} is larger than {limits.DATASET_BYTES >> 30} GiB; use a part of it")
    ignored = {"id"}
    are_dates: set[bool | None] = set()  # None stands for a request with no timestamp
    with open_lines(name) as lines, located(name):
        for number, pairs in reader(lines):
            if unknown := [key for key, _ in pairs if key not in ignored and not _meaning(key)]:
                if len(ignored) < MOST_NAMED:
                    logger.warning("%s: ignoring %s; known are %s", name, brief(unknown, 80), ", ".join(_NAMES))
                ignored.update(unknown)
            with located(f"{'entry' if reader is _json_array else 'line'} {number}"):
                values = _values(pairs, timestamp_unit)
                seconds, is_date = values.get("timestamp", (None, None))
                are_dates.add(is_date)
                if len(are_dates) > 1 and None in are_dates:
                    raise InvalidArgument("either every request has a timestamp or none has")
                if len(are_dates) > 1:
                    raise InvalidArgument("some timestamps are dates and others numbers; write them all one way")
                record = _record(values, seconds)
            yield record


def _meaning(key: object) -> str | None:
    return _MEANING.get(plain_name(key).replace("_", ""))


def _json_array(lines: Iterable[str]) -> Records:
    text = "".join(lines)
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"it is not one JSON value ({brief(error)}); JSON Lines must end in .jsonl") from None
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        yield number, list(entry.items()) if isinstance(entry, dict) else [("prompt", entry)]


def _values(pairs: list[tuple[str, Any]], timestamp_unit: str | None) -> dict[str, Any]:
    """Returns the known values of a row, by their meanings."""
    if any(key == "hash_ids" for key, _ in pairs):  # the mark of Mooncake's traces, which count milliseconds
        timestamp_unit = timestamp_unit or "ms"
    converters: dict[str, Callable[[Any], Any]] = {
        "conversations": _first_exchange,
        "input_len": partial(parse_in_range, int, 0, limits.LOAD_TOKENS),
        "output_len": partial(parse_in_range, int, 0, limits.LOAD_TOKENS),
        "priority": partial(parse_in_range, int, -limits.INT32, limits.INT32),
        "tenant": partial(parse_in_range, int, 1, limits.LOAD_REQUESTS),
        "timestamp": partial(_timestamp, unit=timestamp_unit),
    }
    values: dict[str, Any] = {}
    for key, value in pairs:
        if (meaning := _meaning(key)) is None:
            continue
        if value in (None, ""):
            if meaning in ("input_len", "output_len"):
                raise InvalidArgument(f"{key} is empty")
            continue
        try:
            value = converters.get(meaning, lambda same: same)(value)
        except ValueError as error:
            raise InvalidArgument(f"{key} cannot be {brief(value, 40)!r}: {error}") from None
        if values.setdefault(meaning, value) != value:
            raise InvalidArgument(f"{key} contradicts another value with the same meaning; keep one")
    return values


def _record(values: dict[str, Any], seconds: float | None) -> DatasetRecord:
    answer = None
    if "conversations" in values:
        prompt, answer = values["conversations"]
    elif "prompt" in values:
        check_prompt(prompt := values["prompt"])
    elif (prompt := values.get("input_len")) is None:
        raise InvalidArgument("expected one of conversations, prompt, messages, tokens, input_len or ContextTokens")
    answer = values.get("output_len", answer)
    return DatasetRecord(prompt, answer, seconds, values.get("priority", 0), values.get("tenant"))


def _first_exchange(turns: Any) -> tuple[str | int, str | int]:
    """Returns a conversation's first question, and its answer."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError('expected a list of {"from", "value"}')
    texts = [turn.get("value", turn.get("content")) for turn in turns]
    for index, turn in enumerate(turns[:-1]):
        asked = plain_name(turn.get("from", turn.get("role"))) in ("human", "user")
        if asked and isinstance(question := texts[index], str) and isinstance(answer := texts[index + 1], str):
            return question, answer
    return 0, 0


def _timestamp(value: Any, unit: str | None) -> tuple[float, bool]:
    """Returns seconds, and whether the value was a date. A number is in `unit`, if that is known."""
    text = str(value).strip()
    if _ROUNDED.fullmatch(text):
        raise ValueError("a spreadsheet has rounded it; give the column a format with all digits, and save it again")
    if _GROUPED.fullmatch(text):
        raise ValueError("it is ambiguous, so write it with a decimal point or without separators")
    number = math.nan
    with suppress(ValueError):
        number = parse_number(text, float)
    if math.isfinite(number):
        return number * TIME_UNITS[unit or _unit_by_size(number)], False
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = _written_date(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), True


def check_not_serials(name: str, times: Sequence[float]) -> None:
    """A spreadsheet saves a date as a count of days, which looks just like the seconds of an afternoon."""
    if _SERIAL_1990 <= min(times) < max(times) < _SERIAL_2060:
        raise InvalidArgument(
            f"{name}: timestamps from {min(times):.12g} to {max(times):.12g} may be a spreadsheet's date serials, "
            "which count days, or they may be seconds; add --timestamp-unit days or --timestamp-unit s"
        )


def _unit_by_size(number: float) -> str:
    """A number too large for seconds is Unix time, in the one unit that puts it in this century."""
    if number < _YEAR_2100:
        return "s"
    for unit in "ms", "us", "ns":
        if _YEAR_2000 <= number * TIME_UNITS[unit] < _YEAR_2100:
            return unit
    raise ValueError(f"it is too large for seconds; {_REMEDY}, or add --timestamp-unit")


def _written_date(text: str) -> datetime:
    try:
        readings = {parse_date(text, dayfirst=first) for first in (False, not text[:4].isdigit())}
    except (ValueError, OverflowError):
        raise ValueError(_REMEDY) from None
    if len(readings) > 1:
        raise ValueError(f"the day and the month are ambiguous; {_REMEDY}")
    if str((moment := readings.pop()).year) not in text:  # a spreadsheet may have kept only minutes and seconds
        raise ValueError(_REMEDY)
    return moment
