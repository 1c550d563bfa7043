"""A matmul in parts, each over a share of the inputs, for a GPU that too few tokens would leave mostly idle.

XLA splits such a matmul itself, and then spends a launch on summing the parts. These are left to `add_norm` instead.
"""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.matmul import Method, matmul

TILE_TOKENS, TILE_OUTPUTS = 64, 128  # of a usual thread block
STEP_INPUTS = 32  # a part's inputs are a multiple of this, so that its loads are aligned
ENOUGH_TILES = 256  # about two for each of a Hopper's multiprocessors; with fewer, XLA would split again
LEAST_INPUTS = 512  # in a part
PARTS = 1, 2, 4, 8, 16


def choose_parts(tokens: int, outputs: int, inputs: int, method: Method) -> int:
    """Returns the fewest parts that fill the chip, or else the most that the inputs allow.

    A batch-invariant matmul must sum in one order. One that quantizes its tokens has a launch after it anyway.
    """
    if method.invariant or method.blocks or method.scheme not in ("none", "int8"):
        return 1
    tiles = -(-tokens // TILE_TOKENS) * -(-outputs // TILE_OUTPUTS)
    possible = [parts for parts in PARTS if inputs % (parts * STEP_INPUTS) == 0 and inputs >= parts * LEAST_INPUTS]
    return next((parts for parts in possible if parts * tiles >= ENOUGH_TILES), max(possible, default=1))


def split_k(x: Array, weight: Array, scale: Array | None, method: Method, parts: int) -> Array:
    """Multiplies `[tokens, inputs]` by `[outputs, inputs]`, into float32 `[parts, tokens, outputs]`."""

    def multiply(x: Array, weight: Array) -> Array:
        return matmul(x, weight, scale, jnp.float32, method)

    return jax.vmap(multiply, in_axes=1)(x.reshape(len(x), parts, -1), weight.reshape(len(weight), parts, -1))
