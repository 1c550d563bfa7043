"""What sliding windows and recurrent state change in the use of memory. `world.py` checks the outputs."""

import pytest

from tests.scheduler.world import World

STATE = {"recurrent": True, "state_snapshots": 4}


def cached(world, prompt):
    id = world.submit(prompt, 2)
    world.drain()
    return world.cached_tokens[id]


def test_a_window_gives_back_its_pages_and_so_serves_a_context_larger_than_the_pool():
    world, most = World(windows=(5,), pages=6, max_num_batched_tokens=4, caching=False), 0
    world.submit([1] * 50, 40)
    while not world.scheduler.idle:
        world.step()
        most = max(most, world.scheduler.stats().pages_used)
    assert (len(world.outputs[0]), most, world.device.recomputed) == (40, 4, 0)


def test_a_prefix_hit_needs_only_the_last_window():
    world, prompt = World(windows=(None, 5), pages=16, max_num_batched_tokens=4), [1, 2, 3] * 14
    assert cached(world, prompt) == 0
    assert world.scheduler.stats().pages_cached < 2 * 10
    assert cached(world, prompt) == 40


def test_a_repeated_prompt_starts_from_the_state_snapshot_at_its_last_page():
    world = World(**STATE)
    assert [cached(world, [1] * 11), cached(world, [1] * 11), cached(world, [1] * 15)] == [0, 8, 8]


def test_the_second_prompt_with_a_prefix_leaves_a_state_snapshot_where_it_parts_from_the_first():
    world = World(**STATE)
    assert [cached(world, [1] * 5 + [end] * 9) for end in (2, 3, 4)] == [0, 0, 4]


def test_a_long_prompt_leaves_state_snapshots_between_chunks_but_flushes_few():
    world = World(**STATE, max_num_batched_tokens=10, pages=64)
    prompts = [2] * 5, [1] * 100, [2] * 5, [1] * 19 + [3] * 9
    assert [cached(world, prompt) for prompt in prompts] == [0, 0, 4, 8]


@pytest.mark.parametrize(("host_states", "recomputed"), [(1, 0), (0, 7)])
def test_a_victim_resumes_from_its_swapped_state_or_else_from_a_state_snapshot(host_states, recomputed):
    world = World(**STATE, slots=1, host_pages=9, host_states=host_states)
    world.submit([1] * 10, 12, priority=1)
    world.step(7)
    world.submit([2], 1)
    world.drain()
    assert (world.scheduler.stats().preemptions, world.device.recomputed) == (1, recomputed)
