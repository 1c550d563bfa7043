"""The 4-bit matmul for TPUs. A step of the grid takes a tile of rows and a block of outputs, with all of its inputs.

One nibble of every word is a slab of the matrix: each eighth input, with no value moved between sublanes. So `x` is
dealt into eight slabs too, which is far less data, and the product is the sum of the slabs' products:

    x [8, rows, inputs / 8]         codes [inputs / 8, outputs]
    slab j has inputs 8 * w + j     nibble j of word w
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pallas_kernels import Ref
from pallas_kernels.four_bit.layout import WORD, Layout, Packed, code_values, scale_values
from pallas_kernels.matmul import Method
from pallas_kernels.tpu import INTERPRETER, LANES, unsupported_type

FEWEST_ROWS = 16  # in a tile, as are the next two; 16-bit values are stored 16 rows together
INVARIANT_ROWS = 128
MOST_ROWS = 256
MOST_OUTPUTS = 512  # in a block
CODE_BYTES = 1 << 20  # of a block, as is the next; VMEM holds each twice
ROW_BYTES = 8 << 20
VMEM_BYTES = 40 << 20
MOST_INPUTS = ROW_BYTES // (2 * INVARIANT_ROWS)


def unsupported(layout: Layout, dtype: DTypeLike, interpret: bool) -> str | None:
    if reason := unsupported_type(dtype):
        return reason
    if layout.inputs > MOST_INPUTS:
        return f"needs at most {MOST_INPUTS} inputs, not {layout.inputs}"
    return "needs 4-bit weights in a TPU's order" if layout.tiled else None


def choose_tile(x: Array, wanted: int) -> int:
    """Returns about `wanted` rows, or fewer if so many would not fit."""
    fitting = ROW_BYTES // (x.shape[1] * x.itemsize * FEWEST_ROWS)
    return min(pl.cdiv(wanted, FEWEST_ROWS), fitting) * FEWEST_ROWS


def as_the_kernel_reads(x: Array, matrix: Packed, tile: int) -> tuple[Array, Packed]:
    """Returns the slabs of `x`, in whole tiles. Mosaic has no float16 here, so such scales go as their bits."""
    slabs = jnp.pad(x, ((0, -len(x) % tile), (0, 0))).reshape(-1, x.shape[1] // WORD, WORD).transpose(2, 0, 1)
    scales = matrix.scales.view(jnp.int16) if matrix.scales.dtype == jnp.float16 else matrix.scales
    output_scales = None if matrix.output_scales is None else matrix.output_scales[..., None, :]
    return slabs, replace(matrix, scales=scales, output_scales=output_scales)


def choose_width(layout: Layout) -> int:
    """Returns the outputs in a block. The last block may be cut short."""
    lanes = max(min(2 * CODE_BYTES // layout.inputs, MOST_OUTPUTS) // LANES, 1)
    return min(lanes * LANES, layout.outputs)


@partial(jax.jit, static_argnames=("dtype", "method", "interpret"))  # so that a model's layers share one trace
def multiply(x: Array, matrix: Packed, dtype: DTypeLike, method: Method, interpret: bool) -> Array:
    outputs = matrix.layout.outputs
    tile = choose_tile(x, INVARIANT_ROWS if method.invariant else min(len(x), MOST_ROWS))
    width = choose_width(matrix.layout)
    slabs, weights = as_the_kernel_reads(x, matrix, tile)

    def kernel(slabs: Ref, weights: Packed, output: Ref) -> None:
        output[...] = block_product(slabs, weights).astype(output.dtype)

    interpreter: Any = INTERPRETER if interpret else False
    y: Array = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((slabs.shape[1], outputs), dtype),
        grid=(slabs.shape[1] // tile, pl.cdiv(outputs, width)),
        in_specs=[
            pl.BlockSpec((WORD, tile, slabs.shape[2]), lambda row, column: (0, row, 0)),
            jax.tree.map(lambda array: pl.BlockSpec((len(array), width), lambda row, column: (0, column)), weights),
        ],
        out_specs=pl.BlockSpec((tile, width), lambda row, column: (row, column)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel"), vmem_limit_bytes=VMEM_BYTES),
        cost_estimate=estimate_cost(slabs, matrix, reads=1),
        name="four_bit_matmul",
        interpret=interpreter,
    )(slabs, weights)
    return y[None, : len(x)]


def estimate_cost(slabs: Array, matrix: Packed, reads: int) -> pl.CostEstimate:
    """`reads` is how many matrices are read."""
    *_, outputs, inputs = matrix.shape
    moved = slabs.nbytes + reads * outputs * inputs // 2
    return pl.CostEstimate(flops=2 * slabs.size * outputs, transcendentals=0, bytes_accessed=moved)


def block_product(slabs: Ref, weights: Packed) -> Array:
    """Returns float32 `[tile, width]`. It widens 128 words of each output at a time, so that little VMEM is needed."""
    layout = weights.layout
    repeats = layout.group // WORD  # words that share a scale
    scales = (
        _from_float16(weights.scales[...]) if layout.scale_dtype == jnp.float16 else scale_values(weights.scales[...])
    )
    zeros = None if weights.zeros is None else weights.zeros[...].astype(jnp.int32)

    def by_word(by_group: Array, words: slice) -> Array:
        if layout.groups == 1:
            return by_group
        first, skipped = divmod(words.start, repeats)
        repeated = jnp.repeat(by_group[first : pl.cdiv(words.stop, repeats)], repeats, axis=0)
        return repeated[skipped : skipped + words.stop - words.start]

    sums = jnp.zeros((slabs.shape[1], weights.codes.shape[1]), jnp.float32)
    for start in range(0, slabs.shape[2], LANES):
        words = slice(start, min(start + LANES, slabs.shape[2]))
        codes = lax.bitcast_convert_type(weights.codes[words], jnp.int32)
        own_scales = by_word(scales, words)
        own_zeros = None if zeros is None else by_word(zeros, words)
        for nibble in range(WORD):
            values = code_values(codes >> 4 * nibble & 15, own_zeros, layout.floats) * own_scales
            sums += jnp.dot(slabs[nibble, :, words], values.astype(slabs.dtype), preferred_element_type=jnp.float32)
    return sums if weights.output_scales is None else sums * weights.output_scales[...]


def _from_float16(bits: Array) -> Array:
    """Takes the int16 bits of finite values to float32."""
    bits = bits.astype(jnp.int32)
    size = bits & 0x7FFF
    normal = lax.bitcast_convert_type((size << 13) + (127 - 15 << 23), jnp.float32)
    values = jnp.where(size < 1 << 10, size.astype(jnp.float32) * 2.0**-24, normal)
    return jnp.where(bits < 0, -values, values)
