"""Lays figures out with a column for each run."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import Any

from jaxserve.tools.bench.settings import LATENCIES

COLUMNS = 6  # of runs, in one block of text
_TITLES = {
    "offered": "Offered, requests/s",
    "completed": "Completed",
    "failed": "Failed",
    "duration": "Duration, s",
    "request_throughput": "Requests/s",
    "output_throughput": "Output tokens/s",
    "total_token_throughput": "Total tokens/s",
    "request_goodput": "Goodput, requests/s",
    "attainment": "Within the limits",
    **{
        f"{statistic}_{name}_ms": f"{title} {statistic}, ms"
        for name, title in LATENCIES.items()
        for statistic in ("mean", "median", "p90", "p99", *(["max"] if name == "itl" else []))
    },
    "p99_late_ms": "Sent late p99, ms",
    "max_late_ms": "Sent late max, ms",
    "cached_tokens": "Prompt tokens from cache",
    "computed_prompt_tokens": "Prompt tokens computed",
    "mean_batch": "Rows in a step, mean",
    "slot_use": "Useful slot-steps",
    "padding_share": "Padding, of all tokens",
    "draft_tokens": "Drafts tried",
    "draft_acceptance": "Drafts accepted",
    "tokens_a_step": "A stream's tokens a step",
    "stalls": "Stalls",
    "preemptions": "Preemptions",
    "pages_swapped_in": "Pages swapped in",
    "peak_pool_share": "Pool use, peak",
    "peak_waiting": "Queue, peak",
    "memory_batch": "Batch that memory allows",
    "compute_batch": "Batch where compute binds",
    "binds": "Which of the two binds",
    "compute_batch_with_kv": "Compute binds, with KV reads",
    "slot_batch": "Batch that the options allow",
}
_TENANT_TITLES = {"computed_token_throughput": "tokens computed/s", "median_ttft_ms": "TTFT median, ms"}
SHOWN_TENANTS = 8  # the JSON has them all
_SHARES = "attainment", "draft_acceptance", "padding_share", "peak_pool_share"


def table_rows(summaries: Sequence[dict[str, Any]]) -> list[list[str]]:
    """Returns the header, and then a row for each figure that some run has."""
    columns = [_spelt(summary) for summary in summaries]
    rows = [["", *(summary["label"] for summary in summaries)]]
    shown = [name for name in _TITLES if any(name in column for column in columns)]
    rows += [[_TITLES[name], *(column.get(name, "-") for column in columns)] for name in shown]
    for tenant in list(summaries[0].get("tenants", ()))[:SHOWN_TENANTS]:
        for name, title in _TENANT_TITLES.items():
            values = [summary["tenants"][tenant][name] for summary in summaries]
            rows.append([f"Tenant {tenant}: {title}", *("-" if one is None else _cell(name, one) for one in values)])
    return rows


def table_text(summaries: Sequence[dict[str, Any]]) -> str:
    return "\n\n".join(align(table_rows(some)) for some in batched(summaries, COLUMNS))


def align(rows: Sequence[Sequence[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("   ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)


def _spelt(summary: dict[str, Any]) -> dict[str, str]:
    cells = {name: _cell(name, value) for name, value in summary.items() if name in _TITLES and value is not None}
    cells["offered"] = _cell("offered", summary["request_rate"] or "all at once")
    if "slot_steps" in summary:
        cells["slot_use"] = f"{summary['useful_slot_steps']:,} of {summary['slot_steps']:,}"
    return cells


def _cell(name: str, value: float | str) -> str:
    if isinstance(value, str):
        return value
    if name in _SHARES:
        return f"{value:.1%}"
    if isinstance(value, int) or not value:
        return f"{value:,.0f}"
    return f"{value:,.{min(max(2 - math.floor(math.log10(abs(value))), 0), 3)}f}"  # three digits
