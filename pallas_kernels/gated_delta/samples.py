"""Random inputs for checking one backend against another."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.gated_delta.layout import Drafts
from pallas_kernels.ragged import Rows


class Sample(NamedTuple):
    """The positional arguments of `gated_delta`."""

    queries: Array
    keys: Array
    values: Array
    log_decay: Array
    beta: Array
    state: Array
    rows: Rows
    drafts: Drafts | None


def sample_batch(
    spans: Sequence[tuple[int, int]],
    *,
    key_heads: int,
    heads: int,
    key_dim: int,
    value_dim: int,
    dtype: DTypeLike,
    padding: int = 3,
    drafts: int = 0,
    by_channel: bool = False,
) -> Sample:
    """Returns a batch with a row for each (position, count), in shuffled slots, with one slot to spare.

    Padding holds NaN, and so does the state of a row at position 0. A row with no tokens has a slot out of range.
    A row's last tokens are drafts, up to `drafts` of them, but never its first.
    Queries are left unscaled, so that outputs are about as large as states, and one tolerance suits both.
    """
    random = np.random.default_rng(0)
    position, count = np.array(spans, np.int32).T
    tokens, slot_count = count.sum(), np.count_nonzero(count) + 1
    slots = np.full(len(spans), slot_count, np.int32)
    slots[count > 0] = random.permutation(slot_count)[1:]
    state = random.standard_normal((slot_count, heads, key_dim, value_dim), np.float32)
    state[slots[(count > 0) & (position == 0)]] = np.nan

    def padded(values: np.ndarray, dtype: DTypeLike) -> Array:
        return jnp.asarray(np.concatenate([values, np.full((padding, *values.shape[1:]), np.nan)]).astype(dtype))

    # A shared direction makes keys overlap, as a model's do. Without it, a chunk's tokens would barely interact.
    directions = random.normal(size=(2, tokens, key_heads, key_dim)) + random.normal(size=(key_heads, key_dim))
    queries, keys = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    drafted = np.clip(count - 1, 0, drafts)
    return Sample(
        padded(queries, dtype),
        padded(keys, dtype),
        padded(random.normal(size=(tokens, heads, value_dim)), dtype),
        padded(
            -np.exp(
                random.uniform(-9, 0, (tokens, heads, key_dim))
                if by_channel
                else random.uniform(-9, -2, (tokens, heads))
            ),
            np.float32,
        ),
        padded(random.uniform(size=(tokens, heads)), np.float32),
        jnp.asarray(state),
        Rows(*map(jnp.asarray, (count, position, slots, np.zeros((slot_count, 1), np.int32)))),
        Drafts(jnp.asarray(count - drafted), jnp.asarray(drafted), drafts) if drafts else None,
    )


def sample_accepted(batch: Sample, drafts: int) -> tuple[Array, ...]:
    """Returns the positional arguments of `fold_drafts`, made of a batch's tokens. Rows accept none, some and all."""
    slot_count = len(batch.state)
    tokens = np.arange(slot_count * drafts).reshape(slot_count, drafts) % int(batch.rows.count.sum())
    accepted = np.linspace(0, drafts, slot_count).round().astype(np.int32)
    arrays = (array[tokens] for array in (batch.keys, batch.values, batch.log_decay, batch.beta))
    return *arrays, jnp.nan_to_num(batch.state), jnp.arange(slot_count)[::-1], jnp.asarray(accepted)
