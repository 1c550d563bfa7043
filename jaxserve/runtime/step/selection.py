"""Finds the largest values of each row, and cut-offs by weight, without sorting a row. Rows are `[rows, vocab]`."""

from operator import add

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

FAN_OUT = 16  # of the tree of maxima
SORTED = 1024  # the most values of a row that are sorted at once; a GPU does so many in one kernel
BITS_A_PASS = 4  # a GPU compares a key with 15 bars in about the time that it takes to read it


def row_major(values: Array) -> Array:
    """Lays rows out whole. Logits gathered from several GPUs lie column by column, which makes every pass slow."""
    laid_out: Array = lax.optimization_barrier(with_layout_constraint(values, Layout(major_to_minor=(0, 1))))
    return laid_out


def ordered(values: Array) -> Array:
    """Returns keys: unsigned integers that are ordered as the float32 `values` are."""
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    return jnp.where(bits >> 31 == 0, bits | jnp.uint32(2**31), ~bits)


def largest(values: Array, count: int) -> tuple[Array, Array]:
    """Returns what `lax.top_k` does, in one pass over the values. On a GPU, that function sorts whole rows."""
    keys, indices = _largest_keys(ordered(values), count)
    return lax.bitcast_convert_type(jnp.where(keys >> 31 == 0, ~keys, keys ^ jnp.uint32(2**31)), jnp.float32), indices


def _largest_keys(keys: Array, count: int) -> tuple[Array, Array]:
    """The best `count` keys lie in the best `count` blocks, ranked by their maxima, which are found the same way."""
    rows, size = keys.shape
    indices = lax.broadcasted_iota(jnp.int32, keys.shape, 1)
    if size > max(SORTED, count * FAN_OUT):
        blocks = jnp.pad(keys, ((0, 0), (0, -size % FAN_OUT))).reshape(rows, -1, FAN_OUT)
        _, best = _largest_keys(blocks.max(axis=-1), count)
        indices = (best[:, :, None] * FAN_OUT + jnp.arange(FAN_OUT)).reshape(rows, -1)
        keys = jnp.take_along_axis(keys, indices, axis=1, mode="fill", fill_value=0, wrap_negative_indices=False)
    inverted, indices = lax.sort((~keys, indices), num_keys=2, is_stable=False)
    return ~inverted[:, :count], indices[:, :count]


def first_records(keys: Array, count: int) -> Array:
    """Returns the indices of each row's first `count` keys that exceed all before them, and then the row's length.

    It compares all pairs, so the rows must be short.
    """
    size = keys.shape[1]
    is_before = jnp.tri(size, k=-1, dtype=bool)
    is_record = ~(is_before & (keys[:, None, :] >= keys[:, :, None])).any(axis=-1)
    records_so_far = (~is_before.T & is_record[:, None, :]).sum(axis=-1)
    return (records_so_far[:, None, :] <= jnp.arange(count)[:, None]).sum(axis=-1)


@jax.jit  # so that it is traced and lowered once, not once for each pass
def weigh(keys: Array, weights: Array, bars: Array) -> Array:
    """Returns the weight of the keys that reach each of the `[bars, rows]`, all summed in one pass."""
    terms = tuple(jnp.where(keys >= bar[:, None], weights, 0) for bar in bars)
    zeros = (jnp.zeros((), weights.dtype),) * len(terms)
    return jnp.stack(lax.reduce(terms, zeros, lambda left, right: tuple(map(add, left, right)), (1,)))


def cut_by_loop(keys: Array, weights: Array, enough: Array) -> Array:
    """Returns the last of the fewest best keys whose weights add up to `enough`. It is found a bit at a time."""

    def raise_cut(bit: Array, cut: Array) -> Array:
        candidate = cut | (jnp.uint32(2**31) >> bit.astype(jnp.uint32))
        weight = jnp.where(keys >= candidate[:, None], weights, 0).sum(axis=-1)
        return jnp.where(_suffices(weight, enough), candidate, cut)

    cut: Array = lax.fori_loop(0, 32, raise_cut, jnp.zeros(len(keys), jnp.uint32))
    return cut


def cut_by_passes(keys: Array, weights: Array, enough: Array) -> Array:
    """Returns what `cut_by_loop` does, with no loop. Each pass tries evenly spaced bars, and so finds several bits."""
    digits = jnp.arange(2**BITS_A_PASS, dtype=jnp.uint32)[:, None]
    bars = jnp.broadcast_to(digits << (32 - BITS_A_PASS), (len(digits), len(keys)))
    for _ in range(32 // BITS_A_PASS):
        bars = lax.optimization_barrier(bars)  # so that all passes are the same kernels, which compile once
        passed = _suffices(weigh(keys, weights, bars[1:]), enough).sum(axis=0, dtype=jnp.uint32)
        spacing = bars[1] - bars[0]
        bars = bars[0] + passed * spacing + digits * (spacing >> BITS_A_PASS)
    return bars[0]


def _suffices(weight: Array, enough: Array) -> Array:
    return (weight >= enough) & (weight > 0)  # one key survives even if `enough` is 0
