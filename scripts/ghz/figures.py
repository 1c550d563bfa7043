"""What the server's metrics say of a stretch of time."""

import math
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

# (a series' name, its `le` or `code` or `state`): its value, summed over other labels. An absent one is 0.
type Counts = defaultdict[tuple[str, str], float]
type Figures = dict[str, float | None]

TITLES = {
    "calls_per_s": "Calls/s",
    "output_tokens_per_s": "Output tok/s",
    "prompt_tokens_per_s": "Prompt tok/s",
    "ttft_mean_ms": "TTFT mean",
    "ttft_p50_ms": "TTFT p50",
    "ttft_p99_ms": "TTFT p99",
    "itl_mean_ms": "ITL mean",
    "itl_p99_ms": "ITL p99",
    "cached_percent": "Cached %",
}


def parse_metrics(text: str) -> Counts:
    counts: Counts = defaultdict(float)
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            label = labels.get("le") or labels.get("code") or labels.get("state", "")
            counts[name.removeprefix("jaxserve_"), label] += value
    if ("generated_tokens_total", "") not in counts:
        raise ValueError("these are not jaxserve's metrics")
    return counts


def growth(before: Counts, after: Counts) -> Counts:
    return defaultdict(float, {key: value - before.get(key, 0) for key, value in after.items()})


def calls(counts: Counts) -> int:
    return round(sum(value for (name, _), value in counts.items() if name == "requests_total"))


def is_idle(counts: Counts) -> bool:
    return not (counts["requests_running", ""] or counts["requests_waiting", ""] or counts["pages", "used"])


def figures(grown: Counts, seconds: float) -> Figures:
    prompt_tokens = grown["prompt_tokens_total", ""]
    found: Figures = {
        "calls_per_s": _ratio(calls(grown), seconds),
        "output_tokens_per_s": _ratio(grown["generated_tokens_total", ""], seconds),
        "prompt_tokens_per_s": _ratio(prompt_tokens, seconds),
        "cached_percent": _ratio(100 * grown["cached_prompt_tokens_total", ""], prompt_tokens),
    }
    for short, name in ("ttft", "time_to_first_token_seconds"), ("itl", "inter_token_latency_seconds"):
        buckets = sorted((1000 * float(le), count) for (of, le), count in grown.items() if of == f"{name}_bucket")
        found[f"{short}_mean_ms"] = _ratio(1000 * grown[f"{name}_sum", ""], grown[f"{name}_count", ""])
        found |= {f"{short}_p{percent}_ms": quantile(percent / 100, buckets) for percent in (50, 99)}
    return found


def quantile(share: float, buckets: list[tuple[float, float]]) -> float | None:
    """From (upper bound, cumulative count) pairs, as Prometheus estimates it: linearly inside a bucket."""
    rank, low, below = share * buckets[-1][1], 0.0, 0.0
    for high, count in buckets:
        if count >= rank > 0:
            return low if math.isinf(high) else low + (high - low) * (rank - below) / (count - below)
        low, below = high, count
    return None


def _ratio(amount: float, over: float) -> float | None:
    return amount / over if over > 0 else None
