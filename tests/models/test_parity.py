"""Tiny checkpoints against the logprobs that transformers gives for them."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.config.model import Rope
from jaxserve.config.options import Options
from jaxserve.models.layers.rope import rotate, rotation
from jaxserve.processing.served_model import open_model
from scripts.bench.configs import TOY, write_config
from tests import tiny
from tests.marks import in_ci


def assert_matches(folder, variant, tolerance=2e-3, **options):
    llm = LLM(folder, **tiny.OPTIONS | options)
    (output,) = llm.generate([tiny.PROMPT], SamplingParams(max_tokens=20, temperature=0, prompt_logprobs=0))
    logprobs = [entry.logprob for entry in output.prompt_logprobs[1:]]
    np.testing.assert_allclose(logprobs, tiny.expected_logprobs(variant), atol=tolerance)
    return output.token_ids


@pytest.mark.slow
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logprobs_match_transformers(tmp_path, variant):
    assert_matches(tiny.write_variant(tmp_path, variant), variant)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "split"), in_ci([("biases", 2), ("biases", 4), ("gpt2", 4)], 1, 2))
def test_tensor_parallelism_changes_nothing_even_with_fewer_kv_heads_than_devices(tmp_path, variant, split):
    folder = tiny.write_variant(tmp_path, variant)
    assert assert_matches(folder, variant, tensor_parallel_size=split) == assert_matches(folder, variant)


@pytest.mark.slow
def test_dynamic_rope_generates_as_transformers_does_whatever_is_in_the_prefix_cache(tmp_path):
    llm = LLM(tiny.write_variant(tmp_path, "dynamic"), **tiny.OPTIONS)
    params = SamplingParams(max_tokens=tiny.OUTPUT, temperature=0, logprobs=0, ignore_eos=True)
    for size, cached in *((size, 0) for size in tiny.DYNAMIC_PROMPTS), (24, 16), (45, 32):
        (output,) = llm.generate([tiny.PROMPT[:size]], params)
        expected = tiny.expected_logprobs(f"dynamic_after_{size}")
        np.testing.assert_allclose([entry.logprob for entry in output.logprobs], expected, atol=2e-3)
        assert output.usage.cached_tokens == cached


@pytest.mark.parametrize(
    ("family", "scaling", "context"),
    [
        ("llama", {"rope_type": "linear", "factor": 4.0}, 2048),
        ("llama", {"rope_type": "dynamic", "factor": 4.0}, 2048),
        ("llama", {"rope_type": "yarn", "factor": 4.0}, 2048),
        ("llama", {"rope_type": "linear", "factor": 4.0, "original_max_position_embeddings": 128}, 512),
        ("llama", tiny.LLAMA3 | {"rope_type": "llama3"}, 512),
        ("gemma3_text", {"rope_type": "linear", "factor": 4.0}, 512),
    ],
)
def test_a_rope_scaling_lengthens_the_context_unless_the_config_has_the_scaled_one(family, scaling, context):
    config = tiny.LLAMA | {"model_type": family, "max_position_embeddings": 512, "rope_scaling": scaling}
    assert tiny.spec_of(config).context == context


@pytest.mark.slow
def test_bfloat16_stays_close(tiny_llama):
    assert_matches(tiny_llama, "untied", tolerance=0.3, dtype="bfloat16")


@pytest.mark.slow
def test_shards_load_as_the_index_lists_them_and_other_files_are_ignored(tmp_path):
    weights, weight_map = tiny.make_weights(), {}
    folder = tiny.write_model(tmp_path, weights={name: -values for name, values in weights.items()})
    for number in range(3):
        part = dict(list(weights.items())[number::3])
        save_file(part, folder / f"part-{number}.safetensors")
        weight_map |= dict.fromkeys(part, f"part-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    single = folder / "model.safetensors"
    assert open_model(Options(model=str(folder))).start.weights.shards == [str(single)]  # as transformers chooses
    single.rename(folder / "consolidated.safetensors")
    assert_matches(folder, "untied")
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(InvalidArgument, match=r"no part-1\.safetensors"):
        LLM(folder)


@pytest.mark.slow
def test_rows_that_only_pad_the_vocabulary_are_never_given(tmp_path):
    config = tiny.GPT2 | {"vocab_size": 320}
    weights = tiny.make_weights(config, "embedding")
    weights["ln_f.bias"][0], weights["wte.weight"][:, 0] = 10, -2  # every real logit is negative
    weights["wte.weight"][tiny.VOCAB :] = 0
    llm = LLM(tiny.write_model(tmp_path, config, weights), **tiny.OPTIONS)
    params = SamplingParams(max_tokens=50, temperature=2, seed=0, ignore_eos=True, logprobs=20, prompt_logprobs=20)
    (output,) = llm.generate([tiny.PROMPT], params)
    entries = [*output.logprobs, *output.prompt_logprobs]
    assert max(other.token_id for entry in entries for other in (entry, *entry.top)) < tiny.VOCAB


@pytest.mark.slow
def test_dummy_weights_follow_the_seed_and_the_prompt(tmp_path):
    def tokens(seed):
        llm = LLM(write_config(tmp_path, TOY), **tiny.OPTIONS, load_format="dummy", seed=seed)
        params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
        return [output.token_ids for output in llm.generate([[3, 4, 5], [9, 8, 5]], params)]

    first = tokens(0)
    assert first == tokens(0) != tokens(1) and first[0] != first[1]


@pytest.mark.parametrize("position", [257, 4095])
def test_rope_angles_are_float32_in_a_bfloat16_model(position):
    angles = position * 100000.0 ** (-np.arange(32) / 32)
    rotated = rotate(
        jnp.ones((1, 1, 64), jnp.bfloat16), rotation(jnp.array([position]), jnp.ones(1), Rope(theta=100000.0), 64)
    )
    expected = np.concatenate([np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles)])
    np.testing.assert_allclose(np.asarray(rotated, np.float32)[0, 0], expected, atol=2**-7)
