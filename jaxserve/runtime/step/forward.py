"""A step as pure functions: `begin`, `run_layers` for each block of layers, then `sample` and perhaps `score`.

The first two are compiled for each bucket of tokens, and `sample` for each bucket of rows. What passes between them
has the largest bucket's shape, so that the numbers of programs add and do not multiply.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.core.shapes import Shapes
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import EmbeddingAndHead
from jaxserve.models.layers.gated_delta import State, accept_drafts
from jaxserve.runtime.step.batch import Batch, pages_a_token
from jaxserve.runtime.step.sampling import NO_TOKEN, Choice, SamplingMetadata, describe
from jaxserve.runtime.step.selection import row_major
from jaxserve.runtime.step.slots import Slots
from pallas_kernels.paged_attention.layout import expand


class DeviceBatch(NamedTuple):
    """The batch as the device sees it, with positions read from its own cursors. Each field is `[budget]`."""

    slot: Array  # of a row
    size: Array
    advance: Array  # how many of those tokens move the cursor
    drafts: Array  # and how many more may
    start: Array
    samples: Array
    token_slot: Array  # of a token
    token_position: Array
    token_prompt_size: Array


class Sampled(NamedTuple):
    cursor: Array  # of a row
    accepted: Array  # of its drafts
    finite: Array
    choice: Choice  # of a pick: a row has one, and one more after each draft


def begin(
    stem: EmbeddingAndHead, slots: Slots, packed: Array, *, tokens: int, shapes: Shapes
) -> tuple[Slots, DeviceBatch, Array]:
    """Embed each row's next tokens into `[budget, hidden]`, and move the cursors past them."""
    budget = shapes.max_num_batched_tokens
    batch, named = Batch.of(packed[:, :budget]), Batch.of(packed[:, : tokens * pages_a_token(shapes)])
    start = slots.cursor[batch.slot] + batch.offset
    row, index, real = expand(batch.size[: len(slots.cursor)], jnp.arange(tokens))
    slot, position = jnp.where(real, batch.slot[row], 0), jnp.where(real, start[row] + index, 0)
    hidden = stem.embed(slots.tokens[slot, position], position)
    slots = slots._replace(
        cursor=slots.cursor.at[batch.slot].add(batch.advance, mode="drop"),
        page_tables=[
            table.at[named.table_slot, named.table_index].set(pages, mode="drop")
            for table, pages in zip(slots.page_tables, named.pages, strict=True)
        ],
    )

    def padded(array: Array) -> Array:
        return jnp.zeros((budget, *array.shape[1:]), array.dtype).at[:tokens].set(array)

    by_row = batch.slot, batch.size, batch.advance, batch.drafts, start, batch.samples
    by_token = slot, position, slots.settings_of(slot).prompt_size
    return slots, DeviceBatch(*by_row, *map(padded, by_token)), padded(hidden)


def sample(
    stem: EmbeddingAndHead,
    slots: Slots,
    hidden: Array,
    step: DeviceBatch,
    masks: Array,
    *,
    size: int,
    most_drafts: int,
    choose: Callable[[Array, Slots, SamplingMetadata], Choice],
) -> tuple[Slots, Sampled]:
    """Append a token to each slot whose row samples, and another for as long as the last was the next draft.

    Each is drawn just as it would be in a step of its own, so drafts change no output. A row in the middle of its
    prompt gets logits too: they show whether the KV that it wrote is finite.
    """
    rows, picks = jax.tree.map(lambda field: field[:size], step), jnp.arange(size)
    each = jnp.where(rows.size > 0, 1 + rows.drafts, 0)
    row, index, real = expand(each, picks) if most_drafts else (picks, 0 * picks, each > 0)
    slot, position = rows.slot[row], (rows.start + rows.advance)[row] + index
    back, live = jnp.arange(1, most_drafts + 1), real & (rows.samples[row] > 0)
    earlier = jnp.where(back <= index[:, None], slots.tokens[slot[:, None], position[:, None] - back], NO_TOKEN)
    last = (jnp.cumsum(rows.size) - rows.size + jnp.maximum(rows.advance - 1, 0))[row] + index
    logits = stem.logits(hidden[last], slots.bias.shape[1])
    choice = choose(logits, slots, SamplingMetadata(slot, position, live, earlier, masks[:size]))

    accepted, finite = jnp.zeros_like(picks), choice.finite
    if most_drafts:
        ends = (choice.token != slots.tokens[slot, position]) | slots.is_stop[slot, choice.token] | ~finite
        ends_before = jnp.cumsum(ends) - ends
        live &= ends_before == ends_before[picks - index]
        accepted = accepted.at[row].add(live & (index > 0))
        finite = finite[jnp.cumsum(each) - each + accepted]
        slots = slots._replace(cursor=slots.cursor.at[rows.slot].add(accepted, mode="drop"))
    slot = jnp.where(live, slot, len(slots.cursor))
    slots = slots._replace(
        tokens=slots.tokens.at[slot, position].set(choice.token, mode="drop"),
        in_output=slots.in_output.at[slot, choice.token].add(1, mode="drop"),
    )
    return slots, Sampled(rows.start + rows.advance + accepted, accepted, finite, choice)


def settle(states: list[State], cursor: Array, step: DeviceBatch, *, model_context: ModelContext) -> list[State]:
    """Take every recurrent layer's state through the drafts that `sample` accepted."""
    rows = jax.tree.map(lambda field: field[: len(cursor)], step)
    accepted = jnp.where(rows.drafts > 0, cursor[rows.slot] - rows.start - rows.advance, 0)
    return [accept_drafts(state, rows.slot, accepted, model_context) for state in states]


def score(
    stem: EmbeddingAndHead,
    slots: Slots,
    hidden: Array,
    step: DeviceBatch,
    tile: Array,
    alternatives: Array,
    *,
    branches: bool,
) -> Choice:
    """Logprobs of the tokens that follow those of the batch listed in `tile`."""
    logits = stem.logits(hidden[tile], slots.bias.shape[1])
    following = slots.tokens[step.token_slot[tile], step.token_position[tile] + 1]
    return describe(logits if branches else row_major(logits), following, alternatives, branches=branches)
