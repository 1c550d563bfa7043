"""Where a ragged batch's queries and keys lie. Every backend reads the batch through this file.

    queries  [ row 0: one decode | row 1: a prompt chunk | row 2: one decode | padding ]
    pool     [pages, kv_heads, page_size, 2 * head_dim], K beside V, so one copy moves both
    cell i   of a row is pool[page_table[slot, i // page_size], :, i % page_size]

Cell `i` holds the key of position `offset + i * stride`. With the defaults, cells are positions. `pool.py` has the
8-bit forms of a cell.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import cpu
from pallas_kernels.paged_attention.pool import Pool, encode, kv_dtype_of, lines_of

MASKED = -1e30
"""The score of a hidden key, and the log-sum-exp of a query that sees none. Finite, since inf - inf is NaN."""


class Rows(NamedTuple):
    """The rows of a batch. Their tokens are packed in row order, and a row may have none."""

    count: Array  # type: ignore[assignment]  # [rows] new tokens
    position: Array  # [rows] position of the first new token
    slot: Array  # [rows] which line of the page table
    page_table: Array  # [slots, pages]; entries that a row does not need may name any page of the pool

    @property
    def first(self) -> Array:
        """`[rows]`: where each row's tokens begin in the batch."""
        return jnp.cumsum(self.count) - self.count


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class View:
    """Which positions the cells hold, and which of them a query sees."""

    offset: Array | int = 0  # below `stride`; may be traced, such as a device's index
    stride: int = field(default=1, metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})  # counts the query's own position

    def cells_before(self, position: Array) -> Array:
        """How many cells hold a position below this one."""
        return jnp.maximum(position - self.offset + self.stride - 1, 0) // self.stride

    def first_cell(self, position: Array) -> Array:
        """The first cell that a query at this position sees."""
        if self.window is None:
            return jnp.zeros_like(position)
        return self.cells_before(position - self.window + 1)


class Tiles(NamedTuple):
    """Runs of queries from one row each, `[tiles]` a field. Unused tiles come last, and are all zero."""

    slot: Array
    token: Array  # index of the first query in the batch
    count: Array  # type: ignore[assignment]
    position: Array  # of the first query
    first_cell: Array  # the tile's queries see cells in [first_cell, end_cell); the rest may hold NaN
    end_cell: Array


def expand(counts: Array, items: Array) -> tuple[Array, Array, Array]:
    """Locate `items` in groups of sizes `counts` laid end to end: (group, index within it, whether it exists)."""
    # This is a `cumsum`. A GPU's compiler would merge the real ones of a step into a kernel that spills registers.
    ends = jnp.tril(jnp.broadcast_to(counts, counts.shape * 2)).sum(axis=1, dtype=counts.dtype)
    group = jnp.minimum(jnp.searchsorted(ends, items, side="right", method="compare_all"), len(counts) - 1)
    return group, items - (ends - counts)[group], items < ends[-1]


def most_tiles(rows: int, tokens: int, size: int, align: int = 1) -> int:
    """How many tiles `cut_tiles` can make of so many rows."""
    return min(tokens, rows + (tokens + rows * max(align - 2, 0)) // size)


def cut_tiles(
    rows: Rows, view: View, tokens: int, size: int, chosen: Array | bool = True, align: int = 1
) -> tuple[Tiles, Array]:
    """Cut the `chosen` rows of a batch of `tokens` into tiles of at most `size` queries.

    Each tile starts at a multiple of `align` in the batch. So a row's first tile may begin with tokens of other rows,
    which it counts as its own earlier positions, and whose results are to be ignored.

    Also returns each token's place, `tile * size + index in the tile`, or -1 for a token in no tile.
    """
    lead = jnp.where(rows.count > 0, rows.first % align, 0) if align > 1 else jnp.zeros_like(rows.count)
    per_row = jnp.where(chosen, -(-(lead + rows.count) // size), 0)
    row, index, used = expand(per_row, jnp.arange(most_tiles(len(rows.count), tokens, size, align)))
    skipped = index * size - lead[row]
    count = jnp.minimum(rows.count[row] - skipped, size)
    position = rows.position[row] + skipped
    token = rows.first[row] + skipped
    first_cell = view.first_cell(jnp.maximum(position, rows.position[row]))
    fields = rows.slot[row], token, count, position, first_cell, view.cells_before(position + count)

    row, index, real = expand(rows.count, jnp.arange(tokens))
    place = jnp.where(real & (per_row[row] > 0), ((jnp.cumsum(per_row) - per_row) * size + lead)[row] + index, -1)
    return Tiles(*(jnp.where(used, values, 0) for values in fields)), place


def write_cells(pool: Pool, keys: Array, values: Array, rows: Rows, view: View) -> Pool:
    """Store `[tokens, kv_heads, head_dim]` keys and values, but for padding and positions that no cell holds."""
    pages, kv_heads, page_size, _ = lines_of(pool).shape
    row, index, real = expand(rows.count, jnp.arange(len(keys)))
    cell, remainder = jnp.divmod(rows.position[row] + index - view.offset, view.stride)
    page = rows.page_table[rows.slot[row], cell // page_size]
    # Scattering whole lines of a flat view leaves the pool's layout alone; a scatter over two axes transposes it.
    lines = (page[:, None] * kv_heads + jnp.arange(kv_heads)) * page_size + (cell % page_size)[:, None]
    # A line past the end is dropped, where -1 would wrap round and overwrite the last. Each is a different line,
    # since a GPU needs atomic writes unless it is promised that.
    past_the_end = pages * kv_heads * page_size + jnp.arange(lines.size).reshape(lines.shape)
    lines = jnp.where((real & (remainder == 0))[:, None], lines, past_the_end).ravel()

    def store(old: Array, new: Array) -> Array:
        line = new.shape[2:]
        flat = old.reshape(-1, *line).at[lines].set(new.reshape(-1, *line), mode="drop", unique_indices=True)
        return flat.reshape(old.shape)

    def store_on_a_cpu(old: Array, new: Array) -> Array:
        """There, a pool with an axis of 1 would come back from the flat view in another layout, and be copied."""
        line = new.shape[2:]
        page, rest = jnp.divmod(lines, kv_heads * page_size)
        within = jnp.unravel_index(rest, old.shape[1 : old.ndim - len(line)])
        return old.at[page, *within].set(new.reshape(-1, *line), mode="drop", unique_indices=True)

    cells = encode(keys, values, kv_dtype_of(pool))
    written: Pool = jax.tree.map(store_on_a_cpu if cpu.is_target() else store, pool, cells)
    return written
