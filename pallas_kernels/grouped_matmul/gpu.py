"""The grouped matmul for Hopper GPUs. This file cuts the groups into tiles, and `gpu_kernel.py` multiplies them."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.grouped_matmul.gpu_kernel import ALIGNMENT, BAND, MMA_M, SWIZZLE_BYTES, Settings, Tiles, launch
from pallas_kernels.grouped_matmul.layout import Form, GroupedWeights, pad_rows, quantize_rows, round_up
from pallas_kernels.grouped_matmul.routing import sums_before

RING_BYTES = 110 << 10  # of the 113 KiB that each of two thread blocks can have
FEWEST_STAGES = 3  # one that is being multiplied, one that is awaited, and one in flight
# The most rows in a tile, which the registers limit. int8 widens its weights there, and fp8 keeps two sets of sums.
MOST_ROWS = {"none": 160, "int8": 160, "w8a8": 160, "fp8": 80}
MOST_BLOCK_ROWS = 64  # block scales need both
INVARIANT_ROWS = 64


def unsupported(inputs: int, outputs: int, dtype: DTypeLike, interpret: bool) -> str | None:
    names = ["bfloat16", "float16", "float32"] if interpret else ["bfloat16", "float16"]
    if (name := jnp.dtype(dtype).name) not in names:
        return f"needs {' or '.join(names)}, not {name}"
    if inputs % MMA_M or outputs % (2 * MMA_M):
        sizes = f"{inputs} and {outputs}"
        return f"needs inputs in multiples of {MMA_M} and outputs in multiples of {2 * MMA_M}, not {sizes}"
    return None


@partial(jax.jit, static_argnames="form")  # so that a model's layers share one trace
def multiply(x: Array, matrices: GroupedWeights, offsets: Array, peaks: Array | None, form: Form) -> Array:
    rows, row_scales = quantize_rows(x, matrices.weights, peaks, form.method)
    settings = choose_settings(rows, matrices, form)
    length = max(round_up(len(x), ALIGNMENT), settings.tile)
    rows = pad_rows(rows, length)
    row_scales = None if row_scales is None else pad_rows(row_scales, length).ravel()
    tiles = _cut_tiles(offsets, settings.tile, length)
    return launch(settings, tiles, rows, row_scales, matrices, x.dtype)[: len(x)]


def choose_settings(rows: Array, matrices: GroupedWeights, form: Form) -> Settings:
    """A tile has room for a group well above the usual size, since a second tile would read the weights again."""
    roomy = max(round_up(form.usual + 4 * math.isqrt(form.usual), 2 * ALIGNMENT), ALIGNMENT)
    most = MOST_BLOCK_ROWS if form.method.blocks else MOST_ROWS[form.method.scheme]
    tile = INVARIANT_ROWS if form.method.invariant else min(roomy, most)
    weights, scales = matrices
    inputs = rows.shape[1]
    bytes_an_input = 2 * MMA_M * weights.itemsize + tile * rows.itemsize
    blocks = scales.shape[1] if scales is not None and form.method.blocks else 1
    depth = math.gcd(inputs // blocks, SWIZZLE_BYTES // weights.itemsize)
    if FEWEST_STAGES * depth * bytes_an_input > RING_BYTES:
        depth //= 2
    stages = min(RING_BYTES // (depth * bytes_an_input), inputs // depth)
    return Settings(tile, depth, stages, form.swiglu, form.interpret)


def _cut_tiles(offsets: Array, size: int, length: int) -> Tiles:
    """Lists each group's tiles of `size` rows, and then unused ones, up to the most that `length` rows can make."""
    starts, ends = offsets[:-1], offsets[1:]
    most = min(length // ALIGNMENT, (length + len(starts) * (size - ALIGNMENT)) // size)
    first = jnp.arange(round_up(most, BAND))[:, None] * size  # of each tile, were it each group's
    if size > ALIGNMENT:  # the last tile of a group may be short, and the later groups' tiles then start sooner
        first -= sums_before(lax.rem(size - lax.rem(ends - starts, size), size))[:-1]
    owns = (starts <= first) & (first < ends)
    fields = [jnp.where(owns, field, 0) for field in (jnp.arange(len(starts)), first, jnp.minimum(ends - first, size))]
    return Tiles(*lax.reduce(fields, [0, 0, 0], lambda a, b: list(map(lax.add, a, b)), [1]))  # one launch for all three
