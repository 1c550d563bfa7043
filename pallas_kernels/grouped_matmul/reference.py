"""The grouped matmul in XLA, which defines it: a loop that multiplies a tile of one group's rows at each turn.

`lax.ragged_dot` is no substitute, since except on a TPU it multiplies every row by every matrix.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import round_up
from pallas_kernels.four_bit import Packed, four_bit_matmul
from pallas_kernels.grouped_matmul.layout import Form, GroupedWeights, finish_rows, quantizes_activations
from pallas_kernels.matmul import Method, matmul, multiplied_out
from pallas_kernels.ragged import expand

FEWEST_ROWS, MOST_ROWS, INVARIANT_ROWS = 8, 256, 16  # in a tile


def multiply(
    x: Array, matrices: GroupedWeights, offsets: Array, peaks: Array | None, bias: Array | None, form: Form
) -> Array:
    roomy = min(1 << form.usual.bit_length(), round_up(form.usual + 2 * math.isqrt(form.usual), 2 * FEWEST_ROWS))
    tile = INVARIANT_ROWS if form.method.invariant else min(max(roomy, FEWEST_ROWS), MOST_ROWS)
    tiles = -(-jnp.diff(offsets) // tile)
    padded = jax.tree.map(lambda rows: jnp.pad(rows, ((0, tile), (0, 0))), (x, peaks))

    def turn(number: Array, y: Array) -> Array:
        """A tile may run over into the next group, whose own turn comes later and puts that right."""
        group, index, _ = expand(tiles, number)
        start = offsets[group] + index * tile
        rows, own_peaks = jax.tree.map(lambda rows: lax.dynamic_slice_in_dim(rows, start, tile), padded)
        weight, scale = jax.tree.map(lambda stacked: stacked[group], matrices)
        product = _multiply_tile(rows, weight, scale, own_peaks, form.method)
        return lax.dynamic_update_slice_in_dim(y, product, start, axis=0)

    blank = jnp.zeros((len(x) + tile, matrices.weights.shape[1]), x.dtype)
    y: Array = lax.fori_loop(0, tiles.sum(), turn, blank)[: len(x)]
    return finish_rows(y, bias, offsets, form)


def _multiply_tile(
    rows: Array, weight: Array | Packed, scale: Array | None, peaks: Array | None, method: Method
) -> Array:
    """On a CPU, the rows go on the right, or XLA would transpose the weight for the sake of a few rows."""
    if isinstance(weight, Packed):
        return four_bit_matmul(rows, weight, rows.dtype, method=method, backend="xla")[0]
    if not method.on_cpu or quantizes_activations(method):
        return matmul(rows, weight, scale, None, method, peaks)
    if scale is not None and method.blocks:
        weight, scale = multiplied_out(weight, scale), None
    columns = lax.optimization_barrier(rows.T)  # without the barriers, XLA would swap the operands back
    y = lax.optimization_barrier(jnp.dot(weight.astype(rows.dtype), columns, preferred_element_type=jnp.float32)).T
    return (y if scale is None else y * scale).astype(rows.dtype)
