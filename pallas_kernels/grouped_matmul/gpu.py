"""The grouped matmul for Hopper. A thread block (CTA) multiplies a tile of a group's rows by 128 rows of its weights.

The weights are wgmma's left operand, so a tile can be as narrow as 8 rows while the weights stream at full width:

                          inputs, a stage at a time        tile
    64 rows of weights    [     |     |     |     ]     [  sums  ]    with `swiglu`, of the gate
    64 rows of weights    [     |     |     |     ]     [  sums  ]    with `swiglu`, of what it gates
    a tile of rows of x   [     |     |     |     ]

Stages pass through a ring in shared memory, and the sums then leave, transposed, through the same memory. A thread
block is one warpgroup, and two share a multiprocessor, so that the matmuls of one hide the other's start and end.
A tile may cover rows of other groups. Rows never mix, and only the group's own are stored.

For 4-bit weights, `four_bit/gpu_sums.py` takes the ring's place.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import Ref, round_up
from pallas_kernels.four_bit import Packed, gpu_sums
from pallas_kernels.grouped_matmul.layout import GPU_ALIGNMENT as ALIGNMENT
from pallas_kernels.grouped_matmul.layout import Clamp, Form, GroupedWeights, gate, pad_rows, quantize_rows
from pallas_kernels.hopper import INTERPRETER, SWIZZLE_BYTES, load_along, stage_transposed, swizzled, unsupported_type
from pallas_kernels.ragged import running_sums

MMA_M = 64  # the rows of weights in one wgmma; a thread block has twice as many
BAND = 4  # tiles that take each block of weights together, so that those of one group find it in the L2 cache
RING_BYTES = 110 << 10  # of the 113 KiB that each of two thread blocks can have
FEWEST_STAGES = 3  # one that is being multiplied, one that is awaited, and one in flight
# The most rows in a tile, which the registers limit. int8 widens its weights there, and fp8 keeps two sets of sums.
MOST_ROWS = {"none": 160, "int8": 160, "w8a8": 160, "fp8": 80}
MOST_BLOCK_ROWS = 64  # block scales need both
INVARIANT_ROWS = 64


class Settings(NamedTuple):
    """What the kernel is specialised for, besides its shapes."""

    tile: int  # rows
    depth: int  # inputs a stage
    stages: int
    swiglu: bool
    interpret: bool
    clamp: Clamp | None = None


class Tiles(NamedTuple):
    """The work to do, as int32 `[tiles]`."""

    group: Array
    first: Array  # row
    rows: Array  # how many are the group's; 0 if the tile is unused


class Arrays(NamedTuple):
    """The kernel's arguments, in global memory."""

    tiles: Tiles
    rows: Ref  # [rows, inputs]
    row_scales: Ref | None  # [rows], if the rows have 8 bits
    weights: Ref  # [groups, outputs, inputs], which is `Packed` if the weights have 4 bits
    scales: Ref | None  # [groups, outputs] or [groups, blocks, outputs], if they are applied to sums
    bias: Ref | None  # [groups, outputs]
    output: Ref  # [rows, outputs]

    @property
    def has_blocks(self) -> bool:
        return self.scales is not None and len(self.scales.shape) == 3


class Ring(NamedTuple):
    """A thread block's shared memory while it multiplies."""

    weights: Ref  # [stages, 2 * MMA_M, depth]
    rows: Ref  # [stages, tile, depth]
    arrived: Ref  # [stages] barriers: all three copies of a stage have landed
    widened: Ref | None  # [2 * MMA_M, depth], in the interpreter only


class CTA(NamedTuple):
    """All that a thread block works with."""

    settings: Settings
    arrays: Arrays
    group: Array
    column: Array  # which part of the outputs
    start: Array  # the first row that is read, in blocks of `ALIGNMENT`


def unsupported(inputs: int, outputs: int, dtype: DTypeLike, interpret: bool) -> str | None:
    if inputs % MMA_M or outputs % MMA_M:
        return f"needs inputs and outputs in multiples of {MMA_M}, not {inputs} and {outputs}"
    return unsupported_type(dtype, interpret)


@partial(jax.jit, static_argnames="form")  # so that a model's layers share one trace
def multiply(
    x: Array, matrices: GroupedWeights, offsets: Array, peaks: Array | None, bias: Array | None, form: Form
) -> Array:
    outputs = matrices.weights.shape[1]
    if form.swiglu and outputs % (2 * MMA_M):  # the second half does not start a block
        y = multiply(x, matrices, offsets, peaks, bias, form._replace(swiglu=False))
        return gate(y[:, : outputs // 2], y[:, outputs // 2 :], form.clamp)
    if isinstance(matrices.weights, Packed):
        rows, weights = gpu_sums.as_the_kernel_reads(x, matrices.weights)
        row_scales = None
        matrices = GroupedWeights(weights, matrices.weights.output_scales)
        bias = None if bias is None else jnp.pad(bias, ((0, 0), (0, weights.shape[1] - outputs)))
    else:
        rows, row_scales = quantize_rows(x, matrices.weights, peaks, form.method)
    settings = choose_settings(rows, matrices, form)
    length = max(round_up(len(x), ALIGNMENT), settings.tile)
    rows = pad_rows(rows, length)
    row_scales = None if row_scales is None else pad_rows(row_scales, length).ravel()
    tiles = _cut_tiles(offsets, settings.tile, length)
    return _launch(settings, tiles, rows, row_scales, matrices, bias, x.dtype)[: len(x), :outputs]


def choose_settings(rows: Array, matrices: GroupedWeights, form: Form) -> Settings:
    """A tile has room for a group well above the usual size, since a second tile would read the weights again."""
    roomy = max(round_up(form.usual + 4 * math.isqrt(form.usual), 2 * ALIGNMENT), ALIGNMENT)
    wanted = INVARIANT_ROWS if form.method.invariant else roomy
    weights, scales = matrices
    if isinstance(weights, Packed):
        # Widening takes longer than reading, so with few rows more thread blocks share a multiprocessor.
        ring_bytes = RING_BYTES // 2 if wanted <= gpu_sums.NARROW_ROWS else RING_BYTES
        tile = min(wanted, gpu_sums.MOST_ROWS)
        _, depth, stages, _ = gpu_sums.choose_pipeline(weights.layout, tile, 2, ring_bytes, form.interpret)
        return Settings(tile, depth, stages, form.swiglu, form.interpret, form.clamp)
    tile = min(wanted, MOST_BLOCK_ROWS if form.method.blocks else MOST_ROWS[form.method.scheme])
    inputs = rows.shape[1]
    bytes_an_input = 2 * MMA_M * weights.itemsize + tile * rows.itemsize
    blocks = scales.shape[1] if scales is not None and form.method.blocks else 1
    depth = math.gcd(inputs // blocks, SWIZZLE_BYTES // weights.itemsize)
    if FEWEST_STAGES * depth * bytes_an_input > RING_BYTES:
        depth //= 2
    stages = min(RING_BYTES // (depth * bytes_an_input), inputs // depth)
    return Settings(tile, depth, stages, form.swiglu, form.interpret, form.clamp)


def _cut_tiles(offsets: Array, size: int, length: int) -> Tiles:
    """Lists each group's tiles of `size` rows, and then unused ones, up to the most that `length` rows can make."""
    starts, ends = offsets[:-1], offsets[1:]
    most = min(length // ALIGNMENT, (length + len(starts) * (size - ALIGNMENT)) // size)
    first = jnp.arange(round_up(most, BAND))[:, None] * size  # of each tile, were it each group's
    if size > ALIGNMENT:  # the last tile of a group may be short, and the later groups' tiles then start sooner
        first -= running_sums(lax.rem(size - lax.rem(ends - starts, size), size), from_zero=True)[:-1]
    owns = (starts <= first) & (first < ends)
    fields = [jnp.where(owns, field, 0) for field in (jnp.arange(len(starts)), first, jnp.minimum(ends - first, size))]
    return Tiles(*lax.reduce(fields, [0, 0, 0], lambda a, b: list(map(lax.add, a, b)), [1]))  # one launch for all three


def _launch(
    settings: Settings,
    tiles: Tiles,
    rows: Array,
    row_scales: Array | None,
    matrices: GroupedWeights,
    bias: Array | None,
    dtype: DTypeLike,
) -> Array:
    """Returns `[rows, outputs]`. Tiles must come in whole bands, and there must be a tile's worth of rows."""
    outputs = matrices.weights.shape[1]
    return plgpu.kernel(
        partial(_kernel, settings),
        out_type=jax.ShapeDtypeStruct((len(rows), outputs // 2 if settings.swiglu else outputs), dtype),
        grid=(len(tiles.group) * pl.cdiv(outputs, 2 * MMA_M),),
        grid_names=("block",),
        kernel_name="grouped_matmul_swiglu" if settings.swiglu else "grouped_matmul",
        # No sum crosses warps, so the memory kept for that can go to the stages.
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=INTERPRETER if settings.interpret else None,
    )(tiles, rows, row_scales, *matrices, bias)


def _kernel(settings: Settings, *references: Ref) -> None:
    arrays, block = Arrays(*references), lax.axis_index("block")
    columns = pl.cdiv(arrays.weights.shape[1], 2 * MMA_M)
    tile = lax.div(block, BAND * columns) * BAND + lax.rem(block, BAND)
    column = lax.rem(lax.div(block, BAND), columns)
    group = arrays.tiles.group[tile]
    first, blocks = lax.div(arrays.tiles.first[tile], ALIGNMENT), lax.div(arrays.tiles.rows[tile], ALIGNMENT)

    @pl.when(blocks > 0)
    def _() -> None:
        start = jnp.minimum(first, (arrays.rows.shape[0] - settings.tile) // ALIGNMENT)  # so that reads stay in bounds
        cta = CTA(settings, arrays, group, column, start)
        packed = isinstance(arrays.weights, Packed)
        results = _finish(cta, _multiply_packed(cta) if packed else pl.run_scoped(partial(_multiply, cta), _ring(cta)))
        staging = swizzled(arrays.output.dtype, settings.tile, len(results) * MMA_M)
        pl.run_scoped(partial(_store, cta, results, first, blocks), staging)


def _ring(cta: CTA) -> Ring:
    tile, depth, stages, _, interpret, _ = cta.settings
    weights, rows = cta.arrays.weights, cta.arrays.rows
    return Ring(
        weights=swizzled(weights.dtype, stages, 2 * MMA_M, depth),
        rows=swizzled(rows.dtype, stages, tile, depth),
        arrived=plgpu.Barrier(num_arrivals=3, num_barriers=stages),
        widened=swizzled(rows.dtype, 2 * MMA_M, depth) if interpret and weights.dtype != rows.dtype else None,
    )


def _block_of(cta: CTA, half: int) -> Array:
    """Returns which `MMA_M` rows of the group's matrix make one half of the sums.

    Of an odd number of blocks, the last is taken twice, and the store drops what lies past the outputs.
    """
    blocks = cta.arrays.weights.shape[1] // MMA_M
    if cta.settings.swiglu:
        return cta.column + half * (blocks // 2)
    return jnp.minimum(2 * cta.column + half, blocks - 1)


def _weights_of(cta: CTA, half: int) -> Any:
    return pl.ds(_block_of(cta, half) * MMA_M, MMA_M)


def _multiply_packed(cta: CTA) -> list[Array]:
    tile, depth, stages, _, interpret, _ = cta.settings
    rows = cta.arrays.rows
    matrix = jax.tree.map(lambda stacked: stacked.at[cta.group], cta.arrays.weights)
    pipeline = gpu_sums.Pipeline(tile, depth, stages, interpret)
    blocks = [_block_of(cta, half) for half in range(2)]
    return gpu_sums.sum_products(pipeline, rows, cta.start * ALIGNMENT, matrix, blocks, 0, rows.shape[1] // depth)


def _fetch(cta: CTA, ring: Ring, step: Array) -> None:
    """Starts copying a step's weights and rows into its stage."""
    tile, depth, stages, *_ = cta.settings
    stage, inputs = lax.rem(step, stages), pl.ds(step * depth, depth)
    for half in range(2):
        weights = cta.arrays.weights.at[cta.group, _weights_of(cta, half), inputs]
        plgpu.copy_gmem_to_smem(weights, ring.weights.at[stage, pl.ds(half * MMA_M, MMA_M)], ring.arrived.at[stage])
    rows = cta.arrays.rows.at[pl.ds(cta.start * ALIGNMENT, tile), inputs]
    plgpu.copy_gmem_to_smem(rows, ring.rows.at[stage], ring.arrived.at[stage])


def _multiply(cta: CTA, ring: Ring) -> list[Array]:
    """Returns the sums over all inputs, as two `[MMA_M, tile]`. Every copy and matmul has then been awaited."""
    tile, depth, stages, *_ = cta.settings
    steps, dtype = cta.arrays.rows.shape[1] // depth, ring.rows.dtype
    accumulator = plgpu.ACC((2 * MMA_M, tile), jnp.int32 if dtype == jnp.int8 else jnp.float32)

    def issue(sums: Ref, step: Array) -> None:
        stage = lax.rem(step, stages)
        plgpu.barrier_wait(ring.arrived.at[stage])
        plgpu.wgmma(sums, _left_operand(ring, stage), ring.rows.at[stage].transpose((1, 0)))

    def refill(done: Array) -> None:
        """The matmul of step `done` has been awaited, so its stage is free."""
        pl.when((done >= 0) & (done + stages < steps))(lambda: _fetch(cta, ring, done + stages))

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
        scales: Ref = cta.arrays.scales
        block = lax.div(step, steps // scales.shape[1])
        by_output = [_spread(cta, scales.at[cta.group, block, _weights_of(cta, half)], axis=0) for half in range(2)]
        part = summed(lambda sums: issue(sums, step))
        refill(step)
        return [halves[0] + part[:MMA_M] * by_output[0], halves[1] + part[MMA_M:] * by_output[1]]

    def zeros(height: int) -> Array:
        return plgpu.layout_cast(jnp.zeros((height, tile), jnp.float32), plgpu.Layout.WGMMA)

    pl.loop(0, stages)(partial(_fetch, cta, ring))
    if cta.arrays.has_blocks:
        return lax.fori_loop(0, steps, add_scaled, [zeros(MMA_M), zeros(MMA_M)])
    if dtype == jnp.float8_e4m3fn:
        total = lax.fori_loop(0, steps, add_apart, zeros(2 * MMA_M))
    else:
        total = summed(lambda sums: pl.loop(0, steps)(partial(add_in_place, sums)))
    return [total[:MMA_M], total[MMA_M:]]


def _left_operand(ring: Ring, stage: Array) -> Ref | Array:
    """Returns a stage's weights, which are widened in registers if the activations have more bits."""
    if ring.weights.dtype == ring.rows.dtype:
        return ring.weights.at[stage]
    narrow = plgpu.load(ring.weights.at[stage], layout=plgpu.Layout.WGMMA_UPCAST_2X)
    narrow = plgpu.layout_cast(narrow, plgpu.Layout.WGMMA)
    if narrow.dtype == jnp.float8_e4m3fn and ring.rows.dtype == jnp.bfloat16:  # Hopper has no direct conversion
        narrow = narrow.astype(jnp.float32)
    wide = narrow.astype(ring.rows.dtype)
    if ring.widened is not None:  # the interpreter takes no operand in registers
        ring.widened[...] = wide
    plgpu.commit_smem()  # orders the read before the copy that refills the stage
    return wide if ring.widened is None else ring.widened


def _finish(cta: CTA, sums: list[Array]) -> list[Array]:
    """Scales the sums, adds the bias and applies the gate. Returns one or two blocks of `[MMA_M, tile]`."""
    row_scales, scales = cta.arrays.row_scales, cta.arrays.scales
    halves = [half.astype(jnp.float32) for half in sums]
    if row_scales is not None:
        by_row = _spread(cta, row_scales.at[pl.ds(cta.start * ALIGNMENT, cta.settings.tile)], axis=1)
        halves = [half * by_row for half in halves]
    if scales is not None and not cta.arrays.has_blocks:
        halves = [
            half * _spread(cta, scales.at[cta.group, _weights_of(cta, i)], axis=0) for i, half in enumerate(halves)
        ]
    if (bias := cta.arrays.bias) is not None:
        halves = [half + _spread(cta, bias.at[cta.group, _weights_of(cta, i)], axis=0) for i, half in enumerate(halves)]
    if cta.settings.swiglu:
        halves = [gate(halves[0], halves[1], cta.settings.clamp)]
    return [half.astype(cta.arrays.output.dtype) for half in halves]


def _spread(cta: CTA, vector: Ref, axis: int) -> Array:
    """Loads a vector from global memory as the given axis of `[MMA_M, tile]`."""
    return lax.broadcast_in_dim(load_along(axis, vector), (MMA_M, cta.settings.tile), [axis])


def _store(cta: CTA, results: list[Array], first: Array, blocks: Array, staging: Ref) -> None:
    """A copy's size is fixed when it is compiled, so the group's rows leave a block at a time."""
    stage_transposed(results, staging)
    width = staging.shape[1]

    @pl.loop(first, first + blocks)
    def _(block: Array) -> None:
        output = cta.arrays.output.at[pl.ds(block * ALIGNMENT, ALIGNMENT), pl.ds(cta.column * width, width)]
        plgpu.copy_smem_to_gmem(staging.at[pl.ds((block - cta.start) * ALIGNMENT, ALIGNMENT)], output)

    plgpu.wait_smem_to_gmem(0)
