"""An MoE layer on every backend of the grouped matmul, and what the real GPU compiler makes of it."""

import math
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxserve.config.model import Routing
from jaxserve.config.parallel import Split
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.moe import MoE
from jaxserve.models.layers.router import route
from jaxserve.models.sharding import make_mesh
from jaxserve.runtime.startup.expert_checks import sample_experts, why_unsupported
from jaxserve.tools.plan import hlo
from pallas_kernels.backends import Kernels
from scripts.bench.configs import PUBLISHED, TOY_GPT_OSS
from tests import tiny
from tests.gpu import compile_without_spills, count_loops, gpu_devices
from tests.marks import in_ci, in_turn

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreters run on a CPU")

QWEN3_30B = PUBLISHED["qwen3_moe"] | {"norm_topk_prob": True}
SMALL = QWEN3_30B | {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}


def model_context_of(config, devices, dtype=jnp.bfloat16, backend="xla", **settings):
    mesh = make_mesh(devices, Split(len(devices), 1))
    kernels = Kernels(devices[0].platform, grouped_matmul=backend)
    return ModelContext(tiny.spec_of(config), mesh, jnp.dtype(dtype), kernels, **settings)


def as_function(model_context):
    """The layer as a function of its weights, and their shapes."""
    graph, weights = nnx.split(MoE(model_context, model_context.spec.kinds[-1]))
    return jax.jit(lambda weights, x, real: nnx.merge(graph, weights)(x, real)), weights


def by_numpy(weights, x, active):
    """Every token goes through every expert, and most of the results then weigh nothing."""
    router, up, down = (np.asarray(weights[name]["weight"][...]) for name in ("router", "experts_up", "experts_down"))
    shares = np.exp(x @ router.T)
    shares[shares < np.sort(shares, axis=1)[:, [-active]]] = 0
    gate, gated = np.split(np.einsum("th,eoh->teo", x, up), 2, axis=2)
    return np.einsum("te,tei,ehi->th", shares / shares.sum(1, keepdims=True), gate / (1 + np.exp(-gate)) * gated, down)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "tokens", "devices"),
    in_ci(
        [
            ("xla", 1, 2),
            ("gpu-interpret", 13, 1),
            ("gpu-interpret", 1, 1),
            ("tpu-interpret", 13, 1),
            ("tpu-interpret", 1, 1),
            ("xla", 13, 2),
        ],
        0,
        1,
    ),
)
def test_each_real_token_gets_its_own_experts_and_padding_gets_zeros(backend, tokens, devices):
    model_context = model_context_of(SMALL, jax.devices()[:devices], jnp.float32, backend)
    layer, shapes = as_function(replace(model_context, expert_parallel=True))
    random = np.random.default_rng(0)
    weights = jax.tree.map(lambda one: jax.device_put(random.normal(0, 0.1, one.shape), one.sharding), shapes)
    x, real = random.standard_normal((tokens, 128), np.float32), np.arange(tokens) % 4 < 3
    expected = by_numpy(weights, x, 2) * real[:, None]
    x[~real] = np.nan
    np.testing.assert_allclose(layer(weights, x, real), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "scheme"), in_ci([("gpu-interpret", "fp8"), ("tpu-interpret", "none")], 1))
def test_the_sample_for_the_check_at_start_is_finite_and_alike_on_every_backend(backend, scheme):
    op, arguments = sample_experts(model_context_of(SMALL, jax.devices()[:1], jnp.float32, quantization=scheme))
    expected = op(*arguments, backend="xla")
    assert 0.1 < expected.std() < 10
    np.testing.assert_allclose(op(*arguments, backend=backend), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("backend", in_turn(["gpu-interpret", "tpu-interpret"], 0))
def test_kernels_add_the_experts_biases_and_clamp_their_gates_as_the_xla_version_does(backend):
    """`test_families.py` holds the XLA version to transformers. The limit is low, so that many values reach it."""
    config = TOY_GPT_OSS | {"hidden_size": 192, "intermediate_size": 64, "swiglu_limit": 0.5}
    layers = [as_function(model_context_of(config, jax.devices()[:1], jnp.float32, one)) for one in ("xla", backend)]
    random = np.random.default_rng(0)
    weights = jax.tree.map(lambda one: jax.device_put(random.normal(0, 0.1, one.shape), one.sharding), layers[0][1])
    x = random.standard_normal((5, 192), np.float32)
    expected, found = (layer(weights, x, np.ones(5, bool)) for layer, _ in layers)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_equal_groups_are_ranked_in_order_and_the_bias_changes_the_choice_but_no_weight():
    routing = Routing(scoring="sigmoid", choice_bias=True, groups=3, active_groups=1, group_leaders=2, scale=2.0)
    weights, chosen = route(jnp.zeros((1, 6)), jnp.array([0, 0, 0.25, 0.5, 0.5, 0.25]), routing, 2)
    assert (chosen.tolist(), weights.tolist()) == ([[3, 2]], [[1, 1]])


def test_a_backend_is_judged_by_the_part_of_an_expert_that_one_device_has():
    sliced = model_context_of(SMALL, jax.devices()[:4])
    assert why_unsupported(sliced, "gpu").endswith("not 32 and 128")
    assert why_unsupported(replace(sliced, expert_parallel=True), "gpu") is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "gpus", "settings", "most"),
    in_ci(
        [
            (1, 1, {}, 9),
            (128, 1, {}, 16),
            (2048, 1, {}, 18),
            (128, 4, {"quantization": "fp8"}, 23),
            (2048, 4, {"expert_parallel": True}, 20),
            (1, 4, {"expert_parallel": True, "quantization": "w8a8"}, 16),
            (16, 4, {"quantization": "int8", "invariant": True}, 16),
        ],
        0,
        3,
    ),
)
def test_on_gpus_a_mixture_is_few_launches_with_no_loop_and_no_copy_of_weights(tokens, gpus, settings, most):
    model_context = model_context_of(QWEN3_30B, gpu_devices(gpus), backend="gpu", **settings)
    layer, weights = as_function(model_context)
    x, real = model_context.describe(tokens=tokens, hidden=2048), model_context.describe(jnp.bool, tokens=tokens)
    compiled = compile_without_spills(layer.lower(weights, x, real))
    assert count_loops(compiled) == 0 and len(hlo.launches(compiled)) <= most
    assert len(re.findall(r'custom_call_target="mosaic_gpu.*grouped_matmul', compiled.as_text())) == 2
    down = weights["experts_down"]["weight"].get_value()
    values = math.prod(down.sharding.shard_shape(down.shape))
    assert compiled.memory_analysis().temp_size_in_bytes < values * down.dtype.itemsize
