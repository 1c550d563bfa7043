"""Seeded 4-bit matrices, for the check at start and for tests."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.four_bit.layout import Layout, Packed
from pallas_kernels.four_bit.packing import pack

POOL = 2**20 + 7  # distinct random bytes; a prime, so that no two rows of a matrix are alike


def sample_matrix(layout: Layout, *experts: int) -> Packed:
    """Returns one device's share of a matrix."""
    share = replace(layout, output_shards=1, input_shards=1)
    matrix: Packed = jax.tree.map(jnp.asarray, pack(share, *sample_weights(share, *experts)))
    return matrix


def sample_weights(
    layout: Layout, *experts: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Returns the arguments of `pack`, for weights whose products with unit inputs are about 1."""
    random = np.random.default_rng(0)
    outputs = *experts, layout.outputs * layout.output_shards
    inputs = layout.inputs * layout.input_shards
    pool = random.integers(0, 256, min(POOL, math.prod(outputs) * inputs // 2), np.uint8)
    by_group = *outputs, inputs // layout.group
    unit = 1 / 4 / inputs**0.5
    sizes = random.uniform(-1.5, 1.5, by_group) + (0 if layout.has_output_scales else math.log2(unit))
    exponents = layout.scale_dtype == jnp.uint8
    return (
        np.resize(pool, (*outputs, inputs // 2)),
        (np.round(sizes) + 127 if exponents else np.exp2(sizes)).astype(layout.scale_dtype),
        random.integers(0, 16, by_group, np.uint8) if layout.has_zeros else None,
        random.uniform(unit / 2, 2 * unit, outputs).astype(np.float32) if layout.has_output_scales else None,
    )
