"""Seeded arguments for `add_norm`, for the check at start and for tests."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.add_norm.reference import NormWeights, Update


def sample_tokens(
    tokens: int,
    hidden: int,
    dtype: DTypeLike,
    *,
    parts: int = 1,
    bias: bool = False,
    offset: int = 0,
    update_norm: bool = False,
    scale: bool = False,
) -> tuple[Array, Update, NormWeights]:
    """Values are off centre, so that a layer norm differs from an RMS norm. Several parts are float32."""
    random = np.random.default_rng(0)

    def values(*shape: int, dtype: DTypeLike = dtype) -> Array:
        return jnp.asarray(random.normal(0.5, 1, shape).astype(np.float32).astype(dtype))

    def norm() -> NormWeights:
        return NormWeights(values(hidden), values(hidden) if bias else None, 1e-5, offset)

    outputs = values(parts, tokens, hidden, dtype=jnp.float32 if parts > 1 else dtype)
    return (
        values(tokens, hidden),
        Update(outputs, norm() if update_norm else None, values(1) if scale else None),
        norm(),
    )
