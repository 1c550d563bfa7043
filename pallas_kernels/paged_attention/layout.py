"""Where a ragged batch's queries and keys lie. Every backend reads the batch through this file.

    queries  [ row 0: one decode | row 1: a prompt chunk | row 2: one decode | padding ]
    pool     [pages, kv_heads, page_size, 2 * head_dim], K beside V, so one copy moves both

KV position `i` of a row is `pool[page_table[slot, i // page_size], :, i % page_size]`. It holds the key and value of
the token at position `offset + i * stride`, so with the defaults the two are equal. `pool.py` has the 8-bit forms.

A pool of narrow heads can hold wider ones, so that layers with both can share it. A wide head lies there in parts, each
of which is a KV head to the op, with queries and an output of its own. Only their scores are summed:

    one KV head of 512     | K 0-255 | K 256-511 | V 0-255 | V 256-511 |
    its parts in the pool  | K 0-255 | V 0-255 |   and   | K 256-511 | V 256-511 |
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import cpu
from pallas_kernels.paged_attention.pool import Pool, encode, kv_dtype_of, kv_vectors
from pallas_kernels.ragged import Rows, expand, running_sums

MASKED = -1e30
"""The score of a hidden key, and the log-sum-exp of a query that sees none. Finite, since inf - inf is NaN."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class View:
    """Which tokens' keys the KV positions hold, and which of them a query sees."""

    offset: Array | int = 0  # below `stride`; may be traced, such as a device's index
    stride: int = field(default=1, metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})  # counts the query's own position
    parts: int = field(default=1, metadata={"static": True})  # so many consecutive KV heads are one wider head

    def kv_length_before(self, position: Array) -> Array:
        """Returns how many KV positions hold a token before this position."""
        return jnp.maximum(position - self.offset + self.stride - 1, 0) // self.stride

    def kv_start(self, position: Array) -> Array:
        """Returns the first KV position that a query at this position sees."""
        if self.window is None:
            return jnp.zeros_like(position)
        return self.kv_length_before(position - self.window + 1)


def split_heads(x: Array, kv_heads: int, parts: int) -> Array:
    """Takes queries, keys or values `[tokens, heads, head_dim]` to `[tokens, heads * parts, head_dim / parts]`."""
    tokens, heads, head_dim = x.shape
    return x.reshape(tokens, kv_heads, -1, parts, head_dim // parts).swapaxes(2, 3).reshape(tokens, heads * parts, -1)


def join_heads(x: Array, kv_heads: int, parts: int) -> Array:
    """Undoes `split_heads`."""
    tokens, heads, head_dim = x.shape
    return x.reshape(tokens, kv_heads, parts, -1, head_dim).swapaxes(2, 3).reshape(tokens, heads // parts, -1)


def sum_parts(scores: Array, axis: int, parts: int) -> Array:
    """Gives each part of a head the whole head's scores. `axis` is that of the KV heads."""
    if parts == 1:
        return scores
    by_part = scores.reshape(*scores.shape[:axis], -1, parts, *scores.shape[axis + 1 :])
    return jnp.broadcast_to(by_part.sum(axis=axis + 1, keepdims=True), by_part.shape).reshape(scores.shape)


class Tiles(NamedTuple):
    """Runs of queries from one row each. Each field is `[tiles]`. Unused tiles come last, and are all zero."""

    slot: Array
    token: Array  # index of the first query in the batch
    count: Array  # type: ignore[assignment]
    position: Array  # of the first query
    kv_start: Array  # the tile's queries see the KV positions [kv_start, kv_end); the rest may hold NaN
    kv_end: Array


def most_tiles(rows: int, tokens: int, size: int, align: int = 1) -> int:
    """Returns how many tiles `cut_tiles` can make of so many rows."""
    return min(tokens, rows + (tokens + rows * max(align - 2, 0)) // size)


def cut_tiles(
    rows: Rows, view: View, tokens: int, size: int, chosen: Array | bool = True, align: int = 1
) -> tuple[Tiles, Array]:
    """Cuts the `chosen` rows of a batch of `tokens` into tiles of at most `size` queries.

    Each tile starts at a multiple of `align` in the batch. So a row's first tile may begin with tokens of other rows,
    which it counts as its own earlier positions, and whose results are to be ignored.

    Also returns each token's location, `tile * size + index in the tile`, or -1 for a token in no tile.
    """
    lead = jnp.where(rows.count > 0, rows.first % align, 0) if align > 1 else jnp.zeros_like(rows.count)
    per_row = jnp.where(chosen, -(-(lead + rows.count) // size), 0)
    row, index, used = expand(per_row, jnp.arange(most_tiles(len(rows.count), tokens, size, align)))
    skipped = index * size - lead[row]
    count = jnp.minimum(rows.count[row] - skipped, size)
    position = rows.position[row] + skipped
    token = rows.first[row] + skipped
    kv_start = view.kv_start(jnp.maximum(position, rows.position[row]))
    fields = rows.slot[row], token, count, position, kv_start, view.kv_length_before(position + count)

    row, index, real = expand(rows.count, jnp.arange(tokens))
    location = jnp.where(real & (per_row[row] > 0), ((running_sums(per_row) - per_row) * size + lead)[row] + index, -1)
    return Tiles(*(jnp.where(used, values, 0) for values in fields)), location


def write_kv(pool: Pool, keys: Array, values: Array, rows: Rows, view: View) -> Pool:
    """Stores `[tokens, kv_heads, head_dim]` keys and values, but for padding and tokens that the view leaves out."""
    pages, kv_heads, page_size, _ = kv_vectors(pool).shape
    row, index, real = expand(rows.count, jnp.arange(len(keys)))
    kv_position, remainder = jnp.divmod(rows.position[row] + index - view.offset, view.stride)
    page = rows.page_table[rows.slot[row], kv_position // page_size]
    # Scattering whole vectors of a flat view leaves the pool's layout alone; a scatter over two axes transposes it.
    indices = (page[:, None] * kv_heads + jnp.arange(kv_heads)) * page_size + (kv_position % page_size)[:, None]
    # An index past the end is dropped, where -1 would wrap round and overwrite the last. Each index is different,
    # since a GPU needs atomic writes unless it is promised that.
    past_the_end = pages * kv_heads * page_size + jnp.arange(indices.size).reshape(indices.shape)
    indices = jnp.where((real & (remainder == 0))[:, None], indices, past_the_end).ravel()

    def store(old: Array, new: Array) -> Array:
        vector = new.shape[2:]
        flat = old.reshape(-1, *vector).at[indices].set(new.reshape(-1, *vector), mode="drop", unique_indices=True)
        return flat.reshape(old.shape)

    def store_on_a_cpu(old: Array, new: Array) -> Array:
        """On a CPU, a pool with an axis of 1 would come back from the flat view in another layout, and be copied."""
        vector = new.shape[2:]
        page, rest = jnp.divmod(indices, kv_heads * page_size)
        within = jnp.unravel_index(rest, old.shape[1 : old.ndim - len(vector)])
        return old.at[page, *within].set(new.reshape(-1, *vector), mode="drop", unique_indices=True)

    encoded = encode(keys, values, kv_dtype_of(pool))
    return jax.tree.map(store_on_a_cpu if cpu.is_target() else store, pool, encoded)
