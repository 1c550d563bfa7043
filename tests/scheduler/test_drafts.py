"""How many drafts are tried. That they change no output is in the property test."""

import pytest

from tests.scheduler.world import World

SIZES = {"slots": 32, "max_num_batched_tokens": 64, "pages": 1024, "drafts": 7, "ridge_tokens": 10}


def run(requests, errs, tokens=80, **sizes):
    world = World(**SIZES | sizes)
    world.device.errs = errs
    for seed in range(requests):
        world.submit([1, 2], tokens, seed=seed)
    world.drain()
    return world


def tried(world, id=None):
    return sum(row.drafts for plan in world.plans for row in plan.rows if id in (None, row.spec.id))


@pytest.mark.parametrize("draft_cost", [0, 0.05])
def test_a_lone_request_whose_drafts_are_right_takes_many_tokens_a_step(draft_cost):
    assert run(1, lambda *_: False, draft_cost=draft_cost).scheduler.stats().steps < 20


def test_wrong_drafts_stop_being_tried_and_right_ones_are_tried_again():
    world = run(1, lambda _, position: position < 50)
    drafts = {row.start: row.drafts for plan in world.plans for row in plan.rows}
    assert not any(drafts[start] for start in range(30, 48)) and world.device.accepted > 15


def test_each_request_gets_drafts_by_its_own_acceptance():
    world = run(2, lambda spec, _: spec.id == 0)
    assert tried(world, 1) > 3 * tried(world, 0)


@pytest.mark.parametrize(("ridge_tokens", "pays"), [(10, False), (256, True)])
def test_a_busy_device_tries_no_drafts_that_an_idle_one_would(ridge_tokens, pays):
    world = run(32, lambda spec, position: (position + spec.id) % 2, tokens=30, ridge_tokens=ridge_tokens)
    assert (tried(world) > 100) == pays


def test_a_draft_model_that_does_not_pay_sits_out():
    world = run(32, lambda *_: True, tokens=30, draft_cost=0.4)
    assert not any(plan.work.drafting for plan in world.plans)


def test_a_draft_model_that_sat_out_gets_another_chance():
    world = run(1, lambda _, position: position < 10, tokens=400, draft_cost=0.3)
    assert not all(plan.work.drafting for plan in world.plans if plan.rows) and world.device.accepted > 100


def test_a_paced_step_with_prompts_has_no_drafts():
    world = World(**SIZES | {"ridge_tokens": 256}, policy={"target_tpot_ms": 5})
    world.submit([1], 60)
    world.step(4)
    world.submit([0] * 20, 5)
    world.drain()
    assert tried(world) and not any(plan.work.drafts for plan in world.plans if any(row.count > 1 for row in plan.rows))


@pytest.mark.parametrize("batching", ["static", "dynamic"])
def test_drafts_reuse_the_cells_of_a_prompt_s_padding(batching):
    world = World(**SIZES | {"page_size": 16}, policy={"batching": batching})
    world.submit([1] * 16, 10)
    world.submit([2] * 4, 10)
    world.drain()
    assert any(row.padding and row.lookahead for plan in world.plans for row in plan.rows)
