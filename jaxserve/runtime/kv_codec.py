"""A page or a recurrent state as the bytes of a handoff: each model's arrays in turn, with no header.

A page's tokens are in order of position, so that servers with other stripes can exchange them. `identify` gives all
else that the bytes depend on.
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
from pallas_kernels.paged_attention.pool import Scaled

FORMAT = "1"


def identify(device_models: Sequence[DeviceModel]) -> dict[str, str]:
    target, *draft = device_models
    model_context = target.programs.model_context
    spec, size = model_context.spec, model_context.mesh.shape[TENSOR]
    repeats = any(size > device_model.programs.model_context.spec.kv_heads for device_model in device_models)
    return {
        "handoff format": FORMAT,
        "config": digest(replace(spec, context=1, quantization="none")),
        "--dtype": np.dtype(model_context.dtype).name,
        "--quantization": model_context.quantization,
        "--kv-cache-dtype": np.dtype(model_context.kv_dtype or model_context.dtype).name,
        "--page-size": str(target.programs.shapes.page_size),
        "--batch-invariant": str(model_context.invariant).lower(),
        "--tensor-parallel-size": str(size) if repeats or spec.delta else f"at most {spec.kv_heads}",
        "weights": digest(target.digests),
        "draft model": digest(draft[0].digests) if draft else "none",
    }


def digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]


def read_piece(device_models: Sequence[DeviceModel], place: SwapBuffer) -> bytes:
    items = []
    for device_model in device_models[: 1 if place.is_state else None]:
        item = device_model.places[place.is_state].read(place.number)
        items.append(
            _sent(item) if place.is_state else _turn(item, device_model.programs.model_context, striping=False)
        )
    return b"".join(np.ascontiguousarray(leaf).view(np.uint8).data for leaf in jax.tree.leaves(items))


def write_piece(device_models: Sequence[DeviceModel], place: SwapBuffer, data: bytes) -> bool:
    """False, with nothing written, if it has the wrong size."""
    device_models = device_models[: 1 if place.is_state else None]
    described = [device_model.programs.kinds[place.is_state].item for device_model in device_models]
    leaves, structure = jax.tree.flatten(list(map(_sent, described)))
    if len(data) != total_bytes(leaves):
        return False
    parts = np.split(np.frombuffer(data, np.uint8), np.cumsum(list(map(total_bytes, leaves)))[:-1])
    arrays = [part.view(leaf.dtype).reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
    for device_model, item, whole in zip(device_models, jax.tree.unflatten(structure, arrays), described, strict=True):
        if place.is_state:
            zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), [one.pending_state for one in whole])
            item = [state._replace(pending_state=pending) for state, pending in zip(item, zeros, strict=True)]
        else:
            item = _turn(item, device_model.programs.model_context, striping=True)
        device_model.places[place.is_state].write(place.number, item)
    return True


def _sent(item: Item) -> Item:
    return [cache._replace(pending_state=None) if isinstance(cache, State) else cache for cache in item]


def _turn(page: Item, model_context: ModelContext, *, striping: bool) -> Item:
    """From the pool's order, [device, stripe, head, cell], to [device, head, cell, stripe], or back. Shapes stay."""
    split, cp_size = model_context.mesh.shape[TENSOR], model_context.cp_size

    def turn(leaf: Any, width: int) -> Any:
        sides = (-1, cp_size) if striping else (cp_size, -1)
        return leaf.reshape(len(leaf) * split, *sides, width).swapaxes(1, 2).reshape(leaf.shape)

    def turn_pool(pool: Any) -> Any:
        if isinstance(pool, Scaled):
            return Scaled(turn(pool.lines, pool.lines.shape[-1]), turn(pool.scales, 1))
        return turn(pool, pool.shape[-1])

    return list(map(turn_pool, page))
