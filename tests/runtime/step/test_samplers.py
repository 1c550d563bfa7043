"""A seed keeps its tokens, whichever program the host metadata, and the host metadata the cheapest that serves."""

import json
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.core.messages import Sampling
from jaxserve.core.shapes import Shapes
from jaxserve.runtime.compile.program_cache import compilations
from jaxserve.runtime.step.samplers import ADJUST, ARGMAX, DRAW, SAMPLE, SAMPLERS, choose_samplers
from jaxserve.runtime.step.sampling import SamplingMetadata, choose
from jaxserve.runtime.step.selection import first_records, largest
from tests import seeded, tiny
from tests.slots import bound

RELEASED = json.loads((Path(__file__).parents[2] / "data/seeded_tokens.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "branches"), [("sample", True), *((name, False) for name in SAMPLERS)])
def test_every_sampler_gives_the_released_tokens_to_all_that_it_serves(name, branches):
    sampler, binds = SAMPLERS[name], seeded.binds()
    logits, metadata = seeded.rows()
    program = jax.jit(choose, static_argnames=("sampler", "branches", "processed"))
    slots = bound(binds, seeded.SHAPES, seeded.VOCAB)
    choice = program(logits, slots, SamplingMetadata(*metadata), sampler=sampler, branches=branches, processed=False)
    tokens = choice.token.reshape(len(binds), -1).tolist()

    order = list(SAMPLERS)
    served = [slot for slot, (cheapest, _) in enumerate(seeded.CASES) if order.index(cheapest) <= order.index(name)]
    assert served == [
        bind.slot for bind in binds if sampler.serves(bind.spec.sampling, seeded.VOCAB, processed_logprobs=False)
    ]
    assert [tokens[slot] for slot in served] == [RELEASED[slot] for slot in served]


def test_processed_logprobs_under_top_p_need_its_cut_off():
    assert ADJUST.serves(Sampling(top_k=5, logprobs=0), 100, processed_logprobs=True)
    assert not ADJUST.serves(Sampling(top_p=0.9, logprobs=0), 100, processed_logprobs=True)


@pytest.mark.parametrize("branches", [True, False])
@pytest.mark.parametrize("slots", [1, 4, 100, 128, 256, 500])
def test_every_step_has_a_sampler_that_holds_and_serves_it_and_an_invariant_one_is_always_the_same(slots, branches):
    buckets = Shapes(context=8, slots=slots, max_num_batched_tokens=2048, page_size=4, pages=4).row_buckets
    chosen = choose_samplers(buckets, branches=branches, invariant=False)
    for rows, tier in product(buckets, range(len(SAMPLERS))):
        sampler, size = chosen[rows, tier]
        assert sampler.name in list(SAMPLERS)[tier:] and size in buckets and size >= rows
    assert all(chosen[rows, 0][0] is ARGMAX for rows in buckets)
    assert {one for one, _ in choose_samplers(buckets, branches=branches, invariant=True).values()} == {SAMPLE}


def test_a_gpu_takes_the_cheapest_sampler_in_the_least_of_its_few_buckets():
    chosen = choose_samplers([1, 8, 16, 32, 64, 128, 256], branches=False, invariant=False)
    assert [chosen[1, tier] for tier in range(4)] == [(ARGMAX, 32), (DRAW, 32), (ADJUST, 32), (SAMPLE, 32)]
    assert [chosen[64, tier] for tier in range(4)] == [(ARGMAX, 128), (DRAW, 128), (ADJUST, 256), (SAMPLE, 256)]


@pytest.mark.parametrize(("size", "count"), [(20, 20), (1025, 64), (50257, 20), (128256, 64)])
def test_largest_agrees_with_a_stable_sort(size, count):
    values = np.random.default_rng(0).normal(size=(5, size)).astype(np.float32)
    values[1] = np.round(values[1]) - 9  # ties, all below zero
    values[2] = np.sort(values[2])  # the best share the last blocks
    values[3] = -1e30
    values[4, 3:] = -np.inf
    top, places = jax.jit(largest, static_argnums=1)(values, count)
    expected = np.argsort(-values, kind="stable")[:, :count]
    np.testing.assert_array_equal(places, expected)
    np.testing.assert_array_equal(top, np.take_along_axis(values, expected, axis=1))


def test_a_record_exceeds_all_before_it():
    keys = np.array([[3, 1, 3, 4, 2, 9], [6, 5, 4, 3, 2, 1], [0, 1, 2, 3, 4, 5]], np.uint32)
    assert jax.jit(first_records, static_argnums=1)(keys, 4).tolist() == [[0, 3, 5, 6], [0, 6, 6, 6], [0, 1, 2, 3]]


def record_calls(llm):
    """Returns a list that gets the name and the uploads of each call that binds, samples or scores."""
    programs, calls = llm._stepper.engine._executor.target.programs, []

    def call(name, compiled, *arguments):
        calls.append((name, [leaf for leaf in jax.tree.leaves(arguments) if not isinstance(leaf, jax.Array)]))
        return compiled(*arguments)

    for program in programs.bind, programs.score, *programs.samplers.values():
        program.compiled.update({size: partial(call, program.name, one) for size, one in program.compiled.items()})
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, pytest.param({"speculative": "ngram"}, marks=pytest.mark.thorough)], ids=str)
def test_an_engine_with_a_gpus_samplers_picks_one_by_the_batch_and_keeps_its_tokens(tiny_llama, monkeypatch, options):
    plain = SamplingParams(max_tokens=12, seed=3, ignore_eos=True)
    requests = {
        "argmax": replace(plain, temperature=0),
        "draw": replace(plain, top_p=0.8, top_k=40),
        "sample": replace(plain, top_p=0.3, frequency_penalty=1.0, logprobs=2),
    }
    outputs = LLM(tiny_llama, **tiny.OPTIONS).generate([[5, 6]] * 3, list(requests.values()), progress=False)
    monkeypatch.setattr("jaxserve.runtime.compile.programs.may_branch", lambda _: False)
    llm = LLM(tiny_llama, **tiny.OPTIONS | options)
    calls = record_calls(llm)
    before = compilations()

    for count in 3, 1, 2:
        calls.clear()
        found = llm.generate([[5, 6]] * count, list(requests.values())[:count], progress=False)
        assert [output.token_ids for output in found] == [output.token_ids for output in outputs[:count]]
        (name, uploads), *samples = calls
        assert (name, len(uploads)) == ("bind", 1)
        assert samples[0] == (list(requests)[count - 1], [])
        assert {name for name, _ in samples} <= set(list(requests)[:count])
    assert compilations() == before


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("invariant", [False, True])
def test_a_gpus_samplers_keep_the_tokens_and_logprobs_of_a_large_batch(tiny_llama, monkeypatch, invariant):
    penalised = SamplingParams(max_tokens=4, top_p=0.8, repetition_penalty=1.2, logprobs=2, prompt_logprobs=2)
    prompts, params = [[5, 6]] * 40, [replace(penalised, seed=seed) for seed in range(40)]
    expected = LLM(tiny_llama, **tiny.OPTIONS).generate(prompts, params, progress=False)
    monkeypatch.setattr("jaxserve.runtime.compile.programs.may_branch", lambda _: False)
    wide = {"max_num_seqs": 128, "max_num_batched_tokens": 128, "num_pages": 128, "batch_invariant": invariant}
    llm = LLM(tiny_llama, **tiny.OPTIONS | wide)
    calls = record_calls(llm)

    for output, other in zip(llm.generate(prompts, params, progress=False), expected, strict=True):
        assert output.token_ids == other.token_ids
        np.testing.assert_allclose(alternatives(output), alternatives(other), atol=1e-4)
    assert ("adjust" in dict(calls)) != invariant


def alternatives(output):
    return [(one.token_id, one.logprob) for entry in output.logprobs + output.prompt_logprobs[1:] for one in entry.top]
