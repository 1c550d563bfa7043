"""The Pallas Mosaic GPU kernel. One thread block multiplies one tile of a group's lines by 128 rows of its matrix.

The weights are wgmma's left operand, so a tile can be as narrow as 8 lines while the weights stream at full width:

                          inputs, a stage at a time        tile
    64 rows of weights    [     |     |     |     ]     [  sums  ]    with `swiglu`, of the gate
    64 rows of weights    [     |     |     |     ]     [  sums  ]    with `swiglu`, of what it gates
    a tile of lines       [     |     |     |     ]

Stages pass through a ring in shared memory, and the sums then leave, transposed, through the same memory. A thread
block is one warpgroup, and two share a multiprocessor, so that the matmuls of one hide the other's start and end.
A tile may cover lines of other groups. Lines never mix, and only the group's own are stored.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.grouped_matmul.layout import GPU_ALIGNMENT as ALIGNMENT
from pallas_kernels.grouped_matmul.layout import Matrices, gate

ROWS = 64  # the height of a wgmma; a thread block has twice as many rows of weights
BAND = 4  # tiles that take each block of weights together, so that those of one group find it in the L2 cache
SWIZZLE_BYTES = 128
INTERPRETER = plgpu.InterpretGPUParams(detect_races=True)

type Ref = Any  # Pallas has no public type that covers a sliced or swizzled reference


class Settings(NamedTuple):
    """What the kernel is specialised for, besides its shapes."""

    tile: int  # lines
    depth: int  # inputs a stage
    stages: int
    swiglu: bool
    interpret: bool


class Tiles(NamedTuple):
    """The work to do, as int32 `[tiles]`."""

    group: Array
    first: Array  # line
    lines: Array  # how many are the group's; 0 if the tile is unused


class Arrays(NamedTuple):
    """The kernel's arguments, in global memory."""

    tiles: Tiles
    lines: Ref  # [lines, inputs]
    line_scales: Ref | None  # [lines], if the lines have 8 bits
    weights: Ref  # [groups, outputs, inputs]
    scales: Ref | None  # [groups, outputs] or [groups, blocks, outputs], if the weights have 8 bits
    output: Ref  # [lines, outputs]

    @property
    def has_blocks(self) -> bool:
        return self.scales is not None and len(self.scales.shape) == 3


class Ring(NamedTuple):
    """A thread block's shared memory while it multiplies."""

    weights: Ref  # [stages, 2 * ROWS, depth]
    lines: Ref  # [stages, tile, depth]
    arrived: Ref  # [stages] barriers: all three copies of a stage have landed
    widened: Ref | None  # [2 * ROWS, depth], in the interpreter only


class Job(NamedTuple):
    """All that a thread block works with."""

    settings: Settings
    arrays: Arrays
    group: Array
    column: Array  # which part of the outputs
    start: Array  # the first line that is read, in blocks of `ALIGNMENT`


def launch(
    settings: Settings, tiles: Tiles, lines: Array, line_scales: Array | None, matrices: Matrices, dtype: DTypeLike
) -> Array:
    """Returns `[lines, outputs]`. Tiles must come in whole bands, and there must be a tile's worth of lines."""
    outputs = matrices.weights.shape[1]
    product: Array = plgpu.kernel(
        partial(_kernel, settings),
        out_type=jax.ShapeDtypeStruct((len(lines), outputs // 2 if settings.swiglu else outputs), dtype),
        grid=(len(tiles.group) * outputs // (2 * ROWS),),
        grid_names=("block",),
        kernel_name="grouped_matmul_swiglu" if settings.swiglu else "grouped_matmul",
        # No sum crosses warps, so the memory kept for that can go to the stages.
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=INTERPRETER if settings.interpret else None,
    )(tiles, lines, line_scales, *matrices)
    return product


def _kernel(settings: Settings, *references: Ref) -> None:
    arrays, block = Arrays(*references), lax.axis_index("block")
    columns = arrays.weights.shape[1] // (2 * ROWS)
    tile = lax.div(block, BAND * columns) * BAND + lax.rem(block, BAND)
    column = lax.rem(lax.div(block, BAND), columns)
    group = arrays.tiles.group[tile]
    first, blocks = lax.div(arrays.tiles.first[tile], ALIGNMENT), lax.div(arrays.tiles.lines[tile], ALIGNMENT)

    @pl.when(blocks > 0)
    def _() -> None:
        start = jnp.minimum(first, (arrays.lines.shape[0] - settings.tile) // ALIGNMENT)  # so that reads stay in bounds
        job = Job(settings, arrays, group, column, start)
        results = _finish(job, pl.run_scoped(partial(_multiply, job), _ring(job)))
        staging = _swizzled((settings.tile, len(results) * ROWS), arrays.output.dtype)
        pl.run_scoped(partial(_store, job, results, first, blocks), staging)


def _ring(job: Job) -> Ring:
    tile, depth, stages, _, interpret = job.settings
    weights, lines = job.arrays.weights, job.arrays.lines
    return Ring(
        weights=_swizzled((stages, 2 * ROWS, depth), weights.dtype),
        lines=_swizzled((stages, tile, depth), lines.dtype),
        arrived=plgpu.Barrier(num_arrivals=3, num_barriers=stages),
        widened=_swizzled((2 * ROWS, depth), lines.dtype) if interpret and weights.dtype != lines.dtype else None,
    )


def _swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Ref:
    itemsize = jnp.dtype(dtype).itemsize
    span = min(SWIZZLE_BYTES, shape[-1] * itemsize)
    tiling, swizzle = plgpu.TilingTransform((ALIGNMENT, span // itemsize)), plgpu.SwizzleTransform(span)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def _rows(job: Job, half: int) -> Any:
    """The rows of the group's matrix that make one half of the sums."""
    if job.settings.swiglu:
        return pl.ds(job.column * ROWS + half * (job.arrays.weights.shape[1] // 2), ROWS)
    return pl.ds((2 * job.column + half) * ROWS, ROWS)


def _fetch(job: Job, ring: Ring, step: Array) -> None:
    """Start copying a step's weights and lines into its stage."""
    tile, depth, stages, *_ = job.settings
    stage, inputs = lax.rem(step, stages), pl.ds(step * depth, depth)
    for half in range(2):
        weights = job.arrays.weights.at[job.group, _rows(job, half), inputs]
        plgpu.copy_gmem_to_smem(weights, ring.weights.at[stage, pl.ds(half * ROWS, ROWS)], ring.arrived.at[stage])
    lines = job.arrays.lines.at[pl.ds(job.start * ALIGNMENT, tile), inputs]
    plgpu.copy_gmem_to_smem(lines, ring.lines.at[stage], ring.arrived.at[stage])


def _multiply(job: Job, ring: Ring) -> list[Array]:
    """Returns the sums over all inputs, as two `[ROWS, tile]`. Every copy and matmul has then been awaited."""
    tile, depth, stages, *_ = job.settings
    steps, dtype = job.arrays.lines.shape[1] // depth, ring.lines.dtype
    accumulator = plgpu.ACC((2 * ROWS, tile), jnp.int32 if dtype == jnp.int8 else jnp.float32)

    def issue(sums: Ref, step: Array) -> None:
        stage = lax.rem(step, stages)
        plgpu.barrier_wait(ring.arrived.at[stage])
        plgpu.wgmma(sums, _left_operand(ring, stage), ring.lines.at[stage].transpose((1, 0)))

    def refill(done: Array) -> None:
        """The matmul of step `done` has been awaited, so its stage is free."""
        pl.when((done >= 0) & (done + stages < steps))(lambda: _fetch(job, ring, done + stages))

    def summed(work: Callable[[Ref], None]) -> Array:
        def run(sums: Ref) -> Array:
            work(sums)
            return sums[...]  # reading the accumulator awaits the matmuls

        return pl.run_scoped(run, accumulator)

    def add_in_place(sums: Ref, step: Array) -> None:
        in_flight = int(ring.weights.dtype == dtype)  # widened weights are in registers, which the next step overwrites
        issue(sums, step)
        plgpu.wgmma_wait(in_flight)
        refill(step - in_flight)

    def add_apart(step: Array, total: Array) -> Array:
        """Tensor cores keep about 14 bits of a sum of fp8 products, so each step's is added in float32."""
        part = summed(lambda sums: issue(sums, step))
        refill(step)
        return total + part

    def add_scaled(step: Array, halves: list[Array]) -> list[Array]:
        """A step's inputs lie within one block, so its sums take that block's scales."""
        scales: Ref = job.arrays.scales
        block = lax.div(step, steps // scales.shape[1])
        by_row = [_spread(job, scales.at[job.group, block, _rows(job, half)], axis=0) for half in range(2)]
        part = summed(lambda sums: issue(sums, step))
        refill(step)
        return [halves[0] + part[:ROWS] * by_row[0], halves[1] + part[ROWS:] * by_row[1]]

    def zeros(rows: int) -> Array:
        return plgpu.layout_cast(jnp.zeros((rows, tile), jnp.float32), plgpu.Layout.WGMMA)

    pl.loop(0, stages)(partial(_fetch, job, ring))
    if job.arrays.has_blocks:
        return lax.fori_loop(0, steps, add_scaled, [zeros(ROWS), zeros(ROWS)])
    if dtype == jnp.float8_e4m3fn:
        total = lax.fori_loop(0, steps, add_apart, zeros(2 * ROWS))
    else:
        total = summed(lambda sums: pl.loop(0, steps)(partial(add_in_place, sums)))
    return [total[:ROWS], total[ROWS:]]


def _left_operand(ring: Ring, stage: Array) -> Ref | Array:
    """A stage's weights, which are widened in registers if the lines have more bits."""
    if ring.weights.dtype == ring.lines.dtype:
        return ring.weights.at[stage]
    narrow = plgpu.load(ring.weights.at[stage], layout=plgpu.Layout.WGMMA_UPCAST_2X)
    narrow = plgpu.layout_cast(narrow, plgpu.Layout.WGMMA)
    if narrow.dtype == jnp.float8_e4m3fn and ring.lines.dtype == jnp.bfloat16:  # Hopper has no direct conversion
        narrow = narrow.astype(jnp.float32)
    wide = narrow.astype(ring.lines.dtype)
    if ring.widened is not None:  # the interpreter takes no operand in registers
        ring.widened[...] = wide
    plgpu.commit_smem()  # orders the read before the copy that refills the stage
    return wide if ring.widened is None else ring.widened


def _finish(job: Job, sums: list[Array]) -> list[Array]:
    """Scale the sums and apply the gate. Returns one or two blocks of outputs, each `[ROWS, tile]`."""
    line_scales, scales = job.arrays.line_scales, job.arrays.scales
    halves = [half.astype(jnp.float32) for half in sums]
    if line_scales is not None:
        by_line = _spread(job, line_scales.at[pl.ds(job.start * ALIGNMENT, job.settings.tile)], axis=1)
        halves = [half * by_line for half in halves]
    if scales is not None and not job.arrays.has_blocks:
        halves = [half * _spread(job, scales.at[job.group, _rows(job, i)], axis=0) for i, half in enumerate(halves)]
    return [half.astype(job.arrays.output.dtype) for half in ([gate(*halves)] if job.settings.swiglu else halves)]


def _spread(job: Job, vector: Ref, axis: int) -> Array:
    """Load a vector from global memory as the given axis of `[ROWS, tile]`."""
    values = plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return lax.broadcast_in_dim(values, (ROWS, job.settings.tile), [axis])


def _store(job: Job, results: list[Array], first: Array, blocks: Array, staging: Ref) -> None:
    """A copy's size is fixed when it is compiled, so the group's lines leave a block at a time."""
    for i, result in enumerate(results):
        transposed = staging.at[:, pl.ds(i * ROWS, ROWS)].transpose((1, 0))
        transposed[...] = plgpu.layout_cast(result, plgpu.Layout.WGMMA_TRANSPOSED)
    plgpu.commit_smem()
    width = staging.shape[1]

    @pl.loop(first, first + blocks)
    def _(block: Array) -> None:
        output = job.arrays.output.at[pl.ds(block * ALIGNMENT, ALIGNMENT), pl.ds(job.column * width, width)]
        plgpu.copy_smem_to_gmem(staging.at[pl.ds((block - job.start) * ALIGNMENT, ALIGNMENT)], output)

    plgpu.wait_smem_to_gmem(0)
