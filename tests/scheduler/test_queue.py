"""Who is let in, and when: fair shares, deadlines, and prompts that are cached."""

from collections import Counter

import pytest

from jaxserve.core.messages import RequestSpec, Reserve
from jaxserve.scheduler import fair_shares
from tests.scheduler.world import PRIVILEGED, World, run_alone


def admitted(world):
    return [bind.spec.id for plan in world.plans for bind in plan.binds]


def computed(world):
    return sum(row.count for plan in world.plans for row in plan.rows)


def test_a_newcomer_gets_the_next_slot_however_many_another_tenant_has_queued():
    world = World(slots=2)
    for _ in range(50):
        world.submit([1], 4, tenant="flood")
    world.step(6)
    before, late = len(admitted(world)), world.submit([1], 4)
    world.step(6)
    assert admitted(world)[before] == late


@pytest.mark.parametrize(("tenant", "share"), [("other", 0.5), ("heavy", 0.75)])
def test_busy_tenants_share_the_tokens_computed_and_not_the_requests_or_what_they_asked_for(tenant, share):
    world = World(slots=2, caching=False)
    for _ in range(80):
        world.submit([1] * 15, 2, tenant=tenant)
    for _ in range(120):
        world.submit([1], 60, stop_ids=run_alone(RequestSpec(0, [1], 5))[-1:])  # which stops within 4 tokens
    world.step(130)
    assert {request.spec.tenant for request in world.scheduler.waiting} == {"", tenant}
    tokens = Counter()
    for row in (row for plan in world.plans for row in plan.rows):
        tokens[row.spec.tenant] += row.count
    assert tokens[tenant] / tokens.total() == pytest.approx(share, rel=0.05)


@pytest.mark.parametrize(
    ("running", "urgent", "preemptions"), [("a", "a", 1), ("a", "b", 0), ("a", PRIVILEGED, 1), ("", "", 1)]
)
def test_a_priority_below_0_preempts_another_tenant_only_with_the_privilege(running, urgent, preemptions):
    world = World(slots=1)
    world.submit([1], 9, tenant=running)
    world.step(2)
    world.submit([1], 1, tenant=urgent, priority=-1)
    world.drain()
    assert world.scheduler.stats().preemptions == preemptions


def test_a_priority_below_0_orders_a_tenants_own_requests_and_wins_it_no_larger_share():
    world = World(slots=1)
    for tenant, priority in ("a", 0), ("a", -1), ("a", -2), ("b", 0), ("b", 0), ("b", 1):
        world.submit([1], 2, tenant=tenant, priority=priority)
    world.drain()
    assert admitted(world) == [2, 3, 1, 4, 0, 5]


def test_a_stream_of_tenants_that_each_come_once_leaves_a_bounded_number_of_accounts(monkeypatch):
    monkeypatch.setattr(fair_shares, "IDLE_ACCOUNTS", 8)
    world = World(slots=1)
    for number in range(40):
        world.submit([1], 1, tenant=str(number))
        while len(world.scheduler.waiting) > 2:
            world.step()
    assert len(world.scheduler.waiting._levels[0]._accounts) <= 8 + 4


def test_tenants_take_turns_for_the_room_of_handoffs():
    world = World(host_pages=4, ridge_tokens=1)
    for id, tenant in enumerate("aaab", 1):
        world.engine.handle(Reserve(id, RequestSpec(0, [id] * 9, 0, tenant=tenant)))
    world.step()
    assert [one.transfer for one in world.transfer_messages] == [1, 4]


def measured_world(**setup):
    """Its steps take a millisecond."""
    world = World(**{"slots": 2, "pages": 64} | setup)
    world.submit([5] * 40, 20)
    world.drain()
    return world


@pytest.mark.parametrize("limit", ["ttft", "timeout"])
def test_a_burst_is_cut_off_where_it_would_be_late_and_the_rest_is_in_time(limit):
    world = measured_world(caching=False)
    began, seconds = world.now, 0.1
    ids = [world.submit([1], 10, **{limit: seconds}) for _ in range(40)]
    accepted = [id for id in ids if id not in world.endings]
    assert accepted == ids[: len(accepted)] and len(accepted) >= 14  # of about 20 that could be in time
    while world.now < began + seconds:
        world.step()
    assert all(len(world.outputs[id]) >= (1 if limit == "ttft" else 10) for id in accepted)
    assert set(admitted(world)[1:]) == set(accepted)


@pytest.mark.parametrize(
    ("request_", "refused"),
    [({}, True), ({"tenant": "other"}, False), ({"priority": -1}, False), ({"priority": 1, "tenant": "other"}, True)],
)
def test_only_what_would_start_before_a_request_counts_against_it(request_, refused):
    world = measured_world()
    for _ in range(40):
        world.submit([1], 10)
    world.step(3)
    assert (world.submit([1], 1, ttft=0.03, **request_) in world.endings) == refused


def test_an_idle_engine_takes_a_hopeless_request_and_a_free_slot_takes_a_prompt_that_no_retry_would_speed_up():
    world = measured_world()
    first = world.submit([1], 30, timeout=0.001, ttft=0)
    world.step(3)
    second = world.submit([2] * 100, 1, ttft=0.001)
    world.drain()
    assert world.endings[first] == world.endings[second] == "length"


def test_a_generous_max_tokens_is_not_held_against_a_request_that_may_stop():
    world = measured_world()
    world.submit([1], 30)
    world.step(3)
    may_stop, cannot = (world.submit([1], 200, timeout=0.1, stop_ids=ids) for ids in ([3], []))
    assert may_stop not in world.endings and world.endings[cannot] == "refused"


@pytest.mark.parametrize(("queued", "timeout", "refused"), [(0, 0.03, False), (2, 0.03, False), (2, 0.105, True)])
def test_the_long_outputs_of_others_do_not_refuse_a_short_one_that_has_ample_time(queued, timeout, refused):
    world = measured_world(caching=False)
    world.submit([1], 100, stop_ids=[99], tenant="thinker")
    world.drain()
    for _ in range(1 + queued):
        world.submit([1], 10)
    world.step(3)
    short = world.submit([1], 200, timeout=timeout, stop_ids=run_alone(RequestSpec(0, [1], 2)))
    world.drain()
    assert world.endings[short] == ("refused" if refused else "stop")


def test_a_handoff_gets_no_room_for_a_request_that_would_be_late():
    world = measured_world(host_pages=9, ridge_tokens=1)
    for _ in range(40):
        world.submit([1], 10)
    for id, seconds in (1, 0.01), (2, 10):
        world.engine.handle(Reserve(id, RequestSpec(99, [id] * 9, 10, first_token_by=world.now + seconds)))
    world.step()
    assert [(one.transfer, one.chunks) for one in world.transfer_messages] == [(1, 0), (2, 2)]


def test_warm_requests_pass_a_cold_one_by_as_many_tokens_as_it_has_to_compute():
    world = World(slots=1, pages=64)
    world.submit([1] * 20, 1)
    world.drain()
    cold = world.submit([2] * 11, 1)
    warm = [world.submit([1] * 20 + [end] * 3, 1) for end in range(2, 7)]
    world.drain()
    assert admitted(world)[1:] == [*warm[:3], cold, *warm[3:]]


def test_a_request_that_turns_warm_while_it_waits_moves_up():
    world = World(slots=1, pages=64)
    for document in 1, 2, 1, 2:
        world.submit([document] * 21, 3)
    world.drain()
    assert admitted(world) == [0, 2, 1, 3]


def test_the_pages_of_a_waiting_request_outlast_newer_ones():
    world = World(slots=1, pages=9)
    for token in 1, 2:
        world.submit([token] * 13, 1)
        world.drain()
    world.submit([3] * 21, 1, priority=-1)
    again = world.submit([1] * 13, 1)
    world.drain()
    assert world.cached_tokens[again] == 12


def converse(world, prompts, rounds, between=lambda: None):
    """Each conversation takes a turn in rotation. Returns the share of the last round's prompts that was cached."""
    for _ in range(rounds):
        ids = []
        for prompt in prompts:
            ids.append(world.submit(prompt, 1))
            world.drain()
            prompt += [*world.outputs[ids[-1]], 1]
            between()
    return sum(world.cached_tokens[id] for id in ids) / sum(len(world.specs[id].prompt) for id in ids)


def test_conversations_that_take_turns_in_twice_the_pool_keep_a_part_of_it_where_lru_would_keep_nothing():
    assert converse(World(pages=32, max_num_batched_tokens=64), [[token] * 32 for token in range(6)], rounds=6) > 0.3


def test_conversations_do_not_push_out_a_system_prompt_that_is_used_more_often():
    world, asked = World(pages=32, max_num_batched_tokens=64), []

    def ask():
        asked.append(world.submit([6] * 16 + [len(asked)], 1, tenant="other"))
        world.drain()

    converse(world, [[token] * 32 for token in range(6)], rounds=6, between=ask)
    assert [world.cached_tokens[id] for id in asked[-18:]] == [16] * 18


def test_single_requests_do_not_push_out_a_conversation():
    world, salts = World(pages=24, max_num_batched_tokens=64), iter(range(999))

    def flush():
        for _ in range(4):
            world.submit([2] * 24, 1, salt=str(next(salts)))
            world.drain()

    assert converse(world, [[1] * 32], rounds=4, between=flush) > 0.85


@pytest.mark.parametrize(
    ("setup", "times"),
    [({}, 1), ({"overlap": False}, 1), ({"windows": (None, 6)}, 1), ({"recurrent": True, "state_snapshots": 8}, 2)],
)
def test_requests_that_arrive_together_compute_a_shared_prefix_once_or_twice_with_a_state(setup, times):
    world = World(slots=6, pages=128, max_num_batched_tokens=256, **setup)
    for end in range(6):
        world.submit([6] * 24 + [end] * 5, 1)
    world.drain()
    assert computed(world) == times * 24 + 6 * 5


def test_others_start_while_a_request_waits_for_a_shared_prefix_but_leave_it_its_slot():
    world = World(slots=3, max_num_batched_tokens=64)
    for token in 1, 1, 2, 3:
        world.submit([token] * 9, 9)
    world.step(4)
    assert admitted(world) == [0, 2, 1]


@pytest.mark.parametrize(("other", "held"), [("", True), ("other", False)])
def test_a_cold_backlog_waits_a_bounded_time_before_it_evicts_conversations_but_not_at_another_tenants_cost(
    other, held
):
    world = World(pages=32)
    converse(world, [[token] * 24 for token in range(3)], rounds=5, between=lambda: world.step(2))
    world.submit([4], 40)
    world.step()
    cold = [world.submit([token] * 64, 1, tenant=tenant) for token, tenant in ((5, ""), (6, other))]
    world.step(3)
    assert (cold[0] not in admitted(world)) == held
    world.step(20)
    assert cold[0] in admitted(world)


def test_a_busy_adapter_gets_its_share_again_each_time_that_another_waits():
    world = World(slots=4, adapter_slots=1, pages=64)
    world.submit([1], 60, adapter="a")
    for _ in range(3):
        waits = world.submit([1], 1, adapter="b")
        passing = []
        for _ in range(3):
            passing.append(world.submit([1], 1, adapter="a"))
            world.step(3)
        assert set(passing) <= world.endings.keys() and waits not in world.endings
        world.cancel(waits)
        world.submit([1], 1, adapter="a")
        world.step(3)
    world.drain()


@pytest.mark.parametrize("limit", ["ttft", "timeout"])
def test_after_delays_that_outlasted_their_forecasts_fewer_requests_are_accepted(limit):
    def accepted_of_a_burst():
        return sum(world.submit([1], 10, **{limit: 0.1}) not in world.endings for _ in range(30))

    world = measured_world(caching=False)
    at_first = accepted_of_a_burst()
    for _ in range(16):  # which no forecast could know of
        world.submit([1], 10, priority=-1)
    world.drain()
    assert accepted_of_a_burst() < 0.7 * at_first


def test_a_deadline_that_only_accepted_drafts_can_keep_is_not_refused():
    world = measured_world(drafts=3, pages=128, caching=False)
    world.device.errs = lambda *_: False
    for _ in range(4):
        world.submit([1], 100)
        world.drain()
    world.submit([1], 30)
    world.step(3)
    id = world.submit([1], 100, timeout=0.06)
    world.step(60)
    assert world.endings[id] == "length"
