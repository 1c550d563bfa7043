"""The real engine on a tiny model."""

import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM, Error, SamplingParams
from jaxserve.core.outputs import collect
from jaxserve.core.plan import Plan
from jaxserve.runtime.step.samplers import ARGMAX, SAMPLE
from tests import tiny

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=0)
SEEDED = SamplingParams(max_tokens=40, seed=42, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, **tiny.OPTIONS)


def engine_of(llm):
    return llm._stepper.engine


def runner_of(llm):
    return engine_of(llm)._executor


def ask(llm, prompt, params, salt=None):
    """With a new salt each time, unless one is given."""
    return llm.generate([prompt], params, cache_salt=salt or str(np.random.random()), progress=False)[0]


def values(logprobs):
    return [entry.logprob for entry in logprobs]


def assert_same(output, expected):
    assert output.token_ids == expected.token_ids
    np.testing.assert_allclose(values(output.logprobs), values(expected.logprobs), atol=1e-4)


def fill_every_slot_and_page(llm):
    llm.generate([[id] for id in range(4)], replace(GREEDY, max_tokens=127), progress=False)


def preempted(llm, prompt, params, after_steps):
    """Run a request, and evict it part of the way through with more urgent ones, which overwrite its pages."""
    engine = engine_of(llm)
    job = llm._input_processor.process(prompt, params, 1, str(np.random.random()))
    call = llm._stepper.open(job, "")
    for _ in range(after_steps):
        llm._stepper._output_processor.deliver(engine.step())
    before = engine.scheduler.stats().preemptions
    fill_every_slot_and_page(llm)
    assert engine.scheduler.stats().preemptions == before + 1
    return collect(llm._stepper.read(call))


def test_greedy_tokens_are_the_likeliest_and_their_logprobs_equal_those_of_a_prompt(llm):
    output = ask(llm, tiny.PROMPT, replace(GREEDY, logprobs=3))
    assert [entry.top[0].token_id for entry in output.logprobs] == output.token_ids
    assert all(len(entry.top) == 3 and entry.top[0].logprob == entry.logprob for entry in output.logprobs)
    assert ask(llm, tiny.PROMPT, replace(GREEDY, logprobs=None)).token_ids == output.token_ids
    scored = ask(llm, tiny.PROMPT + output.token_ids, SamplingParams(max_tokens=1, prompt_logprobs=0))
    np.testing.assert_allclose(values(scored.prompt_logprobs[-12:]), values(output.logprobs), atol=1e-4)


def test_seeded_output_does_not_depend_on_its_row_or_its_neighbours(llm):
    unseeded = replace(SEEDED, seed=None)
    outputs = llm.generate([tiny.PROMPT] * 4, [unseeded, unseeded, SEEDED, unseeded], progress=False)
    assert_same(outputs[2], ask(llm, tiny.PROMPT, SEEDED))
    assert len({tuple(output.token_ids) for output in outputs}) == 4


@pytest.mark.parametrize(
    "penalties",
    [{}, {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4, "temperature": 0.3}],
)
def test_preemption_changes_neither_the_random_stream_nor_the_penalties(llm, penalties):
    params = replace(SEEDED, **penalties)
    assert_same(preempted(llm, [9] * 6, params, after_steps=11), ask(llm, [9] * 6, params))


def test_penalties_count_the_tokens_made_on_the_device(llm):
    params = replace(GREEDY, max_tokens=60, logit_bias={7: 100, 8: 100}, frequency_penalty=2)
    tokens = ask(llm, [7] * 50, params).token_ids
    assert abs(tokens.count(7) - 30) <= 2 and abs(tokens.count(8) - 30) <= 2


def test_min_tokens_holds_back_the_end_token(llm):
    output = ask(llm, [5], SamplingParams(min_tokens=4, logit_bias={tiny.END: 100}))
    assert (len(output.token_ids), output.token_ids.index(tiny.END), output.finish_reason) == (5, 4, "stop")


def test_samples_under_one_seed_differ_repeat_and_share_the_prompt(llm):
    params = replace(SEEDED, max_tokens=8, seed=1, n=16)
    first, again = ask(llm, tiny.PROMPT, params), ask(llm, tiny.PROMPT, params)
    assert len({tuple(sample.token_ids) for sample in first.samples}) == 16
    assert [sample.token_ids for sample in first.samples] == [sample.token_ids for sample in again.samples]
    assert [sample.usage.cached_tokens for sample in first.samples] == [0] + [32] * 15
    assert first.token_ids == ask(llm, tiny.PROMPT, replace(params, n=1)).token_ids


def test_prompt_logprobs_give_one_equal_value_a_position_every_time(llm):
    prompt, params = (tiny.PROMPT * 3)[:127], SamplingParams(prompt_logprobs=2)  # it fills the context
    outputs = [ask(llm, prompt, params, "same"), ask(llm, prompt, params, "same"), preempted(llm, prompt, params, 7)]
    for output in outputs:
        first, *rest = output.prompt_logprobs
        assert [entry.token_id for entry in output.prompt_logprobs] == prompt
        assert first.logprob is None and all(len(entry.top) == 2 for entry in rest)
        np.testing.assert_allclose(values(rest[:44]), tiny.expected_logprobs("untied"), atol=2e-3)
        np.testing.assert_allclose(values(rest), values(outputs[0].prompt_logprobs[1:]), atol=1e-4)


def fill_pool(llm, value):
    runner = runner_of(llm)
    runner.target.caches = jax.tree.map(
        lambda pool: jax.device_put(np.full(pool.shape, value, "f"), pool.sharding), runner.target.caches
    )


def test_nan_in_unused_kv_positions_reaches_no_output(llm):
    fill_pool(llm, 0)
    expected = ask(llm, tiny.PROMPT[:13], GREEDY)
    fill_pool(llm, np.nan)
    assert_same(ask(llm, tiny.PROMPT[:13], GREEDY), expected)


@pytest.mark.parametrize("logprobs", [None, 0])
def test_nan_in_a_prompt_fails_that_request_alone_and_is_not_cached(llm, monkeypatch, logprobs):
    params, salt = replace(GREEDY, logprobs=logprobs), f"nan {logprobs}"
    runner, bad = runner_of(llm), tiny.PROMPT[20]
    expected, neighbour_expected = ask(llm, tiny.PROMPT, GREEDY), ask(llm, [1], GREEDY)
    neighbour = llm.stream([1], params)
    tokens = next(neighbour).token_ids
    with monkeypatch.context() as patch:
        embedding = runner.target.stem[-1]
        patch.setattr(runner.target, "stem", [*runner.target.stem[:-1], embedding.at[bad].set(jnp.nan)])
        with pytest.raises(Error, match="non-finite") as caught:
            ask(llm, tiny.PROMPT, params, salt)
    assert caught.value.code == "INTERNAL"
    assert tokens + collect(neighbour).token_ids == neighbour_expected.token_ids
    again = ask(llm, tiny.PROMPT, GREEDY, salt)
    assert_same(again, expected)
    assert again.usage.cached_tokens == 0


def test_padding_writes_touch_nothing(llm):
    runner = runner_of(llm)
    fill_every_slot_and_page(llm)
    before = jax.tree.map(np.array, (runner.slots, runner.target.caches))
    activations = runner.forward(Plan(), tokens=8)
    for sampler in SAMPLE, ARGMAX:
        runner.sample(Plan(), activations, sampler=runner.target.programs.samplers[sampler].compiled[4])()
    jax.tree.map(np.testing.assert_array_equal, before, jax.tree.map(np.array, (runner.slots, runner.target.caches)))


def test_forward_returns_hidden_states_that_a_later_step_leaves_alone(llm):
    runner = runner_of(llm)
    first = runner.forward(Plan(), tokens=1)
    hidden = np.array(first.hidden)
    assert hidden.shape == (tiny.OPTIONS["max_num_batched_tokens"], tiny.LLAMA["hidden_size"])
    assert hidden[0].any() and not hidden[1:].any()
    ask(llm, tiny.PROMPT, GREEDY)
    np.testing.assert_array_equal(first.hidden, hidden)


def test_pool_is_donated_and_stays_in_place(llm):
    runner = runner_of(llm)
    pools = jax.tree.leaves(runner.target.caches)
    places = [pool.unsafe_buffer_pointer() for pool in pools]
    ask(llm, tiny.PROMPT, GREEDY)
    assert all(pool.is_deleted() for pool in pools)
    assert [pool.unsafe_buffer_pointer() for pool in jax.tree.leaves(runner.target.caches)] == places


def test_threads_share_one_llm(llm):
    prompts = [[id, id + 1] for id in range(10, 16)]
    with ThreadPoolExecutor(6) as threads:
        outputs = list(threads.map(lambda prompt: ask(llm, prompt, GREEDY), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_same(output, ask(llm, prompt, GREEDY))


@pytest.mark.slow
def test_nothing_compiles_after_warm_up_with_limits_that_are_no_buckets(tiny_llama):
    llm = LLM(tiny_llama, **tiny.OPTIONS | {"max_num_batched_tokens": 37, "max_num_seqs": 5, "page_size": 7})
    runner = runner_of(llm)
    mixes = [
        {"temperature": 0},
        {"seed": 1, "top_k": 3, "logprobs": 20},
        {"top_p": 0.5, "min_p": 0.1, "prompt_logprobs": 1},
        {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {3: 1}, "min_tokens": 2, "n": 2},
        {"stop": "a", "logprobs": 0},
    ]
    params = [SamplingParams(max_tokens=3, **mixes[length % 5]) for length in range(80)]
    prompts = [(tiny.PROMPT * 2)[length:0:-1] for length in range(1, 81)]
    llm.generate(prompts, params)
    for prompt, one in zip(prompts, params, strict=True):
        ask(llm, prompt, one)
    assert runner.compilations_after_warmup == 0
    jax.jit(lambda x: x + 37)(1)
    assert runner.compilations_after_warmup == 1

    scored = ask(llm, tiny.PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=0)).prompt_logprobs
    np.testing.assert_allclose(values(scored[1:]), tiny.expected_logprobs("untied"), atol=2e-3)


@pytest.mark.slow
def test_runs_in_a_program_that_has_64_bit_jax_on(tiny_llama, llm):
    expected = ask(llm, tiny.PROMPT, SEEDED)
    jax.config.update("jax_enable_x64", True)
    try:
        assert_same(ask(LLM(tiny_llama, **tiny.OPTIONS), tiny.PROMPT, SEEDED), expected)
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.slow
def test_processed_logprobs_are_those_of_the_distribution_sampled_from(tiny_llama):
    llm = LLM(tiny_llama, **tiny.OPTIONS, logprobs_mode="processed_logprobs")
    for entry in ask(llm, tiny.PROMPT, replace(SEEDED, temperature=0.5, top_k=5, logprobs=8)).logprobs:
        assert len(entry.top) == 5 and np.exp(values(entry.top)).sum() == pytest.approx(1, abs=1e-5)
        assert (entry.token_id, entry.logprob) in [(other.token_id, other.logprob) for other in entry.top]


@pytest.mark.slow
def test_context_is_cut_to_the_pool_with_a_log_line(tiny_llama, caplog):
    with caplog.at_level(logging.INFO, "jaxserve"):
        llm = LLM(tiny_llama, **tiny.OPTIONS | {"num_pages": 3}, chunked_prefill=False)
    assert "context is cut from 128 to 48 tokens" in caplog.text
    output = ask(llm, tiny.PROMPT, SamplingParams(ignore_eos=True, prompt_logprobs=0))
    assert (len(output.token_ids), output.finish_reason) == (3, "length")
    assert engine_of(llm).scheduler.stats().steps == 3  # the prompt took one


@pytest.mark.slow
def test_close_frees_the_pool(tiny_llama):
    with LLM(tiny_llama, **tiny.OPTIONS) as llm:
        ask(llm, [1], GREEDY)
        pool = weakref.ref(runner_of(llm).target.caches[0])
    gc.collect()
    assert pool() is None
