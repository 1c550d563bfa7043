"""The pure functions that propose drafts. A wrong draft costs time, and changes no output."""

import jax.numpy as jnp
from jax import Array

from jaxserve.models.decoder import EmbeddingAndHead
from jaxserve.runtime.step.forward import DeviceBatch
from jaxserve.runtime.step.sampling import noise, when
from jaxserve.runtime.step.slots import Slots

LONGEST_MATCH = 4  # tokens


def propose_ngrams(slots: Slots, batch: DeviceBatch, *, rows: int, count: int) -> tuple[Slots, Array]:
    """Drafts what followed the longest earlier match of each row's last tokens; of equal matches, the latest."""
    slot = batch.slot[:rows]
    tokens = slots.tokens[slot]
    newest = slots.cursor[slot, None]
    context = tokens.shape[1]
    position = jnp.arange(context)
    matching = position < newest
    length = jnp.zeros_like(tokens)
    for back in range(LONGEST_MATCH):
        wanted = jnp.take_along_axis(tokens, jnp.maximum(newest - back, 0), axis=1)
        matching &= (jnp.roll(tokens, back, axis=1) == wanted) & (position >= back)
        length += matching
    end = jnp.where(position < newest, length * context + position, 0).max(axis=1, keepdims=True) % context
    # What follows a near match runs into the newest token, and then repeats.
    index = jnp.arange(count)
    drafts = jnp.take_along_axis(tokens, end + 1 + index % jnp.maximum(newest - end, 1), axis=1, mode="clip")
    where = jnp.where(batch.samples[:rows, None] > 0, newest + 1 + index, context)
    return slots._replace(tokens=slots.tokens.at[slot[:, None], where].set(drafts, mode="drop")), drafts


def propose_token(
    stem: EmbeddingAndHead, slots: Slots, hidden: Array, batch: DeviceBatch, *, rows: int, branches: bool
) -> tuple[Slots, Array]:
    """Drafts a draft model's next token for each row."""
    logits = stem.logits(hidden[:rows], slots.bias.shape[1])
    return append_drafts(slots, batch.slot[:rows], batch.start[:rows] + 1, logits, None, branches=branches)


def append_drafts(
    slots: Slots, slot: Array, position: Array, logits: Array, ids: Array | None, *, branches: bool
) -> tuple[Slots, Array]:
    """Samples a token for each slot's `position`, with the target's own noise, so that the two often agree.

    `ids` has the token of each logit, if they are not in order. A slot past the last is padding.
    """
    vocab_size = slots.bias.shape[1]

    def of_logits(by_token: Array) -> Array:
        return by_token if ids is None else by_token[:, ids]

    logits = logits[:, :vocab_size] if ids is None else jnp.where(ids < vocab_size, logits, -jnp.inf)
    logits += of_logits(slots.bias[slot])
    settings = slots.settings_of(slot)
    scores = when(
        ((settings.temperature > 0) & (slot < len(slots.cursor))).any(),
        lambda: logits + settings.temperature[:, None] * of_logits(noise(settings, position, vocab_size)),
        lambda: logits,
        branches=branches,
    )
    best = jnp.argmax(scores, axis=-1)
    token = best if ids is None else jnp.minimum(ids[best], vocab_size - 1)
    return slots._replace(tokens=slots.tokens.at[slot, position].set(token, mode="drop")), token
