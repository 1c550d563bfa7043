"""At any step, the engine can give up all KV, and every request still gets the tokens that it would alone."""

import random

import pytest

from tests.scheduler.world import World


def forget_kv(world):
    """Also wipes the device, so that a row which reads any old KV or state fails."""
    world.engine.forget_kv()
    device, kv_cache = world.device, world.scheduler.kv_cache
    for store in device.cells, device.host, device.states, device.saved_states:
        store.clear()
    world.pool, world.host, device.published = kv_cache.pool, kv_cache.host.pool, kv_cache.pool.key_of
    assert not (world.scheduler.running or world.scheduler.stats().pages_on_host or world.pool.key_of)
    world.step()  # which reports the step that was in flight


@pytest.mark.parametrize("seed", range(40))
def test_requests_go_on_after_their_kv_is_forgotten(seed):
    generator = random.Random(seed)
    setups = [
        {"host_pages": 40},
        {"host_pages": 40, "drafts": 2, "windows": (None, 3)},
        {"host_pages": 40, "recurrent": True, "state_snapshots": 2, "host_states": 4},
        {"policy": {"batching": "static"}},
    ]
    world = World(slots=3, page_size=2, pages=20, max_num_batched_tokens=6, overlap=seed % 5 > 0, **setups[seed % 4])
    for _ in range(12):
        prompt = generator.choices(range(2), k=generator.randint(1, 12))
        priority = generator.randint(-1, 1)
        world.submit(prompt, generator.randint(1, 10), priority=priority, scored=generator.random() < 0.3)
        world.step(generator.randint(0, 5))
        if generator.random() < 0.4:
            forget_kv(world)
    world.drain()
