"""Random inputs for checking one backend against another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.four_bit import Layout
from pallas_kernels.four_bit.samples import sample_matrix
from pallas_kernels.grouped_matmul.layout import GroupedWeights, quantizes_activations
from pallas_kernels.matmul import LARGEST, STORED, Method

POOL = 2**20 + 7  # distinct random weights; a prime, so that no two rows of a matrix are alike


class Sample(NamedTuple):
    """The positional arguments of `grouped_matmul`."""

    x: Array
    matrices: GroupedWeights
    offsets: Array


def sample_groups(
    sizes: Sequence[int],
    *,
    inputs: int,
    outputs: int,
    dtype: DTypeLike,
    scheme: str,
    padding: int = 3,
    block: int | None = None,
    layout: Layout | None = None,
) -> Sample:
    """Returns groups of `sizes` rows, whose products are about 1. NaN fills the padding and every empty group.

    With a `layout`, the weights have 4 bits, and so cannot be NaN.
    """
    random = np.random.default_rng(0)
    empty = np.equal(sizes, 0)
    x = random.standard_normal((sum(sizes) + padding, inputs), np.float32)
    if quantizes_activations(Method(on_cpu=False, scheme=scheme, blocks=bool(block))):
        x = _exact_in_8_bits(x, STORED[scheme])
    x *= 2.0 ** random.integers(-1, 2, (len(x), 1))
    x[sum(sizes) :] = np.nan

    shape = len(sizes), outputs, inputs
    pool = random.uniform(-127, 127, min(POOL, math.prod(shape)))
    unit = 3**0.5 / 127 / inputs**0.5
    if layout:
        matrices = GroupedWeights(sample_matrix(layout, len(sizes)))
    elif scheme in STORED:
        weights = np.resize(pool.astype(STORED[scheme]), shape)
        scales = random.uniform(
            unit / 2, 2 * unit, (len(sizes), inputs // block, outputs) if block else shape[:2]
        ).astype(np.float32)
        scales[empty] = np.nan
        matrices = GroupedWeights(jnp.asarray(weights), jnp.asarray(scales))
    else:
        weights = np.resize((pool * unit).astype(dtype), shape)
        weights[empty] = np.nan
        matrices = GroupedWeights(jnp.asarray(weights), None)
    return Sample(jnp.asarray(x.astype(dtype)), matrices, jnp.asarray(np.cumsum([0, *sizes], dtype=np.int32)))


def _exact_in_8_bits(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Returns rows like `x` that lose nothing when quantized. Two correct programs may round a tie differently."""
    largest = LARGEST[jnp.dtype(dtype)]
    scaled = np.round(x / np.abs(x).max(axis=1, keepdims=True) * largest)
    return scaled.astype(dtype).astype(np.float32) / 2 ** round(math.log2(largest / 4))
