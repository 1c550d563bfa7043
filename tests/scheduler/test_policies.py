"""Static and dynamic batches, swapping, and priority under overload."""

import pytest

from tests.scheduler.world import World

STATIC = {"batching": "static"}


def rows(plan):
    return [(row.count, row.padding) for row in plan.rows]


def steps(world):
    return [rows(plan) for plan in world.plans if plan.rows]


@pytest.mark.parametrize("overlap", [True, False])
def test_static_batch_pads_prompts_and_computes_ended_rows_until_the_longest_answer_ends(overlap):
    world = World(slots=3, policy=STATIC, overlap=overlap)
    for token, (length, answer) in enumerate([(2, 1), (5, 3), (3, 2), (1, 1)]):
        world.submit([token] * length, answer)
    world.drain()
    assert steps(world) == [[(2, 3), (5, 0), (3, 2)], [(0, 1), (1, 0), (1, 0)], [(0, 1), (1, 0), (0, 1)], [(1, 0)]]


def test_padded_prompts_past_the_budget_take_several_steps_and_sample_in_the_last():
    world = World(slots=2, max_num_batched_tokens=8, policy=STATIC)
    world.submit([0] * 3, 1)
    world.submit([1] * 10, 1)
    world.drain()
    assert steps(world) == [[(2, 6)], [(0, 1), (7, 0)], [(1, 0), (3, 0)]]


@pytest.mark.parametrize(
    ("policy", "wait"),
    [(STATIC, 1), ({"batching": "dynamic"}, 0.01), ({"batching": "dynamic", "max_batch_delay_ms": 30}, 0.03)],
)
def test_a_batch_that_is_not_full_closes_when_its_oldest_request_has_waited_the_delay(policy, wait):
    world = World(policy=policy)
    world.submit([1], 2, priority=1)
    world.step(5)
    world.submit([1], 2)
    assert world.engine.pause == pytest.approx(wait - 0.005) and not steps(world)
    world.drain()
    assert len(steps(world)[0]) == 2


@pytest.mark.parametrize(("sizes", "batch"), [({"slots": 3}, 3), ({"max_num_batched_tokens": 3}, 3), ({"pages": 5}, 2)])
def test_a_batch_is_full_at_the_slots_the_budget_or_the_pool(sizes, batch):
    world = World(policy=STATIC, **sizes)
    for _ in range(3):
        world.submit([1], 7)
    assert world.engine.pause == 0
    world.step()
    assert len(world.plans[0].binds) == batch


def test_a_cancelled_request_keeps_its_row_until_the_batch_ends():
    world = World(slots=2, policy=STATIC)
    first, second = world.submit([1], 9), world.submit([2], 9)
    world.step(2)
    world.cancel(first)
    world.step()
    assert (rows(world.plans[-1]), world.scheduler.stats().running) == ([(0, 1), (1, 0)], 1)
    world.cancel(second)
    assert world.scheduler.stats().pages_used == 0


def preempted_world(**setup):
    """A request with 15 tokens of KV is pushed out by one that overwrites the whole pool."""
    world = World(slots=1, pages=6, **setup)
    world.submit([0] * 13, 8, priority=1)
    world.step(3)
    world.submit([1] * 23, 1)
    world.drain()
    return world


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(("host_pages", "swapped_in", "recomputed"), [(0, 0, 15), (2, 2, 7), (4, 4, 0), (20, 4, 0)])
def test_a_victim_recomputes_only_what_the_swap_space_had_no_room_for(caching, host_pages, swapped_in, recomputed):
    world = preempted_world(host_pages=host_pages, caching=caching)
    assert (world.scheduler.stats().pages_swapped_in, world.device.recomputed) == (swapped_in, recomputed)


def test_without_prefix_caching_the_host_keeps_nothing_after_a_resume():
    assert preempted_world(host_pages=9, caching=False).scheduler.stats().pages_on_host == 0


@pytest.mark.parametrize(("host_pages", "salt", "cached"), [(0, "", 0), (9, "", 12), (9, "other", 0)])
def test_pages_evicted_from_the_prefix_cache_are_found_on_the_host(host_pages, salt, cached):
    world = World(pages=4, host_pages=host_pages)
    for token, own_salt in (0, ""), (1, ""), (0, salt):
        id = world.submit([token] * 13, 1, salt=own_salt)
        world.drain()
    assert world.cached_tokens[id] == cached


def test_a_non_finite_step_takes_its_pages_off_the_host_too():
    world = World(pages=4, host_pages=9)
    for token, poisoned in (0, False), (1, False), (0, True), (0, False):
        world.device.poison_next = poisoned
        id = world.submit([token] * 13, 1)
        world.drain()
    assert (world.endings[2], world.cached_tokens[id]) == ("non_finite", 0)


@pytest.mark.parametrize(("priority", "preemptions"), [(0, 1), (1, 0), (2, 0)])
def test_a_newcomer_evicts_only_a_strictly_lower_priority(priority, preemptions):
    world = World(slots=1)
    world.submit([1], 9, priority=1)
    world.step(2)
    world.submit([1], 1, priority=priority)
    world.drain()
    assert world.scheduler.stats().preemptions == preemptions


def test_when_the_pool_runs_out_the_lowest_priority_goes_first_even_if_it_came_first():
    world = World(pages=6, caching=False)
    ids = [world.submit([1] * 6, 9, priority=priority) for priority in (2, 0, 1)]
    while not world.scheduler.waiting or not world.scheduler.running:
        world.step()
    assert [request.spec.id for request in world.scheduler.waiting] == ids[:1]


def test_low_priority_waits_through_an_overload_and_then_finishes():
    world = World(slots=2)
    low = world.submit([1], 3, priority=1)
    for _ in range(60):
        world.submit([2], 3)
        world.submit([2], 3)
        world.step(2)
    assert len(world.outputs[low]) == 0
    world.drain()
    assert world.endings[low] == "length"
