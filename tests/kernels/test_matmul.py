import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.cpu import FUSED_SUMS, narrowed
from pallas_kernels.matmul import Method, matmul
from tests.marks import AS_FOR_USERS


@pytest.mark.parametrize(("tokens", "inputs"), [(1, 7), (1, 97), (1, 576), (1, 2310), (3, 576)])
def test_bfloat16_on_a_cpu_sums_in_float32_at_any_width(tokens, inputs):
    random = np.random.default_rng(0)
    x, weight = (random.normal(size=(rows, inputs)).astype(jnp.bfloat16) for rows in (tokens, 5))
    result = jax.jit(lambda x, weight: matmul(x, weight, None, jnp.float32, Method(on_cpu=True)))(x, weight)
    np.testing.assert_allclose(result, x.astype(np.float64) @ weight.astype(np.float64).T, atol=1e-4)


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_one_token_on_a_cpu_reads_the_weight_as_it_is_stored_in_one_loop(stored):
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(1, 1531)).astype(np.float32), random.integers(-9, 9, (512, 1531)).astype(stored)
    product = jax.jit(lambda x, weight: matmul(x, weight, None, jnp.float32, Method(on_cpu=True)))
    compiled = product.lower(x, weight).compile(AS_FOR_USERS | FUSED_SUMS)
    np.testing.assert_allclose(compiled(x, weight), x @ weight.astype(np.float64).T, atol=1e-3)
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * x.nbytes
    assert "kind=kLoop" in compiled.as_text()
    assert "kind=kCustom" not in compiled.as_text()  # a library's fusion


def test_narrowing_on_a_cpu_rounds_as_a_conversion_does():
    values = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    values = np.concatenate([values, np.arange(-600, 600, dtype=np.float32)])  # from 257 up, some are ties
    np.testing.assert_array_equal(
        jax.jit(narrowed, static_argnums=1)(values, jnp.bfloat16), values.astype(jnp.bfloat16)
    )


def test_int8_on_a_cpu_is_exact_and_keeps_a_nan_to_its_own_token():
    weight = np.arange(-128, 128, dtype=np.int8).reshape(16, 16)
    x = np.eye(16, 16, dtype=jnp.bfloat16)
    x[0] = np.nan
    product = jax.jit(lambda x, weight: matmul(x, weight, jnp.ones(16), jnp.float32, Method(True, scheme="int8")))
    np.testing.assert_array_equal(product(x, weight)[1:], weight.T[1:])
