"""Tensor, context and expert parallelism: one table from an array's named axes to the mesh."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxserve.config.model import ModelSpec
from jaxserve.config.parallel import Split

CONTEXT, TENSOR = "context", "tensor"
RULES: dict[str, str | tuple[str, ...] | None] = {
    "heads": TENSOR,
    "kv_heads": TENSOR,
    "mlp": TENSOR,
    "vocab": TENSOR,
    "whole_experts": TENSOR,
    "striped_heads": (TENSOR, CONTEXT),  # a pool has each KV head once for each stripe
    "chunk": CONTEXT,  # the tokens of a step that is large enough to divide
    "hidden": None,
    "whole_mlp": None,
    "head_dim": None,
    "tokens": None,
    "positions": None,
    "pages": None,
    "experts": None,
    "slots": None,
    "taps": None,
    "drafts": None,
    "key_dim": None,
    "parts": None,
    "one": None,
}
POOL_AXES = "pages", "striped_heads"  # the leading ones of each of a pool's arrays


def partition(*axes: str) -> PartitionSpec:
    return PartitionSpec(*(RULES[axis] for axis in axes))


def placement(mesh: Mesh, *axes: str) -> NamedSharding:
    """With no axes, a whole copy on every device."""
    return NamedSharding(mesh, partition(*axes))


def stored_kv_heads(spec: ModelSpec, mesh: Mesh) -> int:
    """With more devices than KV heads, each head is repeated (0, 0, 1, 1), so that every device has its own."""
    return max(spec.kv_heads, mesh.shape[TENSOR])


def make_mesh(devices: Sequence[jax.Device], split: Split = Split()) -> Mesh:  # noqa: B008 - a tuple
    """Tensor parallelism talks most, so it gets neighbouring devices."""
    return Mesh(np.array(devices[: split.devices]).reshape(split.context, split.tensor), (CONTEXT, TENSOR))


def total_bytes(tree: Any) -> int:
    """Of one whole copy, however it is spread over devices."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)
