"""Shares a batch out among the GPU kernel's thread blocks, and puts their results together. Plain XLA, fixed shapes.

A piece is a tile of queries and a run of its blocks. Pieces go longest tile first, since the chip starts them in
order, and a tile that holds several fair shares of all the blocks is cut into that many:

    tile     a long decode                     a chunk     decodes
    blocks   0 . . . . . . . . . . . . . 29    0 . . . 7   0 . 3   0 1
    piece    |    0    |    1    |    2    |   |   3   |   | 4 |   |5|   and unused ones, which have no blocks

The cut depends on the rows alone, so the layers of one program can share it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.paged_attention.layout import MASKED, Rows, Tiles, expand

FEW_LINES = 8  # the unit of swizzled shared memory, which a copy cannot split


class Pieces(NamedTuple):
    """`[pieces]` a field. All but the last two describe the piece's tile."""

    slot: Array
    line: Array  # of the first query in `Lines.queries`, in units of FEW_LINES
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
    index: Array  # type: ignore[assignment]  # in its tile


class Lines(NamedTuple):
    """Queries as the kernel reads them: the heads that share a KV head lie under one another."""

    queries: Array  # [kv_heads, lines, head_dim]
    start: Array  # [tokens] each token's first line


class Split(NamedTuple):
    """How far tiles are cut."""

    shares: int  # pieces that fill the chip
    least_blocks: int  # a piece
    tokens: int  # the most that all the cut tiles may hold together


class Attended(NamedTuple):
    output: Array  # [..., heads, head_dim]
    log_sum_exp: Array  # [..., heads]


def lay_out(queries: Array, rows: Rows, height: int, spare: int) -> Lines:
    """Give each token of `[tokens, kv_heads, group, head_dim]` `height` lines, and start each row where a copy can.

    A copy may run `spare` lines past the last row.
    """
    tokens, kv_heads, group, head_dim = queries.shape
    unit = max(FEW_LINES // height, 1)
    spaced = -(-rows.count // unit) * unit
    capacity = -(-tokens // unit) * unit + len(spaced) * unit + spare // height
    row, index, _ = expand(spaced, jnp.arange(capacity))
    source = jnp.minimum(rows.first[row] + index, tokens - 1)
    lines = jnp.pad(queries[source], ((0, 0), (0, 0), (0, height - group), (0, 0)))
    row, index, _ = expand(rows.count, jnp.arange(tokens))
    start = ((jnp.cumsum(spaced) - spaced)[row] + index) * height
    return Lines(lines.swapaxes(0, 1).reshape(kv_heads, -1, head_dim), start)


def cut_pieces(
    tiles: Tiles, place: Array, lines: Lines, size: int, cells: int, split: Split | None
) -> tuple[Pieces, Places]:
    """Cut what `cut_tiles` made, tiles of `size` queries, into pieces of whole blocks of `cells`."""
    first = tiles.first_cell // cells
    blocks = jnp.where(tiles.first_cell < tiles.end_cell, -(-tiles.end_cell // cells) - first, 0)
    order = jnp.argsort(-blocks)
    tiles, first, blocks = Tiles(*(values[order] for values in tiles)), first[order], blocks[order]

    parts, capacity = jnp.minimum(blocks, 1), len(order)
    if split:
        # Rounding down keeps the cut tiles' pieces to `shares` in all, so that they all run at once.
        wanted = jnp.minimum(blocks * split.shares // jnp.maximum(blocks.sum(), 1), blocks // split.least_blocks)
        able = (wanted > 1) & (tiles.count <= split.tokens)
        parts = jnp.where(able & (jnp.cumsum(tiles.count * able) <= split.tokens), wanted, parts)
        capacity += split.shares - 1

    tile, part, used = expand(parts, jnp.arange(capacity))
    begin, end = (first[tile] + blocks[tile] * edge // jnp.maximum(parts[tile], 1) for edge in (part, part + 1))
    own = Tiles(*(values[tile] for values in tiles))
    line = lines.start[own.token] // FEW_LINES
    pieces = Pieces(own.slot, line, own.count, own.position, own.first_cell, own.end_cell, begin, end * used)

    tile, index = jnp.divmod(jnp.maximum(place, 0), size)
    tile = jnp.argsort(order)[tile]
    return pieces, Places((jnp.cumsum(parts) - parts)[tile], jnp.where(place >= 0, parts[tile], 0), index)


def collect(results: Attended, places: Places, group: int, split: Split | None) -> Attended:
    """Each token's results, from the kernel's `[pieces, kv_heads, tokens of a tile, height, ...]`."""
    tokens = len(places.piece)
    if split and tokens <= split.tokens:
        return _merge(results, places, group, split.shares)
    whole = _read(results, places.piece, places.index, places.pieces > 0, group)
    if not split:
        return whole
    # Only a few tokens can have several pieces, so the merge costs the same in a batch of any size.
    cut = places.pieces > 1
    few, _, _ = expand(cut.astype(jnp.int32), jnp.arange(split.tokens))
    merged = _merge(results, Places(*(values[few] for values in places)), group, split.shares)
    rank = jnp.maximum(jnp.cumsum(cut) - 1, 0)
    return choose(cut, Attended(*(values[rank] for values in merged)), whole)


def choose(first: Array, one: Attended, other: Attended) -> Attended:
    """`one` for the tokens where `first` holds."""
    return Attended(
        jnp.where(first[..., None, None], one.output, other.output),
        jnp.where(first[..., None], one.log_sum_exp, other.log_sum_exp),
    )


def _read(results: Attended, piece: Array, index: Array, exists: Array, group: int) -> Attended:
    """What the kernel never wrote may hold NaN, so it is replaced, not weighted by 0."""
    _, kv_heads, size, height, head_dim = results.output.shape
    head = jnp.arange(kv_heads * group)
    line = ((piece[..., None] * kv_heads + head // group) * size + index[..., None]) * height + head % group
    line = jnp.where(exists[..., None], line, 0)
    found = Attended(results.output.reshape(-1, head_dim)[line], results.log_sum_exp.ravel()[line])
    return choose(exists, found, Attended(jnp.zeros_like(found.output), jnp.full_like(found.log_sum_exp, MASKED)))


def _merge(results: Attended, places: Places, group: int, most: int) -> Attended:
    """Weigh each token's pieces, of which it has at most `most`, by their log-sum-exp."""
    part = jnp.arange(most)[:, None]
    outputs, sums = _read(results, places.piece + part, places.index, part < places.pieces, group)
    peak = sums.max(axis=0)
    weights = jnp.exp(sums - peak)
    total = weights.sum(axis=0)
    output = (outputs * (weights / total)[..., None]).sum(axis=0)
    return Attended(output.astype(outputs.dtype), peak + jnp.log(total))
