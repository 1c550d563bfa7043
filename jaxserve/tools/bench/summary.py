"""A run's figures. Where `vllm bench serve` has the same one, it has the same name."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from jaxserve.core.step_stats import DECODE, IDLE, PADDING
from jaxserve.tools.bench.run import Run, Timing
from jaxserve.tools.bench.settings import LATENCIES

PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def summarise(run: Run, limits: dict[str, float]) -> dict[str, Any]:
    """Returns a run's figures. Failed requests count in `failed` and against `attainment`, and in nothing else."""
    done, seconds = run.completed, run.duration
    inputs, outputs = sum(one.input_tokens for one in done), sum(one.output_tokens for one in done)
    figures: dict[str, Any] = {
        "label": run.label,
        "request_rate": run.rate if math.isfinite(run.rate) else None,
        "completed": len(done),
        "failed": len(run.timings) - len(done),
        "failures": dict(Counter(one.error for one in run.timings if one.error)),
        "duration": seconds,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "cached_tokens": sum(one.cached_tokens for one in done),
        "computed_prompt_tokens": inputs - sum(one.cached_tokens for one in done),
        "request_throughput": len(done) / seconds,
        "output_throughput": outputs / seconds,
        "total_token_throughput": (inputs + outputs) / seconds,
    }
    if limits:
        good = run.good(limits)
        figures |= {"request_goodput": good / seconds, "attainment": good / len(run.timings)}
    if tenants := _tenant_figures(run):
        figures["tenants"] = tenants
    for name in LATENCIES:
        figures |= spread(name, run.latencies[name])
    return figures | _engine_figures(run) | run.facts | {"options": run.options, "warnings": run.warnings}


def spread(name: str, milliseconds: np.ndarray) -> dict[str, float | None]:
    names = [f"{statistic}_{name}_ms" for statistic in ("mean", *PERCENTILES)]
    if not len(milliseconds):
        return dict.fromkeys(names)
    values = [float(milliseconds.mean()), *np.percentile(milliseconds, list(PERCENTILES.values())).tolist()]
    return dict(zip(names, values, strict=True))


def _tenant_figures(run: Run) -> dict[str, dict[str, float | None]]:
    """Returns the figures of each tenant, if there are several."""
    by_tenant = defaultdict[int, list[Timing]](list)
    for timing in run.timings:
        by_tenant[timing.tenant].append(timing)
    figures: dict[str, dict[str, float | None]] = {}
    for tenant, timings in sorted(by_tenant.items()) if len(by_tenant) > 1 else ():
        done = [one for one in timings if one.error is None]
        tokens = sum(one.input_tokens - one.cached_tokens + one.output_tokens for one in done)
        seconds = max((one.chunks[-1] for one in done), default=math.inf) - min(one.sent for one in timings)
        figures[str(tenant)] = {
            "completed": len(done),
            "failed": len(timings) - len(done),
            "computed_token_throughput": tokens / seconds,
            **spread("ttft", 1000 * np.array([one.chunks[0] - one.sent for one in done])),
        }
    return figures


def _engine_figures(run: Run) -> dict[str, Any]:
    steps = run.steps
    if not steps:
        return {}
    rows = sum(len(step.slots) - step.slots.count(IDLE) for step in steps)
    drafts = sum(step.work.drafts for step in steps)
    accepted = sum(step.accepted for step in steps)
    decodes = sum(step.slots.count(DECODE) for step in steps)
    speculation = {
        "draft_tokens": drafts,
        "draft_acceptance": accepted / drafts if drafts else None,
        "tokens_a_step": 1 + accepted / max(decodes, 1),
    }
    return (speculation if "speculative" in run.options else {}) | {
        "step_count": len(steps),
        "mean_batch": rows / len(steps),
        "slot_steps": rows,
        "useful_slot_steps": rows - sum(step.slots.count(PADDING) for step in steps),
        "padding_share": sum(step.padding for step in steps) / sum(step.work.tokens for step in steps),
        "stalls": len(run.stalls),
        "preemptions": sum(len(step.victims) for step in steps),
        "pages_swapped_in": sum(step.work.pages_in for step in steps),
        "peak_pool_share": max(step.pages_used for step in steps) / int(run.options["num_pages"]),
        "peak_waiting": max(step.waiting for step in steps),
    }
