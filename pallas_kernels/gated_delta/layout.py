"""How a ragged batch is cut up. Every backend reads the batch through this file.

    tokens           | a decode | a prompt                                | a decode | padding |
    decodes          | 0        |                                         | 1        |
    prompts                     | 0                                       |
    chunks                      | 0                | 1                | 2 |
    blocks           |                  |                  |                  |                |
    aligned chunks              | 0     | 1                | 2            |

The kernels take aligned chunks. Each lies in one block of the batch, so they read tokens where they are.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.paged_attention.layout import Rows, expand


class Tokens(NamedTuple):
    """What `gated_delta` takes for each token."""

    queries: Array
    keys: Array
    values: Array
    log_decay: Array
    beta: Array


class Runs(NamedTuple):
    """Consecutive tokens of one row each, int32 `[runs]` a field. Unused runs come last, and are all zero."""

    slot: Array
    token: Array  # index of the first in the batch
    count: Array  # type: ignore[assignment]
    position: Array  # of the first; at 0 the state starts from zeros

    @property
    def used(self) -> Array:
        return jnp.count_nonzero(self.count).astype(jnp.int32)


def list_decodes(rows: Rows, tokens: int) -> Runs:
    """A run for each row of one token."""
    return _cut(rows, rows.count == 1, tokens, 0, min(tokens, len(rows.count)))


def list_prompts(rows: Rows, tokens: int) -> Runs:
    """A run for each longer row."""
    return _cut(rows, rows.count > 1, tokens, 0, min(tokens // 2, len(rows.count)))


def list_chunks(rows: Rows, tokens: int, size: int, *, aligned: bool) -> Runs:
    """The longer rows, in order, in runs of at most `size` tokens."""
    lead = rows.first % size if aligned else 0
    return _cut(rows, rows.count > 1, size, lead, min(tokens // 2, len(rows.count)) + (tokens - 1) // size)


def list_tokens(rows: Rows, tokens: int) -> Runs:
    """A run for each token of every row."""
    return _cut(rows, rows.count > 0, 1, 0, tokens)


def _cut(rows: Rows, chosen: Array, size: int, lead: Array | int, capacity: int) -> Runs:
    """Cut the `chosen` rows into runs of `size`, but for a row's first, which is `lead` tokens short."""
    lead = jnp.broadcast_to(lead, chosen.shape)
    row, index, used = expand(jnp.where(chosen, -(-(lead + rows.count) // size), 0), jnp.arange(capacity))
    first, end = (jnp.clip(edge * size - lead[row], 0, rows.count[row]) for edge in (index, index + 1))
    fields = rows.slot[row], rows.first[row] + first, end - first, rows.position[row] + first
    return Runs(*(jnp.where(used, values, 0).astype(jnp.int32) for values in fields))
