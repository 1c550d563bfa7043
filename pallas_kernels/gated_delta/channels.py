"""How a chunk's tokens meet when each of a key's channels has a decay of its own, as in Kimi's delta attention.

The decay from token j to token i then stands inside their dot product. It is the product of a factor for each, but
only a pivot between the two keeps both factors at most 1. With any other, strong decays overflow. So the pairs are
taken in levels. At each, blocks of `size` tokens are paired, and the pivot is the edge between the two of a pair:

             j  0 1 2 3 4 5 6 7
    i  0        .                     The numbers are the `size` of each pair's level.
       1        1 .                   A token in an earlier block decays from after itself to the pivot,
       2        2 2 .                 and one in a later block from the pivot to after itself.
       3        2 2 1 .
       4        4 4 4 4 .             So a level has one factor for each token and channel,
       5        4 4 4 4 1 .           and one matmul gives all of its pairs.

The kernels use these functions too, so they keep to operations that both of their compilers take.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

type Matmul = Callable[[Array, Array], Array]


def levels(tokens: int) -> int:
    """Returns how many levels a chunk has. Their sizes are 1, 2, 4 and so on."""
    return (tokens - 1).bit_length()


def pairs_of_level(matrix_row: Array, column: Array, size: Array | int) -> Array:
    """Returns which entries `[i, j]` belong to the level."""
    pivot = _pivot(matrix_row, size)
    end = jnp.where(matrix_row >= pivot, pivot, 0)
    return (column >= pivot - size) & (column < end)


def spans_to_pivot(matrix_row: Array, column: Array, size: Array | int) -> Array:
    """Returns 1 at `[i, t]` where token t's decay lies between token i and its pivot, and else 0."""
    pivot = _pivot(matrix_row, size)
    after = matrix_row + 1
    return jnp.where((column >= jnp.minimum(pivot, after)) & (column < jnp.maximum(pivot, after)), 1.0, 0.0)


def _pivot(token: Array, size: Array | int) -> Array:
    """Returns the first token of the later block in a token's pair of blocks."""
    return (token & (-2 * size)) + size


def decayed_products(
    queries: Array, keys: Array, log_decay: Array, matrix_row: Array, column: Array, exact: Matmul, matmul: Matmul
) -> tuple[Array, Array]:
    """Returns the decayed `tril(Q K')` and `tril(K K', -1)`, from three `[..., tokens, key_dim]`.

    `exact` sums the log decays, so it must not round them.
    """
    scores = jnp.where(matrix_row == column, (queries * keys).sum(axis=-1, keepdims=True), 0.0)
    overlap = jnp.zeros_like(scores)
    for level in range(levels(keys.shape[-2])):
        factor = jnp.exp(exact(spans_to_pivot(matrix_row, column, 1 << level), log_decay))
        pairs = pairs_of_level(matrix_row, column, 1 << level)
        decayed = keys * factor
        turned = decayed.swapaxes(-1, -2)
        scores = jnp.where(pairs, matmul(queries * factor, turned), scores)
        overlap = jnp.where(pairs, matmul(decayed, turned), overlap)
    return scores, overlap


def decays_to_the_ends(log_decay: Array, matrix_row: Array, column: Array, exact: Matmul) -> tuple[Array, Array]:
    """Returns the decay from the chunk's start to after each token, and from there to the chunk's end."""
    so_far = exact(jnp.where(column <= matrix_row, 1.0, 0.0), log_decay)
    to_end = exact(jnp.where(column > matrix_row, 1.0, 0.0), log_decay)
    return jnp.exp(so_far), jnp.exp(to_end)
