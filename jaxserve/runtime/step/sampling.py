"""Sampling on the device, each row with its own values. Logits are float32 `[rows, vocab]`.

The order is bias and penalties, grammar, temperature, min-p, top-k, top-p. The token is the one that is left with the
greatest sum of score and Gumbel noise. A stage leaves the rows that do not use it exactly as they were, so a row's
token never depends on its neighbours. With `branches`, a stage that no row uses is skipped; without, there is no loop
or condition.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.runtime.step.samplers import RECORDS, SHORTLIST, Sampler
from jaxserve.runtime.step.selection import (
    cut_by_loop,
    cut_by_passes,
    first_records,
    largest,
    ordered,
    row_major,
    weigh,
)
from jaxserve.runtime.step.slots import Settings, Slots
from jaxserve.utils import limits

# The logits of tokens that cannot be drawn. They are finite, so that no row becomes NaN, and a stop token that comes
# too early is the less impossible, since a grammar may allow nothing else.
TOO_EARLY, DROPPED = -1e24, -1e30
IMPOSSIBLE = -1e8  # the logprob of either is below this, even at the highest temperature that `slots.py` allows
NO_TOKEN = limits.INT32

type Change = Callable[[Array], Array]  # of scores


class SamplingMetadata(NamedTuple):
    """Says which slot and position each row of logits is for."""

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


def choose(
    logits: Array, slots: Slots, metadata: SamplingMetadata, *, sampler: Sampler, branches: bool, processed: bool
) -> Choice:
    """Picks a token for each row. The host has seen to it that `sampler` serves every live one."""
    if sampler.draws and not branches:
        logits = row_major(logits)
    settings = slots.settings_of(metadata.slot)
    random = metadata.live & (settings.temperature > 0)
    finite = jnp.isfinite(logits).all(axis=-1)
    scores = logits
    if sampler.extras:
        stage = partial(_stage, branches=branches)
        scores = stage(metadata.live & (settings.adjusted > 0), lambda x: _adjust(x, slots, settings, metadata), scores)
        scores = stage(metadata.live & (settings.constrained > 0), lambda x: _keep_allowed(x, metadata.allowed), scores)
        if not branches:  # copies of that arithmetic could round differently, and a cut-off would then miss its token
            scores = lax.optimization_barrier(scores)

    def perturb(scores: Array) -> Array:
        return scores + jnp.where(random[:, None], noise(settings, metadata.position, scores.shape[1]), 0)

    def draw() -> tuple[Array, Array]:
        tempered = scores / jnp.where(random, settings.temperature, 1)[:, None]
        if sampler.searches:
            return _draw_by_search(tempered, settings, random, perturb, branches=branches)
        return _draw_from_shortlist(tempered, settings, random, perturb)

    def take_best() -> tuple[Array, Array]:
        return jnp.argmax(scores, axis=-1), scores

    token, left = when(random.any(), draw, take_best, branches=branches) if sampler.draws else take_best()
    if not sampler.extras:
        nothing = jnp.zeros((len(logits), 0))
        return Choice(token, nothing, nothing, nothing, finite)
    wanted = jnp.where(metadata.live, settings.logprobs, -1).max()
    return with_logprobs(left if processed else logits, token, wanted, branches=branches)._replace(finite=finite)


def with_logprobs(logits: Array, token: Array, wanted: Array, *, branches: bool) -> Choice:
    """Adds the logprob of `token` if `wanted` is 0 or more, and the alternatives if it is above 0."""
    rows = len(logits)
    count = min(limits.ALTERNATIVES, logits.shape[1])

    def alternatives() -> tuple[Array, Array]:
        if branches:
            values, tokens = lax.top_k(logits, count)
            return values, tokens
        return largest(logits, count)

    def no_alternatives() -> tuple[Array, Array]:
        return jnp.zeros((rows, count)), jnp.zeros((rows, count), jnp.int32)

    total = when(wanted >= 0, lambda: jax.nn.logsumexp(logits, axis=-1), lambda: jnp.zeros(rows), branches=branches)
    top, top_tokens = when(wanted > 0, alternatives, no_alternatives, branches=branches)
    logprob = logits[jnp.arange(rows), token] - total
    return Choice(token, logprob, top_tokens, top - total[:, None], jnp.isfinite(logprob))


def when[T](needed: Array, work: Callable[[], T], shortcut: Callable[[], T], *, branches: bool) -> T:
    """Does `work`, whose result serves in any case. With `branches`, it takes the `shortcut` unless `needed`."""
    result: T = lax.cond(needed, work, shortcut) if branches else work()
    return result


def noise(settings: Settings, positions: Array, vocab_size: int) -> Array:
    """Returns Gumbel noise that depends on the seed and the position alone, so that scheduling cannot change a draw."""

    def one(key: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (vocab_size,), jnp.float32)

    return jax.vmap(one)(jnp.stack([settings.seed_high, settings.seed_low], axis=-1), positions)


def _stage(rows: Array, change: Change, scores: Array, *, branches: bool) -> Array:
    """Applies `change` to the `rows` that use it."""
    return when(rows.any(), lambda: jnp.where(rows[:, None], change(scores), scores), lambda: scores, branches=branches)


def _adjust(logits: Array, slots: Slots, settings: Settings, metadata: SamplingMetadata) -> Array:
    """Adds biases and penalties. Repetition sees the prompt and the output, and the other penalties the output only."""
    slot = metadata.slot
    repetition = settings.repetition_penalty[:, None]
    uses = slots.in_output[slot].at[jnp.arange(len(slot))[:, None], metadata.drafts].add(1, mode="drop")
    logits += slots.bias[slot]
    penalised = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(slots.in_prompt[slot] | (uses > 0), penalised, logits)
    logits -= settings.frequency_penalty[:, None] * uses + settings.presence_penalty[:, None] * (uses > 0)
    return jnp.where(slots.is_stop[slot] & (metadata.position < settings.stops_from)[:, None], TOO_EARLY, logits)


def _keep_allowed(scores: Array, allowed: Array) -> Array:
    bits = (allowed[:, :, None] >> jnp.arange(32)) & 1
    return jnp.where(bits.reshape(len(scores), -1)[:, : scores.shape[1]] > 0, scores, DROPPED)


def _keep_min_p(scores: Array, min_p: Array) -> Array:
    return jnp.where(scores >= (scores.max(axis=-1) + jnp.log(min_p))[:, None], scores, DROPPED)


def _draw_by_search(
    scores: Array, settings: Settings, random: Array, perturb: Change, *, branches: bool
) -> tuple[Array, Array]:
    """Returns the tokens, and the scores that every filter has left. A score that ties with the last one stays."""
    stage = partial(_stage, branches=branches)
    find_cut = cut_by_loop if branches else cut_by_passes

    def keep_best(scores: Array, weights: Array, enough: Array) -> Array:
        keys = ordered(scores)
        return jnp.where(keys >= find_cut(keys, weights, enough)[:, None], scores, DROPPED)

    min_p, top_k, top_p = settings.min_p, settings.top_k, settings.top_p
    scores = stage(random & (min_p > 0), lambda x: _keep_min_p(x, min_p), scores)
    scores = stage(random & (top_k > 0), lambda x: keep_best(x, jnp.ones_like(x), top_k), scores)
    scores = stage(random & (top_p < 1), lambda x: keep_best(x, jax.nn.softmax(x), top_p), scores)
    return jnp.argmax(perturb(scores), axis=-1), scores


def _draw_from_shortlist(scores: Array, settings: Settings, random: Array, perturb: Change) -> tuple[Array, Array]:
    """Returns the tokens of `_draw_by_search` in a few passes, and the scores that min-p and top-k have left.

    Top-p needs no cut-off. Take the tokens in order of perturbed score: the winner is the first that has less than
    `top_p` of the probability above it. Only a record can be that, a token with a better score than all before it, so
    one pass weighs what lies above each of the first records.

    That order is a draw without replacement. So whatever the logits, each token passes with a chance of at least
    `top_p`, and each record leaves a uniform share, or less, of what the last one had above it. With `top_p` at 0.5,
    the shortlist or the records run out for under one draw in 10**15, which gets the likeliest token.
    """
    count = min(SHORTLIST, scores.shape[1])
    top, top_tokens = largest(scores, count)
    last = jnp.take_along_axis(top, settings.top_k[:, None] - 1, axis=1, mode="clip")[:, 0]
    floor = jnp.maximum(jnp.where(settings.top_k > 0, last, -jnp.inf), top[:, 0] + jnp.log(settings.min_p))
    scores = jnp.where(scores >= jnp.where(random, floor, -jnp.inf)[:, None], scores, DROPPED)
    scores, perturbed = lax.optimization_barrier((scores, perturb(scores)))  # so one kernel makes both, and only once

    _, shortlist = largest(perturbed, count)
    listed = ordered(jnp.take_along_axis(scores, shortlist, axis=1, mode="clip"))
    indices = first_records(listed, RECORDS)
    above = jnp.take_along_axis(listed, indices, axis=1, mode="clip").T + 1
    bars = jnp.pad(above, ((1, 0), (0, 0)))  # every key reaches the first
    weight = weigh(ordered(scores), jnp.exp(scores - top[:, :1]), bars)
    passes = ~random | (settings.top_p >= 1) | (weight[1:] < settings.top_p * weight[0])
    winner = jnp.where(passes.T, indices, count).min(axis=1, keepdims=True)
    candidates = jnp.concatenate([shortlist, top_tokens[:, :1]], axis=1)
    return jnp.take_along_axis(candidates, winner, axis=1, mode="clip")[:, 0], scores
