"""Multiplies each token by the two low-rank factors of its own adapter, out of a bank that holds several.

A fused matrix has parts, such as queries, keys and values, and an adapter has factors for each. A bank has one of two
layouts, and in either it may have a leading axis of experts:

    gathered   down [slots, parts, rank, inputs]    up [slots, rank, outputs]
    stacked    down [width, inputs]                 up [outputs, width]

A CPU pays for arithmetic, so there a token gathers its adapter's factors, and only up to the ranks that are in use.
An accelerator pays for launches. There all slots and parts lie along one `width`, every token goes through all of it
in two plain matmuls, and a mask between them keeps its own slot. An output is zero in the other parts' columns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

NO_SLOT = -1  # of a token that has no adapter
RANK_BLOCK = 8  # ranks that the gathered form takes at a time


class Bank(NamedTuple):
    """Every slot's factors for one matrix, or their descriptions."""

    down: Any
    up: Any
    ranks: Any  # int32 [slots]; the factors are zero beyond these


class Factors(NamedTuple):
    """One adapter's factors for one matrix, padded with zeros to the bank's rank, or their descriptions."""

    down: Any  # [*experts, parts, rank, inputs]
    up: Any  # [*experts, rank, outputs]
    rank: Any  # int32, before the padding


class Form(NamedTuple):
    slots: int
    rank: int  # a multiple of RANK_BLOCK
    tiles: tuple[int, ...]  # the outputs are cut into so many equal runs, and this is the part of each
    gathered: bool

    @property
    def parts(self) -> int:
        return max(self.tiles) + 1

    @property
    def columns(self) -> int:
        """How much of a stacked bank's width each slot has."""
        return self.parts * self.rank


def store(bank: Bank, slot: Array, factors: Factors, form: Form) -> Bank:
    """Returns the bank with these factors in place of what the slot had."""
    down, up, rank = factors
    *experts, _, _, inputs = down.shape
    axis = len(experts)
    ranks = lax.dynamic_update_index_in_dim(bank.ranks, rank, slot, 0)
    if form.gathered:
        down = lax.dynamic_update_index_in_dim(bank.down, down, slot, axis)
        return Bank(down, lax.dynamic_update_index_in_dim(bank.up, up, slot, axis), ranks)
    outputs = up.shape[-1]
    part = jnp.repeat(jnp.array(form.tiles), outputs // len(form.tiles))
    is_own = part[:, None, None] == jnp.arange(form.parts)[:, None]
    up = jnp.where(is_own, up.swapaxes(-1, -2)[..., None, :], 0).reshape(*experts, outputs, -1)
    start = slot * form.columns
    down = lax.dynamic_update_slice_in_dim(bank.down, down.reshape(*experts, -1, inputs), start, axis)
    return Bank(down, lax.dynamic_update_slice_in_dim(bank.up, up, start, axis + 1), ranks)


def own_columns(low: Array, slots: Array, form: Form) -> Array:
    """Zeroes `[tokens, ..., width]` outside each token's slot. It selects, since another's values may be infinite."""
    is_own = jnp.arange(low.shape[-1]) // form.columns == slots.reshape(-1, *[1] * (low.ndim - 1))
    return jnp.where(is_own, low, 0)


def as_stacked(bank: Bank, form: Form) -> tuple[Array, Array]:
    """Returns `[width, inputs]` and `[width, outputs]` from either layout, for a matrix of one part and no experts."""
    if form.gathered:
        return bank.down.reshape(-1, bank.down.shape[-1]), bank.up.reshape(-1, bank.up.shape[-1])
    return bank.down, bank.up.T


def through_stacked(x: Array, bank: Bank, slots: Array, form: Form, multiply: Callable[[Array, Array], Array]) -> Array:
    """Takes `[tokens, inputs]` to `[tokens, outputs]`. `multiply` does the same, given an `[outputs, inputs]`."""
    return multiply(own_columns(multiply(x, bank.down), slots, form).astype(x.dtype), bank.up)


def through_gathered(
    x: Array, bank: Bank, slots: Array, form: Form, dtype: DTypeLike, experts: Array | int = 0
) -> Array:
    """Takes `[tokens, inputs]` to `[tokens, outputs]`. In a bank with experts, `experts` has each token's.

    Under `cpu.FUSED_SUMS` neither gather is stored. The barriers keep other work out of the two loops.
    """
    blocks = form.rank // RANK_BLOCK
    down = bank.down.reshape(-1, form.parts, blocks, RANK_BLOCK, x.shape[1])
    up = bank.up.reshape(len(down), form.rank, len(form.tiles), -1)
    slot = jnp.maximum(slots, 0)
    ranks = jnp.where(slots == NO_SLOT, 0, bank.ranks[slot])
    group = experts * form.slots + slot
    wide = x.astype(jnp.float32)

    def add_block(block: Array, total: Array) -> Array:
        own = down.at[group, :, block].get(mode="promise_in_bounds")
        low = lax.optimization_barrier((wide[:, None, None] * own.astype(jnp.float32)).sum(axis=-1))
        low = jnp.where((block * RANK_BLOCK < ranks)[:, None, None], low, 0)
        by_tile = lax.optimization_barrier(low[:, np.array(form.tiles)])
        for index in range(RANK_BLOCK):
            row = up.at[group, block * RANK_BLOCK + index].get(mode="promise_in_bounds")
            total += by_tile[:, :, index, None] * row.astype(jnp.float32)
        return total

    blank = jnp.zeros((len(x), *up.shape[2:]), jnp.float32)
    total: Array = lax.fori_loop(0, -(-ranks.max() // RANK_BLOCK), add_block, blank)
    return total.reshape(len(x), -1).astype(dtype)
