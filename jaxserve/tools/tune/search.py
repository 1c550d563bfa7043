"""Looks for faster tile sizes, one size at a time."""

import logging
from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean

from jaxserve.utils.errors import brief
from pallas_kernels.paged_attention import Sizes

logger = logging.getLogger(__name__)

GAIN = 1.05  # over all cases; less may be noise
LOSS = 1.1  # the most that any case may be slower than with the kernel's own sizes

type Timer = Callable[[Sizes], list[float]]  # returns the seconds of each case


def search(time: Timer, own: list[float], choices: Mapping[str, Sequence[int]]) -> tuple[Sizes, list[float]]:
    """Returns the best sizes and their times, given the times of the kernel's `own`. A gain has to show twice."""
    best: Sizes = ()
    least = own

    def gains(times: list[float]) -> bool:
        level = all(new <= LOSS * old for new, old in zip(times, own, strict=True))
        return level and geometric_mean(least) >= GAIN * geometric_mean(times)

    for name, values in choices.items():
        for value in values:
            sizes = tuple(sorted((dict(best) | {name: value}).items()))
            try:
                times = time(sizes)
                if gains(times):
                    least = list(map(min, least, time(best)))  # the machine may have been slow when that was timed
                if gains(times) and gains(again := time(sizes)):
                    best, least = sizes, list(map(min, times, again))
            except Exception as error:  # each compiler has its own way to say that a tile does not fit
                logger.warning("%s=%d is left out: %s", name, value, brief(error))
            else:
                logger.info("%s=%d: %.2f times the speed", name, value, geometric_mean(own) / geometric_mean(times))
    return best, least
