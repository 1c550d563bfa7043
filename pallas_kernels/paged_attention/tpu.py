"""Ragged paged attention for TPUs, in Pallas Mosaic.

One launch stores the new keys and values (`tpu_write.py`), then makes two sweeps: decodes in tiles of one query, and
prompt chunks in large tiles. Each core has every other row, so it needs nothing that the other wrote. A step folds one
block of cells into one tile's softmax, a few KV heads at a time. The steps of a core form one pipeline, which does not
drain between tiles:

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

A block of 8-bit lines is widened in registers, which is exact. The scales of int8 come with their pages, and multiply
the scores and the weights, which are far fewer than the keys and values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pallas_kernels.paged_attention import tpu_write
from pallas_kernels.paged_attention.layout import MASKED, Rows, Tiles, View, cut_tiles
from pallas_kernels.paged_attention.pool import (
    Pool,
    Scaled,
    compute_dtype,
    key_scale,
    kv_dtype_of,
    lines_of,
    pool_shapes,
    value_scale,
)
from pallas_kernels.paged_attention.tpu_pipeline import LANES, Operands, Pipeline, Ref, Step, Sweep, start, wait

CORES = 2  # a v5p device has two; a device with one runs both shares in turn
VMEM_BYTES = 60 << 20  # v5p and TPU7x have the least, 64 MiB

PROMPT_BLOCK_BYTES = 8 << 20
PROMPT_TILE_VALUES = 1 << 19  # of queries, over all heads


@dataclass(frozen=True)
class Tuning:
    """Limits that change the speed, and the result only by rounding. These have not been timed on a TPU."""

    decode_block_kib: int = 1024
    prompt_cells: int = 512  # a block
    prompt_queries: int = 128  # a tile
    turn_lines: int = 512  # of scores


CHOICES = {
    "decode_block_kib": (512, 2048, 4096),
    "prompt_cells": (256, 1024),
    "prompt_queries": (32, 64),
    "turn_lines": (256, 1024),
}


def _sweeps(queries: Array, pool: Array, tuning: Tuning) -> tuple[Sweep, Sweep]:
    """Sizes for decodes, which wait on memory and want large blocks, and for prompts, which want large tiles."""
    tokens, heads, head_dim = queries.shape
    _, kv_heads, page_size, width = pool.shape

    def sweep(size: int, cells: int) -> Sweep:
        pages = 1 << (min(max(cells // page_size, 1), LANES).bit_length() - 1)
        fitting = max(tuning.turn_lines // (size * heads // kv_heads), 1)
        return Sweep(size, pages, max(n for n in range(1, fitting + 1) if kv_heads % n == 0))

    cell_bytes = kv_heads * width * pool.dtype.itemsize
    tile = min(PROMPT_TILE_VALUES // (heads * max(head_dim, LANES)), tuning.turn_lines * kv_heads // heads)
    tile = min(max(min(tile, tuning.prompt_queries) // 16 * 16, 16), tokens)
    return (
        sweep(1, min(max((tuning.decode_block_kib << 10) // cell_bytes, LANES), 1024)),
        sweep(tile, min(PROMPT_BLOCK_BYTES // cell_bytes, tuning.prompt_cells)),
    )


def unsupported(
    group: int, page_size: int, dtype: DTypeLike, *, interpret: bool, kv_dtype: DTypeLike | None = None
) -> str | None:
    """Why the kernel cannot take this shape, or None. It takes any group size."""
    dtype, kv_dtype = jnp.dtype(dtype), jnp.dtype(dtype if kv_dtype is None else kv_dtype)
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"needs bfloat16 or float32, not {dtype}"
    # A page is copied into whole vector registers, of 8 lines of 32 bits, and its scales into whole lines of them.
    # The interpreter has no registers.
    multiple = 4 if interpret else LANES if kv_dtype == jnp.int8 else 32 // kv_dtype.itemsize
    if page_size % multiple:
        cause = f" for a pool of {kv_dtype}" if kv_dtype != dtype else ""
        return f"needs a page size that is a multiple of {multiple}{cause}, not {page_size}"
    if page_size > 256:
        return f"needs a page size of at most 256, not {page_size}"
    return None


@partial(jax.jit, static_argnames=("scale", "interpret", "tuning"))  # so that a model's layers share one trace
def write_and_attend(
    queries: Array,
    keys: Array,
    values: Array,
    pool: Pool,
    rows: Rows,
    view: View,
    scale: float,
    *,
    interpret: bool,
    tuning: Tuning,
) -> tuple[Array, Array, Pool]:
    """The results of `paged_attention`."""
    tokens, heads, head_dim = queries.shape
    kv_heads = lines_of(pool).shape[1]
    group, dtype = heads // kv_heads, compute_dtype(queries, pool)
    decodes, prompts = _sweeps(queries, lines_of(pool), tuning)
    single, several = _deal(rows.count == 1), _deal(rows.count > 1)
    patches = jax.vmap(partial(tpu_write.list_patches, rows, view, tokens, lines_of(pool)))(single | several)
    tiles = {decodes: jax.vmap(partial(_list_tiles, rows, view, min(tokens, len(rows.count)), 1))(single)}
    if tokens > 1:
        tiles[prompts] = jax.vmap(partial(_list_tiles, rows, view, tokens, prompts.queries))(several)

    grouped = _fill_lanes(queries.astype(dtype).reshape(tokens, kv_heads, group, head_dim).swapaxes(0, 1))
    # The kernel writes over these in place, so padding keeps its zeros and MASKED.
    blank = jnp.zeros(grouped.shape, queries.dtype), _fill_lanes(jnp.full((tokens, group, kv_heads), MASKED, "float32"))
    in_hbm, in_smem = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)
    fresh, page_table = tpu_write.lay_out(keys, values, pool), _fill_lanes(rows.page_table)
    results, arrays = (*blank, pool), (*blank, pool, grouped, fresh, page_table)
    output, log_sum_exp, pool = pl.pallas_call(
        partial(_kernel, tuple(tiles), View(stride=view.stride, window=view.window), scale),
        out_shape=jax.tree.map(lambda result: jax.ShapeDtypeStruct(result.shape, result.dtype), results),
        grid=(CORES,),
        in_specs=[*jax.tree.map(lambda _: in_hbm, arrays), *[in_smem] * (2 + len(tiles))],
        out_specs=jax.tree.map(lambda _: in_hbm, results),
        input_output_aliases={index: index for index in range(len(jax.tree.leaves(results)))},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",), vmem_limit_bytes=VMEM_BYTES),
        cost_estimate=_estimate_cost(queries, lines_of(pool), rows, view, prompts),
        interpret=pltpu.InterpretParams(detect_races=True) if interpret else False,
        name="paged_attention",
    )(*arrays, *patches, *tiles.values())
    output, log_sum_exp = output[..., -head_dim:].swapaxes(0, 1), log_sum_exp[..., :kv_heads].swapaxes(1, 2)
    return output.reshape(queries.shape), log_sum_exp.reshape(tokens, heads), pool


def _deal(chosen: Array) -> Array:
    """`[cores, rows]`: the `chosen` rows, to each core in turn."""
    return chosen & ((jnp.cumsum(chosen) - 1) % CORES == jnp.arange(CORES)[:, None])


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
    query_bytes = queries.size * queries.dtype.itemsize
    return pl.CostEstimate(
        flops=4 * tokens * heads * cells * head_dim,
        transcendentals=tokens * heads * cells,
        bytes_accessed=(tiles * cells + 2 * tokens) * kv_heads * width * pool.dtype.itemsize + 2 * query_bytes,
    )


class Softmax(NamedTuple):
    """A tile's running softmax in VMEM, `[kv_heads, queries * group, width or 1]`. Lines never mix."""

    queries: Ref  # past the tile's count these are garbage, and so are their results, which are not copied out
    peak: Ref
    total: Ref
    weighted: Ref


class Block(NamedTuple):
    """Some heads' cells in registers."""

    keys: Array  # [heads, cells, width]
    values: Array
    key_scales: Array | None = None  # [heads, 1, cells]
    value_scales: Array | None = None


def _kernel(sweeps: tuple[Sweep, ...], view: View, scale: float, *refs: Ref) -> None:
    queries, fresh, page_table, patches, used, *tile_lists, output, log_sum_exp, pool = refs[3:]
    hbm = Operands(queries, pool, page_table, output, log_sum_exp)
    core = pl.program_id(0)
    tpu_write.write(patches, used[core], core, fresh, pool, view.stride)

    def run(sweep: Sweep, tiles: Ref, buffers: Operands, semaphores: Operands, softmax: Softmax) -> None:
        _sweep(Pipeline(sweep, core, tiles, hbm, buffers, semaphores), softmax, view, scale)

    for sweep, tiles in zip(sweeps, tile_lists, strict=True):
        pl.run_scoped(partial(run, sweep, tiles), *_scratch(sweep, hbm))


def _sweep(pipeline: Pipeline, softmax: Softmax, view: View, scale: float) -> None:
    """Attend over one core's tiles. `now` is the step to compute, and `soon` the one after it."""
    for_heads = partial(_for_heads, softmax, pipeline.sweep.heads)
    query_of_line = lax.broadcasted_iota(jnp.int32, (1, softmax.peak.shape[1], 1), 1) // pipeline.group

    def attend_block(_: Array, steps: tuple[Step, Step]) -> tuple[Step, Step]:
        now, soon = steps
        later = pipeline.after(soon)
        block, cell = pipeline.fetch_block(now, soon, later), now.block * pipeline.cells

        @for_heads
        def _fold(heads: pl.Slice, own: Softmax) -> None:
            own_block = _read(block, heads, now.tile, cell, own.queries)
            scores = _scores(own.queries[...], own_block, now.tile.position + query_of_line, cell, view, scale)
            _update_softmax(own, scores, own_block)

        return soon, later

    def attend_tile(carry: tuple[Step, Step, Tiles]) -> tuple[Step, Step, Tiles]:
        now, soon, prior = carry
        tile, queries = now.tile, pipeline.fetch_queries(now)
        for_heads(lambda heads, own: _begin_softmax(own, queries[heads]))
        now, soon = lax.fori_loop(*pipeline.blocks(tile), attend_block, (now, soon))
        pipeline.copy_results(wait, prior)
        for_heads(partial(_store, pipeline.buffers))
        pipeline.copy_results(start, tile)
        return now, soon, tile

    nothing = Tiles(*[jnp.int32(0)] * len(Tiles._fields))
    *_, last = lax.while_loop(lambda carry: carry[0].tile.count > 0, attend_tile, (*pipeline.fill(), nothing))
    pipeline.copy_results(wait, last)


def _scratch(sweep: Sweep, hbm: Operands) -> tuple[Operands, Operands, Softmax]:
    """A sweep's buffers, a semaphore for each half of each, and its softmax."""
    kv_heads, _, group, width = hbm.queries.shape
    _, _, page_size, kv_width = lines_of(hbm.pool).shape
    blocks = pool_shapes(2, kv_heads, sweep.pages * page_size, kv_width // 2, kv_dtype_of(hbm.pool))
    tile, lines = (kv_heads, sweep.queries, group, width), (kv_heads, sweep.queries * group)
    buffers = Operands(
        queries=pltpu.VMEM((2, *tile), hbm.queries.dtype),
        pool=jax.tree.map(lambda leaf: pltpu.VMEM(leaf.shape, leaf.dtype), blocks),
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


def _read(buffer: Ref, heads: pl.Slice, tile: Tiles, cell: Array, queries: Ref) -> Block:
    """A block that starts at `cell`. Unneeded V is zeroed, or else its scale is, because 0 * NaN is NaN."""
    lines, width = lines_of(buffer)[heads], queries.shape[-1]
    if lines.dtype.itemsize == 1:  # every generation converts 8 bits to float32
        lines = lines.view(kv_dtype_of(buffer)).astype(jnp.float32).astype(queries.dtype)

    def if_needed(array: Array, axis: int) -> Array:
        cells = cell + lax.broadcasted_iota(jnp.int32, (1, *array.shape[1:]), axis)
        return jnp.where((cells >= tile.first_cell) & (cells < tile.end_cell), array, 0)

    keys, values = lines[..., :width], lines[..., -width:]
    if not isinstance(buffer, Scaled):
        return Block(keys, if_needed(values, 1))
    words = buffer.scales[heads]
    return Block(keys, values, key_scale(words), if_needed(value_scale(words), 2))


def _matmul(subscripts: str, left: Array, right: Array) -> Array:
    # By default the matrix unit rounds float32 to bfloat16, and Mosaic refuses a higher precision for bfloat16.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


def _scores(queries: Array, block: Block, position: Array, cell: Array, view: View, scale: float) -> Array:
    """Masked scores `[heads, queries * group, cells]`, given each line's position and the first key's cell."""
    key_position = (cell + lax.broadcasted_iota(jnp.int32, (1, 1, block.keys.shape[1]), 2)) * view.stride
    seen = key_position <= position
    if view.window is not None:
        seen &= key_position > position - view.window
    factor = scale if block.key_scales is None else block.key_scales * scale
    return jnp.where(seen, _matmul("hqd,hcd->hqc", queries, block.keys) * factor, MASKED)


def _begin_softmax(softmax: Softmax, queries: Array) -> None:
    softmax.queries[...] = queries.reshape(softmax.queries.shape)
    softmax.peak[...] = jnp.full(softmax.peak.shape, MASKED, jnp.float32)
    softmax.total[...] = jnp.zeros(softmax.total.shape, jnp.float32)
    softmax.weighted[...] = jnp.zeros(softmax.weighted.shape, jnp.float32)


def _update_softmax(softmax: Softmax, scores: Array, block: Block) -> None:
    """Until a query sees a key, hidden keys weigh 1. The first real peak decays what they added to exactly 0."""
    before = softmax.peak[...]
    peak = jnp.maximum(before, scores.max(axis=-1, keepdims=True))
    decay, weights = jnp.exp(before - peak), jnp.exp(scores - peak)
    scaled = weights if block.value_scales is None else weights * block.value_scales
    weighted = _matmul("hqc,hcd->hqd", scaled.astype(block.values.dtype), block.values)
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
