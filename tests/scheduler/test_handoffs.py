"""Two real engines over fake devices, with the fronts' part played here, and every mishap that a handoff can have."""

import random

import pytest

from jaxserve.core.messages import KVChunk, Release, RequestSpec, Reserve, Reserved
from tests.scheduler.world import FORCING, World


def worlds(generator, **fixed):
    shared = {"page_size": generator.randint(1, 4), "windows": generator.choice([(None,), (None,), (3,), (None, 2)])}
    shared |= {"recurrent": generator.random() < 0.3, "ridge_tokens": 1, "draft_head": shared["page_size"] % 2 == 0}
    for _ in "prefill", "decode":
        own = {
            "slots": generator.randint(1, 4),
            "max_num_batched_tokens": generator.randint(1, 12),
            "drafts": generator.choice([0, 2]),
        }
        own |= {"pages": generator.choice([24, 30]) * len(shared["windows"]) // shared["page_size"]}
        own |= {"host_pages": generator.choice([6, 30, 99]), "swaps": generator.random() < 0.5}
        own |= {name: generator.randint(1, 3) * shared["recurrent"] for name in ("host_states", "state_snapshots")}
        own |= {"overlap": generator.random() < 0.7, "caching": generator.random() < 0.7}
        own["policy"] = generator.choice([{}, {}, {}, {"batching": "dynamic", "max_batch_delay_ms": 2}])
        yield World(**shared | own | fixed)


def hand_over(prefill, decode, id, request, mishap=None):
    """Yields while it waits. Returns the request's id on the decode engine."""

    def transfer_messages(world):
        while not (found := [one for one in world.transfer_messages if one.transfer == id]):
            yield
        world.transfer_messages.remove(found[0])
        return found[0]

    prompt, salt = request["prompt"], request.get("salt", "")
    spec = RequestSpec(0, prompt, 0, priority=request.get("priority", 0), salt=salt)
    decode.engine.handle(Reserve(id, spec))
    if mishap != "impatience" and (wanted := (yield from transfer_messages(decode))).chunks:
        prefill.engine.handle(Reserve(id, spec, wanted.first_page))
        if (offered := (yield from transfer_messages(prefill))).chunks:
            assert isinstance(offered, Reserved) and offered.chunks == wanted.chunks
            own = prefill.submit(
                prompt[:-1], 1, seed=FORCING + prompt[-1], salt=salt, priority=spec.priority, transfer=id
            )
            yield
            while mishap != "cancel" and isinstance(piece := (yield from transfer_messages(prefill)), KVChunk):
                if mishap != "loss" or piece.number % 2:
                    decode.engine.handle(piece)
            prefill.cancel(own)
        prefill.engine.handle(Release(id))
    own = decode.submit(**request, transfer=id)
    decode.engine.handle(Release(id))
    return own


def run(prefill, decode, handoffs, generator):
    for _ in range(5000):
        if not handoffs:
            break
        if next(handoff := generator.choice(handoffs[:5]), "ended") == "ended":
            handoffs.remove(handoff)
        generator.choice([prefill, decode]).step()
    assert not handoffs, "a handoff never got its room"
    for world in prefill, decode:
        world.drain()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 40)) for seed in range(200)])
def test_outputs_stay_the_same_and_all_room_comes_back_whatever_befalls_a_handoff(seed):
    generator = random.Random(seed)
    prefill, decode = worlds(generator)
    stem, handoffs = generator.choices(range(2), k=8), []
    for id in range(1, 11):
        prompt = stem[: generator.randint(0, 8)] + generator.choices(range(2), k=generator.randint(2, 6))
        request = {"prompt": prompt, "max_tokens": generator.randint(1, 9), "priority": generator.randint(0, 1)}
        mishap = generator.choice([None] * 5 + ["impatience", "cancel", "loss"])
        handoffs.append(hand_over(prefill, decode, id, request | {"salt": generator.choice("ab")}, mishap))
    run(prefill, decode, handoffs, generator)


@pytest.mark.parametrize("seed", range(30))
def test_the_decode_engine_computes_only_a_prompts_last_token_and_is_sent_only_what_it_lacks(seed):
    generator = random.Random(seed)
    prefill, decode = worlds(generator, host_pages=99, caching=True, pages=99, policy={}, draft_head=False)
    size, stem = decode.shapes.page_size, generator.choices(range(5), k=12)
    for id, prompt in enumerate([[*stem, 5], [*stem, 6, 6, 6]], 1):
        run(prefill, decode, [hand_over(prefill, decode, id, {"prompt": prompt, "max_tokens": 1})], generator)
    assert [(row.start, row.count) for plan in decode.plans for row in plan.rows] == [(12, 1), (14, 1)]
    if decode.shapes.windows == (None,) and not decode.shapes.recurrent:
        assert decode.cached_tokens == {0: 0, 1: 12}
        assert decode.scheduler.stats().pages_swapped_in == 12 // size + decode.shapes.pages_for(2)


def test_room_goes_to_the_best_rank_and_a_prompt_that_could_never_fit_is_told_at_once():
    world = World(host_pages=4, ridge_tokens=1)
    for id, (length, priority) in enumerate([(17, 0), (17, 1), (17, 0), (18, 2)], 1):
        world.engine.handle(Reserve(id, RequestSpec(0, [id] * length, 0, priority=priority)))
    answers = []
    for id in 1, 3, 2:
        world.step()
        answers.append([(one.transfer, one.chunks, one.no_room) for one in world.transfer_messages])
        world.transfer_messages.clear()
        world.engine.handle(Release(id))
    assert answers == [[(4, 0, True), (1, 4, False)], [(3, 4, False)], [(2, 4, False)]]


def test_an_urgent_prompt_does_not_wait_for_room_behind_lesser_work():
    world = World(host_pages=4, ridge_tokens=1)
    world.submit([1], 20, priority=1)
    for id, priority in enumerate([1, 1, 0], 1):
        world.engine.handle(Reserve(id, RequestSpec(0, [id] * 17, 0, priority=priority)))
        world.step()
    assert [(one.transfer, one.no_room) for one in world.transfer_messages] == [(1, False), (3, True)]


def test_a_copy_that_was_planned_for_a_host_page_does_not_overwrite_the_chunk_that_now_has_it():
    prefill, decode = World(host_pages=2, ridge_tokens=1), World(host_pages=2, ridge_tokens=1)
    decode.scheduler.kv_cache.host.spill(0, b"evicted in a plan that had no rows")
    run(prefill, decode, [hand_over(prefill, decode, 1, {"prompt": [1] * 9, "max_tokens": 2})], random.Random(0))
    assert decode.scheduler.stats().pages_swapped_in == 2
