"""The pure functions that make drafts. A wrong draft costs time, and changes no output."""

import jax.numpy as jnp
from jax import Array

from jaxserve.models.decoder import EmbeddingAndHead
from jaxserve.runtime.step.forward import DeviceBatch
from jaxserve.runtime.step.sampling import noise, when
from jaxserve.runtime.step.slots import Slots

LONGEST_MATCH = 4  # tokens


def look_up(slots: Slots, step: DeviceBatch, *, rows: int, most: int) -> tuple[Slots, Array]:
    """Draft what followed the longest earlier match of each row's last tokens; of equal matches, the latest."""
    slot = step.slot[:rows]
    tokens, newest = slots.tokens[slot], slots.cursor[slot, None]
    context = tokens.shape[1]
    place = jnp.arange(context)
    matching, length = place < newest, jnp.zeros_like(tokens)
    for back in range(LONGEST_MATCH):
        wanted = jnp.take_along_axis(tokens, jnp.maximum(newest - back, 0), axis=1)
        matching &= (jnp.roll(tokens, back, axis=1) == wanted) & (place >= back)
        length += matching
    end = jnp.where(place < newest, length * context + place, 0).max(axis=1, keepdims=True) % context
    # What follows a near match runs into the newest token, and then repeats.
    index = jnp.arange(most)
    drafts = jnp.take_along_axis(tokens, end + 1 + index % jnp.maximum(newest - end, 1), axis=1, mode="clip")
    where = jnp.where(step.samples[:rows, None] > 0, newest + 1 + index, context)
    return slots._replace(tokens=slots.tokens.at[slot[:, None], where].set(drafts, mode="drop")), drafts


def guess(
    stem: EmbeddingAndHead, slots: Slots, hidden: Array, step: DeviceBatch, *, rows: int, branches: bool
) -> tuple[Slots, Array]:
    """A draft model's token after each row's one. It draws with the target's own noise, so the two often agree."""
    slot, position = step.slot[:rows], step.start[:rows] + 1
    logits = stem.logits(hidden[:rows], slots.bias.shape[1]) + slots.bias[slot]
    settings = slots.settings_of(slot)
    scores = when(
        ((settings.temperature > 0) & (step.size[:rows] > 0)).any(),
        lambda: logits + settings.temperature[:, None] * noise(settings, position, logits.shape[1]),
        lambda: logits,
        branches=branches,
    )
    token = jnp.argmax(scores, axis=-1)
    return slots._replace(tokens=slots.tokens.at[slot, position].set(token, mode="drop")), token
