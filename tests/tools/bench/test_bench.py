"""`jaxserve bench`, `WatchSteps` and the batch's delay, mostly against a server with a scripted engine."""

import asyncio
import json
import subprocess
import sys

import grpc
import pytest

from jaxserve import Client, Error, SamplingParams
from jaxserve.cli import main
from jaxserve.core.step_stats import Step, Work
from jaxserve.engine_client.step_watch import StepWatch
from jaxserve.processing.memory_budget import MemoryBudget
from jaxserve.utils import limits
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub
from tests import tiny
from tests.forked import ForkedServer
from tests.server.helpers import eventually, metric, scripted_server
from tests.tools.sim.helpers import command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tiny_llama):
    with scripted_server(tiny_llama, "--max-num-seqs", 4) as started:
        yield started


@pytest.fixture(scope="module")
def static(tiny_llama):
    """Its batches wait for longer than its watchdog would."""
    flags = "--batching static --max-batch-delay-ms 1500 --watchdog-seconds 1 --max-num-seqs 4 --max-waiting 0"
    with scripted_server(tiny_llama, *flags.split()) as started:
        yield started


def bench(folder, server, flags):
    return command(folder, f"bench --server {server.address} {flags}")["runs"]


def test_a_run_counts_every_token_and_records_every_step(tmp_path, server, capsys):
    (run,) = bench(tmp_path, server, "--num-prompts 6 --input-len cycle:3,9 --output-len cycle:1,5,12")
    assert (run["completed"], run["total_input_tokens"], run["total_output_tokens"]) == (6, 36, 36)
    assert sum(step["work"]["tokens"] for step in run["steps"]) == 36 + 36 - 6
    assert all(step["end"] >= step["seconds"] > 0 for step in run["steps"])
    assert all(request["late_ms"] >= 0 for request in run["requests"])
    assert "Measured: " in capsys.readouterr().out


@pytest.mark.rotating
def test_a_run_and_the_metrics_count_the_drafts_that_spared_a_step(tmp_path, tiny_llama):
    with ForkedServer(
        tiny_llama, *tiny.flags(tiny.OPTIONS), "--speculative", "ngram", "--no-async-scheduling"
    ) as server:
        (run,) = bench(tmp_path, server, "--num-prompts 4 --max-concurrency 1 --input-len 4 --output-len 56")
        tried, accepted = (metric(server, f"jaxserve_{kind}_tokens_total") for kind in ("draft", "accepted_draft"))
    assert 0 < accepted == 4 * 56 - len(run["steps"]) < tried
    assert (run["draft_tokens"], run["draft_acceptance"]) == (tried, accepted / tried)


def test_no_request_is_sent_before_it_is_due_and_a_closed_loop_holds_its_limit(tmp_path, server):
    (run,) = bench(tmp_path, server, "--num-prompts 5 --request-rate 40 --burstiness inf --input-len 1 --output-len 2")
    assert [request["due"] for request in run["requests"]] == pytest.approx([0, 0.025, 0.05, 0.075, 0.1])
    assert min(request["late_ms"] for request in run["requests"]) >= 0
    (run,) = bench(tmp_path, server, "--num-prompts 12 --max-concurrency 2 --input-len 1 --output-len 99")
    assert max(step["work"]["rows"] + step["waiting"] for step in run["steps"]) <= 2


def test_prefixes_are_shared_within_a_run_and_never_between_runs(tmp_path, server):
    flags = "--num-prompts 4 --max-concurrency 1 --prefix-len 32 --input-len 20 --output-len 1 --request-rate inf inf"
    assert [run["cached_tokens"] for run in bench(tmp_path, server, flags)] == [3 * 32] * 2


def test_the_server_tokenizes_a_files_text_and_what_is_too_long_is_passed_over(tmp_path, server):
    texts = [("x" * 9999, "a"), ("hello", "there you")]
    entries = [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in texts]
    (tmp_path / "share.json").write_text(json.dumps(entries))
    (run,) = bench(tmp_path, server, f"--dataset {tmp_path / 'share.json'}")
    assert (run["total_input_tokens"], run["total_output_tokens"]) == (5, 9)


def test_servers_compare_side_by_side_and_refusals_are_counted_apart(tmp_path, server, static, capsys):
    flags = f"{static.address} --num-prompts 4 --input-len cycle:2,8 --output-len cycle:3,9"
    continuous, padded = bench(tmp_path, server, flags)
    assert (continuous["label"], continuous["padding_share"]) == ("continuous", 0)
    assert (padded["label"].split(",")[0], padded["useful_slot_steps"], padded["slot_steps"]) == ("static", 24, 36)
    (run,) = bench(tmp_path, static, "--num-prompts 40 --input-len 1 --output-len 127")
    assert run["failures"] == {"RESOURCE_EXHAUSTED": 40 - run["completed"]}
    assert run["total_output_tokens"] == 127 * run["completed"]
    assert "failed with RESOURCE_EXHAUSTED: the waiting queue is full" in capsys.readouterr().out


def test_a_run_in_which_everything_fails_exits_1_and_keeps_its_file(tmp_path, static):
    flags = f"--num-prompts 1 --input-len 1 --output-len 1 --timeout 0.2 --json {tmp_path / 'a.json'}"
    assert main(["bench", "--server", static.address, *flags.split()]) == 1
    assert json.loads((tmp_path / "a.json").read_text())["runs"][0]["failures"] == {"DEADLINE_EXCEEDED": 1}


def test_a_batch_that_never_fills_runs_after_its_delay_and_is_no_stall(static):
    with Client(static.address) as client:
        assert len(client.generate("a", SamplingParams(max_tokens=3), progress=False)[0].token_ids) == 3


def test_a_measured_run_calibrates_the_simulator_and_lends_it_the_servers_options(tmp_path, server):
    load = "--num-prompts 16 --input-len 20 --output-len uniform:20:60"
    (measured,) = bench(tmp_path, server, load)
    path = (tmp_path / "results.json").rename(tmp_path / "measured.json")
    for step in measured["steps"]:
        step["seconds"] = 0.004 + 0.001 * step["work"]["token_bucket"]
    path.write_text(json.dumps({"runs": [measured]}))
    same, single = command(tmp_path, f"simulate --calibrate {path} {load} --compare continuous max-num-seqs=1")["runs"]
    assert same["options"] == measured["options"] and same["mean_batch"] > 3
    wide = command(tmp_path, f"simulate --calibrate {path} {load} --max-num-seqs 16")["runs"][0]
    assert same["warnings"] == [] and "sizes that the measured run hardly had" in wide["warnings"][0]
    assert single["median_tpot_ms"] == pytest.approx(5, rel=0.01)


def test_a_watch_ends_with_the_server(tiny_llama):
    with scripted_server(tiny_llama) as server, grpc.insecure_channel(server.address) as channel:
        watch = InferenceServiceStub(channel).WatchSteps(pb.WatchStepsRequest(), timeout=30)
        watch.initial_metadata()
        server.process.terminate()
        with pytest.raises(grpc.RpcError, match="the server is stopping"):
            list(watch)
        assert server.process.wait(30) == 0


def test_a_watcher_that_falls_behind_gets_its_steps_and_then_an_error():
    step = Step(end=1, seconds=1, work=Work(), padding=0, slots="", victims=[], waiting=0, pages_used=0)
    read, counted = [], []

    async def read_all():
        async with MemoryBudget(2**30).account() as account:
            watch = StepWatch()
            for _ in range(limits.UNREAD_STEPS + 5):
                watch.add(step)
            while True:
                counted.append(account.size)
                read.extend(await watch.read())

    with pytest.raises(Error, match="steps behind"):
        asyncio.run(read_all())
    assert len(read) == limits.UNREAD_STEPS and counted[0] > 10**6 and counted[-1] == 0


@pytest.mark.parametrize(("victim", "status"), [("server", 1), ("client", 130)])
def test_a_lost_server_or_a_signal_ends_the_sweep_with_what_was_measured_and_no_verdict(
    tmp_path, tiny_llama, victim, status
):
    with scripted_server(tiny_llama) as server, Client(server.address) as client:
        flags = f"--server {server.address} --input-len 1 --output-len 2 --request-rate 2 1 --goodput ttft:900"
        words = [sys.executable, "-m", "jaxserve", "bench", *flags.split(), "--json", tmp_path / "a.json"]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
            eventually(lambda: client.stats().steps > 4)
            server.process.kill() if victim == "server" else process.terminate()
            assert "rate that" not in process.communicate(timeout=30)[0] and process.returncode == status
    (run,) = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert run["completed"] >= 2 and run["failures"]["NOT_SENT"] > 50 and run["completed"] + run["failed"] == 100
