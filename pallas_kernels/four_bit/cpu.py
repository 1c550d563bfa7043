"""The 4-bit matmul in the forms that are fast on a CPU. All their inner loops run along the outputs."""

import math
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.cpu import narrowed, zero_after
from pallas_kernels.four_bit.layout import MIDDLE, WORD, Packed, code_values, scale_values

RUN = 4  # the most words whose products are written out as one sum; more would compile slowly
MOST_TERMS = 48  # that are written out when the runs are added
LEAST_WEIGHTS = 2**17  # in a matrix whose written-out sums are worth their compilation
# Masking a nibble where it lies spares a shift, and leaves it 16 times too large for each place. The last is shifted.
PLACES = np.array([16.0**-nibble for nibble in range(WORD - 1)] + [1], np.float32)


@partial(jax.jit, static_argnames="invariant")  # so that a model's layers share one trace
def multiply(x: Array, matrix: Packed, invariant: bool) -> Array:
    """Takes `[tokens, inputs]` to float32 `[tokens, outputs]`, without the outputs' own scales."""
    if len(x) == 1 and not invariant and math.prod(matrix.shape) >= LEAST_WEIGHTS:
        return _as_sums(x, matrix)
    layout = matrix.layout
    words = matrix.codes.reshape(layout.groups, -1, 1, layout.outputs)
    shifts = lax.optimization_barrier(4 * jnp.arange(WORD, dtype=jnp.uint32) + zero_after(x))
    zeros = None if matrix.zeros is None else matrix.zeros[:, None, None]
    values = code_values(words >> shifts[:, None] & 15, zeros, layout.floats)
    weights = lax.optimization_barrier(narrowed(values * scale_values(matrix.scales)[:, None, None], x.dtype))
    return jnp.dot(x, weights.reshape(layout.inputs, -1), preferred_element_type=jnp.float32)


def _as_sums(x: Array, matrix: Packed) -> Array:
    """Reads the weights once, as they are stored. A sum along the inputs is vectorized only if it is written out.

    Without the barriers, XLA would fuse each loop into the next, and compute it again for each element.
    """
    layout = matrix.layout
    run = math.gcd(layout.group // WORD, RUN)
    words = matrix.codes.reshape(layout.groups, -1, run, layout.outputs)
    inputs = x.astype(jnp.float32).reshape(len(x), *words.shape[:3], WORD)
    factors = lax.optimization_barrier(inputs if layout.floats else inputs * PLACES)

    def value(word: Array, nibble: int) -> Array:
        if layout.floats:
            return code_values(word >> 4 * nibble & 15, None, floats=True)
        code = word >> 4 * nibble if nibble == WORD - 1 else word & 15 << 4 * nibble
        return code.astype(jnp.int32).astype(jnp.float32)

    def of_word(index: int) -> Array:
        word = words[:, :, index]
        return reduce(jnp.add, (value(word, nibble) * factors[..., index, nibble, None] for nibble in range(WORD)))

    sums = reduce(jnp.add, map(of_word, range(run)))  # [tokens, groups, runs, outputs]
    if not layout.floats:
        zeros = MIDDLE if matrix.zeros is None else matrix.zeros[:, None].astype(jnp.float32)
        sums -= zeros * lax.optimization_barrier(inputs.sum(axis=(-2, -1)))[..., None]
    sums = lax.optimization_barrier(sums * scale_values(matrix.scales)[:, None]).reshape(len(x), -1, layout.outputs)
    terms = max(terms for terms in range(1, MOST_TERMS + 1) if sums.shape[1] % terms == 0)
    return lax.optimization_barrier(reduce(jnp.add, jnp.split(sums, terms, axis=1))).sum(axis=1)
