"""The Mosaic kernel of ragged paged attention, which `tpu.py` and `tpu_plain.py` both launch.

A launch may first store the new keys and values (`tpu_write.py`). It then makes two sweeps: decodes in small tiles, and
prompt chunks in large ones. A step folds one block of keys into one tile's softmax, a few KV heads at a time. The
steps of a core form one pipeline, which does not drain between tiles:

                HBM                                                        on chip
    step n + 2  page table [slots, pages]                             ->   SMEM [2, 1, 128]
    step n + 1  pool       [pages, kv_heads, page_size, 2 * head_dim] ->   VMEM [2, kv_heads, keys, 2 * head_dim]
    step n      scores [heads, queries * group, keys], folded into         VMEM [kv_heads, queries * group, width]

    next tile   queries    [kv_heads, tokens, group, width]           ->   VMEM [2, kv_heads, queries, group, width]
    prior tile  output     [kv_heads, tokens, group, width]           <-   VMEM [kv_heads, queries, group, width]
                log-sum-exp          [tokens, group, kv_heads]        <-   VMEM [queries, group, kv_heads]

Tokens lie on an untiled axis, so a copy may start at any token and move any number. Only real queries and needed pages
move; the rest of a buffer is stale or uninitialised. `width` is the head size, but at least 128 lanes: a head of 64
multiplies whole KV vectors, with zeros in the query over V, and its answer is the upper half of the output. A query of
latent attention is as wide as a KV vector, and its output as wide as the value.

A block of 8-bit vectors is widened in registers, which is exact. The scales of int8 come with their pages, and multiply
the scores and the weights, which are far fewer than the keys and values.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import Ref
from pallas_kernels.paged_attention import tpu_write
from pallas_kernels.paged_attention.layout import MASKED, Tiles, View, cut_tiles, sum_parts
from pallas_kernels.paged_attention.pool import (
    Pool,
    Scaled,
    compute_dtype,
    key_scale,
    kv_dtype_of,
    kv_vectors,
    pool_shapes,
    value_scale,
)
from pallas_kernels.paged_attention.tpu_pipeline import CORES, LANES, Operands, Pipeline, Step, Sweep, start, wait
from pallas_kernels.ragged import Rows

VMEM_BYTES = 60 << 20  # v5p and TPU7x have the least, 64 MiB


def list_tiles(rows: Rows, view: View, tokens: int, size: int, chosen: Array) -> Array:
    """Returns `[fields of Tiles, tiles]`, always ending in an unused tile. Positions count from the view's offset."""
    tiles, _ = cut_tiles(rows, view, tokens, size, chosen)
    return jnp.pad(jnp.stack(tiles._replace(position=tiles.position - view.offset)), ((0, 0), (0, 1)))


def launch(
    queries: Array,
    pool: Pool,
    rows: Rows,
    view: View,
    scale: float,
    sweeps: Sequence[Sweep],
    tile_lists: Sequence[Array],
    write: tpu_write.Write | None = None,
    *,
    rank: int,
    check_bounds: bool,
    interpret: bool,
) -> tuple[Array, Array, Pool]:
    """Returns the results of `paged_attention`, given each sweep's tiles. With no `write`, the pool is only read."""
    tokens, heads, head_dim = queries.shape
    kv_heads = kv_vectors(pool).shape[1]
    group = heads // kv_heads
    grouped = queries.astype(compute_dtype(queries, pool)).reshape(tokens, kv_heads, group, head_dim)
    grouped = grouped.swapaxes(0, 1) if rank else _fill_lanes(grouped.swapaxes(0, 1))
    # The kernel writes over these in place, so padding keeps its zeros and MASKED.
    zeros = jnp.zeros((*grouped.shape[:3], rank or grouped.shape[3]), queries.dtype)
    blank = zeros, _fill_lanes(jnp.full((tokens, group, kv_heads), MASKED, "float32"))
    results = (*blank, pool) if write else blank
    arrays = *blank, grouped, pool, _fill_lanes(rows.page_table)
    aliases = {0: 0, 1: 1} | {3 + leaf: 2 + leaf for leaf in range(len(jax.tree.leaves(results[2:])))}
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    in_smem = pl.BlockSpec(memory_space=pltpu.SMEM)
    write_specs = write and tpu_write.Write(jax.tree.map(lambda _: in_hbm, write.fresh), in_smem, in_smem)
    output, log_sum_exp, *written = pl.pallas_call(
        partial(_kernel, sweeps, replace(view, offset=0), scale),
        out_shape=jax.tree.map(lambda result: jax.ShapeDtypeStruct(result.shape, result.dtype), results),
        grid=(CORES,),
        in_specs=[*jax.tree.map(lambda _: in_hbm, arrays), [in_smem] * len(sweeps), write_specs],
        out_specs=jax.tree.map(lambda _: in_hbm, results),
        input_output_aliases=aliases,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",), vmem_limit_bytes=VMEM_BYTES, disable_bounds_checks=not check_bounds
        ),
        cost_estimate=_estimate_cost(queries, kv_vectors(pool), rows, view, sweeps[-1], bool(write)),
        interpret=pltpu.InterpretParams(detect_races=True) if interpret else False,
        name="paged_attention",
    )(*arrays, list(tile_lists), write)
    output = output[..., -head_dim:].swapaxes(0, 1).reshape(tokens, heads, -1)
    log_sum_exp = log_sum_exp[..., :kv_heads].swapaxes(1, 2).reshape(tokens, heads)
    return output, log_sum_exp, written[0] if write else pool


def _fill_lanes(array: Array) -> Array:
    """Pads the last axis with zeros to a multiple of LANES."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % LANES)])


def _estimate_cost(queries: Array, pool: Array, rows: Rows, view: View, sweep: Sweep, writes: bool) -> pl.CostEstimate:
    """Contexts are not known at compile time, so this prices a batch whose rows share a full pool evenly."""
    tokens, heads, head_dim = queries.shape
    pages, kv_heads, page_size, width = pool.shape
    busy = min(len(rows.count), tokens)
    kv_length = min(pl.cdiv(pages, busy), rows.page_table.shape[1]) * page_size
    if view.window is not None:
        kv_length = min(kv_length, pl.cdiv(view.window, view.stride))
    tiles = busy + (tokens - busy) // sweep.queries
    moved = tiles * kv_length + (2 * tokens if writes else 0)
    query_bytes = queries.size * queries.dtype.itemsize
    return pl.CostEstimate(
        flops=4 * tokens * heads * kv_length * head_dim,
        transcendentals=tokens * heads * kv_length,
        bytes_accessed=moved * kv_heads * width * pool.dtype.itemsize + 2 * query_bytes,
    )


class Softmax(NamedTuple):
    """A tile's running softmax in VMEM, `[kv_heads, queries * group, width or 1]`. Query rows never mix."""

    queries: Ref  # past the tile's count these are garbage, and so are their results, which are not copied out
    peak: Ref
    total: Ref
    weighted: Ref


class Block(NamedTuple):
    """Some heads' keys and values in registers."""

    keys: Array  # [heads, keys, width]
    values: Array
    key_scales: Array | None = None  # [heads, 1, keys]
    value_scales: Array | None = None


def _kernel(sweeps: Sequence[Sweep], view: View, scale: float, *refs: Ref) -> None:
    _, _, queries, pool, page_table, tile_lists, write, output, log_sum_exp, *written = refs
    core = pl.program_id(0)
    if write:
        [pool] = written
        tpu_write.store(write, core, pool, view.stride)
    hbm = Operands(queries, pool, page_table, output, log_sum_exp)

    def run(sweep: Sweep, tiles: Ref, buffers: Operands, semaphores: Operands, softmax: Softmax) -> None:
        _sweep(Pipeline(sweep, tiles, hbm, buffers, semaphores), softmax, core, view, scale)

    for sweep, tiles in zip(sweeps, tile_lists, strict=True):
        pl.run_scoped(partial(run, sweep, tiles), *_scratch(sweep, hbm))


def _sweep(pipeline: Pipeline, softmax: Softmax, core: Array, view: View, scale: float) -> None:
    """Attends over one core's tiles. `now` is the step to compute, and `soon` the one after it."""
    for_heads = partial(_for_heads, softmax, pipeline.sweep.heads)
    query_of_row = lax.broadcasted_iota(jnp.int32, (1, softmax.peak.shape[1], 1), 1) // pipeline.group

    def attend_block(_: Array, steps: tuple[Step, Step]) -> tuple[Step, Step]:
        now, soon = steps
        later = pipeline.after(soon)
        block = pipeline.fetch_block(now, soon, later)
        kv_position = now.block * pipeline.block_size

        @for_heads
        def _fold(heads: pl.Slice, own: Softmax) -> None:
            own_block = _read(block, heads, now.tile, kv_position, own)
            scores = _scores(own.queries[...], own_block, now.tile.position + query_of_row, kv_position, view, scale)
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
    *_, last = lax.while_loop(lambda carry: carry[0].tile.count > 0, attend_tile, (*pipeline.fill(core), nothing))
    pipeline.copy_results(wait, last)


def _scratch(sweep: Sweep, hbm: Operands) -> tuple[Operands, Operands, Softmax]:
    """Returns a sweep's buffers, a semaphore for each half of each, and its softmax."""
    kv_heads, _, group, width = hbm.queries.shape
    _, _, page_size, kv_width = kv_vectors(hbm.pool).shape
    output_width = hbm.output.shape[3]
    rank = output_width if output_width < width else 0
    key_width = kv_width - rank if rank else kv_width // 2
    blocks = pool_shapes(2, kv_heads, sweep.pages * page_size, key_width, kv_dtype_of(hbm.pool), rank)
    tile = (kv_heads, sweep.queries, group, width)
    q_rows = (kv_heads, sweep.queries * group)
    buffers = Operands(
        queries=pltpu.VMEM((2, *tile), hbm.queries.dtype),
        pool=jax.tree.map(lambda leaf: pltpu.VMEM(leaf.shape, leaf.dtype), blocks),
        page_table=pltpu.SMEM((2, 1, LANES), jnp.int32),
        output=pltpu.VMEM((*tile[:3], output_width), hbm.output.dtype),
        log_sum_exp=pltpu.VMEM((sweep.queries, *hbm.log_sum_exp.shape[1:]), jnp.float32),
    )
    double, single = pltpu.SemaphoreType.DMA((2,)), pltpu.SemaphoreType.DMA(())
    column, sums = pltpu.VMEM((*q_rows, 1), jnp.float32), pltpu.VMEM((*q_rows, output_width), jnp.float32)
    softmax = Softmax(pltpu.VMEM((*q_rows, width), hbm.queries.dtype), column, column, sums)
    return buffers, Operands(double, double, double, single, single), softmax


def _for_heads(softmax: Softmax, size: int, stage: Callable[[pl.Slice, Softmax], None]) -> None:
    """Runs a stage on `size` KV heads at a time, with their part of the softmax."""

    @pl.loop(0, softmax.peak.shape[0] // size)
    def _(turn: Array) -> None:
        heads = pl.Slice(turn * size, size)
        stage(heads, Softmax(*(ref.at[heads] for ref in softmax)))


def _read(buffer: Ref, heads: pl.Slice, tile: Tiles, kv_position: Array, softmax: Softmax) -> Block:
    """Reads the block that starts at `kv_position`. Unneeded V or its scale is zeroed, because 0 * NaN is NaN."""
    vectors, queries, width = kv_vectors(buffer)[heads], softmax.queries, softmax.weighted.shape[-1]
    key_width = queries.shape[-1] - width or width  # a latent query has the value's lanes too
    if vectors.dtype.itemsize == 1:  # every generation converts 8 bits to float32
        vectors = vectors.view(kv_dtype_of(buffer)).astype(jnp.float32).astype(queries.dtype)

    def is_needed(shape: tuple[int, ...], axis: int) -> Array:
        positions = kv_position + lax.broadcasted_iota(jnp.int32, shape, axis)
        return (positions >= tile.kv_start) & (positions < tile.kv_end)

    if not isinstance(buffer, Scaled):
        needed = is_needed((1, vectors.shape[1], width), 1)
        return Block(vectors[..., :key_width], jnp.where(needed, vectors[..., -width:], 0))
    words = buffer.scales[heads]
    value_scales = jnp.where(is_needed((1, *words.shape[1:]), 2), value_scale(words), 0)
    return Block(vectors[..., :key_width], vectors[..., -width:], key_scale(words), value_scales)


def _matmul(subscripts: str, left: Array, right: Array) -> Array:
    # By default the matrix unit rounds float32 to bfloat16, and Mosaic refuses a higher precision for bfloat16.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


def _scores(queries: Array, block: Block, position: Array, kv_position: Array, view: View, scale: float) -> Array:
    """Returns masked scores `[heads, queries * group, keys]`, given each query row's position and the first key's."""
    key_position = (kv_position + lax.broadcasted_iota(jnp.int32, (1, 1, block.keys.shape[1]), 2)) * view.stride
    seen = key_position <= position
    if view.window is not None:
        seen &= key_position > position - view.window

    def product(queries: Array, keys: Array, scales: Array | None) -> Array:
        factor = scale if scales is None else scales * scale
        return _matmul("hqd,hcd->hqc", queries, keys) * factor

    key_width = block.keys.shape[-1]
    scores = product(queries[..., :key_width], block.keys, block.key_scales)
    if queries.shape[-1] > key_width:
        scores += product(queries[..., key_width:], block.values, block.value_scales)
    return jnp.where(seen, sum_parts(scores, 0, view.parts), MASKED)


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
    """Buffers these heads' results. For a query that saw nothing, MASKED plus the logarithm rounds to MASKED."""
    peak, total = softmax.peak[...], softmax.total[...]
    output = softmax.weighted[...] * jnp.where(peak == MASKED, 0.0, 1 / total)
    buffers.output[heads] = output.astype(buffers.output.dtype).reshape(-1, *buffers.output.shape[1:])
    # Each KV head has one lane, where a column of its own would take all 128. Spare lanes stay uninitialised.
    by_lane = buffers.log_sum_exp[...].reshape(peak.shape[1], -1)
    lane = lax.broadcasted_iota(jnp.int32, by_lane.shape, 1)
    log_sum_exp = peak + jnp.log(total)
    for head in range(len(log_sum_exp)):
        by_lane = jnp.where(lane == heads.start + head, log_sum_exp[head], by_lane)
    buffers.log_sum_exp[...] = by_lane.reshape(buffers.log_sum_exp.shape)
