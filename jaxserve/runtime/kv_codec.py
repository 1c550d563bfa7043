"""Turns a page or a recurrent state into the bytes of a KV transfer: each model's arrays in turn, with no header.

A page's tokens are in order of position, so that servers with different context parallelism can exchange them. Of
latents it has one copy with no padding, so their tensor parallelism and their chips may differ too.
"""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

import jax
import numpy as np

from jaxserve.core.plan import SwapBuffer
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.gated_delta import State
from jaxserve.models.sharding import TENSOR, total_bytes
from jaxserve.runtime.device_model import DeviceModel
from jaxserve.runtime.step.caches import Item
from pallas_kernels.paged_attention.pool import Scaled, kv_vectors

FORMAT = "1"


def identify(models: Sequence[DeviceModel]) -> dict[str, str]:
    """Returns all that the bytes depend on besides the tokens. Two servers can exchange KV only if it is the same."""
    target, *draft = models
    model_context = target.programs.model_context
    spec = model_context.spec
    size = model_context.mesh.shape[TENSOR]
    contexts = [model.programs.model_context for model in models]
    by_head = [one for one in contexts if not one.spec.latent]
    # Repeated heads, and the sections of a page, lie in an order that depends on the number of devices.
    by_device = spec.delta or any(size > one.spec.kv_heads or one.layout.pool_heads for one in by_head)
    usual_size = "any" if spec.latent else f"at most {spec.kv_heads}"
    return {
        "handoff format": FORMAT,
        "config": digest(replace(spec, context=1, quantization="none")),
        "--dtype": np.dtype(model_context.dtype).name,
        "--quantization": model_context.quantization,
        "--kv-cache-dtype": np.dtype(model_context.kv_dtype or model_context.dtype).name,
        "--page-size": str(target.programs.shapes.page_size),
        "--batch-invariant": str(model_context.invariant).lower(),
        "--tensor-parallel-size": str(size) if by_device else usual_size,
        "weights": digest(target.digests),
        "draft model": digest(draft[0].digests) if draft else "none",
    }


def digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]


def read_chunk(models: Sequence[DeviceModel], buffer: SwapBuffer) -> bytes:
    items = []
    for model in models[: 1 if buffer.is_state else None]:
        item = model.swap_stores[buffer.is_state].read(buffer.number)
        model_context = model.programs.model_context
        items.append(_sent(item if buffer.is_state else _reorder(item, model_context, to_pool=False), model_context))
    return b"".join(np.ascontiguousarray(leaf).view(np.uint8).data for leaf in jax.tree.leaves(items))


def write_chunk(models: Sequence[DeviceModel], buffer: SwapBuffer, data: bytes) -> bool:
    """Returns False, with nothing written, if the data has the wrong size."""
    models = models[: 1 if buffer.is_state else None]
    described = [model.programs.kinds[buffer.is_state].item for model in models]
    blanks = jax.tree.map(lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape), described)
    sent = [_sent(item, model.programs.model_context) for model, item in zip(models, blanks, strict=True)]
    leaves, structure = jax.tree.flatten(sent)
    if len(data) != total_bytes(leaves):
        return False
    parts = np.split(np.frombuffer(data, np.uint8), np.cumsum(list(map(total_bytes, leaves)))[:-1])
    arrays = [part.view(leaf.dtype).reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
    for model, item, whole in zip(models, jax.tree.unflatten(structure, arrays), described, strict=True):
        if buffer.is_state:
            zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), [one.pending_state for one in whole])
            item = [state._replace(pending_state=pending) for state, pending in zip(item, zeros, strict=True)]
        else:
            model_context = model.programs.model_context
            item = _reorder(_for_every_device(item, model_context), model_context, to_pool=True)
        model.swap_stores[buffer.is_state].write(buffer.number, item)
    return True


def _sent(item: Item, model_context: ModelContext) -> Item:
    """Leaves out the state that is pending on drafts, which a prompt never has, and a latent's copies and padding."""
    if isinstance(item[0], State):
        return [state._replace(pending_state=None) for state in item]
    spec = model_context.spec
    if not spec.latent:
        return item
    (pool,) = jax.tree.map(lambda leaf: leaf[:, : model_context.cp_size], item)
    return [_with_rope_lanes(pool, spec.head_dim, spec.latent.rank)]


def _for_every_device(page: Item, model_context: ModelContext) -> Item:
    """Puts back the copies and the padding that `_sent` leaves out of a page."""
    spec = model_context.spec
    if not spec.latent:
        return page
    (pool,) = jax.tree.map(lambda leaf: np.tile(leaf, (1, model_context.mesh.shape[TENSOR], 1, 1)), page)
    return [_with_rope_lanes(pool, model_context.kernels.rope_key_lanes(spec.head_dim), spec.latent.rank)]


def _with_rope_lanes(pool: Any, lanes: int, rank: int) -> Any:
    """Cuts each rope key to so many lanes, or pads it with zeros."""
    keys, latents = np.split(kv_vectors(pool), [-rank], axis=-1)
    padding = np.zeros_like(keys, shape=(*keys.shape[:-1], max(lanes - keys.shape[-1], 0)))
    vectors = np.concatenate([keys[..., :lanes], padding, latents], axis=-1)
    return Scaled._make((vectors, pool.scales)) if isinstance(pool, Scaled) else vectors


def _reorder(page: Item, model_context: ModelContext, *, to_pool: bool) -> Item:
    """Turns the pool's `[device, rank, head, position]` into `[device, head, position, rank]`, or back. Shapes stay."""
    split = model_context.mesh.shape[TENSOR]
    cp_size = model_context.cp_size

    def reorder(leaf: Any, width: int) -> Any:
        sides = (-1, cp_size) if to_pool else (cp_size, -1)
        return leaf.reshape(len(leaf) * split, *sides, width).swapaxes(1, 2).reshape(leaf.shape)

    def reorder_pool(pool: Any) -> Any:
        if isinstance(pool, Scaled):
            return Scaled(reorder(pool.vectors, pool.vectors.shape[-1]), reorder(pool.scales, 1))
        return reorder(pool, pool.shape[-1])

    return list(map(reorder_pool, page))
