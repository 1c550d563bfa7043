"""The Pallas Mosaic GPU kernel. One thread block takes one (piece, KV head).

The query heads that share the KV head lie under one another, so that a decode and a prompt chunk are the same matmul.
With two lines a token and pages of 32:

                                      block 3           block 4           block 5
                                  | page | page |   | page | page |   | page | page |
    line 0    token 0, head 0      . . x x x x x     x x x x x x x     x x . . . . .
    line 1    token 0, head 1      . . x x x x x     x x x x x x x     x x . . . . .
    line 2    token 1, head 0      . . . x x x x     x x x x x x x     x x x . . . .
    line 3    token 1, head 1      . . . x x x x     x x x x x x x     x x x . . . .
    ... 63    not the tile's           ^ first_cell     no mask            ^ end_cell

Blocks pass through a ring of stages in shared memory, so the next is in flight while this one is folded into an
online softmax. Lines never mix: those past the tile's hold anything, and nobody reads their results.

    narrow   one warpgroup fetches, and folds 64 lines. Small enough for two to share a multiprocessor
    wide     warpgroup 2 fetches --arrived--> 0 folds lines 0 to 63, and 1 folds 64 to 127 --freed--> 2 fetches ...

The stages of an 8-bit pool hold its bytes and scales as they are. A fold begins by decoding its stage into one more
buffer, of the queries' dtype, which the matmuls read. If wide, warpgroup 0 decodes the keys and 1 the values.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.paged_attention.gpu_work import FEW_LINES, Pieces, Results
from pallas_kernels.paged_attention.layout import MASKED
from pallas_kernels.paged_attention.pool import Pool, Scaled, key_scale, kv_dtype_of, lines_of, value_scale

LINES = 64  # a warpgroup's; the height of a wgmma
SWIZZLE_BYTES = 128
PATCH_COLUMNS = 128  # the fewest that 8-bit lines can be cut into, under that swizzle
FOLD_REGISTERS, FETCH_REGISTERS = 232, 40  # a thread; a wide block's three warpgroups have 512 between them
INTERPRETER = plgpu.InterpretGPUParams(detect_races=True)

type Ref = Any  # Pallas has no public type that covers a sliced or swizzled reference


class Settings(NamedTuple):
    """What the kernel is specialised for, besides its shapes."""

    wide: bool
    cells: int  # a block
    stages: int
    height: int  # lines a token, a power of two
    stride: int
    window: int | None
    scale: float
    interpret: bool

    @property
    def folders(self) -> int:
        """Warpgroups that hold queries."""
        return 2 if self.wide else 1

    @property
    def size(self) -> int:
        """Tokens a tile."""
        return self.folders * LINES // self.height


class Arrays(NamedTuple):
    """The kernel's arguments, in global memory."""

    pieces: Ref  # [pieces, the fields of Pieces]
    page_table: Ref  # [slots, pages]
    queries: Ref  # [kv_heads, lines, head_dim]
    pool: Ref  # [pages, kv_heads, page_size, 2 * head_dim]
    scales: Ref | None  # [pages, kv_heads, 1, page_size], for int8
    output: Ref  # [pieces, kv_heads, folders, LINES, head_dim]
    log_sum_exp: Ref  # [pieces, kv_heads, folders, LINES]


class Scratch(NamedTuple):
    """A thread block's shared memory."""

    queries: Ref  # [folders, LINES, head_dim]; the output leaves through it too
    keys: Ref  # [stages, cells, head_dim]
    values: Ref  # [stages, cells, head_dim]
    scales: Ref | None  # [stages, cells], for int8
    decoded: tuple[Ref, Ref] | None  # [1, cells, head_dim] keys and values, for 8 bits
    log_sum_exp: Ref  # [folders, LINES]
    weights: Ref | None  # [folders, LINES, cells], in the interpreter only
    loaded: Ref  # [folders] barriers: the queries have landed
    arrived: Ref  # [stages] barriers: every copy of a block has landed
    freed: Ref | None  # [stages] barriers, if wide: both folders are done with a block
    met: Ref | None  # a barrier, if wide: both folders have come this far


class Job(NamedTuple):
    """All that a thread block works with."""

    settings: Settings
    arrays: Arrays
    scratch: Scratch
    piece: Pieces
    number: Array  # of the piece
    kv_head: Array


class Softmax(NamedTuple):
    """A running softmax for each line, in float32 registers. The peak is scaled, and in base 2."""

    peak: Array  # [LINES]
    total: Array  # [LINES]
    weighted: Array  # [LINES, head_dim]


def launch(settings: Settings, pieces: Pieces, page_table: Array, queries: Array, pool: Pool, room: int = 0) -> Results:
    """The results have `room` for so many pieces at least."""
    kv_heads, _, head_dim = queries.shape
    grid = len(pieces.slot), kv_heads
    shape = max(len(pieces.slot), room), kv_heads
    threads: dict[str, Any] = {"num_threads": settings.folders + 1, "thread_name": "warpgroup"} if settings.wide else {}
    output, log_sum_exp = plgpu.kernel(
        functools.partial(_kernel, settings),
        out_type=(
            jax.ShapeDtypeStruct((*shape, settings.folders, LINES, head_dim), queries.dtype),
            jax.ShapeDtypeStruct((*shape, settings.folders, LINES), jnp.float32),
        ),
        grid=grid,
        grid_names=("piece", "kv_head"),
        kernel_name="paged_attention_wide" if settings.wide else "paged_attention_narrow",
        # No sum crosses warps, so the memory kept for that can go to the stages.
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=INTERPRETER if settings.interpret else None,
        **threads,
    )(jnp.stack(pieces, axis=1), page_table, queries, lines_of(pool), pool.scales if isinstance(pool, Scaled) else None)
    return Results(output.reshape(*shape, -1, head_dim), log_sum_exp.reshape(*shape, -1))


def _kernel(settings: Settings, *references: Ref) -> None:
    arrays, number, kv_head = Arrays(*references), lax.axis_index("piece"), lax.axis_index("kv_head")

    def run(scratch: Scratch) -> None:
        piece = Pieces(*(arrays.pieces[number, field] for field in range(len(Pieces._fields))))
        (_wide if settings.wide else _narrow)(Job(settings, arrays, scratch, piece, number, kv_head))

    # Allocating under the condition makes an unused piece cheap in the interpreter too.
    @pl.when(arrays.pieces[number, Pieces._fields.index("end_block")] > 0)
    def _() -> None:
        pl.run_scoped(run, _scratch(settings, arrays), collective_axes="warpgroup" if settings.wide else ())


def _narrow(job: Job) -> None:
    first, end, stages = job.piece.first_block, job.piece.end_block, job.settings.stages

    def step(block: Array, state: Softmax) -> Softmax:
        pages = _look_up(job, block + stages)  # early, so that the fold hides the wait for the page table
        state = _fold(job, 0, block, state)
        # Both matmuls have been awaited, so the stage is free. Every block fetched is awaited by a later step.
        pl.when(block + stages < end)(lambda: _fetch(job, block + stages, pages))
        return state

    _load_queries(job, 0)
    pl.loop(first, jnp.minimum(first + stages, end))(lambda block: _fetch(job, block, _look_up(job, block)))
    _attend(job, 0, step)


def _wide(job: Job) -> None:
    first, end, stages = job.piece.first_block, job.piece.end_block, job.settings.stages
    warpgroup, freed = lax.axis_index("warpgroup"), job.scratch.freed
    assert freed is not None

    def step(block: Array, state: Softmax) -> Softmax:
        state = _fold(job, warpgroup, block, state)
        pl.when(block + stages < end)(lambda: plgpu.barrier_arrive(freed.at[lax.rem(block, stages)]))
        return state

    def refill(block: Array) -> None:
        pages = _look_up(job, block)
        pl.when(block >= first + stages)(lambda: plgpu.barrier_wait(freed.at[lax.rem(block, stages)]))
        _fetch(job, block, pages)

    @pl.when(warpgroup < job.settings.folders)
    def _() -> None:
        plgpu.set_max_registers(FOLD_REGISTERS, action="increase")
        _load_queries(job, warpgroup)
        _attend(job, warpgroup, step)

    @pl.when(warpgroup == job.settings.folders)
    def _() -> None:
        plgpu.set_max_registers(FETCH_REGISTERS, action="decrease")
        pl.loop(first, end)(refill)


def _attend(job: Job, folder: Array | int, step: Callable[[Array, Softmax], Softmax]) -> None:
    plgpu.barrier_wait(job.scratch.loaded.at[folder])
    empty = _empty_softmax(job.arrays.queries.shape[2])
    _store(job, folder, lax.fori_loop(job.piece.first_block, job.piece.end_block, step, empty))


def _fold(job: Job, folder: Array | int, block: Array, state: Softmax) -> Softmax:
    scratch, stage = job.scratch, lax.rem(block, job.settings.stages)
    plgpu.barrier_wait(scratch.arrived.at[stage])
    if scratch.decoded is None:
        queries, keys, values = scratch.queries.at[folder], scratch.keys.at[stage], scratch.values.at[stage]
        _zero_unseen_values(job, folder, block, values)
    else:
        # The compiler cannot tell that this is 0. It would hoist fixed addresses out of the loop, and spill them.
        zero = jnp.minimum(block, 0)
        queries, (keys, values) = scratch.queries.at[folder + zero], (buffer.at[zero] for buffer in scratch.decoded)
        _decode_block(job, folder, block, keys, values)
    scores = _mask(job, folder, block, _matmul(queries, keys.transpose((1, 0))))
    staging = None if scratch.weights is None else scratch.weights.at[folder]
    return _update(state, scores, job.settings.scale, values, staging)


def _scratch(settings: Settings, arrays: Arrays) -> Scratch:
    folders, stages, cells, head_dim = settings.folders, settings.stages, settings.cells, arrays.queries.shape[2]
    pool, scaled = arrays.pool, arrays.scales is not None
    copies = (2 + scaled) * cells // _cells_per_copy(settings, pool)

    def swizzled(*shape: int, dtype: DTypeLike = arrays.queries.dtype) -> Ref:
        itemsize = jnp.dtype(dtype).itemsize
        span = min(SWIZZLE_BYTES, shape[-1] * itemsize)
        tiling, swizzle = plgpu.TilingTransform((FEW_LINES, span // itemsize)), plgpu.SwizzleTransform(span)  # type: ignore[abstract]
        return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))

    return Scratch(
        queries=swizzled(folders, LINES, head_dim),
        keys=swizzled(stages, cells, head_dim, dtype=pool.dtype),
        values=swizzled(stages, cells, head_dim, dtype=pool.dtype),
        scales=plgpu.SMEM((stages, cells), jnp.int32) if scaled else None,
        decoded=(swizzled(1, cells, head_dim),) * 2 if pool.dtype.itemsize == 1 else None,
        log_sum_exp=plgpu.SMEM((folders, LINES), jnp.float32),
        weights=swizzled(folders, LINES, cells) if settings.interpret else None,
        loaded=plgpu.Barrier(num_barriers=folders),
        arrived=plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
        freed=plgpu.Barrier(num_arrivals=folders, num_barriers=stages) if settings.wide else None,
        met=plgpu.Barrier(num_arrivals=folders) if settings.wide else None,
    )


def _cells_per_copy(settings: Settings, pool: Ref) -> int:
    """The longest run that crosses the edge of neither a page nor a block."""
    return math.gcd(pool.shape[2], settings.cells)


def _look_up(job: Job, block: Array) -> list[tuple[Array, Array]]:
    """For each copy of a block: its page, and which run of that page it is."""
    cells = _cells_per_copy(job.settings, job.arrays.pool)
    per_block, per_page = job.settings.cells // cells, job.arrays.pool.shape[2] // cells
    # The barrier counts on a whole block, so runs past the end repeat the last one, which is in the page table.
    last = lax.div(job.piece.end_cell - 1, cells)
    runs = [jnp.minimum(block * per_block + i, last) for i in range(per_block)]
    return [(job.arrays.page_table[job.piece.slot, lax.div(run, per_page)], lax.rem(run, per_page)) for run in runs]


def _fetch(job: Job, block: Array, pages: list[tuple[Array, Array]]) -> None:
    """Start copying a block's keys and values into its stage."""
    scratch, pool, stage = job.scratch, job.arrays.pool, lax.rem(block, job.settings.stages)
    cells, head_dim = _cells_per_copy(job.settings, pool), scratch.keys.shape[2]
    for i, (page, run) in enumerate(pages):
        for half, ring in enumerate((scratch.keys, scratch.values)):
            plgpu.copy_gmem_to_smem(
                pool.at[page, job.kv_head, pl.ds(run * cells, cells), pl.ds(half * head_dim, head_dim)],
                ring.at[stage, pl.ds(i * cells, cells)],
                scratch.arrived.at[stage],
            )
        if job.arrays.scales is not None and scratch.scales is not None:
            plgpu.copy_gmem_to_smem(
                job.arrays.scales.at[page, job.kv_head, 0, pl.ds(run * cells, cells)],
                scratch.scales.at[stage, pl.ds(i * cells, cells)],
                scratch.arrived.at[stage],
            )


def _move_lines(job: Job, folder: Array | int, move: Callable[[int], None]) -> None:
    """A copy's size is fixed when it is compiled, so there is one for a single token and one for a whole tile."""
    few = max(job.settings.height, FEW_LINES)
    short = job.piece.count * job.settings.height - folder * LINES <= few
    lax.cond(short, lambda: move(few), lambda: move(LINES))


def _load_queries(job: Job, folder: Array | int) -> None:
    def load(lines: int) -> None:
        first = (job.piece.line + folder * (LINES // FEW_LINES)) * FEW_LINES
        plgpu.copy_gmem_to_smem(
            job.arrays.queries.at[job.kv_head, pl.ds(first, lines)],
            job.scratch.queries.at[folder, pl.ds(0, lines)],
            job.scratch.loaded.at[folder],
        )

    _move_lines(job, folder, load)


def _for_each_patch(block: Ref, rewrite: Callable[[pl.Slice, pl.Slice], None]) -> None:
    """Call `rewrite(cells, columns)` over `[cells, head_dim]`. The whole would not fit beside the softmax's state."""
    columns = min(block.shape[1], PATCH_COLUMNS)
    across = block.shape[1] // columns

    @pl.loop(0, block.shape[0] // LINES * across)
    def _(patch: Array) -> None:
        rewrite(pl.ds(lax.div(patch, across) * LINES, LINES), pl.ds(lax.rem(patch, across) * columns, columns))


def _seen_only(job: Job, block: Array, cells: pl.Slice, values: Array) -> Array:
    """Cells outside the tile's range may hold NaN, and a weight of 0 times NaN is NaN."""
    cell, start = _iota(values.shape, 0), block * job.settings.cells + cells.start
    return jnp.where((cell >= job.piece.first_cell - start) & (cell < job.piece.end_cell - start), values, 0)


def _zero_unseen_values(job: Job, folder: Array | int, block: Array, values: Ref) -> None:
    cells = job.settings.cells

    def zero_patch(cells: pl.Slice, columns: pl.Slice) -> None:
        values[cells, columns] = _seen_only(job, block, cells, values[cells, columns])

    def zero() -> None:
        _for_each_patch(values, zero_patch)
        plgpu.commit_smem()  # orders these accesses before the matmul, and before the copy that refills the stage

    @pl.when((job.piece.first_cell > block * cells) | (job.piece.end_cell < (block + 1) * cells))
    def _() -> None:
        pl.when(folder == 0)(zero)
        _meet(job)


def _decode_block(job: Job, folder: Array | int, block: Array, keys: Ref, values: Ref) -> None:
    scratch, stage = job.scratch, lax.rem(block, job.settings.stages)

    def decode(ring: Ref, scale_of: Callable[[Array], Array], cells: pl.Slice, columns: pl.Slice) -> Array:
        lines = plgpu.load(ring.at[stage, cells, columns], layout=plgpu.Layout.WGMMA)
        if scratch.scales is None:  # Hopper has no instruction from fp8 to bfloat16
            return lines.view(kv_dtype_of(ring)).astype(jnp.float32).astype(keys.dtype)
        # Both factors are exact in bfloat16, which has a fast conversion from int8. A scale may not fit float16.
        exact = jnp.bfloat16 if keys.dtype == jnp.bfloat16 else jnp.float32
        words = plgpu.load(scratch.scales.at[stage, cells], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
        return (lines.astype(exact) * _across(scale_of(words).astype(exact), lines)).astype(keys.dtype)

    def decode_keys(cells: pl.Slice, columns: pl.Slice) -> None:
        keys[cells, columns] = decode(scratch.keys, key_scale, cells, columns)

    def decode_values(cells: pl.Slice, columns: pl.Slice) -> None:
        values[cells, columns] = _seen_only(job, block, cells, decode(scratch.values, value_scale, cells, columns))

    _meet(job)  # the other folder may still be multiplying by the block before
    pl.when(folder == 0)(lambda: _for_each_patch(keys, decode_keys))
    pl.when(folder == job.settings.folders - 1)(lambda: _for_each_patch(values, decode_values))
    plgpu.commit_smem()
    _meet(job)


def _meet(job: Job) -> None:
    """Wait for the other folder, if there is one."""
    if job.scratch.met is not None:
        plgpu.barrier_arrive(job.scratch.met)
        plgpu.barrier_wait(job.scratch.met)


def _mask(job: Job, folder: Array | int, block: Array, scores: Array) -> Array:
    """Hide the cells that a line's query does not see. Most blocks have none, and skip the work."""
    settings = job.settings
    ahead = block * settings.cells * settings.stride - job.piece.position  # of the first cell, from the first query
    needed = ahead + (settings.cells - 1) * settings.stride > 0
    if settings.window is not None:
        needed |= ahead + settings.window < job.piece.count

    def hide() -> Array:
        line, cell = _iota(scores.shape, 0), _iota(scores.shape, 1)
        # A cell is seen from the first line of the query at its own position. Comparing lines saves a division.
        first_line = cell * (settings.stride * settings.height) + (ahead * settings.height - folder * LINES)
        seen = line >= first_line
        if settings.window is not None:
            seen &= line - settings.window * settings.height < first_line
        return jnp.where(seen, scores, -jnp.inf)

    return lax.cond(needed, hide, lambda: scores)


def _empty_softmax(head_dim: int) -> Softmax:
    """The peak starts finite, so a hidden cell always weighs exactly 0, and a block of them changes no bit."""

    def per_line(value: float) -> Array:
        return plgpu.layout_cast(jnp.full(LINES, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))

    weighted = plgpu.layout_cast(jnp.zeros((LINES, head_dim), jnp.float32), plgpu.Layout.WGMMA)
    return Softmax(per_line(2 * MASKED), per_line(0), weighted)


def _update(state: Softmax, scores: Array, scale: float, values: Ref, staging: Ref | None) -> Softmax:
    """Fold in a block. Scaling a score where the peak is taken from it makes the two one instruction."""
    factor = scale / math.log(2)
    peak = jnp.maximum(state.peak, scores.max(axis=1) * factor)
    decay = jnp.exp2(state.peak - peak)
    weights = jnp.exp2(scores * factor - _across(peak, scores))
    total = state.total * decay + weights.sum(axis=1)
    weighted = state.weighted * _across(decay, state.weighted)
    return Softmax(peak, total, _add_product(weighted, weights.astype(values.dtype), values, staging))


def _add_product(weighted: Array, weights: Array, values: Ref, staging: Ref | None) -> Array:
    """`weighted + weights @ values`. It sums in place, since two accumulators of 256 columns outgrow the registers."""
    if staging is None:
        return pl.run_state(lambda sums: plgpu.wgmma(sums, weights, values))(plgpu.ACC.init(weighted))
    # The interpreter takes neither an operand in registers nor an accumulator with a starting value.
    staging[...] = weights
    plgpu.commit_smem()
    return weighted + _matmul(staging, values)


def _store(job: Job, folder: Array | int, state: Softmax) -> None:
    """A line that saw no cell gives zeros and `MASKED`."""
    output, log_sum_exp = job.scratch.queries.at[folder], job.scratch.log_sum_exp.at[folder]
    place = job.number, job.kv_head, folder
    total = jnp.maximum(state.total, 1e-30)
    output[...] = (state.weighted * _across(1 / total, state.weighted)).astype(output.dtype)
    log_sum_exp[...] = jnp.maximum(state.peak * math.log(2) + jnp.log(total), MASKED)
    plgpu.commit_smem()

    def store(lines: int) -> None:
        plgpu.copy_smem_to_gmem(output.at[pl.ds(0, lines)], job.arrays.output.at[*place, pl.ds(0, lines)])

    _move_lines(job, folder, store)
    plgpu.copy_smem_to_gmem(log_sum_exp, job.arrays.log_sum_exp.at[place])
    plgpu.wait_smem_to_gmem(0)


def _matmul(left: Ref, right: Ref) -> Array:
    def product(sums: Ref) -> Array:
        plgpu.wgmma(sums, left, right)
        return sums[...]  # reading the accumulator awaits the matmul

    return pl.run_scoped(product, plgpu.ACC((LINES, right.shape[1]), jnp.float32))


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _across(per_line: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(per_line, like.shape, [0])
