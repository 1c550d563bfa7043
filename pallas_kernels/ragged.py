"""The ragged batch that every op takes: rows of different lengths, packed end to end."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Rows(NamedTuple):
    """The rows of a batch. Their tokens are packed in row order, and a row may have none."""

    count: Array  # type: ignore[assignment]  # [rows] new tokens
    position: Array  # [rows] position of the first new token
    slot: Array  # [rows] which row of the page table
    page_table: Array  # [slots, pages]; entries that a row does not need may name any page of the pool

    @property
    def first(self) -> Array:
        """The index in the batch at which each row's tokens begin, `[rows]`."""
        return running_sums(self.count) - self.count


def running_sums(counts: Array, *, from_zero: bool = False) -> Array:
    """Returns the `cumsum` of the last axis, which with `from_zero` has a 0 before it.

    On a GPU a real one is several launches, and the compiler would merge a step's into a kernel that spills registers.
    """
    *leading, size = counts.shape
    copies = jnp.broadcast_to(counts[..., None, :] if leading else counts, (*leading, size + from_zero, size))
    return jnp.tril(copies, -from_zero).sum(axis=-1, dtype=counts.dtype)


def expand(counts: Array, items: Array) -> tuple[Array, Array, Array]:
    """Locates `items` in groups of sizes `counts` laid end to end, as (group, index within it, whether it exists)."""
    ends = running_sums(counts)
    group = jnp.minimum(jnp.searchsorted(ends, items, side="right", method="compare_all"), len(counts) - 1)
    return group, items - (ends - counts)[group], items < ends[-1]
