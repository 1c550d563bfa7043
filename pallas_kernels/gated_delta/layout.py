"""How a ragged batch is cut up. Every backend reads the batch through this file.

tokens   [ row 0: a decode | row 1: a prompt                  | row 2: a decode | padding ]
decodes  [ run 0           |                                  | run 1           |
chunks                     | run 0, first | run 1 | run 2, last |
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


def list_decodes(rows: Rows, tokens: int) -> Runs:
    """A run for each row of one token."""
    return _cut(rows, rows.count == 1, 1, min(tokens, len(rows.count)))


def list_chunks(rows: Rows, tokens: int, size: int) -> Runs:
    """The longer rows, in order, in runs of at most `size` tokens."""
    return _cut(rows, rows.count > 1, size, min(tokens // 2, len(rows.count) + tokens // size))


def _cut(rows: Rows, chosen: Array, size: int, capacity: int) -> Runs:
    row, index, used = expand(jnp.where(chosen, -(-rows.count // size), 0), jnp.arange(capacity))
    skipped = index * size
    token = (jnp.cumsum(rows.count) - rows.count)[row] + skipped
    fields = rows.slot[row], token, jnp.minimum(rows.count[row] - skipped, size), rows.position[row] + skipped
    return Runs(*(jnp.where(used, values, 0).astype(jnp.int32) for values in fields))
