"""Lengths in tokens, as `--input-len` and `--output-len` spell them."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxserve.tools.bench.settings import FORMS
from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import parse_number


def draw_lengths(spelling: str, flag: str, generator: np.random.Generator) -> Iterator[int]:
    """Without end. A draw is rounded, and is at least 1."""
    try:
        draw = _parse([word.strip() for word in spelling.lower().split(":")], generator)
    except ValueError as error:
        raise InvalidArgument(f"{flag} cannot be {brief(spelling, 40)!r}: {error}; use {FORMS}") from None
    return (max(round(draw()), 1) for _ in itertools.count())


def _parse(words: list[str], generator: np.random.Generator) -> Callable[[], float]:
    match words:
        case [fixed]:
            return itertools.repeat(_length(fixed)).__next__
        case ["cycle", lengths]:
            return itertools.cycle([_length(length) for length in lengths.split(",")]).__next__
        case ["uniform", first, last]:
            if (low := _length(first)) > (high := _length(last)):
                raise ValueError("LOW is above HIGH")
            return lambda: int(generator.integers(low, high + 1))
        case ["exponential", average]:
            mean = _length(average)
            return lambda: generator.exponential(mean)
        case ["lognormal", average, spread]:
            mean, sigma = _length(average), parse_number(spread, float)
            if not 0 <= sigma <= 5:
                raise ValueError("SIGMA must be from 0 to 5")
            return lambda: generator.lognormal(math.log(mean) - sigma**2 / 2, sigma)
    raise ValueError("no such form")


def _length(text: str) -> int:
    if not 1 <= (length := int(parse_number(text, int))) <= limits.LOAD_TOKENS:
        raise ValueError(f"a length is from 1 to {limits.LOAD_TOKENS}")
    return length
