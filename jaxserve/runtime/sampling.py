"""Sampling on the device, each row with its own values. Logits are float32 `[rows, vocab]`.

The order is bias and penalties, grammar, temperature, min-p, top-k, top-p. Each stage is skipped when no row uses it,
and leaves the rows that do not use it exactly as they were, so a row's token never depends on its neighbours.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.core import limits
from jaxserve.runtime.slots import Slots

# The logits of tokens that cannot be drawn. They are finite, so that no row becomes NaN, and a stop token that comes
# too early is the less impossible, since a grammar may allow nothing else.
TOO_EARLY, DROPPED = -1e24, -1e30
IMPOSSIBLE = -1e8  # the logprob of either is below this, even at the highest temperature that `slots.py` allows
NO_TOKEN = limits.INT32


class Picks(NamedTuple):
    """Where each row of logits stands."""

    slot: Array
    position: Array  # of the token to pick
    live: Array
    drafts: Array  # [rows, most drafts] those before it, which the slot has yet to count, or NO_TOKEN
    allowed: Array  # [rows, vocab / 32] bits


class Choice(NamedTuple):
    token: Array  # [rows]
    logprob: Array  # [rows]
    top_tokens: Array  # [rows, alternatives]
    top_logprobs: Array  # [rows, alternatives]
    finite: Array  # [rows]


def choose(logits: Array, slots: Slots, picks: Picks, *, processed: bool) -> Choice:
    slot, position, live = picks[:3]
    temperature = slots.temperature[slot]
    random = live & (temperature > 0)

    def stage(rows: Array, change: Callable[[Array], Array], scores: Array) -> Array:
        return lax.cond(rows.any(), lambda: jnp.where(rows[:, None], change(scores), scores), lambda: scores)

    def draw(scores: Array) -> tuple[Array, Array]:
        min_p, top_k, top_p = slots.min_p[slot], slots.top_k[slot], slots.top_p[slot]
        scores /= jnp.where(random, temperature, 1)[:, None]
        scores = stage(random & (min_p > 0), lambda x: _keep_min_p(x, min_p), scores)
        scores = stage(random & (top_k > 0), lambda x: _keep_best(x, jnp.ones_like(x), top_k), scores)
        scores = stage(random & (top_p < 1), lambda x: _keep_best(x, jax.nn.softmax(x), top_p), scores)
        luck = noise(slots.key[slot], position, scores.shape[1])
        return jnp.argmax(scores + jnp.where(random[:, None], luck, 0), axis=-1), scores

    scores = stage(live & slots.adjusted[slot], lambda x: _adjust(x, slots, picks), logits)
    scores = stage(live & slots.constrained[slot], lambda x: _keep_allowed(x, picks.allowed), scores)
    token, scores = lax.cond(random.any(), draw, lambda x: (jnp.argmax(x, axis=-1), x), scores)
    wanted = jnp.where(live, slots.logprobs[slot], -1).max()
    return describe(scores if processed else logits, token, wanted)._replace(finite=jnp.isfinite(logits).all(axis=-1))


def argmax(logits: Array, *_: object) -> Choice:
    """`choose` for a batch that asks for nothing else. It has no conditions, each of which makes a GPU's host wait."""
    nothing = jnp.zeros((len(logits), 0))
    return Choice(jnp.argmax(logits, axis=-1), nothing, nothing, nothing, jnp.isfinite(logits).all(axis=-1))


def describe(logits: Array, token: Array, wanted: Array) -> Choice:
    """Logprobs of `token` if `wanted` is 0 or more, and of the alternatives if it is above 0."""
    rows, count = len(logits), min(limits.ALTERNATIVES, logits.shape[1])
    total = lax.cond(wanted >= 0, lambda: jax.nn.logsumexp(logits, axis=-1), lambda: jnp.zeros(rows))
    top, top_tokens = lax.cond(
        wanted > 0,
        lambda: tuple(lax.top_k(logits, count)),
        lambda: (jnp.zeros((rows, count)), jnp.zeros((rows, count), jnp.int32)),
    )
    logprob = logits[jnp.arange(rows), token] - total
    return Choice(token, logprob, top_tokens, top - total[:, None], jnp.isfinite(logprob))


def _adjust(logits: Array, slots: Slots, picks: Picks) -> Array:
    """Repetition sees the prompt and the output; presence and frequency see the output only."""
    slot, position, repetition = picks.slot, picks.position, slots.repetition_penalty[picks.slot, None]
    uses = slots.in_output[slot].at[jnp.arange(len(slot))[:, None], picks.drafts].add(1, mode="drop")
    logits += slots.bias[slot]
    penalised = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(slots.in_prompt[slot] | (uses > 0), penalised, logits)
    logits -= slots.frequency_penalty[slot, None] * uses + slots.presence_penalty[slot, None] * (uses > 0)
    return jnp.where(slots.is_stop[slot] & (position < slots.stops_from[slot])[:, None], TOO_EARLY, logits)


def _keep_allowed(scores: Array, allowed: Array) -> Array:
    bits = (allowed[:, :, None] >> jnp.arange(32)) & 1
    return jnp.where(bits.reshape(len(scores), -1)[:, : scores.shape[1]] > 0, scores, DROPPED)


def _keep_min_p(scores: Array, min_p: Array) -> Array:
    return jnp.where(scores >= (scores.max(axis=-1) + jnp.log(min_p))[:, None], scores, DROPPED)


def _keep_best(scores: Array, weights: Array, enough: Array) -> Array:
    """Keep the fewest best tokens whose weights add up to `enough`, and any that tie with the last of them.

    There is no sort. The cut-off is found a bit at a time, on integers that are ordered as the scores are.
    """
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    order = jnp.where(bits >> 31 == 0, bits | jnp.uint32(2**31), ~bits)

    def raise_cut(turn: Array, cut: Array) -> Array:
        trial = cut | (jnp.uint32(2**31) >> turn.astype(jnp.uint32))
        weight = jnp.where(order >= trial[:, None], weights, 0).sum(axis=-1)
        return jnp.where((weight >= enough) & (weight > 0), trial, cut)  # one token survives even if `enough` is 0

    cut = lax.fori_loop(0, 32, raise_cut, jnp.zeros(len(scores), jnp.uint32))
    return jnp.where(order >= cut[:, None], scores, DROPPED)


def noise(keys: Array, positions: Array, vocab_size: int) -> Array:
    """Gumbel noise that depends on the seed and the position alone, so that scheduling cannot change a draw."""

    def one(key: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (vocab_size,), jnp.float32)

    return jax.vmap(one)(keys, positions)
