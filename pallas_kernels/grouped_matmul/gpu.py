"""The grouped matmul for Hopper GPUs. This file cuts the groups into tiles, and `gpu_kernel.py` multiplies them."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.grouped_matmul.gpu_kernel import ALIGNMENT, BAND, ROWS, SWIZZLE_BYTES, Settings, Tiles, launch
from pallas_kernels.grouped_matmul.layout import Form, Matrices, pad_lines, quantize_lines, round_up
from pallas_kernels.grouped_matmul.routing import sums_before

RING_BYTES = 110 << 10  # of the 113 KiB that each of two thread blocks can have
FEWEST_STAGES = 3  # one that is being multiplied, one that is awaited, and one in flight
# The most lines in a tile, which the registers limit. int8 widens its weights there, and fp8 keeps two sets of sums.
MOST_LINES = {"none": 160, "int8": 160, "w8a8": 160, "fp8": 80}
MOST_BLOCK_LINES = 64  # block scales need both
INVARIANT_LINES = 64


def unsupported(inputs: int, outputs: int, dtype: DTypeLike, interpret: bool) -> str | None:
    names = ["bfloat16", "float16", "float32"] if interpret else ["bfloat16", "float16"]
    if (name := jnp.dtype(dtype).name) not in names:
        return f"needs {' or '.join(names)}, not {name}"
    if inputs % ROWS or outputs % (2 * ROWS):
        return f"needs inputs in multiples of {ROWS} and outputs in multiples of {2 * ROWS}, not {inputs} and {outputs}"
    return None


@partial(jax.jit, static_argnames="form")  # so that a model's layers share one trace
def multiply(x: Array, matrices: Matrices, offsets: Array, peaks: Array | None, form: Form) -> Array:
    lines, line_scales = quantize_lines(x, matrices.weights, peaks, form.method)
    settings = choose_settings(lines, matrices, form)
    length = max(round_up(len(x), ALIGNMENT), settings.tile)
    lines = pad_lines(lines, length)
    line_scales = None if line_scales is None else pad_lines(line_scales, length).ravel()
    tiles = _cut_tiles(offsets, settings.tile, length)
    return launch(settings, tiles, lines, line_scales, matrices, x.dtype)[: len(x)]


def choose_settings(lines: Array, matrices: Matrices, form: Form) -> Settings:
    """A tile has room for a group well above the usual size, since a second tile would read the weights again."""
    roomy = max(round_up(form.usual + 4 * math.isqrt(form.usual), 2 * ALIGNMENT), ALIGNMENT)
    most = MOST_BLOCK_LINES if form.method.blocks else MOST_LINES[form.method.scheme]
    tile = INVARIANT_LINES if form.method.invariant else min(roomy, most)
    weights, scales = matrices
    inputs, bytes_an_input = lines.shape[1], 2 * ROWS * weights.itemsize + tile * lines.itemsize
    blocks = scales.shape[1] if scales is not None and form.method.blocks else 1
    depth = math.gcd(inputs // blocks, SWIZZLE_BYTES // weights.itemsize)
    if FEWEST_STAGES * depth * bytes_an_input > RING_BYTES:
        depth //= 2
    stages = min(RING_BYTES // (depth * bytes_an_input), inputs // depth)
    return Settings(tile, depth, stages, form.swiglu, form.interpret)


def _cut_tiles(offsets: Array, size: int, length: int) -> Tiles:
    """List each group's tiles of `size` lines, and then unused ones, up to the most that `length` lines can make."""
    starts, ends = offsets[:-1], offsets[1:]
    most = min(length // ALIGNMENT, (length + len(starts) * (size - ALIGNMENT)) // size)
    first = jnp.arange(round_up(most, BAND))[:, None] * size  # of each tile, were it each group's
    if size > ALIGNMENT:  # the last tile of a group may be short, and the later groups' tiles then start sooner
        first -= sums_before(lax.rem(size - lax.rem(ends - starts, size), size))[:-1]
    owns = (starts <= first) & (first < ends)
    fields = [jnp.where(owns, field, 0) for field in (jnp.arange(len(starts)), first, jnp.minimum(ends - first, size))]
    return Tiles(*lax.reduce(fields, [0, 0, 0], lambda a, b: list(map(lax.add, a, b)), [1]))  # one launch for all three
