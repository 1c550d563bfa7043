"""Ragged paged attention for TPUs, in Pallas Mosaic.

One launch makes two sweeps: decodes in tiles of one query, then prompt chunks in large tiles. In a sweep each core
takes every other tile, and a step folds one block of cells into one tile's softmax, a few KV heads at a time. The
steps of a core form one pipeline, which does not drain between tiles:

                HBM                                                        on chip
    step n + 2  page table [slots, pages]                             ->   SMEM [2, 1, 128]
    step n + 1  pool       [pages, kv_heads, page_size, 2 * head_dim] ->   VMEM [2, kv_heads, cells, 2 * head_dim]
    step n      scores [heads, queries * group, cells], folded into        VMEM [kv_heads, queries * group, width]

    next tile   queries    [kv_heads, tokens, group, width]           ->   VMEM [2, kv_heads, queries, group, width]
    prior tile  output     [kv_heads, tokens, group, width]           <-   VMEM [kv_heads, queries, group, width]
                log-sum-exp          [tokens, group, kv_heads]        <-   VMEM [queries, group, kv_heads]

Tokens lie on an untiled axis, so a copy may start at any token and move any number. Only real queries and needed pages
move; the rest of a buffer is stale or uninitialised. `width` is the head size, but at least 128 lanes: a head of 64
multiplies whole K-beside-V lines, with zeros in the query over V, and its answer is the upper half of the output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pallas_kernels.paged_attention.layout import MASKED, Rows, Tiles, View, cut_tiles

type Ref = Any  # Pallas has no public type for a kernel's references, nor for a copy between two of them
type Copy = Any

LANES = 128
CORES = 2  # a v5p device has two; a device with one runs both shares in turn
VMEM_BYTES = 60 << 20  # v5p and TPU7x have the least, 64 MiB

# Limits for `_sweeps`. They fit VMEM and keep compiles short, and have not been timed on a TPU.
DECODE_BLOCK_BYTES = 1 << 20
PROMPT_BLOCK_BYTES = 8 << 20
PROMPT_TILE_VALUES = 1 << 19  # of queries, over all heads
TURN_LINES = 512  # of scores


class Sweep(NamedTuple):
    queries: int  # a tile
    pages: int  # a block; divides LANES, so that one piece of the page table covers a block
    heads: int  # KV heads a turn of the innermost loop, which Mosaic unrolls whole; divides their number


def _sweeps(queries: Array, pool: Array) -> tuple[Sweep, Sweep]:
    """Sizes for decodes, which wait on memory and want large blocks, and for prompts, which want large tiles."""
    tokens, heads, head_dim = queries.shape
    _, kv_heads, page_size, width = pool.shape

    def sweep(size: int, cells: int) -> Sweep:
        pages = 1 << (min(max(cells // page_size, 1), LANES).bit_length() - 1)
        lines = size * heads // kv_heads
        turn = max(n for n in range(1, kv_heads + 1) if kv_heads % n == 0 and (n == 1 or n * lines <= TURN_LINES))
        return Sweep(size, pages, turn)

    cell_bytes = kv_heads * width * pool.dtype.itemsize
    prompt_queries = min(PROMPT_TILE_VALUES // (heads * max(head_dim, LANES)), TURN_LINES * kv_heads // heads, 128)
    return (
        sweep(1, min(max(DECODE_BLOCK_BYTES // cell_bytes, LANES), 1024)),
        sweep(min(max(prompt_queries // 16 * 16, 16), tokens), min(PROMPT_BLOCK_BYTES // cell_bytes, 512)),
    )


def unsupported(group: int, page_size: int, dtype: DTypeLike, *, interpret: bool) -> str | None:
    """Why the kernel cannot take this shape, or None. It takes any group size."""
    dtype = jnp.dtype(dtype)
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"needs bfloat16 or float32, not {dtype}"
    # A page is copied into whole vector registers, of 8 lines of 32 bits. The interpreter has no registers.
    multiple = 4 if interpret else 32 // dtype.itemsize
    if page_size % multiple:
        return f"needs a page size that is a multiple of {multiple}, not {page_size}"
    if page_size > 256:
        return f"needs a page size of at most 256, not {page_size}"
    return None


@partial(jax.jit, static_argnames=("scale", "interpret"))  # so that a model's layers share one trace
def attend(
    queries: Array, pool: Array, rows: Rows, view: View, scale: float, *, interpret: bool
) -> tuple[Array, Array]:
    """The output and log-sum-exp of `paged_attention`, from a pool that already holds the batch's keys and values."""
    tokens, heads, head_dim = queries.shape
    kv_heads = pool.shape[1]
    group = heads // kv_heads
    decodes, prompts = _sweeps(queries, pool)
    tiles = {decodes: _list_tiles(rows, view, min(tokens, len(rows.count)), 1, rows.count == 1)}
    if tokens > 1:
        tiles[prompts] = _list_tiles(rows, view, tokens, prompts.queries, rows.count > 1)

    grouped = _fill_lanes(queries.astype(pool.dtype).reshape(tokens, kv_heads, group, head_dim).swapaxes(0, 1))
    # The kernel writes over these in place, so padding keeps its zeros and MASKED.
    blank = jnp.zeros(grouped.shape, queries.dtype), _fill_lanes(jnp.full((tokens, group, kv_heads), MASKED, "float32"))
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    output, log_sum_exp = pl.pallas_call(
        partial(_kernel, tuple(tiles), View(stride=view.stride, window=view.window), scale),
        out_shape=[jax.ShapeDtypeStruct(result.shape, result.dtype) for result in blank],
        grid=(CORES,),
        in_specs=[in_hbm] * 5 + [[pl.BlockSpec(memory_space=pltpu.SMEM)] * len(tiles)],
        out_specs=[in_hbm] * 2,
        input_output_aliases={0: 0, 1: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",), vmem_limit_bytes=VMEM_BYTES),
        cost_estimate=_estimate_cost(queries, pool, rows, view, prompts),
        interpret=pltpu.InterpretParams(detect_races=True) if interpret else False,
        name="paged_attention",
    )(*blank, grouped, pool, _fill_lanes(rows.page_table), list(tiles.values()))
    output, log_sum_exp = output[..., -head_dim:].swapaxes(0, 1), log_sum_exp[..., :kv_heads].swapaxes(1, 2)
    return output.reshape(queries.shape), log_sum_exp.reshape(tokens, heads)


def _list_tiles(rows: Rows, view: View, tokens: int, size: int, chosen: Array) -> Array:
    """`[fields of Tiles, tiles]`, always ending in an unused tile. Positions count from the view's offset."""
    tiles, _ = cut_tiles(rows, view, tokens, size, chosen)
    return jnp.pad(jnp.stack(tiles._replace(position=tiles.position - view.offset)), ((0, 0), (0, 1)))


def _fill_lanes(array: Array) -> Array:
    """Pad the last axis with zeros to a multiple of LANES."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % LANES)])


def _estimate_cost(queries: Array, pool: Array, rows: Rows, view: View, prompts: Sweep) -> pl.CostEstimate:
    """Contexts are not known at compile time, so this prices a batch whose rows share a full pool evenly."""
    tokens, heads, head_dim = queries.shape
    pages, kv_heads, page_size, width = pool.shape
    busy = min(len(rows.count), tokens)
    cells = min(pl.cdiv(pages, busy), rows.page_table.shape[1]) * page_size
    if view.window is not None:
        cells = min(cells, pl.cdiv(view.window, view.stride))
    tiles = busy + (tokens - busy) // prompts.queries
    return pl.CostEstimate(
        flops=4 * tokens * heads * cells * head_dim,
        transcendentals=tokens * heads * cells,
        bytes_accessed=(tiles * cells * kv_heads * width + 2 * queries.size) * pool.dtype.itemsize,
    )


class Operands(NamedTuple):
    """The arrays that are copied to or from HBM: the arrays themselves, their buffers or their semaphores."""

    queries: Ref
    pool: Ref
    page_table: Ref
    output: Ref
    log_sum_exp: Ref


class Step(NamedTuple):
    """One block of one tile. Past a core's last tile, `tile` is an unused one and the step copies nothing."""

    side: Array  # which half of the table's and the pool's buffers; alternates
    number: Array  # of the tile
    tile: Tiles
    block: Array


class Softmax(NamedTuple):
    """A tile's running softmax in VMEM, `[kv_heads, queries * group, width or 1]`. Lines never mix."""

    queries: Ref  # past the tile's count these are garbage, and so are their results, which are not copied out
    peak: Ref
    total: Ref
    weighted: Ref


def _kernel(sweeps: tuple[Sweep, ...], view: View, scale: float, *refs: Ref) -> None:
    _, _, queries, pool, page_table, tile_lists, output, log_sum_exp = refs
    hbm = Operands(queries, pool, page_table, output, log_sum_exp)
    core = pl.program_id(0)

    def run(sweep: Sweep, tiles: Ref, buffers: Operands, semaphores: Operands, softmax: Softmax) -> None:
        _sweep(Pipeline(sweep, tiles, hbm, buffers, semaphores), softmax, core, view, scale)

    for sweep, tiles in zip(sweeps, tile_lists, strict=True):
        pl.run_scoped(partial(run, sweep, tiles), *_scratch(sweep, hbm))


def _sweep(pipeline: "Pipeline", softmax: Softmax, core: Array, view: View, scale: float) -> None:
    """Attend over one core's tiles. `now` is the step to compute, and `soon` the one after it."""
    for_heads = partial(_for_heads, softmax, pipeline.sweep.heads)
    query_of_line = lax.broadcasted_iota(jnp.int32, (1, softmax.peak.shape[1], 1), 1) // pipeline.group

    def attend_block(_: Array, steps: tuple[Step, Step]) -> tuple[Step, Step]:
        now, soon = steps
        later = pipeline.after(soon)
        block, cell = pipeline.fetch_block(now, soon, later), now.block * pipeline.cells

        @for_heads
        def _fold(heads: pl.Slice, own: Softmax) -> None:
            keys, values = _split(block[heads], now.tile, cell, own.queries.shape[-1])
            scores = _scores(own.queries[...], keys, now.tile.position + query_of_line, cell, view, scale)
            _update_softmax(own, scores, values)

        return soon, later

    def attend_tile(carry: tuple[Step, Step, Tiles]) -> tuple[Step, Step, Tiles]:
        now, soon, prior = carry
        tile, queries = now.tile, pipeline.fetch_queries(now)
        for_heads(lambda heads, own: _begin_softmax(own, queries[heads]))
        now, soon = lax.fori_loop(*pipeline.blocks(tile), attend_block, (now, soon))
        pipeline.copy_results(_wait, prior)
        for_heads(partial(_store, pipeline.buffers))
        pipeline.copy_results(_start, tile)
        return now, soon, tile

    nothing = Tiles(*[jnp.int32(0)] * len(Tiles._fields))
    *_, last = lax.while_loop(lambda carry: carry[0].tile.count > 0, attend_tile, (*pipeline.fill(core), nothing))
    pipeline.copy_results(_wait, last)


def _scratch(sweep: Sweep, hbm: Operands) -> tuple[Operands, Operands, Softmax]:
    """A sweep's buffers, a semaphore for each half of each, and its softmax."""
    kv_heads, _, group, width = hbm.queries.shape
    _, _, page_size, kv_width = hbm.pool.shape
    tile, lines = (kv_heads, sweep.queries, group, width), (kv_heads, sweep.queries * group)
    buffers = Operands(
        queries=pltpu.VMEM((2, *tile), hbm.queries.dtype),
        pool=pltpu.VMEM((2, kv_heads, sweep.pages * page_size, kv_width), hbm.pool.dtype),
        page_table=pltpu.SMEM((2, 1, LANES), jnp.int32),
        output=pltpu.VMEM(tile, hbm.output.dtype),
        log_sum_exp=pltpu.VMEM((sweep.queries, *hbm.log_sum_exp.shape[1:]), jnp.float32),
    )
    double, single = pltpu.SemaphoreType.DMA((2,)), pltpu.SemaphoreType.DMA(())
    column, sums = pltpu.VMEM((*lines, 1), jnp.float32), pltpu.VMEM((*lines, width), jnp.float32)
    softmax = Softmax(pltpu.VMEM((*lines, width), hbm.queries.dtype), column, column, sums)
    return buffers, Operands(double, double, double, single, single), softmax


def _for_heads(softmax: Softmax, size: int, stage: Callable[[pl.Slice, Softmax], None]) -> None:
    """Run a stage on `size` KV heads at a time, with their part of the softmax."""

    @pl.loop(0, softmax.peak.shape[0] // size)
    def _(turn: Array) -> None:
        heads = pl.Slice(turn * size, size)
        stage(heads, Softmax(*(ref.at[heads] for ref in softmax)))


def _split(block: Array, tile: Tiles, cell: Array, width: int) -> tuple[Array, Array]:
    """The keys and values of a block that starts at `cell`. Unneeded V is zeroed, because 0 * NaN is NaN."""
    cells = cell + lax.broadcasted_iota(jnp.int32, (1, block.shape[1], width), 1)
    needed = (cells >= tile.first_cell) & (cells < tile.end_cell)
    return block[..., :width], jnp.where(needed, block[..., -width:], 0)


def _matmul(subscripts: str, left: Array, right: Array) -> Array:
    # By default the matrix unit rounds float32 to bfloat16, and Mosaic refuses a higher precision for bfloat16.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


def _scores(queries: Array, keys: Array, position: Array, cell: Array, view: View, scale: float) -> Array:
    """Masked scores `[heads, queries * group, cells]`, given each line's position and the first key's cell."""
    key_position = (cell + lax.broadcasted_iota(jnp.int32, (1, 1, keys.shape[1]), 2)) * view.stride
    seen = key_position <= position
    if view.window is not None:
        seen &= key_position > position - view.window
    return jnp.where(seen, _matmul("hqd,hcd->hqc", queries, keys) * scale, MASKED)


def _begin_softmax(softmax: Softmax, queries: Array) -> None:
    softmax.queries[...] = queries.reshape(softmax.queries.shape)
    softmax.peak[...] = jnp.full(softmax.peak.shape, MASKED, jnp.float32)
    softmax.total[...] = jnp.zeros(softmax.total.shape, jnp.float32)
    softmax.weighted[...] = jnp.zeros(softmax.weighted.shape, jnp.float32)


def _update_softmax(softmax: Softmax, scores: Array, values: Array) -> None:
    """Until a query sees a key, hidden keys weigh 1. The first real peak decays what they added to exactly 0."""
    before = softmax.peak[...]
    peak = jnp.maximum(before, scores.max(axis=-1, keepdims=True))
    decay, weights = jnp.exp(before - peak), jnp.exp(scores - peak)
    weighted = _matmul("hqc,hcd->hqd", weights.astype(values.dtype), values)
    softmax.peak[...] = peak
    softmax.total[...] = softmax.total[...] * decay + weights.sum(axis=-1, keepdims=True)
    softmax.weighted[...] = softmax.weighted[...] * decay + weighted


def _store(buffers: Operands, heads: pl.Slice, softmax: Softmax) -> None:
    """Buffer these heads' results. For a query that saw nothing, MASKED plus the logarithm rounds to MASKED."""
    peak, total = softmax.peak[...], softmax.total[...]
    output = softmax.weighted[...] * jnp.where(peak == MASKED, 0.0, 1 / total)
    buffers.output[heads] = output.astype(buffers.output.dtype).reshape(-1, *buffers.output.shape[1:])
    # Each KV head has one lane, where a column of its own would take all 128. Spare lanes stay uninitialised.
    by_lane = buffers.log_sum_exp[...].reshape(peak.shape[1], -1)
    lane, log_sum_exp = lax.broadcasted_iota(jnp.int32, by_lane.shape, 1), peak + jnp.log(total)
    for head in range(len(log_sum_exp)):
        by_lane = jnp.where(lane == heads.start + head, log_sum_exp[head], by_lane)
    buffers.log_sum_exp[...] = by_lane.reshape(buffers.log_sum_exp.shape)


def _start(copy: Copy) -> None:
    copy.start()


def _wait(copy: Copy) -> None:
    copy.wait()


@dataclass(frozen=True)
class Pipeline:
    """One core's copies in one sweep.

    A copy is started and awaited by the same `copy_` method with the same step or tile, so the two always agree on
    whether it happens and on its size.
    """

    sweep: Sweep
    tiles: Ref
    hbm: Operands
    buffers: Operands
    semaphores: Operands

    @property
    def group(self) -> int:
        return self.hbm.queries.shape[2]

    @property
    def page_size(self) -> int:
        return self.hbm.pool.shape[2]

    @property
    def cells(self) -> int:
        """In a block."""
        return self.sweep.pages * self.page_size

    def tile(self, number: Array) -> Tiles:
        fields, length = self.tiles.shape
        return Tiles(*(self.tiles[field, jnp.minimum(number, length - 1)] for field in range(fields)))

    def blocks(self, tile: Tiles) -> tuple[Array, Array]:
        """A tile's range of blocks. It is never empty, so that a tile which sees no cell still has a step."""
        first = tile.first_cell // self.cells
        return first, jnp.maximum(pl.cdiv(tile.end_cell, self.cells), first + 1)

    def pages(self, step: Step) -> tuple[Array, Array]:
        """The range of the row's pages that a step needs. It may be empty."""
        first = jnp.maximum(step.tile.first_cell // self.page_size, step.block * self.sweep.pages)
        return first, jnp.minimum(pl.cdiv(step.tile.end_cell, self.page_size), (step.block + 1) * self.sweep.pages)

    def first_step(self, side: Array, number: Array) -> Step:
        tile = self.tile(number)
        return Step(side, number, tile, self.blocks(tile)[0])

    def after(self, step: Step) -> Step:
        return lax.cond(
            step.block + 1 < self.blocks(step.tile)[1],
            lambda: step._replace(side=1 - step.side, block=step.block + 1),
            lambda: self.first_step(1 - step.side, step.number + CORES),
        )

    def fill(self, core: Array) -> tuple[Step, Step]:
        """Start the copies that earlier steps would have started, and return the first two steps."""
        now = self.first_step(jnp.int32(0), core)
        soon = self.after(now)
        self.copy_queries(_start, now.number, now.tile)
        self.copy_table(_start, now)
        self.copy_table(_start, soon)
        self.copy_table(_wait, now)
        self.copy_pages(_start, now)
        return now, soon

    def fetch_queries(self, now: Step) -> Ref:
        """Start on the next tile's queries, and return this tile's."""
        self.copy_queries(_start, now.number + CORES, self.tile(now.number + CORES))
        self.copy_queries(_wait, now.number, now.tile)
        return self.buffers.queries.at[now.number // CORES % 2]

    def fetch_block(self, now: Step, soon: Step, later: Step) -> Ref:
        """Move each stage of the pipeline on by a step, and return this step's block."""
        self.copy_table(_wait, soon)
        self.copy_pages(_start, soon)
        self.copy_pages(_wait, now)
        self.copy_table(_start, later)  # over the piece that `now` has just finished with
        return self.buffers.pool.at[now.side]

    def copy_queries(self, act: Callable[[Copy], None], number: Array, tile: Tiles) -> None:
        @pl.when(tile.count > 0)
        def _() -> None:
            side = number // CORES % 2
            source = self.hbm.queries.at[:, pl.ds(tile.token, tile.count)]
            target = self.buffers.queries.at[side, :, pl.ds(0, tile.count)]
            act(pltpu.make_async_copy(source, target, self.semaphores.queries.at[side]))

    def copy_table(self, act: Callable[[Copy], None], step: Step) -> None:
        """The aligned piece of the row's page table that holds the step's pages. A whole table may not fit SMEM."""
        first, end = self.pages(step)

        @pl.when(first < end)
        def _() -> None:
            piece = pl.ds(pl.multiple_of(first // LANES * LANES, LANES), LANES)
            source = self.hbm.page_table.at[pl.ds(step.tile.slot, 1), piece]
            target = self.buffers.page_table.at[step.side]
            act(pltpu.make_async_copy(source, target, self.semaphores.page_table.at[step.side]))

    def copy_pages(self, act: Callable[[Copy], None], step: Step) -> None:
        @pl.loop(*self.pages(step))
        def _(page: Array) -> None:
            source = self.hbm.pool.at[self.buffers.page_table[step.side, 0, page % LANES]]
            cells = pl.ds(pl.multiple_of(page % self.sweep.pages * self.page_size, self.page_size), self.page_size)
            target = self.buffers.pool.at[step.side, :, cells]
            act(pltpu.make_async_copy(source, target, self.semaphores.pool.at[step.side]))

    def copy_results(self, act: Callable[[Copy], None], tile: Tiles) -> None:
        @pl.when(tile.count > 0)
        def _() -> None:
            real, tokens = pl.ds(0, tile.count), pl.ds(tile.token, tile.count)
            buffers, hbm, semaphores = self.buffers, self.hbm, self.semaphores
            act(pltpu.make_async_copy(buffers.output.at[:, real], hbm.output.at[:, tokens], semaphores.output))
            act(pltpu.make_async_copy(buffers.log_sum_exp.at[real], hbm.log_sum_exp.at[tokens], semaphores.log_sum_exp))
