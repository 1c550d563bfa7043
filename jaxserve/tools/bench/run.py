"""What one run of a workload leaves behind, whether it was measured or modelled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxserve.core.step_stats import DECODE, Step

STALL = 3  # times the median step of decodes alone
IDLE_SHARE = 0.1  # of a run with no gaps between arrivals


@dataclass(slots=True)
class Timing:
    """The times of one request, in seconds from the run's start."""

    due: float
    sent: float
    input_tokens: int
    chunks: list[float] = field(default_factory=list)  # when each arrived
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None  # a status name
    tenant: int = 1


@dataclass
class Run:
    label: str  # of the policy
    rate: float
    timings: list[Timing]
    duration: float
    steps: list[Step]  # their times count from the run's start too
    options: dict[str, str]  # the engine's, as `options_in_force` gives them
    facts: dict[str, Any] = field(default_factory=dict)  # figures that only `bench`, or only `simulate`, has
    warnings: list[str] = field(default_factory=list)
    cut_short: BaseException | None = None  # the cause, if the run ended early

    def __post_init__(self) -> None:
        if self.rate == np.inf and self.steps and self.options.get("batching") in ("static", "dynamic"):
            idle = 1 - sum(step.seconds for step in self.steps) / self.duration
            if idle > IDLE_SHARE:
                remedy = "for throughput alone, send whole batches or lower --max-batch-delay-ms"
                self.warnings.append(f"{idle:.0%} of the time went on waiting for batches to fill; {remedy}")

    @cached_property
    def completed(self) -> list[Timing]:
        return [timing for timing in self.timings if timing.error is None]

    @cached_property
    def by_request(self) -> dict[str, np.ndarray]:
        """Milliseconds, for each completed request. With one token there is no TPOT, and it counts as 0."""
        rows = [(one.sent, one.chunks[0], one.chunks[-1], one.output_tokens) for one in self.completed]
        sent, first, last, tokens = np.reshape(rows, (-1, 4)).T
        seconds = {"ttft": first - sent, "tpot": (last - first) / np.maximum(tokens - 1, 1), "e2el": last - sent}
        return {name: 1000 * values for name, values in seconds.items()}

    @cached_property
    def latencies(self) -> dict[str, np.ndarray]:
        """The milliseconds whose percentiles are reported, as `vllm bench serve` defines them."""
        gaps = [np.diff(timing.chunks) for timing in self.completed]
        tpot = self.by_request["tpot"][[timing.output_tokens > 1 for timing in self.completed]]
        return self.by_request | {"tpot": tpot, "itl": 1000 * np.concatenate([[], *gaps])}

    def good(self, limits: dict[str, float]) -> int:
        """Returns how many requests completed within every limit."""
        within = [self.by_request[name] <= limit for name, limit in limits.items()]
        return int(np.all([np.ones(len(self.completed), bool), *within], axis=0).sum())

    @cached_property
    def stalls(self) -> list[Step]:
        """The steps in which prompts held streams up."""
        plain = [step.seconds for step in self.steps if DECODE in step.slots and not step.mixed]
        limit = STALL * float(np.median(plain)) if plain else np.inf
        return [step for step in self.steps if step.mixed and step.seconds > limit]


class Subject(NamedTuple):
    """A server, or a modelled engine."""

    label: str
    run: Callable[[float], Run]  # the workload, at so many requests a second


def unique_labels(labels: Sequence[str]) -> list[str]:
    return [f"{label} #{number}" if labels.count(label) > 1 else label for number, label in enumerate(labels, 1)]
