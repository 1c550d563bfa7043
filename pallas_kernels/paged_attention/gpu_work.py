"""Shares a batch out among the GPU kernel's thread blocks. Plain XLA, fixed shapes.

A piece is a tile of queries and a run of its blocks. Pieces go longest tile first, since the chip starts them in
order, and a tile that holds several fair shares of all the blocks is cut into that many:

    tile     a long decode                     a chunk     decodes
    blocks   0 . . . . . . . . . . . . . 29    0 . . . 7   0 . 3   0 1
    piece    |    0    |    1    |    2    |   |   3   |   | 4 |   |5|   and unused ones, which have no blocks

The cut depends on the rows alone, so the layers of one program can share it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.paged_attention.layout import Tiles, expand

FEW_LINES = 8  # the unit of swizzled shared memory, which a copy cannot split


class Pieces(NamedTuple):
    """`[pieces]` a field. All but the last two describe the piece's tile."""

    slot: Array
    line: Array  # of the first query in what `as_lines` makes, in units of FEW_LINES
    count: Array  # type: ignore[assignment]
    position: Array
    first_cell: Array
    end_cell: Array
    first_block: Array
    end_block: Array


class Places(NamedTuple):
    """Where each token's results are, `[tokens]` a field."""

    piece: Array  # the first
    pieces: Array  # how many; none for a token that was left out
    line: Array  # its first, in each piece


class Split(NamedTuple):
    """How far tiles are cut."""

    shares: int  # pieces that fill the chip
    least_blocks: int  # a piece
    tokens: int  # the most that all the cut tiles may hold together


class Results(NamedTuple):
    """What a launch leaves. The lines of no query are unwritten, and may hold NaN."""

    output: Array  # [pieces, kv_heads, lines of a tile, head_dim]
    log_sum_exp: Array  # [pieces, kv_heads, lines of a tile]


def as_lines(queries: Array, height: int, spare: int) -> Array:
    """`[tokens, kv_heads, group, head_dim]` as `[kv_heads, lines, head_dim]`, with `height` lines a token.

    No token moves, so XLA writes this form directly. A copy may run `spare` lines past the last token.
    """
    tokens, kv_heads, group, head_dim = queries.shape
    more = -tokens % alignment(height) + spare // height
    lines = jnp.pad(queries, ((0, more), (0, 0), (0, height - group), (0, 0)))
    return lines.swapaxes(0, 1).reshape(kv_heads, -1, head_dim)


def alignment(height: int) -> int:
    """A copy of queries can start only at a multiple of so many tokens."""
    return max(FEW_LINES // height, 1)


def cut_pieces(
    tiles: Tiles, place: Array, height: int, size: int, cells: int, split: Split | None
) -> tuple[Pieces, Places]:
    """Cut what `cut_tiles` made, tiles of `size` queries, into pieces of whole blocks of `cells`."""
    first = tiles.first_cell // cells
    blocks = jnp.where(tiles.first_cell < tiles.end_cell, -(-tiles.end_cell // cells) - first, 0)
    order = jnp.argsort(-blocks)
    tiles, first, blocks = Tiles(*(values[order] for values in tiles)), first[order], blocks[order]
    # Without this, XLA would fuse the whole chain of look-ups into one kernel, which spills registers.
    tiles, first, blocks = lax.optimization_barrier((tiles, first, blocks))

    parts, capacity = jnp.minimum(blocks, 1), len(order)
    if split:
        # Rounding down keeps the cut tiles' pieces to `shares` in all, so that they all run at once.
        wanted = jnp.minimum(blocks * split.shares // jnp.maximum(blocks.sum(), 1), blocks // split.least_blocks)
        own_tokens = (place // size == order[:, None]).sum(axis=1)
        able = (wanted > 1) & (own_tokens <= split.tokens)
        parts = jnp.where(able & (jnp.cumsum(own_tokens * able) <= split.tokens), wanted, parts)
        capacity += split.shares - 1

    tile, part, used = expand(parts, jnp.arange(capacity))
    begin, end = (first[tile] + blocks[tile] * edge // jnp.maximum(parts[tile], 1) for edge in (part, part + 1))
    own = Tiles(*(values[tile] for values in tiles))
    line = own.token * height // FEW_LINES
    pieces = Pieces(own.slot, line, own.count, own.position, own.first_cell, own.end_cell, begin, end * used)

    tile, index = jnp.divmod(jnp.maximum(place, 0), size)
    tile = jnp.argsort(order)[tile]
    return pieces, Places((jnp.cumsum(parts) - parts)[tile], jnp.where(place >= 0, parts[tile], 0), index * height)
