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

from jaxserve.core.plan import Place
from jaxserve.models.context import Blueprint
from jaxserve.models.layers.gated_delta import State
from jaxserve.models.sharding import TENSOR, total_bytes
from jaxserve.runtime.device_model import Stack
from pallas_kernels.paged_attention.pool import Scaled

FORMAT = "1"


def identify(stacks: Sequence[Stack]) -> dict[str, str]:
    target, *draft = stacks
    blueprint = target.programs.blueprint
    spec, size = blueprint.spec, blueprint.mesh.shape[TENSOR]
    repeats = any(size > stack.programs.blueprint.spec.kv_heads for stack in stacks)
    return {
        "handoff format": FORMAT,
        "config": digest(replace(spec, context=1, quantization="none")),
        "--dtype": np.dtype(blueprint.dtype).name,
        "--quantization": blueprint.quantization,
        "--kv-cache-dtype": np.dtype(blueprint.kv_dtype or blueprint.dtype).name,
        "--page-size": str(target.programs.shapes.page_size),
        "--batch-invariant": str(blueprint.invariant).lower(),
        "--tensor-parallel-size": str(size) if repeats or spec.delta else f"at most {spec.kv_heads}",
        "weights": digest(target.digests),
        "draft model": digest(draft[0].digests) if draft else "none",
    }


def digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]


def read_piece(stacks: Sequence[Stack], place: Place) -> bytes:
    items = []
    for stack in stacks[: 1 if place.is_state else None]:
        item = stack.places[place.is_state].read(place.number)
        items.append(_sent(item) if place.is_state else _turn(item, stack.programs.blueprint, striping=False))
    return b"".join(np.ascontiguousarray(leaf).view(np.uint8).data for leaf in jax.tree.leaves(items))


def write_piece(stacks: Sequence[Stack], place: Place, data: bytes) -> bool:
    """False, with nothing written, if it has the wrong size."""
    stacks = stacks[: 1 if place.is_state else None]
    described = [stack.programs.kinds[place.is_state].item for stack in stacks]
    leaves, structure = jax.tree.flatten(list(map(_sent, described)))
    if len(data) != total_bytes(leaves):
        return False
    parts = np.split(np.frombuffer(data, np.uint8), np.cumsum(list(map(total_bytes, leaves)))[:-1])
    arrays = [part.view(leaf.dtype).reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
    for stack, item, whole in zip(stacks, jax.tree.unflatten(structure, arrays), described, strict=True):
        if place.is_state:
            item = item._replace(aside=jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), whole.aside))
        else:
            item = _turn(item, stack.programs.blueprint, striping=True)
        stack.places[place.is_state].write(place.number, item)
    return True


def _sent(item: Any) -> Any:
    return item._replace(aside=None) if isinstance(item, State) else item


def _turn(page: Any, blueprint: Blueprint, *, striping: bool) -> Any:
    """From the pool's order, [device, stripe, head, cell], to [device, head, cell, stripe], or back. Shapes stay."""
    split, stripes = blueprint.mesh.shape[TENSOR], blueprint.stripes

    def turn(leaf: Any, width: int) -> Any:
        sides = (-1, stripes) if striping else (stripes, -1)
        return leaf.reshape(len(leaf) * split, *sides, width).swapaxes(1, 2).reshape(leaf.shape)

    if isinstance(page, Scaled):
        return Scaled(turn(page.lines, page.lines.shape[-1]), turn(page.scales, 1))
    return turn(page, page.shape[-1])
