"""Runs a workload at the rates that were asked for, or at those that it takes to find the highest good one."""

import math
from collections.abc import Iterator, Sequence

from jaxserve.tools.bench.run import Run, Subject
from jaxserve.tools.bench.settings import LoadSettings
from jaxserve.tools.bench.workload import Workload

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


def conclusion(runs: Sequence[Run], settings: LoadSettings) -> str:
    """Returns a sentence on the highest rate at which one server or policy met the target."""
    limits = " and ".join(f"{name.upper()} {limit:g} ms" for name, limit in settings.goodput.items())
    target = f"{settings.attainment * 100:g}% of requests within {limits}"
    if (rate := highest_rate(runs, settings)) is None:
        return f"{runs[0].label}: no rate that was tried keeps {target}."
    if rate == math.inf:
        return f"{runs[0].label}: even all at once keeps {target}. Raise --num-prompts to find the limit."
    text = f"{runs[0].label}: the highest rate that keeps {target} is {rate:.4g} requests a second."
    if rate > PRECISION * (served := max(len(run.completed) / run.duration for run in runs)):
        text += f" It served only {served:.4g}, so a longer run may miss: raise --num-prompts."
    return text
