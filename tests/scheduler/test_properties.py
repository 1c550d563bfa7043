"""Random mixes of submits, cancels, NaN and steps over tiny pools. `world.py` holds the invariants."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from jaxserve.core.plan import Bind
from jaxserve.scheduler.scheduler import Scheduler
from tests.scheduler.world import VOCAB, World

SETUPS = st.fixed_dictionaries(
    {
        "slots": st.integers(1, 5),
        "budget": st.integers(1, 12),
        "page_size": st.integers(1, 4),
        "pages": st.integers(2, 10),
        "overlap": st.sampled_from([True, True, False]),
        "chunked": st.sampled_from([True, True, False]),
        "caching": st.sampled_from([True, True, False]),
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
        world = World(scheduler, **setup)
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

    run()


@pytest.mark.parametrize("examples", [300, pytest.param(1500, marks=pytest.mark.slow)])
def test_invariants_hold_under_any_workload(examples):
    exercise(Scheduler, examples)


class SizesPagesFromComputed(Scheduler):
    def _pages_lacking(self, lease):
        return self.shapes.pages_for(max(len(lease.request.tokens), lease.computed + 1)) - len(lease.pages)


class PublishesFromAClosedLease(Scheduler):
    def _commit_row(self, lease, result):
        if result.finite and not lease.open:
            self._confirm(lease, result.cursor)
        return super()._commit_row(lease, result)


class FixesSnapshotLengthAtPlanTime(Scheduler):
    """With preemption by recompute, a victim's snapshot is its tokens. Taken too early, it lacks the one in flight."""

    def _preempt_last(self):
        request = super()._preempt_last()
        request.snapshot_length = len(request.tokens)
        return request

    def _admit(self, request, victims):
        bind = super()._admit(request, victims)
        length = getattr(request, "snapshot_length", None)
        return bind and Bind(bind.slot, bind.spec, bind.tokens[:length], bind.cached_pages)


@pytest.mark.parametrize("planted", [SizesPagesFromComputed, PublishesFromAClosedLease, FixesSnapshotLengthAtPlanTime])
def test_a_planted_bug_is_caught(planted):
    with pytest.raises(AssertionError):
        exercise(planted, 300, phases=[Phase.generate])
