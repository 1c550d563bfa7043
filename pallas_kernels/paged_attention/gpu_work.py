"""Shares a batch out among the GPU kernel's thread blocks, in plain XLA with fixed shapes.

A work item is a tile of queries and a run of its blocks. Items go longest tile first, since the chip starts them in
order, and a tile that holds several fair shares of all the blocks is cut into that many:

    tile     a long decode                     a chunk     decodes
    blocks   0 . . . . . . . . . . . . . 29    0 . . . 7   0 . 3   0 1
    item     |    0    |    1    |    2    |   |   3   |   | 4 |   |5|   and unused ones, which have no blocks

The cut depends on the rows alone, so the layers of one program can share it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.paged_attention.layout import Tiles
from pallas_kernels.ragged import expand, running_sums

FEW_Q_ROWS = 8  # the unit of swizzled shared memory, which a copy cannot split


class WorkItems(NamedTuple):
    """Each field is `[items]`. All but the last two describe the item's tile."""

    slot: Array
    q_row: Array  # of the first query in what `as_q_rows` makes, in units of FEW_Q_ROWS
    count: Array  # type: ignore[assignment]
    position: Array
    kv_start: Array
    kv_end: Array
    first_block: Array
    end_block: Array


class Locations(NamedTuple):
    """Where each token's results are. Each field is `[tokens]`."""

    item: Array  # its first work item
    items: Array  # how many; none for a token that was left out
    q_row: Array  # its first query row, in each of them


class Split(NamedTuple):
    """How far tiles are cut."""

    shares: int  # work items that fill the chip
    least_blocks: int  # in a work item
    tokens: int  # the most that all the cut tiles may hold together


class Results(NamedTuple):
    """What a launch leaves. Rows that belong to no query are unwritten, and may hold NaN."""

    output: Array  # [items, kv_heads, query rows of a tile, head_dim]
    log_sum_exp: Array  # [items, kv_heads, query rows of a tile]


def as_q_rows(queries: Array, height: int, spare: int) -> Array:
    """Lays `[tokens, kv_heads, group, head_dim]` out as `[kv_heads, q_rows, head_dim]`, with `height` rows a token.

    No token moves, so XLA writes this form directly. A copy may run `spare` query rows past the last token.
    """
    tokens, kv_heads, group, head_dim = queries.shape
    more = -tokens % alignment(height) + spare // height
    q_rows = jnp.pad(queries, ((0, more), (0, 0), (0, height - group), (0, 0)))
    return q_rows.swapaxes(0, 1).reshape(kv_heads, -1, head_dim)


def alignment(height: int) -> int:
    """Returns the number of tokens at whose multiples a copy of queries can start."""
    return max(FEW_Q_ROWS // height, 1)


def cut_work_items(
    tiles: Tiles, location: Array, height: int, size: int, block_size: int, split: Split | None
) -> tuple[WorkItems, Locations]:
    """Cuts tiles of `size` queries, from `cut_tiles`, into work items of whole blocks of `block_size` keys."""
    first = tiles.kv_start // block_size
    blocks = jnp.where(tiles.kv_start < tiles.kv_end, -(-tiles.kv_end // block_size) - first, 0)
    order = jnp.argsort(-blocks)
    tiles, first, blocks = Tiles(*(values[order] for values in tiles)), first[order], blocks[order]
    # Without this, XLA would fuse the whole chain of look-ups into one kernel, which spills registers.
    tiles, first, blocks = lax.optimization_barrier((tiles, first, blocks))

    parts, capacity = jnp.minimum(blocks, 1), len(order)
    if split:
        # Rounding down keeps the cut tiles' work items to `shares` in all, so that they all run at once.
        wanted = jnp.minimum(blocks * split.shares // jnp.maximum(blocks.sum(), 1), blocks // split.least_blocks)
        own_tokens = (location // size == order[:, None]).sum(axis=1)
        able = (wanted > 1) & (own_tokens <= split.tokens)
        parts = jnp.where(able & (running_sums(own_tokens * able) <= split.tokens), wanted, parts)
        capacity += split.shares - 1

    tile, part, used = expand(parts, jnp.arange(capacity))
    begin, end = (first[tile] + blocks[tile] * edge // jnp.maximum(parts[tile], 1) for edge in (part, part + 1))
    own = Tiles(*(values[tile] for values in tiles))
    q_row = own.token * height // FEW_Q_ROWS
    items = WorkItems(own.slot, q_row, own.count, own.position, own.kv_start, own.kv_end, begin, end * used)

    tile, index = jnp.divmod(jnp.maximum(location, 0), size)
    tile = jnp.argsort(order)[tile]
    return items, Locations(
        (running_sums(parts) - parts)[tile], jnp.where(location >= 0, parts[tile], 0), index * height
    )
