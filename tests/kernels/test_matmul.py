import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.matmul import Method, matmul


@pytest.mark.parametrize(("tokens", "inputs"), [(1, 7), (1, 97), (1, 576), (1, 2310), (3, 576)])
def test_bfloat16_on_a_cpu_sums_in_float32_at_any_width(tokens, inputs):
    random = np.random.default_rng(0)
    x, weight = (random.normal(size=(rows, inputs)).astype(jnp.bfloat16) for rows in (tokens, 5))
    result = jax.jit(lambda x, weight: matmul(x, weight, None, jnp.float32, Method(on_cpu=True)))(x, weight)
    np.testing.assert_allclose(result, x.astype(np.float64) @ weight.astype(np.float64).T, atol=1e-4)
