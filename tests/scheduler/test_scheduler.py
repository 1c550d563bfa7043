"""What the scheduler chooses. `World` checks at every step that the choice is also sound."""

import pytest

from jaxserve.core.shapes import Shapes
from jaxserve.scheduler import policy
from tests.scheduler.world import World, run_alone


def prompt(length, token=1):
    return [token] * length


def rows(plan):
    return [(row.spec.id, row.count) for row in plan.rows]


def admitted(world):
    return [bind.spec.id for plan in world.plans for bind in plan.binds]


def test_queue_is_ordered_by_priority_then_arrival():
    world = World(slots=1)
    for priority in 1, 0, 1, -1, 0:
        world.submit(prompt(3), 2, priority=priority)
    world.drain()
    assert admitted(world) == [3, 1, 4, 0, 2]


def test_a_step_binds_a_bounded_number_of_cached_pages(monkeypatch):
    monkeypatch.setattr(policy, "ADMITTED_PAGES", 4)  # beyond the four that the token budget fills
    world = World(slots=8)
    world.submit(prompt(17), 1)
    world.drain()
    for _ in range(6):
        world.submit(prompt(17), 1)
    assert all(request.tokens is request.spec.prompt for request in world.scheduler.waiting)  # they have no copy yet
    world.drain()
    assert [len(plan.binds) for plan in world.plans if plan.binds] == [1, 2, 2, 2]


def test_decodes_and_prompt_chunks_share_one_step():
    world = World(max_num_batched_tokens=8)
    world.submit(prompt(2), 20)
    world.step()
    world.submit(prompt(17, token=2), 5)
    world.step(4)
    assert list(map(rows, world.plans[1:])) == [[(0, 1), (1, count)] for count in (7, 7, 3, 1)]


def test_prompts_keep_a_floor_when_decodes_would_fill_the_budget():
    world = World(max_num_batched_tokens=8, slots=9, pages=100)
    for _ in range(8):
        world.submit(prompt(1), 20)
    world.step()
    late = world.submit(prompt(10), 1)
    world.step()
    assert rows(world.plans[-1]) == [*((id, 1) for id in range(6)), (late, 2)]


def test_unchunked_prompt_runs_in_one_step():
    world = World(chunked=False, max_num_batched_tokens=4, pages=10)
    world.submit(prompt(30), 2)
    world.drain()
    assert rows(world.plans[0]) == [(0, 30)]


def test_a_finished_request_makes_room_while_others_run():
    world = World(slots=2)
    long, _, third = (world.submit(prompt(2), max_tokens) for max_tokens in (30, 2, 2))
    world.step(7)
    assert third in world.endings and long not in world.endings


@pytest.mark.parametrize(("overlap", "tokens_seen"), [(True, 1), (False, 2)])
def test_overlap_plans_a_step_before_the_last_one_is_seen(overlap, tokens_seen):
    world = World(overlap=overlap)
    world.submit(prompt(3), 10)
    world.step(2)
    assert list(map(rows, world.plans)) == [[(0, 3)], [(0, 1)]]
    assert len(world.outputs[0]) == tokens_seen


@pytest.mark.parametrize(
    ("setup", "second", "cached"),
    [
        ({}, {"prompt": prompt(13)}, 12),
        ({}, {"prompt": prompt(12)}, 8),  # a full hit recomputes the last page
        ({}, {"prompt": prompt(5) + prompt(8, token=2)}, 4),
        ({}, {"prompt": prompt(13), "salt": "other"}, 0),
        ({}, {"prompt": prompt(13), "scored": True}, 0),
        ({"caching": False}, {"prompt": prompt(13)}, 0),
    ],
)
def test_prefix_hits_are_whole_pages_under_the_same_salt(setup, second, cached):
    world = World(**setup)
    world.submit(prompt(13), 1)
    world.drain()
    id = world.submit(**second, max_tokens=1)
    world.drain()
    assert world.cached_tokens[id] == cached


def test_a_cached_prefix_is_evicted_from_its_end():
    world = World(pages=5)
    for tokens in prompt(16), prompt(9, token=2), prompt(16):
        id = world.submit(tokens, 1)
        world.drain()
    assert world.cached_tokens[id] == 8


def test_requests_that_outgrow_the_pool_together_all_finish():
    world = World(pages=4, page_size=16, max_num_batched_tokens=64)
    for seed in range(3):
        world.submit(prompt(20, token=seed), 40, seed=seed)
    world.step(130)
    assert world.scheduler.stats().preemptions > 0
    assert [world.outputs[spec.id] for spec in world.specs] == list(map(run_alone, world.specs))


def test_request_larger_than_the_pool_never_enters_the_queue():
    world = World(pages=4, page_size=16)
    with pytest.raises(ValueError, match="does not fit"):
        world.submit(prompt(60), 50)
    assert world.scheduler.idle


def test_preemption_keeps_the_token_in_flight():
    world = World(slots=1)
    world.submit(prompt(3), 10, priority=1)
    world.step(3)
    world.submit(prompt(3), 1, priority=0)
    world.step()
    assert world.scheduler.stats().preemptions == 1
    assert len(world.outputs[0]) == 3


def test_newcomer_evicts_nobody_when_that_would_not_make_room():
    world = World(pages=6)
    world.submit(prompt(13, token=0), 3, priority=0)
    world.submit(prompt(2), 2, priority=2)
    world.step()
    world.submit(prompt(12, token=2), 1, priority=1)
    world.step()
    assert (world.scheduler.stats().preemptions, world.scheduler.stats().waiting) == (0, 1)


@pytest.mark.parametrize("steps", range(24))
@pytest.mark.parametrize("target", range(3))
def test_cancel_at_any_step_stops_the_work_and_frees_once(target, steps):
    """The steps take each request through queued, mid-prompt, decoding, preempted and its last step."""
    world = World(slots=2, max_num_batched_tokens=4, pages=5)
    for token in range(3):
        world.submit(prompt(7, token), 7)
    world.step(steps)
    world.cancel(target)
    world.cancel(target)
    world.drain()
    assert all(id != target for plan in world.plans[steps:] for id, _ in rows(plan))


def test_a_non_finite_step_takes_its_request_and_its_pages_with_it():
    world = World(max_num_batched_tokens=8)
    world.submit(prompt(20), 3)
    world.step(2)
    world.device.poison_next = True
    world.drain()
    assert world.scheduler.stats().pages_cached == 0
    world.submit(prompt(20), 3)
    world.drain()
    assert world.endings == {0: "non_finite", 1: "length"}


@pytest.mark.parametrize(
    ("budget", "buckets"),
    [(1, [1]), (5, [1, 5]), (37, [1, 8, 16, 32, 37]), (600, [1, 8, 16, 32, 64, 128, 256, 384, 512, 600])],
)
def test_top_bucket_is_the_limit_itself(budget, buckets):
    shapes = Shapes(context=8, slots=5, max_num_batched_tokens=budget, page_size=4, pages=2)
    assert shapes.token_buckets == buckets
    assert shapes.row_buckets[-1] == min(5, budget)
