"""A matmul in parts, each over a share of the inputs, for a GPU that too few tokens would leave mostly idle.

XLA splits such a matmul itself, and then spends a launch on summing the parts. These are left to `add_norm` instead.
"""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.matmul import Method, matmul

TILE_TOKENS, TILE_OUTPUTS, TILE_INPUTS = 64, 128, 64  # of a usual thread block
RESIDENT_TILES = 264  # two on each of a Hopper's 132 multiprocessors
LEAST_INPUTS = 256  # in a part
PARTS = 8, 4, 2


def choose_parts(tokens: int, outputs: int, inputs: int, method: Method) -> int:
    """Returns the most parts whose tiles all run at once.

    A batch-invariant matmul must sum in one order. One that quantizes its tokens has a launch after it anyway.
    """
    if method.invariant or method.scheme not in ("none", "int8"):
        return 1
    tiles = -(-tokens // TILE_TOKENS) * -(-outputs // TILE_OUTPUTS)
    most = min(RESIDENT_TILES // tiles, inputs // LEAST_INPUTS)
    return next((parts for parts in PARTS if parts <= most and inputs % (parts * TILE_INPUTS) == 0), 1)


def split_k(x: Array, weight: Array, scale: Array | None, method: Method, parts: int) -> Array:
    """`[tokens, inputs]` times `[outputs, inputs]`, as float32 `[parts, tokens, outputs]`."""

    def multiply(x: Array, weight: Array) -> Array:
        return matmul(x, weight, scale, jnp.float32, method)

    return jax.vmap(multiply, in_axes=1)(x.reshape(len(x), parts, -1), weight.reshape(len(weight), parts, -1))
