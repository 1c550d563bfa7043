"""The pure functions that run a draft head: `follow` after every step has sampled, and `propose` for each draft."""

import jax.numpy as jnp
from jax import Array

from jaxserve.models.decoder import Cache, EmbeddingAndHead
from jaxserve.models.draft_head import Head
from jaxserve.models.layers.basic import AttentionMetadata
from jaxserve.runtime.step.drafts import append_drafts
from jaxserve.runtime.step.forward import DeviceBatch, for_equal_shares
from jaxserve.runtime.step.slots import Slots
from pallas_kernels.ragged import Rows, running_sums


def follow(
    modules: tuple[Head, EmbeddingAndHead],
    pool: Cache,
    slots: Slots,
    hidden: Array,
    batch: DeviceBatch,
    features: list[Array],
    *,
    tokens: int,
    rows: int,
) -> tuple[Cache, Array]:
    """Stores the head's KV for each of the step's tokens, and returns each row's last confirmed state `[rows, hidden]`.

    The token after each is in its slot by now, from the prompt or from the sampler. What is stored for a rejected
    draft lies past the cursor, and is overwritten before it is read.
    """
    head, target = modules
    fit = for_equal_shares(head.model_context, tokens)
    states = head.read_target(target, fit(hidden), list(map(fit, features)))
    positions = fit(batch.token_position)
    most = min(tokens, rows)
    own = Rows(batch.size[:most], batch.start[:most], batch.slot[:most], _table(head, slots))
    metadata = AttentionMetadata(own, own.count, 0 * own.count, positions, fit(batch.token_prompt_size))
    pool = head.write_kv(target, slots.tokens[fit(batch.token_slot), positions + 1], states, pool, metadata)
    sizes = batch.size[:rows]
    last = running_sums(sizes) - sizes + slots.cursor[batch.slot[:rows]] - 1 - batch.start[:rows]
    return pool, states[jnp.clip(last, 0, tokens - 1)]


def propose(
    modules: tuple[Head, EmbeddingAndHead],
    pool: Cache,
    slots: Slots,
    states: Array,
    batch: DeviceBatch,
    chosen: Array,
    *,
    branches: bool,
) -> tuple[Cache, Slots, Array, Array]:
    """Drafts one more token for some of the batch's rows. Returns the next `states`, and the drafts last.

    `chosen` has those rows' numbers, then numbers past the last row as padding, and last how many drafts they have.
    """
    head, target = modules
    fit = for_equal_shares(head.model_context, len(chosen) - 1)
    row = chosen[: min(len(chosen) - 1, len(states))]
    real = row < len(states)
    slot = jnp.where(real, batch.slot[row], 0)
    position = jnp.where(real, slots.cursor[slot] - 1 + chosen[-1], 0)
    own = Rows(real.astype(jnp.int32), position, slot, _table(head, slots))
    metadata = AttentionMetadata(own, own.count, 0 * own.count, fit(position), fit(slots.settings_of(slot).prompt_size))
    following, normed, pool = head(target, fit(slots.tokens[slot, position + 1]), fit(states[row]), pool, metadata)
    logits, ids = head.logits(target, normed[: len(row)])
    slot = jnp.where(real, slot, len(slots.cursor))
    slots, drafts = append_drafts(slots, slot, position + 2, logits, ids, branches=branches)
    return pool, slots, states.at[row].set(following[: len(row)], mode="drop"), drafts


def _table(head: Head, slots: Slots) -> Array:
    table: Array = slots.page_tables[head.model_context.borrowed_table]
    return table
