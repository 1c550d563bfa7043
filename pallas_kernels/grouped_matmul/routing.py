"""Picks each token's groups and sorts those choices by group.

Both count comparisons, which XLA fuses into a few reductions. `lax.top_k` and `argsort` are slow sorts on a GPU.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

BLOCK = 1024  # choices that are all compared with one another


class Sorted(NamedTuple):
    """The choices in order of group, a line each. Choices of no group come last."""

    token: Array  # [lines] whose choice each line is
    line: Array  # [tokens, choices] where each choice went
    offsets: Array  # [groups + 1] each group's first line, and the end of the last


def top_k(scores: Array, count: int) -> tuple[Array, Array]:
    """As `lax.top_k` on `[tokens, groups]`. A token with a NaN score gets a NaN among its values, and valid groups."""
    group = jnp.arange(scores.shape[1])
    own, other = scores[:, :, None], scores[:, None, :]
    rank = ((other > own) | ((other == own) & (group < group[:, None]))).sum(axis=2)
    picked = rank[:, None, :] == jnp.arange(count)[:, None]
    return jnp.where(picked, scores[:, None, :], 0).sum(axis=2), jnp.where(picked, group, 0).max(axis=2)


def sort_choices(chosen: Array, groups: int) -> Sorted:
    """A stable counting sort of int32 `[tokens, choices]`, in which the value `groups` stands for no group."""
    size = min(chosen.size, BLOCK)
    blocks = jnp.pad(chosen.ravel(), (0, -chosen.size % size), constant_values=groups).reshape(-1, size)
    below = (blocks[:, None, :] < jnp.arange(groups + 2)[:, None]).sum(axis=2)  # [blocks, groups + 2]

    # A choice follows the lower groups of every block, and its own group in earlier blocks and earlier in its block.
    own, other, index = blocks[:, :, None], blocks[:, None, :], jnp.arange(size)
    line = (other < own + (index < index[:, None])).sum(axis=2)
    if len(blocks) > 1:
        block = jnp.arange(len(blocks))
        later = (block[:, None] - block)[..., None]
        elsewhere = jnp.where(later > 0, below[:, 1:], jnp.where(later < 0, below[:, :-1], 0)).sum(axis=1)
        line += jnp.take_along_axis(elsewhere, blocks, axis=1, mode="promise_in_bounds")
    line = line.ravel()[: chosen.size]

    tokens = jnp.arange(chosen.size) // chosen.shape[1]
    if len(chosen) > 1:
        tokens = lax.empty(line.shape, jnp.int32).at[line].set(tokens, unique_indices=True, mode="promise_in_bounds")
    return Sorted(tokens, line.reshape(chosen.shape), below[:, :-1].sum(axis=0))
