"""Ragged paged attention in plain XLA. It defines the op, and serves CPUs and GPUs other than Hopper.

The work is a flat list of (tile of queries, block of cells) items, taken a few at a time and merged by an online
softmax. The list is never stored, and the loop stops at its real end, so the cost follows the contexts in the
batch and not the width of the page table.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.paged_attention.layout import MASKED, Rows, Tiles, View, cut_tiles, expand


class Sweep(NamedTuple):
    queries: int  # a tile
    cells: int  # a block
    items: int  # a turn of the loop


class Softmax(NamedTuple):
    """A running softmax for each `[tiles, kv_heads, queries * group]`."""

    peak: Array
    total: Array
    weighted: Array  # [..., 2 * head_dim]; the V half is the answer


def _sweeps() -> tuple[Sweep, Sweep]:
    """Sizes for decodes and for prompts. A CPU wants a turn to fit its cache, an accelerator wants few turns."""
    if jax.default_backend() == "cpu":
        return Sweep(1, 64, 8), Sweep(32, 64, 2)
    return Sweep(1, 256, 128), Sweep(128, 256, 16)


def attend(queries: Array, pool: Array, rows: Rows, view: View, scale: float) -> tuple[Array, Array]:
    decodes, prompts = _sweeps()
    results = jnp.zeros_like(queries), jnp.full(queries.shape[:2], MASKED, jnp.float32)
    results = _sweep(decodes, rows.count == 1, results, queries, pool, rows, view, scale)
    if len(queries) > 1:
        results = _sweep(prompts, rows.count > 1, results, queries, pool, rows, view, scale)
    return results


def _sweep(
    sweep: Sweep,
    chosen: Array,
    results: tuple[Array, Array],
    queries: Array,
    pool: Array,
    rows: Rows,
    view: View,
    scale: float,
) -> tuple[Array, Array]:
    """Fill in the results of the `chosen` rows."""
    tokens, heads, head_dim = queries.shape
    _, kv_heads, page_size, _ = pool.shape
    group, size = heads // kv_heads, min(sweep.queries, tokens)
    block_size = -(-sweep.cells // page_size) * page_size
    tiles, place = cut_tiles(rows, view, tokens, size, chosen)
    first_block = tiles.first_cell // block_size
    blocks = -(-tiles.end_cell // block_size) - first_block

    def turn(number: Array, state: Softmax) -> Softmax:
        tile, index, real = expand(blocks, number * sweep.items + jnp.arange(sweep.items))
        own = Tiles(*(values[tile] for values in tiles))
        cell = (first_block[tile] + index)[:, None] * block_size + jnp.arange(block_size)
        needed = real[:, None] & (cell >= own.first_cell[:, None]) & (cell < own.end_cell[:, None])
        # Unneeded cells are zeroed, not just masked, because 0 * NaN is NaN.
        kv = jnp.where(needed[:, None, :, None], _fetch(pool, rows.page_table, own.slot, cell), 0)
        tiled = _tile_queries(queries, own.token, size, kv_heads)
        scores = jnp.einsum("ihqd,ihcd->ihqc", tiled, kv, preferred_element_type=jnp.float32) * scale
        position = (own.position[:, None] + jnp.arange(size * group) // group)[..., None]
        seen = (cell[:, None] >= view.first_cell(position)) & (cell[:, None] < view.cells_before(position + 1))
        return _merge(state, tile, scores, (seen & needed[:, None])[:, None], kv)

    shape = len(tiles.slot), kv_heads, size * group
    empty = Softmax(jnp.full(shape, MASKED), jnp.zeros(shape), jnp.zeros((*shape, 2 * head_dim)))
    peak, total, weighted = lax.fori_loop(0, -(-blocks.sum() // sweep.items), turn, empty)

    def by_token(tiled: Array) -> Array:
        picked = tiled.reshape(-1, kv_heads, size, group, *tiled.shape[3:])[place // size, :, place % size]
        return picked.reshape(tokens, heads, *tiled.shape[3:])

    total = jnp.maximum(by_token(total), 1.0)  # 0 for a query that saw nothing, otherwise at least 1
    output = (by_token(weighted)[..., head_dim:] / total[..., None]).astype(queries.dtype)
    mine = (place >= 0)[:, None]
    return jnp.where(mine[..., None], output, results[0]), jnp.where(mine, by_token(peak) + jnp.log(total), results[1])


def _fetch(pool: Array, page_table: Array, slot: Array, cell: Array) -> Array:
    """Gather whole pages, head-major: `[items, kv_heads, cells, 2 * head_dim]`."""
    _, kv_heads, page_size, width = pool.shape
    pages = page_table[slot[:, None], cell[:, ::page_size] // page_size]
    lines = pages[:, None, :] * kv_heads + jnp.arange(kv_heads)[:, None]
    return pool.reshape(-1, page_size, width)[lines].reshape(len(slot), kv_heads, -1, width)


def _tile_queries(queries: Array, first: Array, size: int, kv_heads: int) -> Array:
    """`[items, kv_heads, size * group, 2 * head_dim]`. Zeros over V's half cost less than slicing K out."""
    head_dim = queries.shape[-1]
    tiled = queries[first[:, None] + jnp.arange(size)].reshape(len(first), size, kv_heads, -1, head_dim)
    tiled = tiled.swapaxes(1, 2).reshape(len(first), kv_heads, -1, head_dim)
    return jnp.concatenate([tiled, jnp.zeros_like(tiled)], axis=-1)


def _merge(state: Softmax, tile: Array, scores: Array, seen: Array, kv: Array) -> Softmax:
    """Fold items into their tiles. Items that share a tile set equal values, then each adds its own part."""
    scores = jnp.where(seen, scores, MASKED)
    peak = state.peak.at[tile].max(scores.max(axis=-1))
    decay = jnp.exp(state.peak[tile] - peak[tile])
    weights = jnp.where(seen, jnp.exp(scores - peak[tile][..., None]), 0)
    weighted = jnp.einsum("ihqc,ihcd->ihqd", weights.astype(kv.dtype), kv, preferred_element_type=jnp.float32)
    return Softmax(
        peak,
        state.total.at[tile].set(state.total[tile] * decay).at[tile].add(weights.sum(axis=-1)),
        state.weighted.at[tile].set(state.weighted[tile] * decay[..., None]).at[tile].add(weighted),
    )
