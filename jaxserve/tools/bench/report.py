"""Renders results as one self-contained HTML page."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from jaxserve.tools.bench import charts
from jaxserve.tools.bench.results import Results, highest_rate
from jaxserve.tools.bench.run import Run
from jaxserve.tools.bench.table import table_rows


def render(results: Results) -> str:
    shown = [_telling_run(runs, results) for runs in results.subjects]
    rates = ", ".join(f"{run.label} at {run.rate:.4g}" for run in shown)
    which = f" Requests a second: {rates}." if len(results.runs) > len(shown) else ""
    sections = [
        ("Throughput against latency", "A point for each rate.", charts.trade_off(results.subjects)),
        ("Latency distributions", f"These are of completed requests.{which}", charts.distributions(shown)),
        ("Pool use and queue length", f"At the end of each step.{which}", charts.pressure(shown)),
        ("Step time", f"A point for each step.{which}", charts.step_times(shown)),
        ("Slots", f"What each slot was doing.{which}", charts.timelines(shown)),
    ]
    values: dict[str, Any] = {
        "results": results,
        "table": table_rows(results.summaries),
        "sections": [(title, note, b64encode(charts.png(figure)).decode()) for title, note, figure in sections],
        "options": [(run.label, run.options) for run in shown],
    }
    pages = Environment(loader=PackageLoader("jaxserve.tools.bench", "."), autoescape=True, undefined=StrictUndefined)
    return pages.get_template("report.html").render(values)


def _telling_run(runs: Sequence[Run], results: Results) -> Run:
    """Returns a sweep's run at the highest rate that met the target, or else at the highest of all."""
    rate = highest_rate(runs, results.settings) or max(run.rate for run in runs)
    return next(run for run in runs if run.rate == rate)
