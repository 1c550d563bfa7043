"""Every backend of the residual sum with its norm, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import make_single_device_sharding

from pallas_kernels.add_norm import add_norm
from pallas_kernels.add_norm.gpu import MOST_HIDDEN
from pallas_kernels.add_norm.samples import sample_tokens
from tests.gpu import compile_without_spills, gpu_devices
from tests.kernels.races import no_races  # noqa: F401 - a fixture

BACKENDS = ["xla", "gpu" if jax.default_backend() == "gpu" else "gpu-interpret"]
FORMS = {
    "llama": {"parts": 4},
    "gpt2": {"bias": True},
    "gemma": {"parts": 2, "offset": 1, "update_norm": True},
    "gemma4": {"update_norm": True, "scale": True},
}


def wide(array):
    return np.asarray(array, np.float64)


def by_numpy(residual, update, norm):
    def normalize(x, norm):
        x = x if norm.bias is None else x - x.mean(axis=1, keepdims=True)
        x = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + norm.epsilon) * (wide(norm.weight) + norm.offset)
        return x if norm.bias is None else x + wide(norm.bias)

    output = wide(update.parts).sum(axis=0)
    total = wide(residual) + (output if update.norm is None else normalize(output, update.norm))
    total = total if update.scale is None else total * wide(update.scale)
    return total, normalize(total, norm)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("form", "hidden", "dtype", "tolerance"),
    [
        ("llama", 512, jnp.bfloat16, 2e-2),
        ("gpt2", 768, jnp.float32, 1e-5),
        ("gemma", 640, jnp.float32, 1e-5),
        ("gemma4", 256, jnp.float32, 1e-5),
        ("gpt2", 356, jnp.float32, 1e-5),
    ],
)
def test_the_sum_and_its_norm_match_numpy(backend, form, hidden, dtype, tolerance):
    sample = sample_tokens(3, hidden, dtype, **FORMS[form])
    for found, expected in zip(jax.jit(partial(add_norm, backend=backend))(*sample), by_numpy(*sample), strict=True):
        assert found.dtype == dtype
        np.testing.assert_allclose(wide(found), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("hidden", [64, 578, MOST_HIDDEN + 128])
def test_the_kernel_refuses_a_size_that_it_cannot_hold(hidden):
    with pytest.raises(ValueError, match=f"needs a hidden size .* not {hidden}"):
        add_norm(*sample_tokens(1, hidden, jnp.bfloat16), backend="gpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "hidden"), [("llama", MOST_HIDDEN), ("gpt2", MOST_HIDDEN), ("gemma", 5376), ("llama", 2880)]
)
def test_the_kernel_compiles_for_a_gpu_and_spills_nothing(form, hidden):
    device = make_single_device_sharding(gpu_devices()[0])
    sample = sample_tokens(2, hidden, jnp.bfloat16, **FORMS[form])
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=device), sample)
    for _ in range(2):  # a kernel that another test has compiled must get its report too
        assert "add_norm" in compile_without_spills(jax.jit(partial(add_norm, backend="gpu")).lower(*shapes)).as_text()
