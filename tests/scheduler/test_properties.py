"""Random mixes of submits, cancels, NaN and steps over tiny pools. `world.py` holds the invariants."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from msgspec import structs

from jaxserve.scheduler.scheduler import Scheduler
from tests.scheduler.world import VOCAB, World

AMPLE = 12 * 30  # every request of a workload could be swapped out with the whole pool
SETUPS = st.fixed_dictionaries(
    {
        "slots": st.integers(1, 5),
        "max_num_batched_tokens": st.integers(1, 12),
        "page_size": st.integers(1, 4),
        "pages": st.integers(2, 10),
        "overlap": st.sampled_from([True, True, False]),
        "chunked": st.sampled_from([True, True, False]),
        "caching": st.sampled_from([True, True, False]),
        "host_pages": st.sampled_from([0, 1, 3, 6, AMPLE]),
        "windows": st.sampled_from([(None,)] * 3 + [(3,), (None, 2), (6, 6, None)]),
        "state_snapshots": st.sampled_from([None] * 3 + [0, 1, 4]),
        "drafts": st.sampled_from([0, 0, 1, 3]),
        "draft_cost": st.sampled_from([0, 0, 0.05]),
        "policy": st.sampled_from(
            [{}] * 3
            + [{"target_tpot_ms": 0.5}] * 2
            + [{"batching": "static"}, {"batching": "dynamic", "max_batch_delay_ms": 2}]
        ),
    }
)
SUBMIT = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(0, 1), min_size=1, max_size=12),  # two tokens, so that prefixes often match
        "max_tokens": st.integers(1, 14),
        "seed": st.integers(0, 2),
        "stop_ids": st.sets(st.integers(0, VOCAB - 1), max_size=1),
        "priority": st.integers(-1, 1),
        "salt": st.sampled_from(["", "", "tenant"]),
        "scored": st.sampled_from([False, False, True]),
    }
)
ACTIONS = st.lists(
    st.tuples(SUBMIT, st.integers(0, 4), st.sampled_from([None] * 6 + ["nan", *range(3)])), min_size=2, max_size=12
)


def exercise(scheduler, examples, phases=tuple(Phase)):
    @settings(
        max_examples=examples,
        phases=phases,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(SETUPS, ACTIONS)
    def run(setup, actions):
        states = {"recurrent": setup["state_snapshots"] is not None, "state_snapshots": setup["state_snapshots"] or 0}
        states["host_states"] = setup["host_pages"] // 3 * states["recurrent"]
        world = World(scheduler, **setup | states | {"pages": setup["pages"] * len(setup["windows"])})
        for request, steps, mishap in actions:
            prompt = request["prompt"][: world.shapes.context - 1]
            max_tokens = min(request["max_tokens"], world.shapes.context - len(prompt))
            newest = world.submit(**request | {"prompt": prompt, "max_tokens": max_tokens})
            world.step(steps)
            if mishap == "nan":
                world.device.poison_next = True
            elif mishap is not None:
                world.cancel(max(newest - mishap, 0))
        world.drain()
        if setup["host_pages"] == AMPLE:
            assert world.device.recomputed == 0, "a swapped request lost some of its KV"

    run()


@pytest.mark.parametrize("examples", [300, pytest.param(1500, marks=[pytest.mark.slow, pytest.mark.thorough])])
def test_invariants_hold_under_any_workload(examples):
    exercise(Scheduler, examples)


class SizesPagesFromComputed(Scheduler):
    def _cover(self, lease, tokens, victims):
        return super()._cover(lease, max(len(lease.request.tokens), lease.computed + 1), victims)


class PublishesFromAClosedLease(Scheduler):
    def _commit_row(self, lease, result):
        event = super()._commit_row(lease, result)
        if result.finite and not lease.open and self.shapes.windows == (None,):
            self.kv_cache.advance(lease)
        return event


class FixesSwappedLengthAtPlanTime(Scheduler):
    def _preempt_last(self):
        request = super()._preempt_last()
        request.swapped = request.swapped._replace(source=replace(request.swapped.source))
        return request


class SwapsOutAfterTheStep(Scheduler):
    def plan(self, now):
        host = self.kv_cache.host
        earlier, host.copies = host.copies, []
        plan = super().plan(now)
        host.copies += [copy for copy in plan.copies if copy.out]
        return structs.replace(plan, copies=earlier + [copy for copy in plan.copies if not copy.out])


class GivesBackAWindowOnThePlan(Scheduler):
    def _row(self, demand, count, *rest):
        (lease, start, _), row = demand, super()._row(demand, count, *rest)
        confirmed = lease.computed
        if self.shapes.windows != (None,) and start + count <= len(lease.request.tokens):
            lease.computed = start + count
            self.kv_cache.advance(lease)
            lease.computed = confirmed
        return row


class HitsWithNoStateSnapshot(Scheduler):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.kv_cache.states.allow = lambda key: True


class TakesDraftsInFlightForRejected(Scheduler):
    def _demand(self, lease):
        _, cursor, want = super()._demand(lease)
        row = self._in_flight[-1].rows.get(lease) if self._in_flight else None
        return lease, cursor - (row.drafts if row else 0), want


PLANTED = SizesPagesFromComputed, PublishesFromAClosedLease, FixesSwappedLengthAtPlanTime, SwapsOutAfterTheStep
PLANTED += GivesBackAWindowOnThePlan, HitsWithNoStateSnapshot, TakesDraftsInFlightForRejected


@pytest.mark.parametrize("planted", PLANTED)
def test_a_planted_bug_is_caught(planted):
    with pytest.raises((AssertionError, IndexError)):  # the second, from a row that has no page
        exercise(planted, 300, phases=[Phase.generate])
