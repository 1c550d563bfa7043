"""Quantized weights and KV, against transformers' float32 logprobs and against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.config.options import Options
from jaxserve.config.parallel import Split
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.loader.load import list_targets, load_weights
from jaxserve.models.loader.sources import RandomWeights
from jaxserve.models.sharding import make_mesh, total_bytes
from jaxserve.models.stored import Stored
from jaxserve.runtime.step.caches import one_page
from jaxserve.tools.sim.model_size import size_from_config
from pallas_kernels.backends import Kernels
from pallas_kernels.matmul import STORED, Method, matmul
from scripts.bench.configs import LLAMA_8B, PUBLISHED, SMALL
from tests import families, tiny
from tests.marks import in_ci

ERRORS = {"int8": 0.012, "w8a8": 0.016, "fp8": 0.05}  # of a product; rounding normal values gives about two thirds


def error(found, expected):
    return np.linalg.norm(np.asarray(found, np.float32) - expected) / np.linalg.norm(expected)


def model_context(config, **settings):
    spec = tiny.spec_of(config)
    return ModelContext(
        spec, make_mesh(jax.devices()), jnp.dtype(jnp.bfloat16), Kernels(jax.default_backend()), **settings
    )


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("scheme", STORED)
def test_a_token_s_product_is_close_and_the_same_in_any_batch(scheme, on_cpu):
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 64)).astype("f") * np.logspace(-3, 3, 40, dtype="f")[:, None]
    weight = random.normal(size=(48, 64)).astype("f") * np.linspace(0.1, 3, 48, dtype="f")[:, None]
    x[1], x[2], weight[0] = np.nan, 0, 0
    multiply = jax.jit(lambda x: matmul(x, *Stored(weight).to(STORED[scheme])[:2], None, Method(on_cpu, scheme=scheme)))
    together, alone = np.asarray(multiply(x)), np.asarray(multiply(x[:1]))
    assert np.isnan(together[1]).all() and not together[2].any() and not together[3:, 0].any()
    assert 1e-3 < np.mean([error(together[row], weight @ x[row]) for row in range(3, 40)]) < ERRORS[scheme]
    assert error(alone, together[:1]) < 1e-5


@pytest.mark.parametrize(("on_cpu", "tokens"), [(True, 1), (False, 8), (False, 9)])
def test_every_form_of_the_matmul_uses_each_block_s_scales(on_cpu, tokens):
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(tokens, 64)).astype("f"), random.normal(size=(48, 64)) * np.logspace(0, 2, 64)
    stored = Stored(weight).to(STORED["fp8"], blocks=4)
    found = matmul(jnp.asarray(x), stored.values, stored.scale.T, None, Method(on_cpu, scheme="fp8", blocks=True))
    assert error(found, x @ stored.widened().T) < 1e-6


@pytest.mark.parametrize("scheme", STORED)
@pytest.mark.parametrize("config", [LLAMA_8B, PUBLISHED["qwen3_5_moe"]], ids=["dense", "hybrid_experts"])
def test_layers_take_at_most_55_hundredths_of_their_bytes(config, scheme):
    config = config | {"num_hidden_layers": 4}
    quantized, whole = (
        total_bytes(Decoder(model_context(config, quantization=one)).layers) for one in (scheme, "none")
    )
    assert quantized <= 0.55 * whole


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_pool_holds_19_tenths_of_the_tokens_even_with_heads_of_64(kind):
    small, whole = (total_bytes(one_page(model_context(SMALL, kv_dtype=dtype), 16)) for dtype in (STORED[kind], None))
    assert whole >= 1.9 * small


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "most"),
    in_ci(
        [
            (
                "gemma3",
                {"quantization": "int8", "kv_cache_dtype": "int8", "num_pages": 40, "tensor_parallel_size": 2},
                0.1,
            ),
            ("qwen2", {"quantization": "w8a8", "tensor_parallel_size": 2}, 0.1),
            ("qwen3", {"quantization": "fp8", "kv_cache_dtype": "fp8"}, 0.3),
        ],
        0,
        2,
    ),
)
def test_logprobs_move_a_little_and_not_with_a_swap(family, options, most):
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "page_size": 4, "num_pages": 24, "dtype": "float32"}
    with LLM(families.FOLDER / family, **sizes | options, preemption="swap", swap_space=0.01) as llm:
        params = SamplingParams(max_tokens=8, temperature=0, logprobs=0, ignore_eos=True)
        (scored,) = llm.generate(families.PROMPTS[:1], SamplingParams(max_tokens=1, prompt_logprobs=0))
        first, _, _, again = (llm.generate([families.PROMPTS[0]], params, cache_salt=salt)[0] for salt in "abca")
        assert again.usage.cached_tokens and llm._stepper.engine.scheduler.stats().pages_swapped_in
    moved = np.subtract(
        [one.logprob for one in scored.prompt_logprobs[1:]], families.expected(family)[0]["prompt_logprobs"]
    )
    assert 1e-3 < np.abs(moved).mean() < most
    assert again.token_ids == first.token_ids


def test_the_simulator_s_bytes_are_those_of_the_real_model():
    modelled = size_from_config(LLAMA_8B, 2).stored_as(Options(quantization="int8", kv_cache_dtype="fp8"))
    real = model_context(LLAMA_8B, quantization="int8", kv_dtype=jnp.int8)
    assert modelled.weight_bytes == pytest.approx(total_bytes(Decoder(real)), rel=0.001)
    assert modelled.kv_bytes == pytest.approx(total_bytes(one_page(real, 1)), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
def test_experts_round_their_activations_alike_however_they_are_split(scheme):
    def output(split, **more):
        spec = tiny.spec_of({"model_type": "mixtral"} | families.CONFIGS["mixtral"])
        model_context = ModelContext(
            spec,
            make_mesh(jax.devices(), split),
            jnp.float32,
            Kernels(jax.default_backend()),
            quantization=scheme,
            **more,
        )
        load_weights(list_targets(model := Decoder(model_context), model_context), RandomWeights(0, jnp.float32))
        x = np.random.default_rng(0).normal(size=(8, spec.hidden_size)).astype("f")
        return jax.jit(lambda mlp: mlp(x, np.ones(8, bool)))(model.layers[0].mlp)

    whole = output(Split())
    assert error(output(Split(2)), whole) < 1e-6 and error(output(Split(2), expert_parallel=True), whole) < 1e-6
