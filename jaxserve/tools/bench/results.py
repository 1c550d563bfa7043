"""Makes the runs of one command, at given rates or in search of the highest good one, and reports them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import msgspec

from jaxserve.tools.bench.run import Run, Subject
from jaxserve.tools.bench.settings import LoadSettings
from jaxserve.tools.bench.summary import summarise
from jaxserve.tools.bench.table import table_text
from jaxserve.tools.bench.workload import Workload
from jaxserve.utils.version import VERSION

PRECISION = 1.05  # between the highest rate that met the target and the lowest that missed it
REACH = 16  # the search keeps within this factor of the saturated rate, since a slow run is a long one


def meets(run: Run, settings: LoadSettings) -> bool:
    return run.good(settings.goodput) / len(run.timings) >= settings.attainment


def sweep(subject: Subject, workload: Workload) -> Iterator[Run]:
    settings = workload.settings
    if not settings.find_rate:
        yield from map(subject.run, settings.request_rate or [workload.own_rate])
        return
    yield (flood := subject.run(math.inf))
    if meets(flood, settings) or not flood.completed:
        return
    rate = saturated = len(flood.completed) / flood.duration
    good, bad = 0.0, math.inf
    while bad > good * PRECISION and saturated / REACH <= rate <= saturated * REACH:
        yield (run := subject.run(rate))
        good, bad = (rate, bad) if meets(run, settings) else (good, rate)
        rate = bad / 2 if not good else good * 2 if bad == math.inf else math.sqrt(good * bad)


def highest_rate(runs: Sequence[Run], settings: LoadSettings) -> float | None:
    return max((run.rate for run in runs if meets(run, settings)), default=None)


def spell_target(settings: LoadSettings) -> str:
    limits = " and ".join(f"{name.upper()} {limit:g} ms" for name, limit in settings.goodput.items())
    return f"{settings.attainment * 100:g}% of requests within {limits}"


def conclusion(runs: Sequence[Run], settings: LoadSettings) -> str:
    """Returns a sentence on the highest rate at which one server or policy met the target."""
    target = spell_target(settings)
    if (rate := highest_rate(runs, settings)) is None:
        return f"{runs[0].label}: no rate that was tried keeps {target}."
    if rate == math.inf:
        return f"{runs[0].label}: even all at once keeps {target}. Raise --num-prompts to find the limit."
    text = f"{runs[0].label}: the highest rate that keeps {target} is {rate:.4g} requests a second."
    if rate > PRECISION * (served := max(len(run.completed) / run.duration for run in runs)):
        text += f" It served only {served:.4g}, so a longer run may miss: raise --num-prompts."
    return text


@dataclass(frozen=True)
class Results:
    title: str
    measured: bool
    workload: Workload
    subjects: list[list[Run]]  # the runs of each server or policy
    whole: bool = True  # whether every run that was meant to be made ran to its end

    @property
    def settings(self) -> LoadSettings:
        return self.workload.settings

    @cached_property
    def runs(self) -> list[Run]:
        return [run for runs in self.subjects for run in sorted(runs, key=lambda run: run.rate)]

    @cached_property
    def summaries(self) -> list[dict[str, Any]]:
        return [summarise(run, self.settings.goodput) for run in self.runs]

    @property
    def load(self) -> str:
        items, settings = self.workload.items, self.settings
        inputs, outputs = [item.input_len for item in items], [item.output_len for item in items]
        text = f"{len(items):,} requests, with prompts of {_range(inputs)} and outputs of {_range(outputs)}."
        if later := sum(len(item.later) for item in items):
            lengths = _range([item.full_len for item in items])
            text += f" They start conversations that have {later:,} more turns, and grow to {lengths}."
        if span := (items[-1].time or 0) - (items[0].time or 0):
            text += f" Their timestamps span {span:,.1f} seconds."
        return text + (f" At most {settings.max_concurrency} are open at once." if settings.max_concurrency else "")

    @property
    def notes(self) -> list[str]:
        notes = [
            f"Warning: {run.label}{f' at {run.rate:.4g} a second' if math.isfinite(run.rate) else ''}: {warning}"
            for run in self.runs
            for warning in run.warnings
        ]
        return notes + [conclusion(runs, self.settings) for runs in self._swept]

    @property
    def _swept(self) -> list[list[Run]]:
        swept = self.settings.goodput and (self.settings.find_rate or len(self.settings.request_rate) > 1)
        # The wait for a permit under --max-concurrency is in no latency, so there any rate would pass.
        return self.subjects if swept and self.whole and not self.settings.max_concurrency else []

    def text(self) -> str:
        parts = f"{self.title}\n{self.load}", table_text(self.summaries), "\n".join(self.notes)
        return "\n\n".join(filter(None, parts))

    def json(self) -> bytes:
        """A measured run has each request and each step too. JSON has no infinity, so that rate is null."""
        runs = [
            summary | (_details(run) if self.measured else {})
            for run, summary in zip(self.runs, self.summaries, strict=True)
        ]
        rates = {runs[0].label: highest_rate(runs, self.settings) or 0 for runs in self._swept}
        content = {
            "jaxserve": VERSION,
            "source": "measured" if self.measured else "modelled",
            "title": self.title,
            "whole": self.whole,
            "workload": asdict(self.settings),
            "highest_rates": rates,
            "runs": runs,
        }
        return msgspec.json.encode(content) + b"\n"


def _range(lengths: list[int]) -> str:
    if min(lengths) == max(lengths):
        return f"{lengths[0]:,} tokens"
    return f"{min(lengths):,} to {max(lengths):,} tokens (mean {fmean(lengths):,.0f})"


def _details(run: Run) -> dict[str, Any]:
    requests = [
        {
            "due": one.due,
            "late_ms": 1000 * (one.sent - one.due),
            "input_tokens": one.input_tokens,
            "output_tokens": one.output_tokens,
            "ttft_ms": 1000 * (one.chunks[0] - one.sent) if one.chunks else None,
            "e2el_ms": None if one.error else 1000 * (one.chunks[-1] - one.sent),
            "error": one.error,
            "tenant": one.tenant,
        }
        for one in run.timings
    ]
    return {"requests": requests, "steps": run.steps}
