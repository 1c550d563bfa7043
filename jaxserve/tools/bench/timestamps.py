"""Reads a trace's timestamps as seconds. Where their unit is in doubt, the user is asked for it."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from dateutil.parser import parse as parse_date

from jaxserve.tools.bench.settings import TIME_UNITS
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import parse_number

_YEAR_2000, _YEAR_2100 = 946_684_800, 4_102_444_800  # in Unix seconds
_SERIAL_1990, _SERIAL_2060 = 32_874, 58_441  # in a spreadsheet's days
_ROUNDED = re.compile(
    r"\d([.,]\d{1,5})?E\+(0[6-9]|[1-9]\d)"
)  # how a spreadsheet shows a long number, and then saves it
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")  # a thousands separator, or a decimal comma
_REMEDY = "expected seconds, or a date and time such as 2023-11-16 18:15:46.68"


class Timestamp(NamedTuple):
    seconds: float
    is_date: bool  # and not a number


def read_timestamp(value: Any, unit: str | None) -> Timestamp:
    """Reads a date, or a number that is in `unit` if that is known. The `ValueError` says what is wrong."""
    text = str(value).strip()
    if _ROUNDED.fullmatch(text):
        raise ValueError("a spreadsheet has rounded it; give the column a format with all digits, and save it again")
    if _GROUPED.fullmatch(text):
        raise ValueError("it is ambiguous, so write it with a decimal point or without separators")
    number = math.nan
    with suppress(ValueError):
        number = parse_number(text, float)
    if math.isfinite(number):
        return Timestamp(number * TIME_UNITS[unit or _unit_by_size(number)], is_date=False)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = _written_date(text)
    return Timestamp(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), is_date=True)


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
