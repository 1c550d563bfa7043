"""Sampling on fixed logits, against NumPy."""

import functools

import jax
import numpy as np
import pytest

from jaxserve.core.messages import RequestSpec, Sampling
from jaxserve.core.plan import Bind
from jaxserve.core.shapes import Shapes
from jaxserve.runtime.step.samplers import SAMPLE, SAMPLERS
from jaxserve.runtime.step.sampling import SamplingMetadata, choose
from tests.slots import bound

VOCAB, ROWS = 20, 2000  # with so few tokens, the alternatives show the whole distribution
SHAPES = Shapes(context=16, slots=4, max_num_batched_tokens=4, page_size=4, pages=4)
LOGITS = np.random.default_rng(0).normal(0, 2, VOCAB).astype(np.float32)
sample = jax.jit(choose, static_argnames=("sampler", "branches", "processed"))


def picks(slot, position, allowed=-1):
    return SamplingMetadata(
        slot, position, slot >= 0, np.zeros((len(slot), 0), np.int32), np.full((len(slot), 1), allowed)
    )


@pytest.fixture(params=[True, False], ids=["with branches", "as on a GPU"])
def draw(request):
    return functools.partial(draw_with, request.param)


def draw_with(
    branches, *samplings, logits=LOGITS, prompt=(0,), output=(), stop_ids=(), position=None, processed=True, allowed=-1
):
    """Row i uses sampling i % len(samplings), at a position of its own unless one is given."""
    specs = [RequestSpec(0, list(prompt), 16, sampling, frozenset(stop_ids)) for sampling in (samplings * 4)[:4]]
    slots = bound([Bind(slot, spec, (*prompt, *output)) for slot, spec in enumerate(specs)], SHAPES, VOCAB)
    sampler = next(
        sampler
        for sampler in ([SAMPLE] if branches else SAMPLERS.values())
        if all(sampler.serves(sampling, VOCAB, processed_logprobs=processed) for sampling in samplings)
    )
    rows = np.arange(ROWS, dtype=np.int32)
    positions = rows if position is None else np.full_like(rows, position)
    arguments = np.broadcast_to(logits, (ROWS, VOCAB)), slots, picks(rows % 4, positions, allowed)
    choice = sample(*arguments, sampler=sampler, branches=branches, processed=processed)
    return jax.tree.map(np.asarray, choice)


def probabilities(choice):
    dense = np.zeros(VOCAB)
    dense[choice.top_tokens[0]] = np.exp(choice.top_logprobs[0])
    return dense


def softmax(logits):
    weights = np.exp(logits - logits.max(), dtype=np.float64)
    return weights / weights.sum()


def filtered(temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    """The definition, with a sort."""
    weights = softmax(LOGITS / temperature)
    order = np.argsort(-weights)
    weights[weights < min_p * weights.max()] = 0
    weights[order[top_k or VOCAB :]] = 0
    weights /= weights.sum()
    if top_p < 1:
        weights[order[np.cumsum(weights[order]) - weights[order] >= top_p]] = 0
    return weights / weights.sum()


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"top_k": 0},
        {"top_k": VOCAB},
        {"top_k": 50257},
        {"temperature": 0.5, "top_k": 5},
        {"temperature": 2.0, "top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 3.0, "min_p": 0.05, "top_k": 8, "top_p": 0.8},
    ],
    ids=str,
)
def test_draws_and_processed_logprobs_follow_the_filtered_softmax(draw, values):
    choice, expected = draw(Sampling(logprobs=20, **values)), filtered(**values)
    np.testing.assert_allclose(probabilities(choice), expected, atol=1e-6)
    np.testing.assert_allclose(np.exp(choice.logprob), expected[choice.token], rtol=1e-5)
    assert (draw(Sampling(**values)).token == choice.token).all()  # a cheaper program, on a GPU
    counts = np.bincount(choice.token, minlength=VOCAB)
    assert (np.abs(counts - ROWS * expected) <= 4.5 * np.sqrt(ROWS * expected) + (expected > 0)).all()


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 0},
        {"temperature": 1e-4},
        {"temperature": 1e-40},
        {"top_p": 1e-9},
        {"top_p": 1e-44},
        {"top_k": 1},
        {"min_p": 1.0},
        {"temperature": 1e300, "top_k": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("processed", [False, True])
def test_extreme_values_are_greedy_and_stay_finite(draw, values, processed):
    choice = draw(Sampling(logprobs=5, **values), processed=processed)
    assert (choice.token == LOGITS.argmax()).all()
    assert np.isfinite(choice.logprob).all() and np.isfinite(choice.top_logprobs).all() and choice.finite.all()


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_extreme_penalty_stays_finite(draw, penalty):
    choice = draw(Sampling(logprobs=5, repetition_penalty=penalty, temperature=1e-4), prompt=range(16))
    assert np.isfinite(choice.logprob).all()


def test_raw_logprobs_ignore_every_sampling_value(draw):
    sampling = Sampling(logprobs=20, temperature=0.01, top_p=0.3, repetition_penalty=2.0, logit_bias={3: 50.0})
    np.testing.assert_allclose(probabilities(draw(sampling, processed=False)), softmax(LOGITS), rtol=1e-5)


def test_repetition_sees_the_prompt_and_the_other_penalties_do_not(draw):
    values = {"repetition_penalty": 1.5, "presence_penalty": 0.25, "frequency_penalty": 0.5, "logit_bias": {9: 2.0}}
    choice = draw(Sampling(logprobs=20, **values), prompt=[1, 1, 1, 2], output=[2, 3, 3])
    expected = LOGITS.copy()
    expected[9] += 2
    expected[[1, 2, 3]] = [value / 1.5 if value > 0 else value * 1.5 for value in expected[[1, 2, 3]]]
    expected[[2, 3]] -= [0.25 + 0.5, 0.25 + 2 * 0.5]
    np.testing.assert_allclose(probabilities(choice), softmax(expected), rtol=1e-5)


def test_stop_tokens_cannot_be_drawn_before_min_tokens(draw):
    best, second = np.argsort(-LOGITS)[:2]
    choice = draw(Sampling(temperature=0, min_tokens=3), prompt=[0, 0], stop_ids=[best])
    assert choice.token[2:7].tolist() == [second] * 3 + [best] * 2


def test_a_draw_depends_on_seed_and_position_and_not_on_neighbours(draw):
    mine = Sampling(seed=42, temperature=1.5)
    others = Sampling(top_k=2), Sampling(top_p=0.1, min_p=0.5), Sampling(temperature=0, logit_bias={1: 9.0})
    assert (draw(mine, *others).token[::4] == draw(mine).token[::4]).all()
    assert len(set(draw(mine, position=7).token)) == 1


def test_all_64_bits_of_a_seed_count(draw):
    outputs = {draw(Sampling(seed=seed)).token.tobytes() for seed in (0, 5, 2**32 + 5, 2**63, 2**64 - 1)}
    assert len(outputs) == 5


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_logits_are_flagged_for_their_own_row(draw, bad):
    logits = np.tile(LOGITS, (ROWS, 1))
    logits[3, 7] = bad
    choice, clean = draw(Sampling(top_p=0.9), logits=logits), draw(Sampling(top_p=0.9))
    assert np.flatnonzero(~choice.finite).tolist() == [3]
    assert (np.delete(choice.token, 3) == np.delete(clean.token, 3)).all()


def test_sampling_has_no_sort_and_does_its_optional_work_behind_conditions():
    slots = bound([Bind(0, RequestSpec(0, [0], 2), (0,))], SHAPES, VOCAB)
    index = np.zeros(1, np.int32)
    with_branches = functools.partial(choose, sampler=SAMPLE, branches=True, processed=False)
    program = jax.make_jaxpr(with_branches)(LOGITS[None], slots, picks(index, index))
    assert " sort[" not in str(program)
    always = "".join(str(equation) for equation in program.eqns if equation.primitive.name != "cond")
    for costly in "top_k", "random_bits", "scan", "exp ":
        assert costly in str(program) and costly not in always


@pytest.mark.parametrize("values", [{"temperature": 0}, {"top_k": 2}, {"top_p": 0.1}, {"min_p": 0.5}, {}])
def test_a_grammar_leaves_only_its_tokens_and_spares_the_neighbours(draw, values):
    worst = np.argsort(LOGITS)[:3].tolist()
    held, free = Sampling(grammar="g", logit_bias={int(LOGITS.argmax()): 100}, **values), Sampling(**values)
    tokens = draw(held, free, allowed=sum(1 << token for token in worst)).token
    assert set(tokens[::2]) <= set(worst)
    assert tokens[1::2].tolist() == draw(free).token[1::2].tolist()


@pytest.mark.parametrize(
    "values", [{"temperature": 0}, {"top_p": 0.5, "top_k": 3, "min_p": 0.1}, {"temperature": 2e-5}]
)
def test_a_finished_grammar_ends_the_output_before_min_tokens(draw, values):
    choice = draw(Sampling(grammar="g", min_tokens=9, logprobs=0, **values), stop_ids=[7], position=2, allowed=1 << 7)
    assert set(choice.token) == {7} and np.isfinite(choice.logprob).all()
