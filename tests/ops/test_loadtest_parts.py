"""The load test's configs, arithmetic and verdict, with no server."""

import json
import math
import re
from collections import defaultdict
from itertools import islice
from pathlib import Path

import msgspec
import pytest
from google.protobuf import json_format
from prometheus_client import generate_latest

from jaxserve.core.messages import EngineOutputs, Stats
from jaxserve.processing.stats import IterationStats
from jaxserve.server.metrics import Metrics
from jaxserve.v1 import inference_pb2 as pb
from scripts.ghz.__main__ import main
from scripts.ghz.figures import figures, growth, parse_metrics, quantile
from scripts.ghz.run import Reading, Report, Run
from scripts.ghz.scenario import READY, Scenario
from scripts.ghz.verdict import as_text, judge
from tests.ops import ghz_stand_in

CANCELED = "rpc error: code = Canceled desc = context canceled"
FULL = "rpc error: code = ResourceExhausted desc = the waiting queue is full"


def scenario(name, duration=None, rate=None, concurrency=None):
    return Scenario(name, duration, rate, concurrency)


def scrape(metrics):
    return parse_metrics(generate_latest(metrics.registry).decode())


def verdict(name, statuses, errors=None, count=None, before=None, after=None):
    """Of a report with every field of ghz's `runner.Report`, and a server that agrees unless told otherwise."""
    report = {
        "date": "2026-01-05T10:00:00Z",
        "name": name,
        "endReason": "timeout",
        "options": {"call": "jaxserve.v1.InferenceService/Generate", "insecure": True, "binary": False, "CPUs": 2},
        "count": sum(statuses.values()) if count is None else count,
        "total": 2_000_000_000,
        "average": 30_000_000,
        "fastest": 10_000_000,
        "slowest": 90_000_000,
        "rps": 5.0,
        "errorDistribution": errors or {},
        "statusCodeDistribution": statuses,
        "latencyDistribution": [{"percentage": 50, "latency": 25_500_000}] if "OK" in statuses else None,
        "histogram": [{"mark": 0.01, "count": 1, "frequency": 1}] if "OK" in statuses else None,
        "details": None,
    }
    start = scrape(Metrics()) | (before or {})
    counted = {
        ("requests_total", "OK"): statuses.get("OK", 0),
        ("requests_total", "CANCELLED"): statuses.get("Canceled", 0),
    }
    readings = [Reading(0, start), Reading(2, defaultdict(float, start | counted | (after or {})))]
    return judge(Run(msgspec.json.decode(json.dumps(report), type=Report), readings), scenario(name))


@pytest.mark.parametrize("name", READY)
def test_ready_config_has_only_keys_of_ghz_and_payloads_that_all_differ(name):
    config = scenario(name).config
    ghz_stand_in.check(config)
    service, method = config["call"].split("/")
    described = pb.DESCRIPTOR.pool.FindServiceByName(service).methods_by_name[method]
    assert described.input_type is pb.GenerateRequest.DESCRIPTOR
    sent = [json_format.Parse(text, pb.GenerateRequest()) for text in islice(ghz_stand_in.payloads(config), 50)]
    assert len({request.cache_salt for request in sent}) == len({request.prompt for request in sent}) == 50
    assert all(request.sampling.ignore_eos and request.sampling.max_tokens for request in sent)


@pytest.mark.parametrize("top", [2, 7, 8, 9, 20, 256, 1001])
def test_ramp_reaches_its_top_before_the_run_ends(top):
    ramp = scenario("ramp", concurrency=top)
    ghz_stand_in.check(ramp.config)
    assert ramp.stages[-1] == top and 2 <= len(ramp.stages) <= 8


def test_own_config_may_have_any_go_duration(tmp_path):
    (path := tmp_path / "own.json").write_text(json.dumps(scenario("ramp").config | {"duration": "1m29.5s500ms"}))
    assert scenario(str(path), concurrency=2).stage_seconds == 30


def test_figures_count_only_what_happened_between_two_scrapes():
    metrics = Metrics()
    no_step = EngineOutputs([], Stats())
    metrics.observe(no_step, IterationStats(first_token_seconds=[50], prompt_tokens=1000))
    before = scrape(metrics)
    metrics.observe(no_step, IterationStats([0.11, 0.12, 0.13, 0.24], prompt_tokens=200, cached_tokens=50))
    metrics.requests.labels("grpc", "OK").inc(4)
    expected = {"calls_per_s": 2, "prompt_tokens_per_s": 100, "output_tokens_per_s": 0, "cached_percent": 25}
    expected |= {"ttft_mean_ms": 150, "ttft_p50_ms": 100 + 50 * 2 / 3, "ttft_p99_ms": 296}
    expected |= dict.fromkeys(["itl_mean_ms", "itl_p50_ms", "itl_p99_ms"])
    assert figures(growth(before, scrape(metrics)), 2) == pytest.approx(expected)


def test_quantile_past_the_last_bound_is_that_bound():
    assert quantile(0.99, [(1, 1), (2, 1), (math.inf, 10)]) == 2


def test_metrics_of_another_program_are_refused():
    with pytest.raises(ValueError, match="not jaxserve's"):
        parse_metrics("go_goroutines 7\n")


def test_sound_run_passes_with_times_in_milliseconds():
    text = as_text(verdict("steady", {"OK": 10}))
    assert text.startswith("ghz: 10 calls in 2.0 s: 10 OK\nWhole call, ms: p50 25.5\n") and text.endswith("\nPASSED")
    assert verdict("cancel", {"OK": 1, "Canceled": 9}, {CANCELED: 9}).failures == []


@pytest.mark.parametrize(
    ("name", "statuses", "changes", "failure"),
    [
        ("steady", {}, {}, "ghz made no call"),
        ("steady", {"OK": 9, "ResourceExhausted": 1}, {"errors": {FULL: 1}}, f"1 of 10 calls failed\n  1 x {FULL}"),
        ("steady", {"OK": 9}, {"count": 10}, "1 of 10 calls failed"),  # as in the sample of ghz's docs
        ("steady", {"Canceled": 2}, {"errors": {CANCELED: 2}}, f"2 of 2 calls failed\n  2 x {CANCELED}"),
        (
            "cancel",
            {"Canceled": 9, "ResourceExhausted": 1},
            {"errors": {CANCELED: 9, FULL: 1}},
            f"failed\n  1 x {FULL}",
        ),
        ("cancel", {"OK": 10}, {}, "saw no call cancelled"),
        ("cancel", {"Canceled": 9}, {"after": {("pages", "used"): 1}}, "still held requests or pages"),
        ("cancel", {"Canceled": 9}, {"after": {("requests_running", ""): 1}}, "still held requests or pages"),
        ("steady", {"OK": 10}, {"after": {("requests_total", "OK"): 0}}, "counted 0 calls and ghz 10"),
        ("steady", {"OK": 10}, {"after": {("process_start_time_seconds", ""): 1}}, "was restarted"),
    ],
)
def test_unsound_run_fails(name, statuses, changes, failure):
    found = verdict(name, statuses, **changes)
    assert len(found.failures) == 1 and failure in as_text(found) and "PASSED" not in as_text(found)


def test_other_clients_and_a_lost_engine_are_warned_of_and_fail_nothing():
    after = {("requests_total", "OK"): 5, ("pages", "used"): 3, ("engine_restarts_total", ""): 1}
    found = verdict("cancel", {"Canceled": 9}, after=after)
    assert found.failures == [] and "other clients" in found.warnings[0] and "restarts: 1" in found.warnings[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("stedy", "give steady, ramp, cancel"),
        ("absent.json", "cannot read absent.json"),
        ("types.json", "types.json is not a ghz config"),
        ("units.json", 'such as "90s"'),
        ("--rate 0.5", "a whole number from 1"),
        ("--duration 0", "a whole number from 1"),
        ("--concurrency 4", "use --rate"),
        ("ramp --concurrency 1", "2 or more"),
        ("--server http://localhost:1", "HOST:PORT"),
        ("--tls-cert a.pem", "go together"),
        ("--json absent/a.json", "can be written"),
        ("empty.json --json ./empty.json", "would overwrite"),
    ],
)
def test_mistake_gives_one_line_and_status_2(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "absent")  # so that a mistake that gets through loads nothing
    for name, config in {"types": {"duration": 5}, "units": {"stream-call-duration": "5"}, "empty": {}}.items():
        Path(f"{name}.json").write_text(json.dumps(config))
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize("key", ["s3cret key", "s3cret{{"])
def test_key_that_ghz_cannot_send_is_refused_and_not_quoted(key, monkeypatch, capsys):
    monkeypatch.setenv("JAXSERVE_API_KEY", key)
    monkeypatch.setenv("PATH", "absent")
    assert main([]) == 2
    assert re.search("API.KEY", error := capsys.readouterr().err, re.IGNORECASE) and "s3cret" not in error
