"""The bounds and the sharing of the store of responses."""

import asyncio
import random
import tracemalloc
from functools import wraps

import pytest

from jaxserve import Error
from jaxserve.server.response_store import ResponseStore, StoredItem

DAY = 86400


def on_a_loop(test):
    @wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run


def item(number, size=100):
    return StoredItem("", str(number).encode().ljust(size))


def has(store, tenant, id):
    try:
        return bool(store.get(tenant, id))
    except Error:
        return False


@pytest.mark.parametrize("resent", [False, True])
@on_a_loop
async def test_a_chain_takes_memory_in_proportion_to_its_length_and_no_more_than_is_counted(resent):
    store = ResponseStore(2**30, DAY)
    sizes = []
    tracemalloc.start()
    try:
        for turn in range(200):
            earlier = list(map(item, range(2 * turn))) if resent or not turn else store.get("", str(turn - 1)).items()
            assert store.save("", str(turn), bytes(500), [*earlier, item(2 * turn)], [item(2 * turn + 1)])
            sizes.append(store.size)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sizes[-1] == 200 * sizes[0]
    assert held <= store.size <= 2 * held


@on_a_loop
async def test_the_tenant_that_holds_the_most_loses_its_oldest():
    store = ResponseStore(100_000, DAY)
    store.save("quiet", "kept", b"", [item(0)], [])
    for number in range(50):
        assert store.save("busy", str(number), b"", [item(number, 10_000)], [])
    assert not store.save("busy", "huge", b"", [item(0, 100_000)], [])
    assert [number for number in range(50) if has(store, "busy", str(number))] == list(range(42, 50))
    assert has(store, "quiet", "kept")


@on_a_loop
async def test_under_any_saves_and_deletes_a_response_has_its_whole_conversation_and_nothing_is_left_over():
    draw = random.Random(0)
    store = ResponseStore(60_000, DAY)
    live = {}
    for id in map(str, range(1500)):
        tenant, earlier = key = draw.choice(list(live)) if live and draw.random() < 0.8 else (draw.choice("ab"), "")
        if earlier and draw.random() < 0.3:
            store.delete(tenant, earlier)
        else:
            items = live.get(key, []) + [item(draw.randrange(3)) for _ in range(draw.randrange(3))]
            assert store.save(tenant, id, b"body", items[:-1], items[-1:]) == has(store, tenant, id)
            live[tenant, id] = items
        live = {key: items for key, items in live.items() if has(store, *key)}
        assert store.size <= 60_000
        for key, items in live.items():
            assert [one.data for one in store.get(*key).items()] == [one.data for one in items]
    ids = [(key[0], one.id) for key in live for one in store.get(*key).items()]
    assert ids and all(store.get_item(*key).id == key[1] for key in ids)
    for key in live:
        store.delete(*key)
    assert store.size == 0
    with pytest.raises(Error, match="no stored item"):
        store.get_item(*ids[0])
