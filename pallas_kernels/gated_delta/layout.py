"""How a ragged batch is cut up. Every backend reads the batch through this file.

    tokens           | a decode | a prompt                                | a decode | padding |
    decodes          | 0        |                                         | 1        |
    prompts                     | 0                                       |
    chunks                      | 0                | 1                | 2 |
    blocks           |                  |                  |                  |                |
    aligned chunks              | 0     | 1                | 2            |

The kernels take aligned chunks. Each lies in one block of the batch, so they read tokens where they are. A row's
drafts are split off first, so a decode with drafts is still a decode.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.ragged import Rows, expand


class DeltaInputs(NamedTuple):
    """What `gated_delta` takes for each token."""

    queries: Array
    keys: Array
    values: Array
    log_decay: Array
    beta: Array

    @property
    def by_channel(self) -> bool:
        """Whether each of a key's channels has a decay of its own."""
        return len(self.log_decay.shape) > len(self.beta.shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Drafts:
    """The tokens that may turn out to be wrong. In a row that has some, only padding follows them."""

    start: Array  # [rows] how many of the row's tokens come before them: at least one
    count: Array  # [rows]
    most: int = field(metadata={"static": True})


class Runs(NamedTuple):
    """Consecutive tokens of one row each. Each field is int32 `[runs]`. Unused runs come last and are all zero."""

    slot: Array
    token: Array  # index of the first in the batch
    count: Array  # type: ignore[assignment]
    position: Array  # of the first; at 0 the state starts from zeros

    @property
    def used(self) -> Array:
        return jnp.count_nonzero(self.count).astype(jnp.int32)

    def locate(self, tokens: int) -> tuple[Array, Array, Array]:
        """Returns, for each token of the batch, the number of its run, its index there, and whether it is in any."""
        index = jnp.arange(tokens)[:, None] - self.token
        inside = (index >= 0) & (index < self.count)
        number = jnp.where(inside, jnp.arange(len(self.count)), 0).sum(axis=1)
        return number, jnp.where(inside, index, 0).sum(axis=1), inside.any(axis=1)


def certain_runs(rows: Rows, drafts: Drafts | None) -> Runs:
    """Returns a run for every row, of its tokens before any drafts. The functions below cut these into lists."""
    count = rows.count if drafts is None else jnp.where(drafts.count > 0, drafts.start, rows.count)
    return Runs(rows.slot, rows.first, count, rows.position)


def list_decodes(rows: Runs, tokens: int) -> Runs:
    """Returns a run for each row of one token."""
    return _cut(rows, rows.count == 1, tokens, 0, min(tokens, len(rows.count)))


def list_prompts(rows: Runs, tokens: int) -> Runs:
    """Returns a run for each longer row."""
    return _cut(rows, rows.count > 1, tokens, 0, min(tokens // 2, len(rows.count)))


def list_chunks(rows: Runs, tokens: int, size: int, *, aligned: bool) -> Runs:
    """Returns the longer rows, in order, in runs of at most `size` tokens."""
    lead = rows.token % size if aligned else 0
    return _cut(rows, rows.count > 1, size, lead, min(tokens // 2, len(rows.count)) + (tokens - 1) // size)


def list_tokens(rows: Runs, tokens: int) -> Runs:
    """Returns a run for each token of every row."""
    return _cut(rows, rows.count > 0, 1, 0, tokens)


def compact[Fields](chosen: Array, fields: Fields) -> Fields:
    """Moves the `chosen` entries of each `[rows]` array to its front, and zeroes the rest."""
    row, _, used = expand(chosen.astype(jnp.int32), jnp.arange(len(chosen)))
    return jax.tree.map(lambda values: jnp.where(used, values[row], 0).astype(jnp.int32), fields)


def fill_blocks(batch: DeltaInputs, size: int) -> DeltaInputs:
    """Pads the batch to a multiple of `size` tokens."""
    padding = 0, -len(batch.values) % size
    return DeltaInputs(*(jnp.pad(array, [padding] + [(0, 0)] * (array.ndim - 1)) for array in batch))


def _cut(rows: Runs, chosen: Array, size: int, lead: Array | int, capacity: int) -> Runs:
    """Cuts the `chosen` rows into runs of `size`, but for a row's first, which is `lead` tokens short."""
    lead = jnp.broadcast_to(lead, chosen.shape)
    row, index, used = expand(jnp.where(chosen, -(-(lead + rows.count) // size), 0), jnp.arange(capacity))
    first, end = (jnp.clip(edge * size - lead[row], 0, rows.count[row]) for edge in (index, index + 1))
    fields = rows.slot[row], rows.token[row] + first, end - first, rows.position[row] + first
    return Runs(*(jnp.where(used, values, 0).astype(jnp.int32) for values in fields))
