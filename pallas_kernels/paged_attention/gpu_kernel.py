"""The Pallas Mosaic GPU kernel. One thread block (CTA) takes one work item of one KV head.

A query row is one head of one token. The heads that share the KV head lie under one another, so that a decode and a
prompt chunk are the same matmul. With two query rows a token and pages of 32:

                                      block 3           block 4           block 5
                                  | page | page |   | page | page |   | page | page |
    q_row 0   token 0, head 0      . . x x x x x     x x x x x x x     x x . . . . .
    q_row 1   token 0, head 1      . . x x x x x     x x x x x x x     x x . . . . .
    q_row 2   token 1, head 0      . . . x x x x     x x x x x x x     x x x . . . .
    q_row 3   token 1, head 1      . . . x x x x     x x x x x x x     x x x . . . .
    ... 63    not the tile's           ^ kv_start       no mask            ^ kv_end

Blocks pass through a ring of stages in shared memory, so the next is in flight while this one is folded into an
online softmax. Query rows never mix: those past the tile's hold anything, and nobody reads their results.

    narrow   one warpgroup fetches, and folds 64 query rows. Small enough for two to share a multiprocessor
    wide     warpgroup 2 fetches --arrived--> consumers 0 and 1 fold 64 query rows each --freed--> 2 fetches ...

The stages of an 8-bit pool hold its bytes and scales as they are. A fold begins by decoding its stage into one more
buffer, of the queries' dtype, which the matmuls read. If wide, warpgroup 0 decodes the keys and 1 the values.

The sums of a head of 512 would not fit a warpgroup's registers. It lies in the pool as two parts, each with a thread
block of its own, which takes the queries and keys of both parts but only its own values. Its own part comes first in
its buffers.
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

from pallas_kernels import Ref
from pallas_kernels.hopper import INTERPRETER, iota, matmul, scores_of, swizzled, unknown_zero
from pallas_kernels.paged_attention.gpu_parts import (
    Q_ROWS,
    Arrays,
    Softmax,
    across,
    copy_size,
    decode,
    empty_softmax,
    find_pages,
    for_each_patch,
    weigh,
)
from pallas_kernels.paged_attention.gpu_work import FEW_Q_ROWS, Results, WorkItems
from pallas_kernels.paged_attention.layout import MASKED
from pallas_kernels.paged_attention.pool import Pool, Scaled, key_scale, kv_vectors, value_scale

FOLD_REGISTERS, FETCH_REGISTERS = 232, 40  # a thread; a wide block's three warpgroups have 512 between them


class Settings(NamedTuple):
    """What the kernel is specialised for, besides its shapes."""

    wide: bool
    block_size: int  # KV positions in a block
    stages: int
    height: int  # query rows a token, a power of two
    stride: int
    window: int | None
    scale: float
    interpret: bool
    parts: int = 1  # as in `View`

    @property
    def consumers(self) -> int:
        """The number of warpgroups that hold queries."""
        return 2 if self.wide else 1

    @property
    def size(self) -> int:
        """The number of tokens in a tile."""
        return self.consumers * Q_ROWS // self.height


class Scratch(NamedTuple):
    """A thread block's shared memory."""

    queries: Ref  # [consumers * parts, Q_ROWS, head_dim]; the output leaves through it too
    keys: Ref  # [stages * parts, block_size, head_dim]
    values: Ref  # [stages, block_size, head_dim]
    scales: Ref | None  # [stages * parts, block_size], for int8
    decoded: tuple[Ref, Ref] | None  # one stage of keys and of values, for 8 bits
    log_sum_exp: Ref  # [consumers, Q_ROWS]
    weights: Ref | None  # [consumers, Q_ROWS, block_size], in the interpreter only
    loaded: Ref  # [consumers] barriers: the queries have landed
    arrived: Ref  # [stages] barriers: every copy of a block has landed
    freed: Ref | None  # [stages] barriers, if wide: both consumers are done with a block
    met: Ref | None  # a barrier, if wide: both consumers have come this far


class CTA(NamedTuple):
    """All that a thread block works with."""

    settings: Settings
    arrays: Arrays
    scratch: Scratch
    item: WorkItems
    number: Array  # of the work item
    kv_head: Array

    def head_of(self, part: int) -> Array:
        """Returns the KV head that is so many parts after this thread block's own, round the wider head."""
        if not part:
            return self.kv_head
        own = lax.rem(self.kv_head, self.settings.parts)
        return self.kv_head - own + lax.rem(own + part, self.settings.parts)

    def parts_at(self, buffer: Ref, index: Array | int) -> list[Ref]:
        """Returns each part's share of a buffer, for one stage or one consumer."""
        return [buffer.at[index * self.settings.parts + part] for part in range(self.settings.parts)]


def launch(
    settings: Settings,
    items: WorkItems,
    page_table: Array,
    queries: Array,
    pool: Pool,
    room: int = 0,
    sinks: Array | None = None,
) -> Results:
    """Runs the kernel. The results have `room` for at least so many work items."""
    kv_heads, _, head_dim = queries.shape
    grid = len(items.slot), kv_heads
    shape = max(len(items.slot), room), kv_heads
    scales = pool.scales if isinstance(pool, Scaled) else None
    sinks = None if sinks is None else sinks.reshape(kv_heads, -1)
    threads: dict[str, Any] = (
        {"num_threads": settings.consumers + 1, "thread_name": "warpgroup"} if settings.wide else {}
    )
    output, log_sum_exp = plgpu.kernel(
        functools.partial(_kernel, settings),
        out_type=(
            jax.ShapeDtypeStruct((*shape, settings.consumers, Q_ROWS, head_dim), queries.dtype),
            jax.ShapeDtypeStruct((*shape, settings.consumers, Q_ROWS), jnp.float32),
        ),
        grid=grid,
        grid_names=("item", "kv_head"),
        kernel_name="paged_attention_wide" if settings.wide else "paged_attention_narrow",
        # No sum crosses warps, so the memory kept for that can go to the stages.
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=INTERPRETER if settings.interpret else None,
        **threads,
    )(jnp.stack(items, axis=1), page_table, queries, kv_vectors(pool), scales, sinks)
    return Results(output.reshape(*shape, -1, head_dim), log_sum_exp.reshape(*shape, -1))


def _kernel(settings: Settings, *references: Ref) -> None:
    arrays = Arrays(*references)
    number = lax.axis_index("item")
    kv_head = lax.axis_index("kv_head")

    def run(scratch: Scratch) -> None:
        item = WorkItems(*(arrays.items[number, field] for field in range(len(WorkItems._fields))))
        (_wide if settings.wide else _narrow)(CTA(settings, arrays, scratch, item, number, kv_head))

    # Allocating under the condition makes an unused work item cheap in the interpreter too.
    @pl.when(arrays.items[number, WorkItems._fields.index("end_block")] > 0)
    def _() -> None:
        pl.run_scoped(run, _scratch(settings, arrays), collective_axes="warpgroup" if settings.wide else ())


def _narrow(cta: CTA) -> None:
    first, end, stages = cta.item.first_block, cta.item.end_block, cta.settings.stages

    def step(block: Array, state: Softmax) -> Softmax:
        pages = _find_pages(cta, block + stages)  # early, so that the fold hides the wait for the page table
        state = _fold(cta, 0, block, state)
        # Both matmuls have been awaited, so the stage is free. Every block fetched is awaited by a later step.
        pl.when(block + stages < end)(lambda: _fetch(cta, block + stages, pages))
        return state

    _load_queries(cta, 0)
    pl.loop(first, jnp.minimum(first + stages, end))(lambda block: _fetch(cta, block, _find_pages(cta, block)))
    _attend(cta, 0, step)


def _wide(cta: CTA) -> None:
    first, end, stages = cta.item.first_block, cta.item.end_block, cta.settings.stages
    warpgroup, freed = lax.axis_index("warpgroup"), cta.scratch.freed
    assert freed is not None

    def step(block: Array, state: Softmax) -> Softmax:
        state = _fold(cta, warpgroup, block, state)
        pl.when(block + stages < end)(lambda: plgpu.barrier_arrive(freed.at[lax.rem(block, stages)]))
        return state

    def refill(block: Array) -> None:
        pages = _find_pages(cta, block)
        pl.when(block >= first + stages)(lambda: plgpu.barrier_wait(freed.at[lax.rem(block, stages)]))
        _fetch(cta, block, pages)

    @pl.when(warpgroup < cta.settings.consumers)
    def _() -> None:
        plgpu.set_max_registers(FOLD_REGISTERS, action="increase")
        _load_queries(cta, warpgroup)
        _attend(cta, warpgroup, step)

    @pl.when(warpgroup == cta.settings.consumers)
    def _() -> None:
        plgpu.set_max_registers(FETCH_REGISTERS, action="decrease")
        pl.loop(first, end)(refill)


def _attend(cta: CTA, consumer: Array | int, step: Callable[[Array, Softmax], Softmax]) -> None:
    empty = empty_softmax(cta.arrays.queries.shape[2])
    if cta.arrays.sinks is not None:
        empty = empty._replace(peak=_sinks(cta, cta.arrays.sinks), total=empty.total + 1)
    plgpu.barrier_wait(cta.scratch.loaded.at[consumer])
    _store(cta, consumer, lax.fori_loop(cta.item.first_block, cta.item.end_block, step, empty))


def _fold(cta: CTA, consumer: Array | int, block: Array, state: Softmax) -> Softmax:
    scratch, stage = cta.scratch, lax.rem(block, cta.settings.stages)
    plgpu.barrier_wait(scratch.arrived.at[stage])
    zero = unknown_zero(block)
    if scratch.decoded is None:
        unknown = zero if cta.settings.parts > 1 else 0
        queries = cta.parts_at(scratch.queries, consumer + unknown)
        keys = cta.parts_at(scratch.keys, stage + unknown)
        values = scratch.values.at[stage + unknown]
        _zero_unseen_values(cta, consumer, block, values)
    else:
        queries = cta.parts_at(scratch.queries, consumer + zero)
        keys = cta.parts_at(scratch.decoded[0], zero)
        values = scratch.decoded[1].at[zero]
        _decode_block(cta, consumer, block, keys, values)
    scores = _mask(cta, consumer, block, scores_of(queries, keys))
    staging = None if scratch.weights is None else scratch.weights.at[consumer]
    return _update(state, scores, cta.settings.scale, values, staging)


def _scratch(settings: Settings, arrays: Arrays) -> Scratch:
    consumers = settings.consumers
    stages = settings.stages
    block_size = settings.block_size
    head_dim, dtype = arrays.queries.shape[2], arrays.queries.dtype
    pool, scaled = arrays.pool, arrays.scales is not None
    parts = settings.parts
    copies = (1 + parts * (1 + scaled)) * block_size // copy_size(pool, block_size)
    decoded = swizzled(dtype, parts, block_size, head_dim), swizzled(dtype, 1, block_size, head_dim)

    return Scratch(
        queries=swizzled(dtype, consumers * parts, Q_ROWS, head_dim),
        keys=swizzled(pool.dtype, stages * parts, block_size, head_dim),
        values=swizzled(pool.dtype, stages, block_size, head_dim),
        scales=plgpu.SMEM((stages * parts, block_size), jnp.int32) if scaled else None,
        decoded=decoded if pool.dtype.itemsize == 1 else None,
        log_sum_exp=plgpu.SMEM((consumers, Q_ROWS), jnp.float32),
        weights=swizzled(dtype, consumers, Q_ROWS, block_size) if settings.interpret else None,
        loaded=plgpu.Barrier(num_arrivals=parts, num_barriers=consumers),
        arrived=plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
        freed=plgpu.Barrier(num_arrivals=consumers, num_barriers=stages) if settings.wide else None,
        met=plgpu.Barrier(num_arrivals=consumers) if settings.wide else None,
    )


def _find_pages(cta: CTA, block: Array) -> list[tuple[Array, Array]]:
    return find_pages(cta.arrays, cta.item, cta.settings.block_size, block)


def _fetch(cta: CTA, block: Array, pages: list[tuple[Array, Array]]) -> None:
    """Starts copying a block's keys and values into its stage."""
    scratch = cta.scratch
    pool = cta.arrays.pool
    stage = lax.rem(block, cta.settings.stages)
    size, head_dim = copy_size(pool, cta.settings.block_size), scratch.keys.shape[2]

    def copy(source: Ref, buffer: Ref) -> None:
        plgpu.copy_gmem_to_smem(source, buffer, scratch.arrived.at[stage])

    for i, (page, run) in enumerate(pages):
        in_page = pl.ds(run * size, size)
        in_block = pl.ds(i * size, size)
        for part, keys in enumerate(cta.parts_at(scratch.keys, stage)):
            copy(pool.at[page, cta.head_of(part), in_page, pl.ds(0, head_dim)], keys.at[in_block])
        copy(pool.at[page, cta.kv_head, in_page, pl.ds(head_dim, head_dim)], scratch.values.at[stage, in_block])
        if cta.arrays.scales is not None and scratch.scales is not None:
            for part, scales in enumerate(cta.parts_at(scratch.scales, stage)):
                copy(cta.arrays.scales.at[page, cta.head_of(part), 0, in_page], scales.at[in_block])


def _move_q_rows(cta: CTA, consumer: Array | int, move: Callable[[int], None]) -> None:
    """A copy's size is fixed when it is compiled, so there is one for a single token and one for a whole tile."""
    few = max(cta.settings.height, FEW_Q_ROWS)
    short = cta.item.count * cta.settings.height - consumer * Q_ROWS <= few
    lax.cond(short, lambda: move(few), lambda: move(Q_ROWS))


def _load_queries(cta: CTA, consumer: Array | int) -> None:
    def load(q_rows: int) -> None:
        first = (cta.item.q_row + consumer * (Q_ROWS // FEW_Q_ROWS)) * FEW_Q_ROWS
        for part, buffer in enumerate(cta.parts_at(cta.scratch.queries, consumer)):
            plgpu.copy_gmem_to_smem(
                cta.arrays.queries.at[cta.head_of(part), pl.ds(first, q_rows)],
                buffer.at[pl.ds(0, q_rows)],
                cta.scratch.loaded.at[consumer],
            )

    _move_q_rows(cta, consumer, load)


def _seen_only(cta: CTA, block: Array, positions: pl.Slice, values: Array) -> Array:
    """Zeroes the values outside the tile's range. They may be NaN, and a weight of 0 times NaN is NaN."""
    kv_position = iota(values.shape, 0)
    start = block * cta.settings.block_size + positions.start
    return jnp.where((kv_position >= cta.item.kv_start - start) & (kv_position < cta.item.kv_end - start), values, 0)


def _zero_unseen_values(cta: CTA, consumer: Array | int, block: Array, values: Ref) -> None:
    block_size = cta.settings.block_size

    def zero_patch(positions: pl.Slice, columns: pl.Slice) -> None:
        values[positions, columns] = _seen_only(cta, block, positions, values[positions, columns])

    def zero() -> None:
        for_each_patch(values, zero_patch)
        plgpu.commit_smem()  # orders these accesses before the matmul, and before the copy that refills the stage

    @pl.when((cta.item.kv_start > block * block_size) | (cta.item.kv_end < (block + 1) * block_size))
    def _() -> None:
        pl.when(consumer == 0)(zero)
        _meet(cta)


def _decode_block(cta: CTA, consumer: Array | int, block: Array, keys: list[Ref], values: Ref) -> None:
    scratch, stage = cta.scratch, lax.rem(block, cta.settings.stages)
    dtype = values.dtype

    def words_of(part: int, positions: pl.Slice) -> Ref | None:
        return None if scratch.scales is None else cta.parts_at(scratch.scales, stage)[part].at[positions]

    def decode_keys(positions: pl.Slice, columns: pl.Slice) -> None:
        for part, stored in enumerate(cta.parts_at(scratch.keys, stage)):
            patch = stored.at[positions, columns]
            keys[part][positions, columns] = decode(patch, words_of(part, positions), key_scale, dtype)

    def decode_values(positions: pl.Slice, columns: pl.Slice) -> None:
        decoded = decode(scratch.values.at[stage, positions, columns], words_of(0, positions), value_scale, dtype)
        values[positions, columns] = _seen_only(cta, block, positions, decoded)

    _meet(cta)  # the other consumer may still be multiplying by the block before
    pl.when(consumer == 0)(lambda: for_each_patch(keys[0], decode_keys))
    pl.when(consumer == cta.settings.consumers - 1)(lambda: for_each_patch(values, decode_values))
    plgpu.commit_smem()
    _meet(cta)


def _meet(cta: CTA) -> None:
    """Waits for the other consumer, if there is one."""
    if cta.scratch.met is not None:
        plgpu.barrier_arrive(cta.scratch.met)
        plgpu.barrier_wait(cta.scratch.met)


def _mask(cta: CTA, consumer: Array | int, block: Array, scores: Array) -> Array:
    """Hides the keys that each query does not see. Most blocks have none, and skip the work."""
    settings = cta.settings
    ahead = block * settings.block_size * settings.stride - cta.item.position  # from the first query to the first key
    needed = ahead + (settings.block_size - 1) * settings.stride > 0
    if settings.window is not None:
        needed |= ahead + settings.window < cta.item.count

    def hide() -> Array:
        q_row, kv_position = iota(scores.shape, 0), iota(scores.shape, 1)
        # A key is seen from the first query row at its own position. Comparing query rows saves a division.
        first_q_row = kv_position * (settings.stride * settings.height) + (ahead * settings.height - consumer * Q_ROWS)
        seen = q_row >= first_q_row
        if settings.window is not None:
            seen &= q_row - settings.window * settings.height < first_q_row
        return jnp.where(seen, scores, -jnp.inf)

    return lax.cond(needed, hide, lambda: scores)


def _sinks(cta: CTA, sinks: Ref) -> Array:
    """Returns each query row's sink as a peak. Only a tile's first work item has them, so that they count once."""
    shape = Q_ROWS, FEW_Q_ROWS  # the narrowest matrix, since only a matrix can number its rows
    leads = cta.item.first_block * cta.settings.block_size <= cta.item.kv_start
    head = iota(shape, 0) & (cta.settings.height - 1)
    peaks = plgpu.layout_cast(jnp.full(shape, 2 * MASKED, jnp.float32), plgpu.Layout.WGMMA)
    for number in range(sinks.shape[1]):
        peak = jnp.where(leads, sinks[cta.kv_head, number] / math.log(2), 2 * MASKED)
        peaks = jnp.where(head == number, peak, peaks)
    return peaks.max(axis=1)


def _update(state: Softmax, scores: Array, scale: float, values: Ref, staging: Ref | None) -> Softmax:
    """Folds in a block."""
    peak, total, decay, weights = weigh(state, scores, scale)
    weighted = state.weighted * across(decay, state.weighted)
    return Softmax(peak, total, _add_product(weighted, weights.astype(values.dtype), values, staging))


def _add_product(weighted: Array, weights: Array, values: Ref, staging: Ref | None) -> Array:
    """Returns `weighted + weights @ values`, summed in place since two wide accumulators outgrow the registers."""
    if staging is None:
        return pl.run_state(lambda sums: plgpu.wgmma(sums, weights, values))(plgpu.ACC.init(weighted))
    # The interpreter takes neither an operand in registers nor an accumulator with a starting value.
    staging[...] = weights
    plgpu.commit_smem()
    return weighted + matmul(staging, values)


def _store(cta: CTA, consumer: Array | int, state: Softmax) -> None:
    """Writes the results out. A query row that saw no key gives zeros and `MASKED`."""
    output = cta.parts_at(cta.scratch.queries, consumer)[0]
    log_sum_exp = cta.scratch.log_sum_exp.at[consumer]
    location = cta.number, cta.kv_head, consumer
    total = jnp.maximum(state.total, 1e-30)
    output[...] = (state.weighted * across(1 / total, state.weighted)).astype(output.dtype)
    log_sum_exp[...] = jnp.maximum(state.peak * math.log(2) + jnp.log(total), MASKED)
    plgpu.commit_smem()

    def store(q_rows: int) -> None:
        plgpu.copy_smem_to_gmem(output.at[pl.ds(0, q_rows)], cta.arrays.output.at[*location, pl.ds(0, q_rows)])

    _move_q_rows(cta, consumer, store)
    plgpu.copy_smem_to_gmem(log_sum_exp, cta.arrays.log_sum_exp.at[location])
    plgpu.wait_smem_to_gmem(0)
