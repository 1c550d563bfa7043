"""The grouped matmul in XLA, which defines it: a loop that multiplies a tile of one group's lines at each turn.

`lax.ragged_dot` is no substitute, since except on a TPU it multiplies every line by every matrix.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.grouped_matmul.layout import Form, Matrices, gate
from pallas_kernels.matmul import matmul
from pallas_kernels.paged_attention.layout import expand

FEWEST_LINES, MOST_LINES, INVARIANT_LINES = 8, 256, 16  # in a tile


def multiply(x: Array, matrices: Matrices, offsets: Array, peaks: Array | None, form: Form) -> Array:
    fitting = min(max(1 << form.usual.bit_length(), FEWEST_LINES), MOST_LINES)
    tile = INVARIANT_LINES if form.method.invariant else fitting
    tiles = -(-jnp.diff(offsets) // tile)
    padded = jax.tree.map(lambda lines: jnp.pad(lines, ((0, tile), (0, 0))), (x, peaks))

    def turn(number: Array, y: Array) -> Array:
        """A tile may run over into the next group, whose own turn comes later and puts that right."""
        group, index, _ = expand(tiles, number)
        start = offsets[group] + index * tile
        lines, own_peaks = jax.tree.map(lambda lines: lax.dynamic_slice_in_dim(lines, start, tile), padded)
        weight, scale = jax.tree.map(lambda stacked: stacked[group], matrices)
        product = matmul(lines, weight, scale, None, form.method, own_peaks)
        return lax.dynamic_update_slice_in_dim(y, product, start, axis=0)

    blank = jnp.zeros((len(x) + tile, matrices.weights.shape[1]), x.dtype)
    y: Array = lax.fori_loop(0, tiles.sum(), turn, blank)[: len(x)]
    return gate(*jnp.split(y, 2, axis=1)) if form.swiglu else y
