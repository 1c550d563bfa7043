"""How many drafts are tried. That they change no output is in the property test."""

import random

import pytest

from jaxserve.scheduler import request
from jaxserve.scheduler.draft_costs import DraftBudget
from jaxserve.scheduler.drafts import DraftPlanner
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


def test_a_draft_model_that_missed_a_prompt_does_not_draft_for_it_and_a_draft_head_misses_none():
    for draft_head in False, True:
        world = World(**SIZES | {"draft_cost": 0.4, "draft_head": draft_head})
        world.device.errs = lambda *_: False
        for seed in range(32):
            world.submit([1, 2], 5 if seed else 60, seed=seed)
        world.drain()
        assert not world.plans[0].work.drafting and (world.device.accepted > 20) == draft_head


def test_a_long_prompt_waits_for_credit_before_a_draft_model_follows_it():
    world = World(**SIZES | {"draft_cost": 0.2})
    world.device.errs = lambda *_: False
    for number in range(4):
        world.submit([number] * 200, 60, seed=number)
        world.drain()
    assert not tried(world, 0) and tried(world, 3) > 20


def test_drafts_that_are_often_wrong_are_not_tried_where_each_reads_more_experts():
    experts = {"expert_weights": 20, "expert_share": 1 / 16, "ridge_tokens": 256}
    dense, sparse = (
        run(1, lambda _, position: position % 3 > 0, tokens=300, **sizes) for sizes in ({"ridge_tokens": 256}, experts)
    )
    assert tried(sparse) < tried(dense) / 4


def fail_in_turn(seed):
    """Short requests, each too short to learn from, and drafts that are seldom right or are right only at first."""
    generator = random.Random(seed)
    proposer = [{}, {"draft_cost": 0.1, "draft_head": True}, {"draft_cost": 0.1}, {"draft_cost": 0.35}][seed % 4]
    world = World(**SIZES | proposer | {"ridge_tokens": generator.choice([10, 256]), "pages": 256})
    right_until, share = generator.choice([0, 3]), generator.choice([0, 0.2])
    world.device.errs = lambda spec, _: spec.id >= right_until and generator.random() >= share
    for _ in range(24):
        for _ in range(generator.choice([1, 1, 6])):
            world.submit(generator.choices(range(5), k=generator.randint(1, 20)), generator.randint(2, 12))
        world.drain()


@pytest.mark.parametrize("seed", range(12))
def test_failing_drafts_of_any_proposer_lose_no_more_than_the_allowance_and_the_stake(seed):
    fail_in_turn(seed)


def count_every_draft_as_accepted(self, step):
    self.budget.credit += step.work.drafts * self._shapes.ridge_tokens


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [(DraftBudget, "spend", lambda self, cost: None), (DraftPlanner, "settle", count_every_draft_as_accepted)],
)
def test_a_bug_planted_in_the_budget_breaks_its_invariant(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match="drafts cost too much"):
        for seed in range(12):
            fail_in_turn(seed)


def test_old_gains_do_not_pay_for_a_long_run_of_losses():
    budget = run(1, lambda *_: False, tokens=400, ridge_tokens=256).scheduler._drafts.budget
    assert budget.stake < budget.credit == budget.limit < 2 * 256


@pytest.mark.parametrize("planted", [False, True])
def test_a_draft_head_shares_a_page_only_if_the_token_after_it_is_the_same(monkeypatch, planted):
    world = World(**SIZES | {"draft_cost": 0.05, "draft_head": True})
    if planted:
        keys = request.PageKeys.__getitem__
        monkeypatch.setattr(request.PageKeys, "__getitem__", lambda self, page: keys(self, page)[:32])

    def ask(*end):
        id = world.submit([1] * 8 + [*end], 2)
        world.drain()
        return world.cached_tokens[id]

    assert (ask(2, 2), ask(2, 3)) == (0, 8)
    if planted:
        with pytest.raises(AssertionError, match="another next token"):
            ask(3, 3)
    else:
        assert ask(3, 3) == 4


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
