"""A step as pure functions: `begin`, `run_layers` for each block of layers, then `sample`, `score` and `pool`.

The first two are compiled for each bucket of tokens, and `sample` for each bucket of rows. What passes between them
has the largest bucket's shape, so that the numbers of programs add and do not multiply.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.config.cache_layout import CacheIndex
from jaxserve.core.shapes import Shapes
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Cache, EmbeddingAndHead, Layer
from jaxserve.models.layers.basic import AttentionMetadata
from jaxserve.models.layers.gated_delta import State, accept_drafts
from jaxserve.runtime.step.batch import PackedBatch, pages_per_token
from jaxserve.runtime.step.sampling import NO_TOKEN, Choice, SamplingMetadata, with_logprobs
from jaxserve.runtime.step.selection import row_major
from jaxserve.runtime.step.slots import Slots
from pallas_kernels.add_norm import Update, add
from pallas_kernels.ragged import Rows, expand


class DeviceBatch(NamedTuple):
    """The batch as the device sees it, with positions from its cursors. Each field is `[max_num_batched_tokens]`."""

    # One entry for each row.
    slot: Array
    size: Array
    advance: Array  # how many of those tokens move the cursor
    drafts: Array  # and how many more may
    start: Array
    samples: Array
    # One entry for each token.
    token_slot: Array
    token_position: Array
    token_prompt_size: Array


class Activations(NamedTuple):
    """What a model's forward pass makes, and what sampling, scoring and the proposers read."""

    hidden: Array  # [max_num_batched_tokens, hidden], the last layer's output, before the final norm
    batch: DeviceBatch


class Sampled(NamedTuple):
    cursor: Array  # [rows]
    accepted: Array  # [rows] how many drafts were accepted
    finite: Array  # [rows]
    choice: Choice  # an entry for each row, and one more after each of its drafts


class Pooled(NamedTuple):
    states: Array  # [tile, hidden], after the final norm
    logits: Array  # [tile, 1 or 2]


def begin(
    stem: EmbeddingAndHead, slots: Slots, packed: Array, *, tokens: int, shapes: Shapes, runs: Sequence[Sequence[int]]
) -> tuple[Slots, DeviceBatch, Array, list[Array | None]]:
    """Embeds each row's next tokens into `[max_num_batched_tokens, hidden]`, and moves the cursors past them.

    For each block's run of layers it also returns their own embeddings, `[tokens, layers, size]`, if they have any.
    """
    budget = shapes.max_num_batched_tokens
    batch = PackedBatch.of(packed[:, :budget])
    named = PackedBatch.of(packed[:, : tokens * pages_per_token(shapes)])
    start = slots.cursor[batch.slot] + batch.offset
    row, index, real = expand(batch.size[: len(slots.cursor)], jnp.arange(tokens))
    slot = jnp.where(real, batch.slot[row], 0)
    position = jnp.where(real, start[row] + index, 0)
    hidden, by_layer = stem.embed(slots.tokens[slot, position], position)
    by_block = [None if by_layer is None else by_layer[:, list(run)] for run in runs]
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
    return slots, DeviceBatch(*by_row, *map(padded, by_token)), padded(hidden), by_block


def run_layers(
    layers: Sequence[Layer],
    caches: list[Cache],
    hidden: Array,
    batch: DeviceBatch,
    tables: Sequence[Array],
    embeddings: Array | None,
    *,
    indices: Sequence[CacheIndex],
    tokens: int,
    taps: Sequence[int],
) -> tuple[list[Cache], Array, list[Array]]:
    """Runs a block of layers over the first `tokens` of `hidden`. `indices` has each layer's cache and page table.

    For each of `taps` it also returns the residual stream `[tokens, hidden]` after so many of these layers.
    """
    model_context = layers[0].model_context
    most = min(tokens, len(tables[0]))  # rows
    caches = list(caches)
    fit = for_equal_shares(model_context, tokens)
    x = fit(hidden)
    positions = fit(batch.token_position)
    prompt_sizes = fit(batch.token_prompt_size)
    update = Update(jnp.zeros_like(x)[None])
    streams = [(x, update)]
    for number, (layer, (cache, table, section)) in enumerate(zip(layers, indices, strict=True)):
        rows = Rows(batch.size[:most], batch.start[:most], batch.slot[:most], tables[table])
        metadata = AttentionMetadata(rows, batch.advance[:most], batch.drafts[:most], positions, prompt_sizes, section)
        embedding = None if embeddings is None else fit(embeddings[:, number])
        x, update, caches[cache] = _run_layer(layer, x, update, caches[cache], metadata, embedding)
        streams.append((x, update))
    *tapped, output = (model_context.spread(add(*streams[count]))[:tokens] for count in (*taps, -1))
    return caches, hidden.at[:tokens].set(output), tapped


def for_equal_shares(model_context: ModelContext, tokens: int) -> Callable[[Array], Array]:
    """Returns what cuts or pads an array to so many tokens, and to any more that context-parallel ranks need."""
    size = tokens + (-tokens % model_context.cp_size if model_context.token_axis(tokens) == "chunk" else 0)

    def fit(array: Array) -> Array:
        return jnp.pad(array[:tokens], [(0, size - min(len(array), tokens))] + [(0, 0)] * (array.ndim - 1))

    return fit


_run_layer = jax.jit(Layer.__call__)  # so that a layer is traced and lowered once, not once for each use


def sample(
    stem: EmbeddingAndHead,
    slots: Slots,
    hidden: Array,
    batch: DeviceBatch,
    masks: Array,
    *,
    size: int,
    most_drafts: int,
    choose: Callable[[Array, Slots, SamplingMetadata], Choice],
) -> tuple[Slots, Sampled]:
    """Appends a token to each slot whose row samples, and another for as long as the last was the next draft.

    Each is drawn just as it would be in a step of its own, so drafts change no output. A row in the middle of its
    prompt gets logits too: they show whether the KV that it wrote is finite.
    """
    rows = jax.tree.map(lambda field: field[:size], batch)
    draws = jnp.arange(size)
    each = jnp.where(rows.size > 0, 1 + rows.drafts, 0)
    row, index, real = expand(each, draws) if most_drafts else (draws, 0 * draws, each > 0)
    slot = rows.slot[row]
    position = (rows.start + rows.advance)[row] + index
    back = jnp.arange(1, most_drafts + 1)
    live = real & (rows.samples[row] > 0)
    earlier = jnp.where(back <= index[:, None], slots.tokens[slot[:, None], position[:, None] - back], NO_TOKEN)
    last = (jnp.cumsum(rows.size) - rows.size + jnp.maximum(rows.advance - 1, 0))[row] + index
    logits = stem.logits(hidden[last], slots.bias.shape[1], last)
    choice = choose(logits, slots, SamplingMetadata(slot, position, live, earlier, masks[:size]))

    accepted = jnp.zeros_like(draws)
    finite = choice.finite
    if most_drafts:
        ends = (choice.token != slots.tokens[slot, position]) | slots.is_stop[slot, choice.token] | ~finite
        ends_before = jnp.cumsum(ends) - ends
        live &= ends_before == ends_before[draws - index]
        accepted = accepted.at[row].add(live & (index > 0))
        finite = finite[jnp.cumsum(each) - each + accepted]
        slots = slots._replace(cursor=slots.cursor.at[rows.slot].add(accepted, mode="drop"))
    slot = jnp.where(live, slot, len(slots.cursor))
    slots = slots._replace(
        tokens=slots.tokens.at[slot, position].set(choice.token, mode="drop"),
        in_output=slots.in_output.at[slot, choice.token].add(1, mode="drop"),
    )
    return slots, Sampled(rows.start + rows.advance + accepted, accepted, finite, choice)


def commit_states(states: list[State], cursor: Array, batch: DeviceBatch, model_context: ModelContext) -> list[State]:
    """Takes every recurrent layer's state through the drafts that `sample` accepted."""
    rows = jax.tree.map(lambda field: field[: len(cursor)], batch)
    accepted = jnp.where(rows.drafts > 0, cursor[rows.slot] - rows.start - rows.advance, 0)
    return [accept_drafts(state, rows.slot, accepted, model_context) for state in states]


def pool(stem: EmbeddingAndHead, hidden: Array, tile: Array) -> Pooled:
    """Returns what is pooled of some of the batch's tokens. A row of `tile` is a token's index and two logits' ids."""
    states = stem.norm(hidden[tile[:, 0]])
    return Pooled(states, stem.some_logits(states, tile[:, 1:], tile[:, 0]))


def score(
    stem: EmbeddingAndHead,
    slots: Slots,
    hidden: Array,
    batch: DeviceBatch,
    tile: Array,
    alternatives: Array,
    *,
    branches: bool,
) -> Choice:
    """Returns the logprob of the prompt token that follows each of the batch's tokens listed in `tile`."""
    logits = stem.logits(hidden[tile], slots.bias.shape[1], tile)
    following = slots.tokens[batch.token_slot[tile], batch.token_position[tile] + 1]
    return with_logprobs(logits if branches else row_major(logits), following, alternatives, branches=branches)
