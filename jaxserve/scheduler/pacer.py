"""Holds a target gap between tokens, by learning what a step costs."""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from jaxserve.core.cost_model import StepModel
from jaxserve.core.shapes import Shapes, bucket_for
from jaxserve.core.step_stats import Copied, Step, Work
from jaxserve.scheduler.request import Demand

KEPT = 64  # steps remembered for each bucket
LIFETIME = 2000  # steps for which one is remembered
REFIT = 8  # steps between fits, once a bucket has as many
DRIFT = 0.15  # the share of a step's error that is put down to the machine
RECENT = 4  # steps whose worst error counts in full
HEADROOM = 1.1  # prompts may always add a tenth to the decodes, or under a target out of reach they would starve


class Pacer:
    def __init__(self, shapes: Shapes, target_seconds: float) -> None:
        self._shapes = shapes
        self._target = target_seconds
        self._steps = 0
        self._seen: defaultdict[int, deque[tuple[int, Work, float]]] = defaultdict(lambda: deque(maxlen=KEPT))
        self._model = StepModel([(Work(token_bucket=1), 0)])  # so that its library loads before any request comes
        self._refit_at = 0
        self._errors = deque([1.0], maxlen=KEPT)  # measured over predicted, for steps that we sized
        # The machine's own speed drifts. Times are stored without it, so that it reaches every bucket at once.
        self._slowness = 1.0
        self._most_pages = 1  # the most that a step has brought from the host

    def observe(self, step: Step) -> None:
        self._steps += 1
        seen = self._seen[step.work.token_bucket]
        most_pages = self._most_pages
        self._most_pages = max(self._most_pages, step.work.pages_in)
        if len(seen) < REFIT or step.work.token_bucket not in self._model.buckets or self._most_pages > most_pages:
            self._refit_at = 0
        elif step.mixed and step.seconds > 0:
            self._errors.append(step.seconds / self._seconds(step.work))
            self._slowness *= self._errors[-1] ** DRIFT
        seen.append((self._steps, step.work, step.seconds / self._slowness))

    def _seconds(self, work: Work) -> float:
        return self._slowness * self._model.seconds(work)

    def prompt_room(self, demands: Sequence[Demand], copied: Copied) -> int:
        """Returns the most prompt tokens that the next step can take within the target."""
        decodes = [cursor for _, cursor, want in demands if want == 1]
        prompts = [(cursor, want) for _, cursor, want in demands if want > 1]
        if not (decodes and prompts and self._steps):  # no stream would wait, or nothing is known yet
            return self._shapes.max_num_batched_tokens
        allowed = self._allowance(decodes)
        buckets = self._shapes.token_buckets

        def seconds(room: int) -> float:
            return self._seconds(self._shapes.work(decodes, _first_chunks(prompts, room), copied))

        # A bucket is tried only after the one below it, so that no estimate is far from a measurement.
        least = bucket_for(min(len(decodes) + 1, self._shapes.max_num_batched_tokens), buckets)
        most = next((size for size in buckets if size >= least and size not in self._model.buckets), buckets[-1])
        return max(bisect_right(range(1, most - len(decodes) + 1), allowed, key=seconds), 1)

    def page_room(self, demands: Sequence[Demand], copied: Copied) -> float:
        """Returns how many more host pages the next step can load, up to twice as many as any step has had."""
        decodes = [cursor for _, cursor, want in demands if want == 1]
        out, coming = copied
        if not (decodes and self._steps):
            return math.inf
        allowed = self._allowance(decodes)

        def seconds(pages: int) -> float:
            return self._seconds(self._shapes.work([*decodes, 0], (), (out, pages)))

        return max(max(bisect_right(range(1, 2 * self._most_pages + 1), allowed, key=seconds), 1) - coming, 0)

    def _allowance(self, decodes: list[int]) -> float:
        """Returns the most seconds to plan for. The margin covers usual errors, and follows a slowing machine."""
        if self._steps >= self._refit_at:
            self._model = StepModel(list(self._remembered()))
            self._refit_at = self._steps + REFIT
        margin = max(sorted(self._errors)[len(self._errors) * 9 // 10], *list(self._errors)[-RECENT:], 1)
        return max(self._target / margin, HEADROOM * self._seconds(self._shapes.work([*decodes, 0])))

    def _remembered(self) -> Iterator[tuple[Work, float]]:
        """Yields recent steps. A slow bucket is tried again once it is forgotten: soon, if it had few samples."""
        for seen in self._seen.values():
            oldest = self._steps - min(16 * 3 ** len(seen), LIFETIME)
            yield from ((work, seconds) for number, work, seconds in seen if number > oldest)


def _first_chunks(prompts: Sequence[tuple[int, int]], room: int) -> list[tuple[int, int]]:
    """Returns the chunks that prompts of `(cursor, want)` get of `room` tokens, in turn."""
    chunks = []
    for cursor, want in prompts:
        if room > 0:
            chunks.append((cursor, min(want, room)))
            room -= want
    return chunks
