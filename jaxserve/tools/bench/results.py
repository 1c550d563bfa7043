"""All the runs of one command, as text and as JSON."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import msgspec

from jaxserve.tools.bench.run import Run
from jaxserve.tools.bench.settings import LoadSettings
from jaxserve.tools.bench.summary import summarise
from jaxserve.tools.bench.sweep import conclusion, highest_rate
from jaxserve.tools.bench.table import table_text
from jaxserve.tools.bench.workload import Workload
from jaxserve.utils.version import VERSION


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
        }
        for one in run.timings
    ]
    return {"requests": requests, "steps": run.steps}
