"""Ragged paged attention in plain XLA. It defines the op, and serves CPUs and GPUs other than Hopper.

The work is a flat list of (tile of queries, block of keys) items, taken a few at a time and merged by an online
softmax. The list is never stored, and the loop stops at its real end, so the cost follows the contexts in the
batch and not the width of the page table.

Items of one tile that share a turn are scaled by one peak, so the rounding depends on what else is in the list. With
`invariant`, all rows have tiles of one size, and a turn has at most one item of a tile. A query then folds the same
blocks in the same order, wherever it stands.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels import cpu
from pallas_kernels.paged_attention.layout import MASKED, Tiles, View, cut_tiles, sum_parts
from pallas_kernels.paged_attention.pool import (
    Pool,
    Scaled,
    compute_dtype,
    key_scale,
    kv_dtype_of,
    kv_vectors,
    value_scale,
)
from pallas_kernels.ragged import Rows, expand

type Weigh = Callable[[Array], Array]  # from `[items, kv_heads, queries, group, keys]` to `[..., head_dim]`


class Sweep(NamedTuple):
    queries: int  # in a tile
    block_size: int  # KV positions in a block
    items: int  # in a turn of the loop
    apart: bool = False  # whether they are all of different tiles
    in_place: bool = False  # whether its products are sums over the pool itself, with no copy of a block


class Softmax(NamedTuple):
    """A running softmax for each `[tokens, kv_heads, group]`."""

    peak: Array
    total: Array
    weighted: Array  # [..., head_dim]


class Tuning(NamedTuple):
    """Sizes that change the speed, and the result only by rounding.

    The names are keys of saved tile files. A `_cells` size counts the KV positions in a block.
    """

    decode_cells: int
    decode_items: int
    prompt_queries: int
    prompt_cells: int
    prompt_items: int


KEYS, VALUES = 0, 1  # the halves of a KV vector
MOST_IN_PLACE = 4  # queries for each KV head. Each reads the pages for itself, so a larger group gains from a copy.

CHOICES = {
    "decode_cells": (32, 64, 128, 256),
    "decode_items": (4, 8, 16, 32, 128),
    "prompt_queries": (32, 64, 128),
    "prompt_cells": (64, 128, 256),
    "prompt_items": (1, 4, 8, 16),
}


def _sweeps(tokens: int, group: int, pool: Pool, sizes: dict[str, int]) -> tuple[Sweep, Sweep, Sweep]:
    """Sizes sweeps for decodes, prompts and both. A CPU pays for each item of a turn, an accelerator for each turn."""
    on_cpu = cpu.is_target()
    own = Tuning(64, min(max(tokens, 4), 16), 32, 64, 4) if on_cpu else Tuning(256, 128, 128, 256, 16)
    tuning = own._replace(**sizes)
    both = Sweep(4, 64, 4, apart=True) if on_cpu else Sweep(8, 256, 64, apart=True)
    in_place = on_cpu and group <= MOST_IN_PLACE and kv_dtype_of(pool).itemsize > 1
    return Sweep(1, *tuning[:2], in_place=in_place), Sweep(*tuning[2:]), both


def attend(
    queries: Array, pool: Pool, rows: Rows, view: View, scale: float, invariant: bool, rank: int = 0, **sizes: int
) -> tuple[Array, Array]:
    tokens, heads, head_dim = queries.shape
    grouped = queries.reshape(tokens, kv_vectors(pool).shape[1], -1, head_dim)
    shape = grouped.shape[:3]
    state = Softmax(jnp.full(shape, MASKED), jnp.zeros(shape), jnp.zeros((*shape, rank or head_dim)))
    grouped = lax.optimization_barrier(grouped)  # or whatever made the queries is computed again at each turn
    decodes, prompts, both = _sweeps(tokens, grouped.shape[2], pool, sizes)
    if invariant:
        state = _sweep(both, True, state, grouped, pool, rows, view, scale)
    else:
        state = _sweep(decodes, rows.count == 1, state, grouped, pool, rows, view, scale)
        if tokens > 1:
            prompts = prompts._replace(queries=min(prompts.queries, tokens))
            state = _sweep(prompts, rows.count > 1, state, grouped, pool, rows, view, scale)
    total = jnp.maximum(state.total, 1.0)  # 0 for a query that saw nothing, otherwise at least 1
    output = (state.weighted / total[..., None]).astype(queries.dtype)
    return output.reshape(tokens, heads, -1), (state.peak + jnp.log(total)).reshape(tokens, heads)


def _sweep(
    sweep: Sweep,
    chosen: Array | bool,
    state: Softmax,
    queries: Array,
    pool: Pool,
    rows: Rows,
    view: View,
    scale: float,
) -> Softmax:
    """Folds in all the KV of the `chosen` rows. Scores are `[items, kv_heads, queries, group, keys]`."""
    tokens = len(queries)
    _, kv_heads, page_size, _ = kv_vectors(pool).shape
    query = jnp.arange(sweep.queries)
    block_size = -(-sweep.block_size // page_size) * page_size
    tiles, _ = cut_tiles(rows, view, tokens, sweep.queries, chosen)
    first_block = tiles.kv_start // block_size
    blocks = -(-tiles.kv_end // block_size) - first_block
    turns, items_of = (_apart if sweep.apart else _in_order)(blocks, sweep.items)

    def turn(number: Array, state: Softmax) -> Softmax:
        tile, index, real = expand(blocks, items_of(number))
        own = Tiles(*(values[tile, None] for values in tiles))
        token = jnp.where(real[:, None] & (query < own.count), own.token + query, tokens)  # past the end is dropped
        kv_position = (first_block[tile] + index)[:, None] * block_size + jnp.arange(block_size)
        # Unneeded values are zeroed, not just masked, because 0 * NaN is NaN.
        needed = (kv_position >= own.kv_start) & (kv_position < own.kv_end)
        pages = rows.page_table[own.slot, kv_position[:, ::page_size] // page_size]
        heads = pages[:, None, :] * kv_heads + jnp.arange(kv_heads)[:, None]
        value_dim = state.weighted.shape[-1]
        in_place = sweep.in_place and value_dim == queries.shape[-1]
        products = _in_place if in_place else partial(_from_a_copy, value_dim=value_dim)
        scores, weigh = products(queries[token].swapaxes(1, 2), pool, heads, needed)
        scores = sum_parts(scores, 1, view.parts)
        position = (own.position + query)[..., None]
        seen = (kv_position[:, None] >= view.kv_start(position)) & (
            kv_position[:, None] < view.kv_length_before(position + 1)
        )
        leads = (index == 0) | (jnp.arange(sweep.items) == 0) | sweep.apart
        return _merge(state, token, leads, scores * scale, seen[:, None, :, None], weigh)

    return lax.fori_loop(0, turns, turn, state)


def _in_order(blocks: Array, items: int) -> tuple[Array, Callable[[Array], Array]]:
    """Returns how many turns the tiles' `blocks` take, and a function that gives the items of a turn."""
    return -(-blocks.sum() // items), lambda turn: turn * items + jnp.arange(items)


def _apart(blocks: Array, items: int) -> tuple[Array, Callable[[Array], Array]]:
    """Does what `_in_order` does, but cuts the list between tiles into even runs. A turn takes one item of each."""
    edges = jnp.append(0, jnp.cumsum(blocks))
    marks = jnp.arange(items + 1) * -(-edges[-1] // items)
    cuts = jnp.where(edges >= marks[:, None], edges, edges[-1]).min(axis=1)
    return jnp.diff(cuts).max(), lambda turn: jnp.where(cuts[:-1] + turn < cuts[1:], cuts[:-1] + turn, edges[-1])


def _from_a_copy(queries: Array, pool: Pool, heads: Array, needed: Array, value_dim: int) -> tuple[Array, Weigh]:
    """Gathers the items' blocks, and multiplies by matmuls. Returns the scores, and what turns weights into values."""
    dtype = compute_dtype(queries, pool)
    key_dim = kv_vectors(pool).shape[-1] - value_dim
    keys = _fetch(pool, heads, KEYS, dtype, key_dim).reshape(*heads.shape[:2], -1, key_dim)
    values = _fetch(pool, heads, VALUES, dtype, value_dim).reshape(*heads.shape[:2], -1, value_dim)
    values = jnp.where(needed[:, None, :, None], values, 0)
    scores = _matmul("ihld,ihcd->ihlc", queries[..., :key_dim], keys)
    if queries.shape[-1] > key_dim:  # the value is a latent, and so a part of the key too
        scores += _matmul("ihld,ihcd->ihlc", queries[..., key_dim:], values)
    return scores, partial(_matmul, "ihlc,ihcd->ihld", kv=values)


def _in_place(queries: Array, pool: Pool, heads: Array, needed: Array) -> tuple[Array, Weigh]:
    """Does what `_from_a_copy` does for tiles of one query, by sums that `cpu.FUSED_SUMS` fuses with their gathers.

    The terms are `[items, kv_heads, pages, group, page_size, head_dim]`. XLA fuses a gather only if each of its values
    is used once, so a page is named once for each query of the group.
    """
    (items, kv_heads, pages), group = heads.shape, queries.shape[3]
    heads = jnp.repeat(heads[..., None], group, axis=-1)
    queries, needed = lax.optimization_barrier((queries.astype(jnp.float32), needed))
    fetch = partial(_fetch, pool, heads, dtype=jnp.float32, size=queries.shape[-1])

    def weigh(weights: Array) -> Array:
        weights = lax.optimization_barrier(weights.reshape(items, kv_heads, group, pages, -1).swapaxes(2, 3))
        values = jnp.where(needed.reshape(items, 1, pages, 1, -1, 1), fetch(VALUES), 0)
        by_page = lax.optimization_barrier((weights[..., None] * values).sum(axis=-2))
        return by_page.sum(axis=2, keepdims=True)

    scores = lax.optimization_barrier((queries[..., None, :] * fetch(KEYS)).sum(axis=-1))
    return scores.swapaxes(2, 3).reshape(items, kv_heads, 1, group, -1), weigh


def _fetch(pool: Pool, heads: Array, half: int, dtype: DTypeLike, size: int) -> Array:
    """Gathers the keys or the values of pages, as `[*heads.shape, page_size, size]`.

    `heads` are indices into the pool's first two axes, taken as one. A slice after the gather would be one more copy.
    """
    _, _, page_size, width = kv_vectors(pool).shape
    starts = lax.optimization_barrier(jnp.stack([heads, jnp.full_like(heads, half * (width - size))], axis=-1))
    axes = lax.GatherDimensionNumbers((heads.ndim, heads.ndim + 1), collapsed_slice_dims=(0,), start_index_map=(0, 2))
    by_head = kv_vectors(pool).reshape(-1, page_size, width)
    vectors = lax.gather(by_head, starts, axes, (1, page_size, size), mode="clip").view(kv_dtype_of(pool))
    if isinstance(pool, Scaled):
        words = pool.scales.reshape(-1, page_size)[heads]
        vectors *= (key_scale if half == KEYS else value_scale)(words)[..., None]
    return vectors.astype(dtype)


def _matmul(subscripts: str, left: Array, kv: Array) -> Array:
    """Queries and group go through as one axis, or XLA's CPU backend would transpose the block."""
    q_rows = left.reshape(*left.shape[:2], -1, left.shape[-1]).astype(kv.dtype)
    return jnp.einsum(subscripts, q_rows, kv, preferred_element_type=jnp.float32).reshape(*left.shape[:-1], -1)


def _merge(state: Softmax, token: Array, leads: Array, scores: Array, seen: Array, weigh: Weigh) -> Softmax:
    """Folds items into their `[items, queries]` tokens. Of the items of one tile, the one that `leads` rescales it."""
    scores = jnp.where(seen, scores, MASKED)
    peak = state.peak.at[token].max(scores.max(axis=-1).swapaxes(1, 2), mode="drop")
    decay = jnp.where(leads[:, None, None, None], jnp.exp(state.peak[token] - peak[token]), 1)
    weights = jnp.where(seen, jnp.exp(scores - peak[token].swapaxes(1, 2)[..., None]), 0)

    def fold(old: Array, decay: Array, new: Array) -> Array:
        return old.at[token].multiply(decay, mode="drop").at[token].add(new.swapaxes(1, 2), mode="drop")

    values = weigh(weights)
    return Softmax(peak, fold(state.total, decay, weights.sum(axis=-1)), fold(state.weighted, decay[..., None], values))
