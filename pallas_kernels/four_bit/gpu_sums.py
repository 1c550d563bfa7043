"""The loop that Hopper's dense and grouped kernels share: one warpgroup multiplies rows by blocks of 4-bit weights.

                            a step, which is a stage of the ring
                            chunk     chunk     chunk     chunk             tile
    a block of 64 outputs   [       |         |         |        ] ...   [  sums  ]
    a tile of rows of x     [       |         |         |        ] ...

A chunk is widened in registers while the one before it is multiplied. The weights are wgmma's left operand, which
alone may be in registers, and which lets a tile be as narrow as 8 rows.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import Ref
from pallas_kernels.four_bit import gpu_widen
from pallas_kernels.four_bit.layout import (
    MIDDLE,
    TILE_COLUMNS,
    TILE_INPUTS,
    TILE_OUTPUTS,
    Layout,
    Packed,
    scale_values,
)
from pallas_kernels.hopper import load_along, swizzled

CHUNK = 64  # inputs, which are one swizzle of 16-bit values
MOST_ROWS = 128  # in a tile; two blocks of sums then leave registers for the widened chunks
NARROW_ROWS = 16  # up to here, the weights' bytes are all that a step costs
FEWEST_STAGES = 3


class Pipeline(NamedTuple):
    """What the loop is specialised for, besides its shapes."""

    tile: int  # rows
    depth: int  # inputs a step
    stages: int
    interpret: bool


class Ring(NamedTuple):
    """A thread block's shared memory while it multiplies."""

    weights: Packed  # each array is [stages, blocks, ...], with a step's part of the matrix's own
    rows: Ref  # [stages, tile, depth]
    arrived: Ref  # [stages] barriers: every copy of a stage has landed
    widened: Ref | None  # [64, CHUNK], in the interpreter, which takes no operand in registers


def as_the_kernel_reads(x: Array, matrix: Packed) -> tuple[Array, Packed]:
    """Pads `x` as the weights are. The matrix loses its outputs' scales, and its padding counts as part of it."""
    layout = matrix.layout
    inputs = layout.padded_inputs
    padded = replace(layout, outputs=layout.padded_outputs, inputs=inputs, group=inputs // layout.groups)
    codes = matrix.codes.reshape(*matrix.codes.shape[:-2], -1, TILE_COLUMNS)
    return jnp.pad(x, ((0, 0), (0, inputs - x.shape[1]))), Packed(padded, codes, matrix.scales, matrix.zeros)


def choose_pipeline(layout: Layout, tile: int, blocks: int, ring_bytes: int, interpret: bool) -> Pipeline:
    """Takes long steps, since each costs a barrier and a wait for the last matmul."""

    def stage_bytes(depth: int) -> int:
        scales = _groups_a_step(layout, depth) * (layout.scale_dtype.itemsize + layout.has_zeros)
        return blocks * TILE_OUTPUTS * (depth // 2 + scales) + 2 * tile * depth

    def fits(depth: int) -> bool:
        aligned = layout.inputs % depth == 0 and (depth % layout.group == 0 or layout.group % depth == 0)
        return aligned and FEWEST_STAGES * stage_bytes(depth) <= ring_bytes

    most = 4 if tile <= NARROW_ROWS or blocks == 1 else 3 if tile < MOST_ROWS else 2
    depth = max(filter(fits, range(CHUNK, (most + 1) * CHUNK, CHUNK)), default=CHUNK)
    return Pipeline(tile, depth, min(ring_bytes // stage_bytes(depth), layout.inputs // depth), interpret)


def sum_products(
    pipeline: Pipeline,
    x: Ref,
    first_row: Array,
    matrix: Packed,
    blocks: list[Array],
    first_step: Array | int,
    steps: int,
) -> list[Array]:
    """Returns float32 `[64, tile]` for each of the `blocks` of outputs. Every copy and matmul has then been awaited.

    Rows past the end of `x` are read as zeros.
    """
    tile, depth, stages, _ = pipeline
    groups = _groups_a_step(matrix.layout, depth)
    height = depth // TILE_INPUTS * TILE_OUTPUTS  # of a step's codes

    def fetch(ring: Ring, step: Array) -> None:
        stage = lax.rem(step, stages)
        step += first_step
        by_group = pl.ds(lax.div(step * depth, matrix.layout.group), groups)
        copy = partial(plgpu.copy_gmem_to_smem, barrier=ring.arrived.at[stage])
        for i, block in enumerate(blocks):
            parts = pl.ds(step * height, height), by_group, by_group
            for whole, staged, part in zip(matrix.arrays, ring.weights.arrays, parts, strict=False):
                if whole is None:
                    continue
                # With this promise, contiguous memory is copied as one run of bytes, and not as rows of 16.
                copy(whole.at[block, part], staged.at[stage, i], oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        copy(x.at[pl.ds(first_row, tile), pl.ds(step * depth, depth)], ring.rows.at[stage])

    def run(ring: Ring, sums: list[Ref]) -> list[Array]:
        pl.loop(0, min(stages, steps))(partial(fetch, ring))

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            _multiply_stage(ring, lax.rem(step, stages), sums)
            pl.when(step + stages < steps)(lambda: fetch(ring, step + stages))

        return [block[...] for block in sums]

    def staged(whole: Ref | None, length: int) -> Ref | None:
        return None if whole is None else plgpu.SMEM((stages, len(blocks), length, whole.shape[-1]), whole.dtype)

    weights = Packed(
        matrix.layout, staged(matrix.codes, height), staged(matrix.scales, groups), staged(matrix.zeros, groups)
    )
    ring = Ring(
        weights,
        rows=swizzled(x.dtype, stages, tile, depth),
        arrived=plgpu.Barrier(num_arrivals=1 + len(blocks) * (2 + matrix.layout.has_zeros), num_barriers=stages),
        widened=swizzled(x.dtype, TILE_OUTPUTS, CHUNK) if pipeline.interpret else None,
    )
    accumulators = [plgpu.ACC((TILE_OUTPUTS, tile), jnp.float32) for _ in blocks]
    return pl.run_scoped(lambda ring: pl.run_scoped(partial(run, ring), accumulators), ring)


def _groups_a_step(layout: Layout, depth: int) -> int:
    return max(depth // layout.group, 1)


def _multiply_stage(ring: Ring, stage: Array, sums: list[Ref]) -> None:
    """Afterwards the stage is free."""
    plgpu.barrier_wait(ring.arrived.at[stage])
    for start in range(0, ring.rows.shape[2], CHUNK):
        for block, accumulator in enumerate(sums):
            left = _widen_chunk(ring, stage, block, start)
            if ring.widened is not None:
                ring.widened[...] = left
                plgpu.commit_smem()
                left = ring.widened
            plgpu.wgmma(accumulator, left, ring.rows.at[stage, :, pl.ds(start, CHUNK)].transpose((1, 0)))
            plgpu.wgmma_wait(1)  # which frees the registers of the chunk before
    plgpu.wgmma_wait(0)
    plgpu.commit_smem()  # orders every warp's reads before the copies that refill the stage


def _widen_chunk(ring: Ring, stage: Array, block: int, start: int) -> Array:
    """Returns `[64, CHUNK]` weights, from input `start` of the stage."""
    weights = ring.weights
    layout = weights.layout
    dtype = ring.rows.dtype
    interpret = ring.widened is not None
    narrow = jnp.float16 if interpret else dtype  # a CPU would flush the subnormal bfloat16 that stands for 0.5
    recipe = gpu_widen.recipe_for(layout.floats, narrow)

    def tile(index: int) -> Array:
        halfwords = weights.codes.at[stage, block, pl.ds(index * TILE_OUTPUTS, TILE_OUTPUTS)]
        spread = gpu_widen.spread_plainly if interpret else gpu_widen.spread
        return spread(plgpu.load(halfwords, layout=plgpu.Layout.WGMMA, optimized=False), recipe, narrow)

    def by_group(values: Ref, convert: Callable[[Array], Array]) -> Array:
        width = min(layout.group, CHUNK)
        columns = []
        for first in range(start, start + CHUNK, width):
            by_output = load_along(0, values.at[stage, block, first // layout.group])
            columns.append(lax.broadcast_in_dim(convert(by_output), (TILE_OUTPUTS, width), [0]))
        return jnp.concatenate(columns, axis=1)

    first = start // TILE_INPUTS
    values = jnp.concatenate([tile(first + i) for i in range(CHUNK // TILE_INPUTS)], axis=1)
    if layout.floats:
        values *= recipe.factor
    elif weights.zeros is None:
        values -= recipe.offset + MIDDLE
    else:
        values -= by_group(weights.zeros, lambda zeros: _with_offset(zeros, recipe, narrow))
    return values.astype(dtype) * by_group(weights.scales, lambda scales: _scales_as(scales, dtype))


def _with_offset(zeros: Array, recipe: gpu_widen.Recipe, dtype: DTypeLike) -> Array:
    return lax.bitcast_convert_type(zeros.astype(jnp.uint16) | recipe.ones, dtype)


def _scales_as(scales: Array, dtype: DTypeLike) -> Array:
    """Avoids what conversions it can, since they run at an eighth of the speed of arithmetic."""
    if scales.dtype == jnp.uint8 and dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(scales.astype(jnp.uint16) << jnp.finfo(dtype).nmant, dtype)
    return scales if scales.dtype == dtype else scale_values(scales).astype(dtype)
