"""Multiplies each token by the two low-rank factors of its own adapter, out of a bank that holds several.

A fused matrix has parts, such as queries, keys and values, and an adapter has factors for each. A bank has one of two
layouts, and in either it may have a leading axis of experts:

    gathered   down [slots, parts, rank, inputs]    up [slots, rank, outputs]
    stacked    down [width, inputs]                 up [outputs, width]

A CPU pays for arithmetic, so there a token gathers its adapter's factors, and only up to the ranks that are in use.
An accelerator pays for launches. There all slots and parts lie along one `width`, every token goes through all of it
in two plain matmuls, and a mask between them keeps its own slot. An output is zero in the other parts' columns.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels import round_up
from pallas_kernels.matmul import Method, choose_parts, matmul, split_k

NO_SLOT = -1  # of a token that has no adapter
RANK_BLOCK = 16  # ranks that the gathered form takes at a time
PIECES = 4  # of the inputs, which a CPU multiplies side by side; a single running sum would wait for each addition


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


class BankForm(NamedTuple):
    """The sizes and the layout of one device's share of a bank."""

    slots: int
    rank: int  # as `padded_rank` gives it
    tiles: tuple[int, ...]  # the outputs are cut into so many equal runs, and this is the part of each
    gathered: bool

    @property
    def parts(self) -> int:
        return max(self.tiles) + 1

    @property
    def columns(self) -> int:
        """How much of a stacked bank's width each slot has."""
        return self.parts * self.rank


def padded_rank(rank: int) -> int:
    """Returns the rank of a bank for adapters up to `rank`: half a block, or whole blocks."""
    return round_up(rank, RANK_BLOCK if 2 * rank > RANK_BLOCK else RANK_BLOCK // 2)


def store(bank: Bank, slot: Array, factors: Factors, form: BankForm) -> Bank:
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


def own_columns(low: Array, slots: Array, form: BankForm) -> Array:
    """Zeroes `[tokens, ..., width]` outside each token's slot. It selects, since another's values may be infinite."""
    is_own = jnp.arange(low.shape[-1]) // form.columns == slots.reshape(-1, *[1] * (low.ndim - 1))
    return jnp.where(is_own, low, 0)


def as_stacked(bank: Bank, form: BankForm) -> tuple[Array, Array]:
    """Returns `[width, inputs]` and `[width, outputs]` from either layout, for a matrix of one part and no experts."""
    if form.gathered:
        return bank.down.reshape(-1, bank.down.shape[-1]), bank.up.reshape(-1, bank.up.shape[-1])
    return bank.down, bank.up.T


def through_stacked(x: Array, bank: Bank, slots: Array, form: BankForm, dtype: DTypeLike, method: Method) -> Array:
    """Takes `[tokens, inputs]` to `[tokens, outputs]`.

    The first matmul is too narrow to fill a GPU, so it is split. Masking its parts, and not their sum, saves a launch.
    """
    parts = split_k(x, bank.down, None, method, choose_parts(len(x), len(bank.down), x.shape[1], method))
    low = own_columns(parts.swapaxes(0, 1), slots, form).sum(axis=1)
    return matmul(low.astype(x.dtype), bank.up, None, dtype, method)


def through_gathered(x: Array, bank: Bank, slots: Array, form: BankForm, experts: Array | int = 0) -> Array:
    """Takes `[tokens, inputs]` to float32 `[tokens, outputs]`. In a bank with experts, `experts` has each token's.

    Under `cpu.FUSED_SUMS` neither gather is stored. The barriers keep other work out of the two loops.
    """
    size = min(form.rank, RANK_BLOCK)
    pieces = math.gcd(x.shape[1], PIECES)
    slot = jnp.maximum(slots, 0)
    ranks = jnp.where(slots == NO_SLOT, 0, bank.ranks[slot])
    group = experts * form.slots + slot

    def gather(factor: Array, *index: Any) -> Array:
        return factor.at[group, *index].get(mode="promise_in_bounds").astype(jnp.float32)

    def through_block(block: Array | int) -> Array:
        # Outside the branch, XLA would copy a bank to reshape it.
        down = bank.down.reshape(-1, form.parts, form.rank // size, size, pieces, x.shape[1] // pieces)
        up = bank.up.reshape(len(down), form.rank, len(form.tiles), -1)
        wide = lax.optimization_barrier(x.astype(jnp.float32)).reshape(len(x), 1, 1, pieces, -1)
        terms = (wide[..., piece, :] * gather(down, np.s_[:], block, np.s_[:], piece) for piece in range(pieces))
        low = lax.optimization_barrier(reduce(jnp.add, terms).sum(axis=-1))
        low = lax.optimization_barrier(
            jnp.where((block * size < ranks)[:, None, None], low, 0)[:, np.array(form.tiles)]
        )
        return reduce(jnp.add, (low[:, :, index, None] * gather(up, block * size + index) for index in range(size)))

    def through_all() -> Array:
        total = through_block(0)
        if form.rank > size:
            total = lax.fori_loop(1, -(-ranks.max() // size), lambda block, total: total + through_block(block), total)
        return total.reshape(len(x), -1)

    y: Array = lax.cond(ranks.any(), through_all, lambda: jnp.zeros((len(x), bank.up.shape[-1]), jnp.float32))
    return y
