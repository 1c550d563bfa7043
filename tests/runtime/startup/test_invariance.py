"""--batch-invariant on the real engine."""

import logging
from dataclasses import replace

import jax.numpy as jnp
import pytest

from jaxserve import LLM, Error, SamplingParams
from jaxserve.config.options import Options
from jaxserve.core.defaults import with_defaults
from jaxserve.models import quantization
from jaxserve.runtime.startup import invariance
from tests import families, tiny
from tests.marks import in_ci, in_turn
from tests.runtime.test_engine import ask, preempted

CONFIG = tiny.LLAMA | {"hidden_size": 256, "num_attention_heads": 4}
OPTIONS = tiny.OPTIONS | {"max_num_batched_tokens": 13}
PROMPT = tiny.PROMPT * 2  # more than a block of cells
PARAMS = SamplingParams(max_tokens=16, seed=3, top_p=0.9, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("wide"), CONFIG)


def distinct_results(llm):
    outputs = [ask(llm, PROMPT, PARAMS, "shared"), ask(llm, PROMPT, PARAMS, "shared")]
    assert [output.usage.cached_tokens for output in outputs] == [0, 80]
    outputs.append(preempted(llm, PROMPT, PARAMS, after_steps=12))
    for lengths in [1], [5, 70], [30, 2, 9]:
        prompts = [*([7] * length for length in lengths), PROMPT]
        outputs.append(llm.generate(prompts, PARAMS, cache_salt=str(lengths), progress=False)[-1])
    return {repr(output.logprobs) for output in outputs}


def round_differently(monkeypatch, factor):
    """Stands for a compiler whose rounding depends on the number of tokens."""
    real = quantization.matmul
    monkeypatch.setenv("JAXSERVE_COMPILATION_CACHE_DIR", "off")  # which knows the source, and not this change to it
    monkeypatch.setattr(quantization, "matmul", lambda x, *rest, **named: real(x, *rest, **named) * factor(x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", in_ci(["float32", "bfloat16"], 0))
def test_bits_survive_neighbours_other_chunks_a_prefix_hit_and_a_preemption(model, dtype):
    with LLM(model, **OPTIONS | {"dtype": dtype}, batch_invariant=True) as llm:
        assert len(distinct_results(llm)) == 1
        greedy = replace(PARAMS, temperature=0)
        assert ask(llm, PROMPT, replace(greedy, logprobs=None)).token_ids == ask(llm, PROMPT, greedy).token_ids
        assert llm._stepper.engine.step().stats.compilations_after_warmup == 0


@pytest.mark.slow
@pytest.mark.rotating
def test_recurrent_layers_keep_their_bits_too_even_through_drafts():
    options = OPTIONS | {"speculative": "ngram", "num_speculative_tokens": 3}
    with LLM(families.FOLDER / "qwen3_5", **options, batch_invariant=True) as llm:
        assert len(distinct_results(llm)) == 1
        looping = replace(PARAMS, temperature=0, max_tokens=24, logit_bias={5: 100})
        steps = llm._stepper.engine.step().stats.steps
        drafted = ask(llm, [5] * 9, looping)
        assert llm._stepper.engine.step().stats.steps - steps < 20
        as_prompts = [ask(llm, [5] * length, replace(looping, max_tokens=1)).logprobs[0] for length in range(9, 33)]
        assert repr(as_prompts) == repr(list(drafted.logprobs))


@pytest.mark.slow
@pytest.mark.rotating
def test_the_same_check_finds_drift_without_the_flag(model):
    with LLM(model, **OPTIONS) as llm:
        assert len(distinct_results(llm)) > 1


@pytest.mark.slow
@pytest.mark.rotating
def test_bucket_that_rounds_differently_is_not_used(tmp_path, monkeypatch, caplog):
    round_differently(monkeypatch, lambda x: 1 + 2**-22 * (len(x) in (1, 8)))
    folder = tiny.write_model(tmp_path, CONFIG | {"intermediate_size": 40})  # a shape of which JAX has kept no trace
    with caplog.at_level(logging.INFO), LLM(folder, **OPTIONS, batch_invariant=True) as llm:
        assert len(distinct_results(llm)) == 1
    assert "steps of [13] tokens and [4] rows" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("values", in_turn([invariance.VALUES, 1024], 1))  # a large model needs few tokens
def test_device_on_which_a_token_s_place_matters_is_refused(tmp_path, monkeypatch, values):
    monkeypatch.setattr(invariance, "VALUES", values)
    round_differently(monkeypatch, lambda x: 1 + 2**-22 * (jnp.arange(len(x))[:, None] == len(x) - 1))
    with pytest.raises(Error, match="--batch-invariant cannot hold here"):
        LLM(tiny.write_model(tmp_path, CONFIG | {"intermediate_size": 24}), **tiny.OPTIONS, batch_invariant=True)


def test_accelerator_s_default_budget_shrinks_but_a_given_one_stays():
    assert with_defaults(Options(batch_invariant=True), "gpu").max_num_batched_tokens == 256
    assert with_defaults(Options(batch_invariant=True, max_num_batched_tokens=512), "gpu").max_num_batched_tokens == 512
