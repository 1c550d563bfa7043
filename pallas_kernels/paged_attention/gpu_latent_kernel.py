"""The Mosaic GPU kernel of latent attention. One thread block (CTA) takes one work item of one part of the heads.

A block of latents is both keys and values, so it is fetched once. The sums for 64 query rows by 512 outgrow one
warpgroup's registers, so two have half of the columns each. Only the first computes the scores:

    leader   scores, softmax ... writes the weights --weighed--> weights @ left half  --freed--.
                               ^ ready                  |                                      v
    helper   ------------------'                        `------> weights @ right half ... refills the stage

The queries and two stages fill the shared memory. The stages of an 8-bit pool are half the size, which leaves room
for the buffer into which each warpgroup decodes its columns.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import Ref
from pallas_kernels.hopper import INTERPRETER, iota, load_along, matmul, scores_of, swizzled, unknown_zero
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

BLOCK_SIZE = 64  # KV positions
STAGES = 2
LEADER, HELPER = 0, 1  # the warpgroups, and their halves of the latent
FACTORS, LOG_SUM_EXP = 0, 1  # in `per_q_row`. The helper multiplies its sums by the first.


class Settings(NamedTuple):
    """What the kernel is specialised for, besides its shapes."""

    rank: int
    height: int  # query rows a token
    stride: int
    window: int | None
    scale: float
    interpret: bool


class Vectors(NamedTuple):
    """Queries or KV vectors in shared memory, in the three runs of columns that are copied and multiplied apart."""

    rope: Ref
    left: Ref
    right: Ref

    def at(self, index: Array | int) -> "Vectors":
        return Vectors(*(run.at[index] for run in self))

    def half(self, warpgroup: int) -> Ref:
        return self[1 + warpgroup]


class Scratch(NamedTuple):
    """A thread block's shared memory."""

    queries: Vectors  # [1, Q_ROWS, columns]; the output leaves through the halves
    ring: Vectors  # [STAGES, BLOCK_SIZE, columns]
    scales: Ref | None  # [STAGES, BLOCK_SIZE], for int8
    decoded: Vectors | None  # [1, BLOCK_SIZE, columns], for 8 bits
    weights: Ref  # [1, Q_ROWS, BLOCK_SIZE]
    per_q_row: Ref  # [2, Q_ROWS]; one buffer, since each is rounded up to a kilobyte
    loaded: Ref  # a barrier: the queries have landed
    arrived: Ref  # [STAGES] barriers: every copy of a block has landed
    ready: Ref  # a barrier: the helper is done with the last weights and factors, and has decoded its half
    weighed: Ref  # a barrier: the leader has written the next ones
    freed: Ref  # a barrier: the leader is done with a stage


class CTA(NamedTuple):
    """All that a thread block works with. The item's `position` counts query rows, up to the first that is copied."""

    settings: Settings
    arrays: Arrays
    scratch: Scratch
    item: WorkItems
    number: Array  # of the work item
    part: Array


def launch(settings: Settings, items: WorkItems, page_table: Array, queries: Array, pool: Pool) -> Results:
    """Runs the kernel on queries `[parts, q_rows, width]`. In the results, the parts stand for the KV heads."""
    grid = len(items.slot), len(queries)
    scales = pool.scales if isinstance(pool, Scaled) else None
    output, log_sum_exp = plgpu.kernel(
        functools.partial(_kernel, settings),
        out_type=(
            jax.ShapeDtypeStruct((*grid, Q_ROWS, settings.rank), queries.dtype),
            jax.ShapeDtypeStruct((*grid, Q_ROWS), jnp.float32),
        ),
        grid=grid,
        grid_names=("item", "part"),
        num_threads=2,
        thread_name="warpgroup",
        kernel_name="latent_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=INTERPRETER if settings.interpret else None,
    )(jnp.stack(items, axis=1), page_table, queries, kv_vectors(pool), scales, None)
    return Results(output, log_sum_exp)


def _kernel(settings: Settings, *references: Ref) -> None:
    arrays = Arrays(*references)
    number = lax.axis_index("item")
    part = lax.axis_index("part")
    warpgroup = lax.axis_index("warpgroup")

    def run(scratch: Scratch) -> None:
        item = WorkItems(*(arrays.items[number, field] for field in range(len(WorkItems._fields))))
        cta = CTA(settings, arrays, scratch, item, number, part)
        pl.when(warpgroup == LEADER)(lambda: _lead(cta))
        pl.when(warpgroup == HELPER)(lambda: _help(cta))

    @pl.when(arrays.items[number, WorkItems._fields.index("end_block")] > 0)
    def _() -> None:
        pl.run_scoped(run, _scratch(settings, arrays), collective_axes="warpgroup")


def _lead(cta: CTA) -> None:
    scratch = cta.scratch

    def step(block: Array, state: Softmax) -> Softmax:
        zero = unknown_zero(block)
        vectors = _receive(cta, LEADER, block)
        if scratch.decoded is not None:
            plgpu.barrier_wait(scratch.ready)
        scores = _mask(cta, block, scores_of(scratch.queries.at(zero), vectors))
        peak, total, decay, weights = weigh(state, scores, cta.settings.scale)
        if scratch.decoded is None:
            plgpu.barrier_wait(scratch.ready)
        scratch.weights[zero] = weights.astype(scratch.weights.dtype)
        _hand_over(scratch, decay)
        weighted = _accumulate(cta, block, state.weighted, decay, vectors.left)
        plgpu.barrier_arrive(scratch.freed)
        return Softmax(peak, total, weighted)

    _load_queries(cta)
    state = lax.fori_loop(cta.item.first_block, cta.item.end_block, step, empty_softmax(cta.settings.rank // 2))
    total = jnp.maximum(state.total, 1e-30)  # so that a query row that saw no key gives zeros and `MASKED`
    scratch.per_q_row[LOG_SUM_EXP] = jnp.maximum(state.peak * math.log(2) + jnp.log(total), MASKED)
    plgpu.barrier_wait(scratch.ready)
    _hand_over(scratch, 1 / total)
    plgpu.copy_smem_to_gmem(scratch.per_q_row.at[LOG_SUM_EXP], cta.arrays.log_sum_exp.at[cta.number, cta.part])
    _store(cta, LEADER, state.weighted, 1 / total)


def _help(cta: CTA) -> None:
    scratch = cta.scratch
    first = cta.item.first_block
    end = cta.item.end_block

    def pages_of(block: Array) -> list[tuple[Array, Array]]:
        return find_pages(cta.arrays, cta.item, BLOCK_SIZE, block)

    def step(block: Array, weighted: Array) -> Array:
        vectors = _receive(cta, HELPER, block)
        pages = pages_of(block + STAGES)  # early, so that the wait for the leader hides that for the page table
        weighted = _accumulate(cta, block, weighted, _take_over(scratch), vectors.right)
        plgpu.barrier_wait(scratch.freed)
        pl.when(block + STAGES < end)(lambda: _fetch(cta, block + STAGES, pages))
        return weighted

    pl.loop(first, jnp.minimum(first + STAGES, end))(lambda block: _fetch(cta, block, pages_of(block)))
    weighted = lax.fori_loop(first, end, step, empty_softmax(cta.settings.rank // 2).weighted)
    _store(cta, HELPER, weighted, _take_over(scratch))


def _hand_over(scratch: Scratch, factors: Array) -> None:
    scratch.per_q_row[FACTORS] = factors
    plgpu.commit_smem()
    plgpu.barrier_arrive(scratch.weighed)


def _take_over(scratch: Scratch) -> Array:
    plgpu.barrier_arrive(scratch.ready)
    plgpu.barrier_wait(scratch.weighed)
    return load_along(0, scratch.per_q_row.at[FACTORS])


def _scratch(settings: Settings, arrays: Arrays) -> Scratch:
    dtype = arrays.queries.dtype
    pool = arrays.pool
    scaled = arrays.scales is not None
    widths = [int(run.size) for run in _runs(settings, arrays)]

    def vectors(dtype: jnp.dtype, *shape: int) -> Vectors:
        return Vectors(*(swizzled(dtype, *shape, width, columns=widths[0]) for width in widths))

    copies = (len(widths) + scaled) * BLOCK_SIZE // copy_size(pool, BLOCK_SIZE)
    return Scratch(
        queries=vectors(dtype, 1, Q_ROWS),
        ring=vectors(pool.dtype, STAGES, BLOCK_SIZE),
        scales=plgpu.SMEM((STAGES, BLOCK_SIZE), jnp.int32) if scaled else None,
        decoded=vectors(dtype, 1, BLOCK_SIZE) if pool.dtype.itemsize == 1 else None,
        weights=swizzled(dtype, 1, Q_ROWS, BLOCK_SIZE),
        per_q_row=plgpu.SMEM((2, Q_ROWS), jnp.float32),
        loaded=plgpu.Barrier(num_arrivals=len(widths)),
        arrived=plgpu.Barrier(num_arrivals=copies, num_barriers=STAGES),
        ready=plgpu.Barrier(),
        weighed=plgpu.Barrier(),
        freed=plgpu.Barrier(),
    )


def _runs(settings: Settings, arrays: Arrays) -> list[pl.Slice]:
    """Returns the columns of each field of `Vectors`."""
    rope = arrays.pool.shape[3] - settings.rank
    half = settings.rank // 2
    return [pl.Slice(0, rope), pl.Slice(rope, half), pl.Slice(rope + half, half)]


def _fetch(cta: CTA, block: Array, pages: list[tuple[Array, Array]]) -> None:
    """Starts copying a block into its stage."""
    arrays = cta.arrays
    scratch = cta.scratch
    stage = lax.rem(block, STAGES)
    size = BLOCK_SIZE // len(pages)
    arrived = scratch.arrived.at[stage]
    for number, (page, run) in enumerate(pages):
        source = page, 0, pl.ds(run * size, size)
        target = stage, pl.ds(number * size, size)
        for columns, ring in zip(_runs(cta.settings, arrays), scratch.ring, strict=True):
            plgpu.copy_gmem_to_smem(arrays.pool.at[source].at[:, columns], ring.at[target], arrived)
        if arrays.scales is not None and scratch.scales is not None:
            plgpu.copy_gmem_to_smem(arrays.scales.at[page, 0, *source[1:]], scratch.scales.at[target], arrived)


def _receive(cta: CTA, warpgroup: int, block: Array) -> Vectors:
    """Waits for a block, and returns it. Of 8 bits, it decodes the warpgroup's half, and the leader the rope keys."""
    scratch = cta.scratch
    stage = lax.rem(block, STAGES)
    plgpu.barrier_wait(scratch.arrived.at[stage])
    stored = scratch.ring.at(stage)
    if scratch.decoded is None:
        return stored
    decoded = scratch.decoded.at(unknown_zero(block))

    def decode_run(source: Ref, target: Ref, scale_of: Callable[[Array], Array]) -> None:
        def decode_patch(positions: pl.Slice, columns: pl.Slice) -> None:
            words = None if scratch.scales is None else scratch.scales.at[stage, positions]
            vectors = decode(source.at[positions, columns], words, scale_of, target.dtype)
            target[positions, columns] = _seen_only(cta, block, vectors)

        for_each_patch(target, decode_patch)

    if warpgroup == LEADER:
        decode_run(stored.rope, decoded.rope, key_scale)
    decode_run(stored.half(warpgroup), decoded.half(warpgroup), value_scale)
    plgpu.commit_smem()
    return decoded


def _seen_only(cta: CTA, block: Array, vectors: Array) -> Array:
    """Zeroes the vectors outside the tile's range. They may be NaN, and a weight of 0 times NaN is NaN."""
    kv_position = block * BLOCK_SIZE + iota(vectors.shape, 0)
    return jnp.where((kv_position >= cta.item.kv_start) & (kv_position < cta.item.kv_end), vectors, 0)


def _mask(cta: CTA, block: Array, scores: Array) -> Array:
    """Hides the keys that each query does not see. A key is seen from the first query row at its own position."""
    step = cta.settings.stride * cta.settings.height  # query rows from one key to the next
    window = cta.settings.window
    first_q_row = block * (BLOCK_SIZE * step) - cta.item.position

    def hide() -> Array:
        behind = iota(scores.shape, 0) - iota(scores.shape, 1) * step - first_q_row
        seen = behind >= 0 if window is None else (behind >= 0) & (behind < window * cta.settings.height)
        return jnp.where(seen, scores, -jnp.inf)

    if window is not None:
        return hide()
    return lax.cond(first_q_row + (BLOCK_SIZE - 1) * step > 0, hide, lambda: scores)


def _accumulate(cta: CTA, block: Array, weighted: Array, decay: Array, latents: Ref) -> Array:
    """Returns `weighted * decay + weights @ latents`. The scores are done, so it may change the latents."""

    def zero_patch(positions: pl.Slice, columns: pl.Slice) -> None:
        latents[positions, columns] = _seen_only(cta, block, latents[positions, columns])

    def zero_unseen() -> None:
        for_each_patch(latents, zero_patch)
        plgpu.commit_smem()

    if cta.scratch.decoded is None:
        pl.when((cta.item.kv_start > block * BLOCK_SIZE) | (cta.item.kv_end < (block + 1) * BLOCK_SIZE))(zero_unseen)
    weights = cta.scratch.weights.at[unknown_zero(block)]
    weighted *= across(decay, weighted)
    if cta.settings.interpret:  # the interpreter has no accumulator with a starting value
        return weighted + matmul(weights, latents)
    return pl.run_state(lambda sums: plgpu.wgmma(sums, weights, latents))(plgpu.ACC.init(weighted))


def _move_q_rows(cta: CTA, move: Callable[[int], None]) -> None:
    """A copy's size is fixed when it is compiled, so there is one for a single token and one for a whole tile."""
    height = cta.settings.height
    few = pl.cdiv(height + FEW_Q_ROWS - math.gcd(height, FEW_Q_ROWS), FEW_Q_ROWS) * FEW_Q_ROWS
    lax.cond(cta.item.count == 1, lambda: move(few), lambda: move(Q_ROWS))


def _load_queries(cta: CTA) -> None:
    def load(q_rows: int) -> None:
        own = pl.ds(cta.item.q_row * FEW_Q_ROWS, q_rows)
        for columns, buffer in zip(_runs(cta.settings, cta.arrays), cta.scratch.queries, strict=True):
            source = cta.arrays.queries.at[cta.part, own, columns]
            plgpu.copy_gmem_to_smem(source, buffer.at[0, pl.ds(0, q_rows)], cta.scratch.loaded)

    _move_q_rows(cta, load)
    plgpu.barrier_wait(cta.scratch.loaded)


def _store(cta: CTA, warpgroup: int, weighted: Array, factors: Array) -> None:
    buffer = cta.scratch.queries.at(0).half(warpgroup)
    buffer[...] = (weighted * across(factors, weighted)).astype(buffer.dtype)
    plgpu.commit_smem()

    def store(q_rows: int) -> None:
        columns = pl.ds(warpgroup * buffer.shape[1], buffer.shape[1])
        target = cta.arrays.output.at[cta.number, cta.part, pl.ds(0, q_rows), columns]
        plgpu.copy_smem_to_gmem(buffer.at[pl.ds(0, q_rows)], target)

    _move_q_rows(cta, store)
    plgpu.wait_smem_to_gmem(0)
