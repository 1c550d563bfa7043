"""Random mixes of submits, cancels, NaN and steps over tiny pools. `world.py` and `queue_rules.py` check."""

import random
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from msgspec import structs

from jaxserve.scheduler import fair_shares, tenant_queue
from jaxserve.scheduler.adapter_slots import AdapterSlots
from jaxserve.scheduler.admission import Admission
from jaxserve.scheduler.deadlines import Deadlines
from jaxserve.scheduler.kv.conversations import Conversations
from jaxserve.scheduler.kv.page_pool import PagePool
from jaxserve.scheduler.kv.retention import Retention
from jaxserve.scheduler.queue import WaitingQueue
from jaxserve.scheduler.request import PageKeys
from jaxserve.scheduler.scheduler import Scheduler
from jaxserve.scheduler.shared_prefixes import SharedPrefixes
from tests.scheduler.queue_rules import AMPLE_SECONDS
from tests.scheduler.world import PRIVILEGED, VOCAB, World, run_alone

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
        "draft_cost": st.sampled_from([0, 0, 0.05, 0.3]),
        "draft_head": st.sampled_from([False, False, True]),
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
        "tenant": st.sampled_from(["", "", "", "heavy", PRIVILEGED]),
        "ttft": st.sampled_from([None] * 6 + [0.002, AMPLE_SECONDS]),
        "timeout": st.sampled_from([None] * 6 + [0, 0.01, AMPLE_SECONDS]),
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


def crowd(seed):
    """A longer queue than `exercise` makes: floods of small requests, conversations, and a pool that they outgrow."""
    generator = random.Random(seed)
    sizes = {"slots": generator.randint(1, 3), "page_size": 2, "pages": generator.choice([12, 24])}
    world = World(**sizes, max_num_batched_tokens=generator.choice([4, 16]), overlap=seed % 3 > 0)
    tenants = generator.choice([[""], ["", "heavy"], ["", "heavy", PRIVILEGED]])
    if seed % 2:
        for tenant in tenants:
            for _ in range(40):
                world.submit(generator.choices(range(5), k=3), 2, tenant=tenant)
            world.step(2)
        world.drain()
    for _ in range(40):
        request = {
            "prompt": generator.choices(range(2), k=generator.randint(1, 12)),
            "tenant": generator.choice(tenants),
        }
        earlier = generator.choice(world.specs[-8:]) if world.specs else None
        if earlier and len(earlier.prompt) < 16 and generator.random() < 0.7:
            request = {"prompt": [*earlier.prompt, *run_alone(earlier), 1], "tenant": earlier.tenant}
        timeout = generator.choice([None] * 5 + [0, 0.02, AMPLE_SECONDS])
        newest = world.submit(**request, max_tokens=2, priority=generator.choice([0] * 5 + [-1]), timeout=timeout)
        world.step(generator.choice([0, 0, 0, 1, 3, 12]))
        if generator.random() < 0.05:
            world.cancel(newest)
    world.step()
    world.drain()
    world.now += AMPLE_SECONDS
    world.step()


CROWDS = range(24)


@pytest.mark.parametrize("seed", CROWDS)
def test_invariants_hold_in_a_crowd(seed):
    crowd(seed)


def fine_tunes(seed):
    """More adapters than slots: a stream that keeps two of them busy, and now and then a request for another."""
    generator = random.Random(seed)
    policy = [{}, {}, {}, {"batching": "dynamic", "max_batch_delay_ms": 2}][seed % 4]
    sizes = {"slots": generator.choice([3, 6]), "page_size": 2, "pages": generator.choice([12, 48])}
    extras = {"host_pages": generator.choice([0, 20]), "drafts": generator.choice([0, 0, 2]), "overlap": seed % 3 > 0}
    world = World(**sizes, **extras, adapter_slots=generator.randint(1, 2), policy=policy)
    for number in range(60):
        rare = generator.random() < 0.15
        newest = world.submit(
            generator.choices(range(2), k=generator.randint(1, 5)),
            generator.randint(4, 7),
            adapter=generator.choice(["", "c", "d", "e"]) if rare else "ab"[number % world.shapes.adapter_slots],
            priority=generator.choice([0, 0, -1]) * rare,
            tenant=generator.choice(["", "heavy"]) * (seed % 2),
        )
        world.step(generator.choice([1, 2]))
        if generator.random() < 0.05:
            world.cancel(newest)
    world.drain()


FINE_TUNES = range(24)


@pytest.mark.parametrize("seed", FINE_TUNES)
def test_invariants_hold_with_more_adapters_than_slots(seed):
    fine_tunes(seed)


def never_closes_a_slot(self, request, outranked):
    return not self.has_room(request, outranked)


def keys_with_no_adapter(self, tokens, page_size, salt, adapter, init=PageKeys.__init__):
    init(self, tokens, page_size, salt)


ADAPTER_BUGS = [
    (AdapterSlots, "defers", never_closes_a_slot, "starves"),
    (AdapterSlots, "_free_slot", lambda self: 0, "another's adapter"),
    (PageKeys, "__init__", keys_with_no_adapter, "wrong token"),
]


@pytest.mark.parametrize(("owner", "name", "bug", "invariant"), ADAPTER_BUGS, ids=[bug[3] for bug in ADAPTER_BUGS])
def test_a_bug_planted_in_the_adapters_breaks_its_own_invariant(monkeypatch, owner, name, bug, invariant):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=invariant):
        for seed in FINE_TUNES:
            fine_tunes(seed)


def test_the_base_passes_a_request_that_waits_for_an_adapter_slot_and_an_urgent_one_takes_the_slot():
    world = World(adapter_slots=1)
    world.submit([1], 30, adapter="a")
    waits, base = world.submit([1], 2, adapter="b"), world.submit([1], 2)
    world.step(4)
    assert list(world.endings) == [base]
    urgent = world.submit([1], 2, adapter="c", priority=-1)
    world.step(4)
    assert list(world.endings) == [base, urgent] and not world.outputs[waits]
    world.drain()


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


def charge_with_no_weight(self, lease, tenant, output, charge=fair_shares.FairShares.charge):
    self.busy[tenant].weight = 1
    return charge(self, lease, tenant, output)


def oldest_first(self):
    return min(self.busy.values(), key=lambda account: account.queue.requests[0].rank)


def start_behind_everyone(self, tenant):
    return max((account.time + 20 for account in self.busy.values()), default=0)


def pass_with_any_hit(request, first):
    fits = first.passed_by + request.expected_tokens <= first.expected_tokens
    return fits and request.spec.priority == first.spec.priority and not first.started


def drop_the_waiting_first(self):
    if self._claims:
        self._kv_cache.pool.unclaim(self._claims.popitem()[1])
    else:
        self.conversations.drop_least_likely()


def refuse_by_the_clock(self, request):
    return float(request.spec.last_token_by == request.arrival)


QUEUE_BUGS = [
    (fair_shares.FairShares, "charge", charge_with_no_weight, "more than its share"),
    (fair_shares.FairShares, "next_account", oldest_first, "behind a queue"),
    (fair_shares.FairShares, "_start_time", start_behind_everyone, "behind a queue"),
    (WaitingQueue, "priority_in_force", lambda self, request: request.spec.priority, "no right to"),
    (tenant_queue.TenantQueue, "note_admission", lambda self, request: None, "beyond its bound"),
    (tenant_queue, "may_pass", pass_with_any_hit, "no warmer"),
    (Admission, "holds_back", lambda self, request, lacking, now: True, "held"),
    (SharedPrefixes, "awaited_by", lambda self, request, rank: False, "computed twice"),
    (Retention, "_claim", lambda self, request, hit: None, "is not kept"),
    (Retention, "let_go", lambda self, request: self._waiting.pop(request), "outlived its request"),
    (Retention, "_give_way", drop_the_waiting_first, "before a conversation"),
    (PagePool, "claim", lambda self, keys: self.claims.update(keys), "may be evicted first"),
    (Conversations, "expire", lambda self, now: None, "that is over"),
    (Deadlines, "retry_seconds", refuse_by_the_clock, "an idle engine refused"),
    (Deadlines, "retry_seconds", lambda self, request: float(bool(self._limits(request))), "ample time"),
    (Deadlines, "retry_seconds", lambda self, request: 0, "no time left"),
]


@pytest.mark.parametrize(("owner", "name", "bug", "invariant"), QUEUE_BUGS, ids=[bug[3] for bug in QUEUE_BUGS])
def test_a_bug_planted_in_the_queue_breaks_its_own_invariant(monkeypatch, owner, name, bug, invariant):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=invariant):
        for seed in CROWDS:
            crowd(seed)
