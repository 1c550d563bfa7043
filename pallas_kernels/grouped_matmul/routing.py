"""Sorts tokens' choices of groups into the order that the grouped matmul takes.

The sort counts comparisons, which XLA fuses into a few reductions. On a GPU, a long `argsort` is many launches.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import round_up
from pallas_kernels.ragged import running_sums

BLOCK = 1024  # choices that are all compared with one another


class Sorted(NamedTuple):
    """The choices in order of group, a row each."""

    token: Array  # [rows] whose choice each row is; a row that only fills a gap has any number
    row: Array  # [tokens, choices] where each choice went
    offsets: Array  # [groups + 1] each group's first row, and the end of the last


def sort_choices(chosen: Array, groups: int, alignment: int) -> Sorted:
    """Sorts int32 `[tokens, choices]` stably, so that each group starts at a multiple of `alignment`.

    That is a power of two. The value `groups` stands for no group. Such choices come after the last group.
    """
    if len(chosen) == 1:
        return _sort_one_token(chosen[0], groups, alignment)
    size = min(chosen.size, BLOCK)
    blocks = jnp.pad(chosen.ravel(), (0, -chosen.size % size), constant_values=groups).reshape(-1, size)
    counts = (blocks[:, None, :] == jnp.arange(groups + 1)[:, None]).sum(axis=2)  # [blocks, groups + 1]
    offsets = running_sums((counts[:, :groups].sum(axis=0) + alignment - 1) & -alignment, from_zero=True)

    # A choice follows the lower groups, then its group's choices in earlier blocks, then those earlier in its own.
    block_starts = offsets + running_sums(counts.T, from_zero=True)[:, :-1].T
    index = jnp.arange(size)
    in_block = ((blocks[:, :, None] == blocks[:, None, :]) & (index < index[:, None])).sum(axis=2)
    row = (jnp.take_along_axis(block_starts, blocks, axis=1, mode="clip") + in_block).ravel()[: chosen.size]

    rows = round_up(chosen.size + min(chosen.size, groups) * (alignment - 1), alignment)
    tokens = jnp.arange(chosen.size) // chosen.shape[1]
    token = lax.empty((rows,), jnp.int32).at[row].set(tokens, unique_indices=True, mode="promise_in_bounds")
    return Sorted(token, row.reshape(chosen.shape), offsets)


def _sort_one_token(chosen: Array, groups: int, alignment: int) -> Sorted:
    """Each choice gets `alignment` rows and all rows are alike, which leaves a GPU few kernels to launch."""

    def rows_before(group: Array) -> Array:
        return reduce(jnp.add, (jnp.where(choice < group, alignment, 0) for choice in chosen))

    token = jnp.zeros(len(chosen) * alignment, jnp.int32)
    return Sorted(token, rows_before(chosen)[None], rows_before(jnp.arange(groups + 1)))
