"""Figures from the literature on continuous batching, derived from the simulator."""

import pytest

from jaxserve.config.options import Options
from jaxserve.core.messages import RequestSpec
from jaxserve.scheduler.scheduler import Scheduler
from jaxserve.tools.sim.chips import Chip
from jaxserve.tools.sim.machine import on_chip
from jaxserve.tools.sim.model_size import size_from_figures
from tests.tools.sim.helpers import simulate

LENGTHS = [256, 209, 1281, 660, 695, 487, 1052, 1891]


def test_a_decode_step_costs_nearly_the_same_at_batch_1_and_8(tmp_path):
    flags = "--input-len 512 --output-len 2 --max-num-batched-tokens 4096 --num-prompts"
    one, eight = (simulate(tmp_path, f"{flags} {batch}")[0]["median_itl_ms"] for batch in (1, 8))
    assert (round(one, 1), round(eight, 1)) == (6.9, 7.8)
    assert 8 / eight * 1000 == pytest.approx(1024, rel=0.01)
    assert round(8 / eight * one, 1) == 7.0


@pytest.mark.parametrize("overlap", ["", "--no-async-scheduling"])
def test_a_static_batch_uses_82_of_126_slot_steps(tmp_path, overlap):
    flags = f"--num-prompts 6 --max-num-seqs 6 --output-len cycle:11,10,19,21,13,8 {overlap}"
    runs = simulate(tmp_path, f"{flags} --compare static continuous")
    assert [(run["useful_slot_steps"], run["slot_steps"]) for run in runs] == [(82, 126), (82, 82)]


def test_memory_binds_at_30_reserved_sequences_and_compute_at_150_with_pages(tmp_path):
    prompts = ",".join(str(length - 1) for length in LENGTHS)
    flags = f"--num-prompts 8 --input-len cycle:{prompts} --output-len 1 --max-model-len 4096"
    reserved, paged = simulate(tmp_path, f"{flags} --compare reserved continuous")
    assert (reserved["memory_batch"], reserved["binds"]) == (30, "memory")
    assert (paged["memory_batch"], paged["compute_batch"], paged["binds"]) == (153, 150, "compute")


@pytest.mark.parametrize(("reserved", "fit"), [(True, 30), (False, pytest.approx(153, rel=0.01))])
def test_the_scheduler_admits_as_many_as_the_simulator_says_fit(reserved, fit):
    options = Options(page_size=16, memory_fraction=1, max_num_batched_tokens=10**6, prefix_caching=False)
    size = size_from_figures(13.5e9, 2**19, 4096, 2)
    engine = on_chip("", options, Chip("gpu", 300, 2, 80, 64), size, reserved=reserved)
    scheduler = Scheduler(engine.shapes, engine.options)
    for id, length in enumerate(LENGTHS * 25):
        scheduler.submit(RequestSpec(id, [0] * length, length + 1), 0)
    scheduler.plan(0)
    assert len(scheduler.running) == fit
    wastes = [len(lease.pages) * engine.shapes.page_size - len(lease.request.tokens) for lease in scheduler.running]
    assert max(wastes) == (4096 - 209 if reserved else 15)


def test_whole_prompts_stall_decodes_for_90_ms_and_chunks_do_not(tmp_path):
    load = "--num-prompts 60 --request-rate 10 --input-len uniform:256:2048 --output-len uniform:32:256"
    whole, chunked = simulate(tmp_path, f"{load} --max-num-seqs 32 --compare unchunked max-num-batched-tokens=256")
    assert whole["max_itl_ms"] >= 90 and whole["stalls"] > 0
    assert chunked["max_itl_ms"] < 2 * whole["median_itl_ms"] and chunked["stalls"] == 0
