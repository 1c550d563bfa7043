"""The middle of a step, as a pure function: a block of layers, between `step.begin` and `step.sample`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.config.cache_layout import CacheIndex
from jaxserve.models.decoder import Cache, Layer
from jaxserve.models.layers.basic import AttentionMetadata
from jaxserve.runtime.step.forward import DeviceBatch
from pallas_kernels.add_norm import Update, add
from pallas_kernels.paged_attention import Rows


def run_layers(
    layers: Sequence[Layer],
    caches: list[Cache],
    hidden: Array,
    step: DeviceBatch,
    tables: Sequence[Array],
    *,
    places: Sequence[CacheIndex],
    tokens: int,
) -> tuple[list[Cache], Array]:
    model_context, most, caches = layers[0].model_context, min(tokens, len(tables[0])), list(caches)
    spare = -tokens % model_context.cp_size if model_context.token_axis(tokens) == "chunk" else 0  # for equal shares
    x = jnp.pad(hidden[:tokens], ((0, spare), (0, 0)))
    by_token = [jnp.pad(values[:tokens], (0, spare)) for values in (step.token_position, step.token_prompt_size)]
    update = Update(jnp.zeros_like(x)[None])
    for layer, (cache, table) in zip(layers, places, strict=True):
        rows = Rows(step.size[:most], step.start[:most], step.slot[:most], tables[table])
        where = AttentionMetadata(rows, step.advance[:most], step.drafts[:most], *by_token)
        x, update, caches[cache] = _run_layer(layer, x, update, caches[cache], where)
    return caches, hidden.at[:tokens].set(model_context.spread(add(x, update))[:tokens])


_run_layer = jax.jit(Layer.__call__)  # so that a layer is traced and lowered once, not once for each use
