"""A step as pure functions: `begin`, `run_layers` for each block of layers, then `sample` and perhaps `score`.

The first two are compiled for each bucket of tokens, and `sample` for each bucket of rows. What passes between them
has the largest bucket's shape, so that the numbers of programs add and do not multiply.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.core.layout import Place
from jaxserve.models.decoder import Cache, Layer, Stem
from jaxserve.models.layers import Tokens
from jaxserve.runtime.batch import Batch
from jaxserve.runtime.sampling import Choice, describe
from jaxserve.runtime.slots import Slots
from pallas_kernels.paged_attention import Rows
from pallas_kernels.paged_attention.layout import expand


class Step(NamedTuple):
    """The batch as the device sees it, with positions read from its own cursors. Each field is `[budget]`."""

    slot: Array  # of a row
    count: Array  # type: ignore[assignment]
    advance: Array  # how many of those tokens move the cursor
    start: Array
    samples: Array
    token_slot: Array  # of a token
    token_position: Array


def bind(slots: Slots, slot: Array, values: Slots) -> Slots:
    return jax.tree.map(lambda field, value: field.at[slot].set(value), slots, values)


def export_items(caches: list[Cache], items: Array) -> list[Cache]:
    """A copy of each page or slot, in which the caches stand where the pages or slots did."""
    stacked = jax.tree.map(lambda *arrays: jnp.stack([array[items] for array in arrays], axis=1), *caches)
    return [jax.tree.map(itemgetter(item), stacked) for item in range(len(items))]


def import_items(caches: list[Cache], items: Array, contents: list[Cache]) -> tuple[list[Cache], Array]:
    """Also returns something to wait on, since the caches are donated to the next program."""
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays, axis=1), *contents)
    news = [jax.tree.map(itemgetter(number), stacked) for number in range(len(caches))]
    return jax.tree.map(lambda array, new: array.at[items].set(new), caches, news), items + 1


def begin(stem: Stem, slots: Slots, packed: Array, *, tokens: int) -> tuple[Slots, Step, Array]:
    """Embed each row's next tokens into `[budget, hidden]`, and move the cursors past them."""
    batch = Batch.of(packed)
    budget = len(batch.slot)
    start = slots.cursor[batch.slot]
    row, index, real = expand(batch.count[: len(slots.cursor)], jnp.arange(tokens))
    slot, position = jnp.where(real, batch.slot[row], 0), jnp.where(real, start[row] + index, 0)
    hidden = stem.embed(slots.tokens[slot, position], position)
    slots = slots._replace(
        cursor=slots.cursor.at[batch.slot].add(batch.advance, mode="drop"),
        page_tables=[
            table.at[batch.table_slot[:tokens], batch.table_index[:tokens]].set(pages[:tokens], mode="drop")
            for table, pages in zip(slots.page_tables, batch.pages, strict=True)
        ],
    )

    def padded(array: Array) -> Array:
        return jnp.zeros((budget, *array.shape[1:]), array.dtype).at[:tokens].set(array)

    return (
        slots,
        Step(batch.slot, batch.count, batch.advance, start, batch.samples, padded(slot), padded(position)),
        padded(hidden),
    )


def run_layers(
    layers: Sequence[Layer],
    caches: list[Cache],
    hidden: Array,
    step: Step,
    tables: Sequence[Array],
    *,
    places: Sequence[Place],
    tokens: int,
) -> tuple[list[Cache], Array]:
    most, x, caches = min(tokens, len(tables[0])), hidden[:tokens], list(caches)
    for layer, (cache, table) in zip(layers, places, strict=True):
        rows = Rows(step.count[:most], step.start[:most], step.slot[:most], tables[table])
        where = Tokens(rows, step.advance[:most], step.token_position[:tokens])
        x, caches[cache] = _run_layer(layer, x, caches[cache], where)
    return caches, hidden.at[:tokens].set(x)


_run_layer = jax.jit(Layer.__call__)  # so that a layer is traced and lowered once, not once for each use


def sample(
    stem: Stem, slots: Slots, hidden: Array, step: Step, *, rows: int, choose: Callable[..., Choice]
) -> tuple[Slots, tuple[Array, Choice]]:
    """Append a token to each slot whose row samples. Also returns the cursors.

    A row in the middle of its prompt gets logits too: they show whether the KV that it wrote is finite.
    """
    slot, count, advance, samples = step.slot[:rows], step.count[:rows], step.advance[:rows], step.samples[:rows] > 0
    cursor = step.start[:rows] + advance
    last = jnp.cumsum(count) - count + jnp.maximum(advance - 1, 0)
    logits = stem.logits(hidden[last], slots.bias.shape[1])
    choice = choose(logits, slots, slot, cursor, samples)
    slot = jnp.where(samples, slot, len(slots.cursor))
    slots = slots._replace(
        tokens=slots.tokens.at[slot, cursor].set(choice.token, mode="drop"),
        in_output=slots.in_output.at[slot, choice.token].add(1, mode="drop"),
    )
    return slots, (cursor, choice)


def score(stem: Stem, slots: Slots, hidden: Array, step: Step, tile: Array, alternatives: Array) -> Choice:
    """Logprobs of the tokens that follow those of the batch listed in `tile`."""
    logits = stem.logits(hidden[tile], slots.bias.shape[1])
    return describe(logits, slots.tokens[step.token_slot[tile], step.token_position[tile] + 1], alternatives)
