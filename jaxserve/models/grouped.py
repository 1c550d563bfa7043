"""A grouped matmul: runs of lines, each times its own matrix. The cost follows the runs that have any lines."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.matmul import Method, matmul
from pallas_kernels.paged_attention.layout import expand

type Grouped = tuple[Array, Array | None]  # weights `[groups, inputs, outputs]`, and scales `[groups, outputs]`

TILES = 8, 256  # the fewest and the most lines in a turn of the loop


def grouped_matmul(
    x: Array, stack: Grouped, peaks: Array | None = None, *, sizes: Array, usual: int, method: Method, on_tpu: bool
) -> Array:
    """`[lines, inputs]`, in runs of `sizes` near `usual`, to `[lines, outputs]`. Lines past the last run give zeros.

    Only on a TPU is `ragged_dot` really grouped. Elsewhere XLA multiplies every line by every matrix.
    """
    weights, scales = stack
    if on_tpu and scales is None and not method.invariant:
        y = lax.ragged_dot(x, weights, sizes)
        return jnp.where((jnp.arange(len(x)) < sizes.sum())[:, None], y, 0)

    tile = 2 * TILES[0] if method.invariant else min(max(1 << usual.bit_length(), TILES[0]), TILES[1])
    tiles, starts = -(-sizes // tile), jnp.cumsum(sizes) - sizes
    padded = jax.tree.map(lambda lines: jnp.pad(lines, ((0, tile), (0, 0))), (x, peaks))

    def turn(number: Array, y: Array) -> Array:
        """A tile may run over into the next run, whose own turn comes later and puts that right."""
        group, index, _ = expand(tiles, number)
        start, scale = starts[group] + index * tile, None if scales is None else scales[group]
        lines, own_peaks = jax.tree.map(lambda lines: lax.dynamic_slice_in_dim(lines, start, tile), padded)
        product = matmul(lines, weights[group].T, scale, None, method, own_peaks)
        product = jnp.where((index * tile + jnp.arange(tile) < sizes[group])[:, None], product, 0)
        return lax.dynamic_update_slice_in_dim(y, product, start, axis=0)

    y = lax.fori_loop(0, tiles.sum(), turn, jnp.zeros((len(x) + tile, weights.shape[2]), x.dtype))
    return y[: len(x)]
