"""Searches for the settings with the best goodput, by simulating each one that it tries."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from jaxserve.tools.bench.run import Run
from jaxserve.tools.bench.settings import LoadSettings
from jaxserve.tools.sim.placement import Placement

# Every budget is a bucket, so that a full step has no padding.
BUDGETS = 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192, 16384
BATCH_SIZES = 1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024
PATIENCE = 2  # worse settings in a row, after which a walk ends
FINALISTS = 3  # placements whose settings are searched
LEAST_GAIN = 1.005  # a smaller one is an accident of the load's draw, and no reason to change a setting
HEADROOM_WORTH = 0.02  # the most goodput, as a share, that is given up for latencies further inside the limits

_merit = attrgetter("merit")


class Setting(NamedTuple):
    placement: Placement
    max_num_seqs: int
    max_num_batched_tokens: int
    preemption: str


class Space(NamedTuple):
    """The values that each part of a setting may take. Sizes rise."""

    placements: Sequence[Placement]
    max_num_seqs: Sequence[int]
    max_num_batched_tokens: Sequence[int]
    preemption: Sequence[str]


@dataclass(frozen=True)
class Trial:
    setting: Setting
    goodput: float
    attainment: float
    meets: bool  # whether that is the share which was asked for
    strain: float  # the factor by which the limits would have to grow for that, or might shrink
    peak_batch: int

    @property
    def merit(self) -> tuple[bool, float, float]:
        """Orders trials. The strain leads a search out of settings that all have no goodput."""
        return self.meets, self.goodput * (1 + HEADROOM_WORTH * max(1 - self.strain, 0)), -self.strain

    def beats(self, other: "Trial") -> bool:
        meets, worth = other.merit[:2]
        if self.meets == meets and not (self.goodput or other.goodput):
            return self.strain * LEAST_GAIN < other.strain
        return self.merit[:2] > (meets, worth * LEAST_GAIN)


def judge(setting: Setting, run: Run, load: LoadSettings, error: float) -> Trial:
    """Counts good requests as a mean over latencies that are right, and off by the share `error` either way."""
    factors = 1 - error, 1, 1 + error
    good = fmean(run.good({name: limit * factor for name, limit in load.goodput.items()}) for factor in factors)
    ratios = np.max([run.by_request[name] / max(limit, 1e-9) for name, limit in load.goodput.items()], axis=0)
    strain = float(np.quantile(ratios, load.attainment)) if run.completed else math.inf
    attainment = run.good(load.goodput) / len(run.timings)
    peak_batch = max((len(step.slots) for step in run.steps), default=0)
    return Trial(setting, good / run.duration, attainment, attainment >= load.attainment, strain, peak_batch)


def _first_unbeaten(trials: Iterable[Trial]) -> Trial | None:
    """Returns the best trial, and of those that are about as good, the first."""
    best = None
    for trial in trials:
        if best is None or trial.beats(best):
            best = trial
    return best


class Tuner:
    """`evaluate` simulates a setting, or returns None for one that does not fit."""

    def __init__(self, space: Space, evaluate: Callable[[Setting], Trial | None]) -> None:
        self.trials: dict[Setting, Trial | None] = {}  # None does not fit
        self._space = space
        self._evaluate = evaluate

    def search(self, starts: Sequence[Setting]) -> Trial | None:
        """Tries the sizes of `starts` in every placement, and climbs from the best of the most promising placements."""
        screened = [
            self._best(start._replace(placement=placement) for start in starts) for placement in self._space.placements
        ]
        finalists = sorted(filter(None, screened), key=_merit, reverse=True)[:FINALISTS]
        return _first_unbeaten(sorted(map(self._climb, finalists), key=lambda trial: trial.setting.placement.prefills))

    def _climb(self, trial: Trial) -> Trial:
        """Makes each kind of move in turn, until none helps."""
        while True:
            before = trial
            for name in "max_num_batched_tokens", "max_num_seqs":
                trial = max(self._walk(trial, name, -1), self._walk(trial, name, 1), key=_merit)
            trial = self._best([trial.setting, *self._neighbours(trial)]) or trial
            if trial is before:
                return trial

    def _walk(self, start: Trial, name: str, direction: int) -> Trial:
        best = start
        worse = 0
        for value in self._beyond(start, name, direction):
            change: dict[str, Any] = {name: value}
            trial = self._try(start.setting._replace(**change))
            if trial and trial.beats(best):
                best = trial
                worse = 0
            elif (worse := worse + 1) == PATIENCE:
                break
        return best

    def _neighbours(self, trial: Trial) -> Iterator[Setting]:
        """Yields the other preemption, and a change of both sizes, which may help where neither does alone."""
        for preemption in self._space.preemption:
            yield trial.setting._replace(preemption=preemption)
        for one, other in (-1, -1), (-1, 1), (1, -1), (1, 1):
            for seqs in self._beyond(trial, "max_num_seqs", one)[:1]:
                for budget in self._beyond(trial, "max_num_batched_tokens", other)[:1]:
                    yield trial.setting._replace(max_num_seqs=seqs, max_num_batched_tokens=budget)

    def _beyond(self, trial: Trial, name: str, direction: int) -> list[int]:
        """Returns the sizes on one side of a trial's, nearest first. Slots that stayed empty would change nothing."""
        own = getattr(trial.setting, name)
        if name == "max_num_seqs" and trial.peak_batch < own:
            if direction > 0:
                return []
            own = trial.peak_batch
        return [value for value in getattr(self._space, name)[::direction] if (value - own) * direction > 0]

    def _best(self, settings: Iterable[Setting]) -> Trial | None:
        return _first_unbeaten(filter(None, map(self._try, settings)))

    def _try(self, setting: Setting) -> Trial | None:
        if setting not in self.trials:
            self.trials[setting] = self._evaluate(setting)
        return self.trials[setting]
