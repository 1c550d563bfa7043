"""The dense 4-bit matmul for Hopper. A thread block takes a tile of tokens, one or two blocks of outputs, and a part.

With few tokens, a matrix is read in a few microseconds, and only if the whole chip asks for it at once. So the inputs
are then cut into parts, and four thread blocks share a multiprocessor, each with most of its part in flight. Whatever
reads the result sums the parts. Copies fill or drop the rows past an array's end, so one token needs no padding.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import Ref
from pallas_kernels.four_bit import gpu_sums
from pallas_kernels.four_bit.layout import TILE_OUTPUTS, Layout, Packed
from pallas_kernels.hopper import INTERPRETER, SWIZZLE_ROWS, load_along, stage_transposed, swizzled, unsupported_type
from pallas_kernels.matmul import Method

MULTIPROCESSORS = 132
SHARED_BYTES = 220 << 10  # what a multiprocessor's thread blocks can have for their rings
INVARIANT_ROWS = 64
MOST_PARTS = 8
LEAST_INPUTS = 512  # in a part
INPUTS_A_ROW = 8  # a part has this many for each row of its tile, so that its sums are no larger than its weights


class Settings(NamedTuple):
    """What the kernel is specialised for, besides its shapes."""

    pipeline: gpu_sums.Pipeline
    blocks: int  # of outputs, in a thread block
    parts: int


def unsupported(layout: Layout, dtype: DTypeLike, interpret: bool) -> str | None:
    return unsupported_type(dtype, interpret) if layout.tiled else "needs 4-bit weights in a GPU's order"


def choose_settings(tokens: int, layout: Layout, invariant: bool, interpret: bool) -> Settings:
    tiles = pl.cdiv(tokens, gpu_sums.MOST_ROWS)
    tile = INVARIANT_ROWS if invariant else pl.cdiv(tokens, tiles * SWIZZLE_ROWS) * SWIZZLE_ROWS
    narrow = tile <= gpu_sums.NARROW_ROWS
    work = pl.cdiv(tokens, tile) * layout.outputs // TILE_OUTPUTS
    blocks = 1 if narrow or work < 2 * MULTIPROCESSORS else 2  # two share the cost of reading the tokens
    resident = 4 if narrow else 2
    pipeline = gpu_sums.choose_pipeline(layout, tile, blocks, SHARED_BYTES // resident, interpret)
    steps = layout.inputs // pipeline.depth
    most = min(
        1 if invariant else MOST_PARTS,
        resident * MULTIPROCESSORS * blocks // work,
        layout.inputs // max(LEAST_INPUTS, INPUTS_A_ROW * tile),
    )
    parts = max((parts for parts in range(1, most + 1) if steps % parts == 0), default=1)
    return Settings(pipeline._replace(stages=min(pipeline.stages, steps // parts)), blocks, parts)


@partial(jax.jit, static_argnames=("dtype", "method", "interpret"))  # so that a model's layers share one trace
def multiply(x: Array, matrix: Packed, dtype: DTypeLike, method: Method, interpret: bool) -> Array:
    rows, weights = gpu_sums.as_the_kernel_reads(x, matrix)
    if len(x) > SWIZZLE_ROWS:
        rows = jnp.pad(rows, ((0, -len(x) % SWIZZLE_ROWS), (0, 0)))
    outputs = weights.layout.outputs
    settings = choose_settings(len(rows), weights.layout, method.invariant, interpret)
    # The first axis is the slowest, so the tiles that read one block of weights run together.
    grid = pl.cdiv(outputs, settings.blocks * TILE_OUTPUTS), settings.parts, pl.cdiv(len(rows), settings.pipeline.tile)
    y: Array = plgpu.kernel(
        partial(_kernel, settings, grid),
        out_type=jax.ShapeDtypeStruct(
            (settings.parts, len(rows), outputs), jnp.float32 if settings.parts > 1 else dtype
        ),
        grid=(math.prod(grid),),
        grid_names=("block",),
        kernel_name="four_bit_matmul",
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
        interpret=INTERPRETER if interpret else None,
    )(rows, weights, matrix.output_scales)
    return y[:, : len(x), : matrix.layout.outputs]


def _kernel(
    settings: Settings, grid: tuple[int, int, int], x: Ref, matrix: Packed, output_scales: Ref | None, output: Ref
) -> None:
    pipeline = settings.pipeline
    index = lax.axis_index("block")
    first_row = lax.rem(index, grid[2]) * pipeline.tile
    part = lax.rem(lax.div(index, grid[2]), settings.parts)
    first_block = lax.div(index, grid[2] * settings.parts) * settings.blocks
    blocks = [jnp.minimum(first_block + i, matrix.codes.shape[0] - 1) for i in range(settings.blocks)]
    steps = x.shape[1] // pipeline.depth // settings.parts
    sums = gpu_sums.sum_products(pipeline, x, first_row, matrix, blocks, part * steps, steps)
    if output_scales is not None:
        scales = [load_along(0, output_scales.at[pl.ds(block * TILE_OUTPUTS, TILE_OUTPUTS)]) for block in blocks]
        sums = [one * lax.broadcast_in_dim(scale, one.shape, [0]) for one, scale in zip(sums, scales, strict=True)]

    def store(staging: Ref) -> None:
        stage_transposed([one.astype(output.dtype) for one in sums], staging)
        columns = pl.ds(first_block * TILE_OUTPUTS, staging.shape[1])
        plgpu.copy_smem_to_gmem(staging, output.at[part, pl.ds(first_row, pipeline.tile), columns])
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(store, swizzled(output.dtype, pipeline.tile, settings.blocks * TILE_OUTPUTS))
