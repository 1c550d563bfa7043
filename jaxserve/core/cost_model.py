"""Predicts a step's time from steps that were measured."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxserve.core.step_stats import Work

# Among fits that are equally good, this leaves the time with the bucket, and invents no slope.
_SLOPE_PENALTY = 0.02
_SHORTEST = 1e-6  # seconds


def _loads(work: Work) -> tuple[int, ...]:
    sizes = work.row_bucket, work.context, work.prompt_context, work.pairs
    return *sizes, work.pages_out, work.pages_in, work.lookahead


class StepModel:
    """A time for each bucket of tokens, since a step is padded to one, plus a slope for each of the other sizes."""

    def __init__(
        self,
        steps: Sequence[tuple[Work, float]],
        loads_of: Callable[[Work], Sequence[int]] = _loads,
        expected: Sequence[float] | None = None,
    ) -> None:
        """Fits `(work, seconds)` by least squares, with no negative term.

        Errors count relative to a step's own time, so that a pause of the machine weighs little. That leans to the
        quicker of steps that vary. Relative to the times that an earlier fit `expected`, they give the mean.

        The step after a pause seems to take no time, and would outweigh all others. So none counts as quicker than
        half of its bucket's median.
        """
        from scipy.optimize import nnls  # slow to import

        buckets, bucket_index = np.unique([work.token_bucket for work, _ in steps], return_inverse=True)
        loads = np.array([loads_of(work) for work, _ in steps], float)
        seconds = np.maximum([seconds for _, seconds in steps], _SHORTEST)
        medians = np.array([np.median(seconds[bucket_index == index]) for index in range(len(buckets))])
        units = np.maximum(seconds, medians[bucket_index] / 2) if expected is None else np.array(expected)
        terms = np.hstack([np.eye(len(buckets))[bucket_index], loads]) / units[:, None]
        scale = np.maximum(terms.max(axis=0), 1e-9)
        penalty = _SLOPE_PENALTY * np.eye(len(scale))[len(buckets) :]
        wanted = np.concatenate([seconds / units, np.zeros(len(penalty))])
        weights = nnls(np.vstack([terms / scale, penalty]), wanted, maxiter=1000)[0] / scale
        self._loads_of = loads_of
        self.buckets: list[int] = buckets.tolist()
        self._times = weights[: len(buckets)]
        self._slopes: list[float] = weights[len(buckets) :].tolist()

    def seconds(self, work: Work) -> float:
        loads = sum(slope * load for slope, load in zip(self._slopes, self._loads_of(work), strict=True))
        return max(self._bucket_seconds(work.token_bucket) + loads, _SHORTEST)

    def _bucket_seconds(self, bucket: int) -> float:
        """Returns a bucket's time. One that was never measured is interpolated from its neighbours."""
        buckets, times = [0, *self.buckets], [0, *self._times]
        slope = max((times[-1] - times[-2]) / (buckets[-1] - buckets[-2]), 0)
        return float(np.interp(bucket, self.buckets, self._times) + slope * max(bucket - buckets[-1], 0))
