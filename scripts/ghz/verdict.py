"""Judges a run, and lays it out. ghz exits 0 however many of its calls fail."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from jaxserve.utils.errors import brief
from scripts.ghz.figures import TITLES, Counts, Figures, calls, figures, growth, is_idle
from scripts.ghz.run import SETTLE_SECONDS, Run
from scripts.ghz.scenario import Scenario

SHOWN_ERRORS = 3


@dataclass
class Verdict:
    calls: int
    seconds: float
    statuses: dict[str, int]
    latency_ms: dict[str, float]
    server: dict[str, Figures] = field(default_factory=dict)  # by stage, and then "all"
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def judge(run: Run, scenario: Scenario) -> Verdict:
    report = run.report
    latencies = {f"p{one.percentage}": one.latency / 1e6 for one in report.latency_distribution or []}
    verdict = Verdict(report.count, report.total / 1e9, report.status_code_distribution, latencies)
    expected = ["OK", "Canceled"] if scenario.cancels else ["OK"]
    answered = sum(verdict.statuses.get(status, 0) for status in expected)
    if report.count == 0:
        verdict.failures.append("ghz made no call")
    elif answered < report.count:
        errors = Counter(report.error_distribution).most_common()
        errors = [(text, count) for text, count in errors if not (scenario.cancels and "code = Canceled" in text)]
        lines = [f"\n  {count} x {brief(text)}" for text, count in errors[:SHOWN_ERRORS]]
        verdict.failures.append(f"{report.count - answered} of {report.count} calls failed{''.join(lines)}")
    if run.lost:
        verdict.failures.append(run.lost)
        return verdict

    before, after = run.readings[0].counts, run.readings[-1].counts
    grown = growth(before, after)
    if grown["process_start_time_seconds", ""] or grown["generated_tokens_total", ""] < 0:
        verdict.failures.append("the server was restarted, so its figures are lost")
        return verdict
    _judge_server(verdict, grown, answered)
    if scenario.cancels and not grown["requests_total", "CANCELLED"]:
        verdict.failures.append("the server saw no call cancelled")
    if scenario.cancels and is_idle(before) and not is_idle(after) and calls(grown) <= report.count:
        verdict.failures.append(f"the server still held requests or pages {SETTLE_SECONDS} s after the last cancel")
    for clients, (start, end) in zip(scenario.stages, pairwise(run.readings), strict=False):
        verdict.server[f"concurrency {clients}"] = figures(growth(start.counts, end.counts), end.time - start.time)
    verdict.server["all"] = figures(grown, verdict.seconds)
    return verdict


def _judge_server(verdict: Verdict, grown: Counts, answered: int) -> None:
    counted = f"the server counted {calls(grown)} calls and ghz {verdict.calls}"
    if calls(grown) < answered:
        verdict.failures.append(f"{counted}; --http-port must be of the one server that --server leads to")
    elif calls(grown) > verdict.calls:
        verdict.warnings.append(f"{counted}, so its figures include other clients' load")
    if restarts := grown["engine_restarts_total", ""]:
        verdict.warnings.append(f"the engine was lost during the run (restarts: {restarts:.0f})")


def as_text(verdict: Verdict) -> str:
    statuses = ", ".join(f"{count} {status}" for status, count in verdict.statuses.items())
    lines = [f"ghz: {verdict.calls} calls in {verdict.seconds:.1f} s: {statuses or 'none'}"]
    if shown := [
        f"{name} {verdict.latency_ms[name]:.1f}" for name in ("p50", "p90", "p99") if name in verdict.latency_ms
    ]:
        lines.append(f"Whole call, ms: {', '.join(shown)}")
    if verdict.server:
        rows = [["Server, times in ms", *TITLES.values()]]
        for label, found in verdict.server.items():
            rows.append([label, *("-" if found[name] is None else f"{found[name]:.1f}" for name in TITLES)])
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines += ["", *("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)]
    lines += ["", *(f"Warning: {text}" for text in verdict.warnings)]
    return "\n".join(lines + ([f"FAILED: {text}" for text in verdict.failures] or ["PASSED"]))
