"""`--target-tpot-ms`, on a virtual clock."""

import random

import numpy as np
import pytest

from jaxserve.config.options import Options
from jaxserve.core.shapes import Shapes
from jaxserve.tools.bench.settings import LoadSettings
from jaxserve.tools.bench.workload import Item, Workload
from jaxserve.tools.sim.chips import CHIPS
from jaxserve.tools.sim.fleet import Modelled
from jaxserve.tools.sim.model_size import size_from_figures
from jaxserve.tools.sim.roofline import Roofline
from jaxserve.tools.sim.simulation import simulate
from tests.tools.sim.helpers import command

SHAPES = Shapes(context=32768, slots=32, max_num_batched_tokens=4096, page_size=64, pages=4096)


class Noisy(Roofline):
    """Up to a tenth either way, and after `slow_from` steps half as fast."""

    def __init__(self, slow_from=10**9):
        super().__init__(CHIPS["h100"], size_from_figures(16e9, 2**17, SHAPES.context, 2), SHAPES.page_size)
        vars(self).update(noise=random.Random(0), steps=iter(range(10**9)), slow_from=slow_from)

    def seconds(self, work):
        return super().seconds(work) * self.noise.uniform(0.9, 1.1) * (2 if next(self.steps) > self.slow_from else 1)


class Pausing(Noisy):
    """The first two steps of 32 tokens take a tenth of a second more."""

    def seconds(self, work):
        pauses = vars(self).setdefault("pauses", [0.1, 0.1])
        return super().seconds(work) + (pauses.pop() if work.token_bucket == 32 and pauses else 0)


def run(target, prompt, cost=None):
    """Eight streams, with more long prompts behind them than the engine can take."""
    streams = [Item(64, 800, None, 0, 0.0)] * 8
    prompts = [Item(prompt, 1, None, 0, 0.1 + 0.01 * turn) for turn in range(1_200_000 // prompt)]
    workload = Workload(LoadSettings(), streams + prompts)
    subject = Modelled("", Options(target_tpot_ms=target), SHAPES, cost or Noisy())
    result = simulate(subject, workload, workload.own_rate)
    return np.percentile(result.latencies["itl"], 99), [step for step in result.steps if step.mixed]


def test_without_a_target_long_prompts_make_long_gaps():
    assert run(None, 4000)[0] > 60


@pytest.mark.parametrize(("target", "prompt"), [(8, 4000), (15, 4000), (40, 4000), (20, 30000)])
def test_gaps_keep_to_the_target_and_prompts_get_most_of_it(target, prompt):
    gap, steps = run(target, prompt)
    assert gap <= 1.25 * target
    assert 1000 * np.mean([step.seconds for step in steps]) > 0.6 * target
    assert all(step.slots.count("d") == 8 for step in steps[5:-5])


def test_the_budget_follows_a_machine_that_slows_down():
    _, steps = run(30, 4000, Noisy(slow_from=200))
    assert max(step.seconds for step in steps[250:]) <= 1.25 * 0.030


def test_prompts_still_advance_under_a_target_out_of_reach():
    gap, steps = run(1, 4000)
    assert gap < 8 and len(steps) > 700 and min(step.work.tokens for step in steps[5:-5]) > 8


def test_a_pause_in_a_buckets_first_steps_does_not_rule_it_out_for_long():
    _, steps = run(15, 4000, Pausing())
    assert np.median([step.work.tokens for step in steps[250:]]) >= 512


@pytest.mark.slow
def test_long_hits_on_the_host_arrive_over_several_steps(tmp_path):
    load = "--num-prompts 150 --request-rate 15 --prefix-len 3000 --num-prefixes 20 --input-len 500 --output-len 60"
    engine = "--chip h100 --weights-gb 16 --kv-mib 0.125 --num-pages 600 --preemption swap --swap-space 32"
    free, paced = command(tmp_path, f"simulate {engine} {load} --compare swap target-tpot-ms=8")["runs"]
    assert free["p99_itl_ms"] > 1.25 * 8 >= paced["p99_itl_ms"]
    assert paced["cached_tokens"] > 0.9 * free["cached_tokens"] and paced["pages_swapped_in"] > 1000
