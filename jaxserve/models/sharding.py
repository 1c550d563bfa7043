"""Tensor, context and expert parallelism: one table from an array's named axes to the mesh."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxserve.config.parallel import Split
from pallas_kernels import round_up

CONTEXT, TENSOR = "context", "tensor"
RULES: dict[str, str | tuple[str, ...] | None] = {
    "heads": TENSOR,
    "kv_heads": TENSOR,
    "mlp": TENSOR,
    "vocab": TENSOR,
    "whole_experts": TENSOR,
    "pool_heads": (TENSOR, CONTEXT),  # a pool has each KV head once for each context-parallel rank
    "chunk": CONTEXT,  # the tokens of a step that is large enough to divide
    "hidden": None,
    "whole_mlp": None,
    "layer_embedding": None,
    "head_dim": None,
    "rank": None,
    "tokens": None,
    "positions": None,
    "pages": None,
    "experts": None,
    "slots": None,
    "taps": None,
    "drafts": None,
    "key_dim": None,
    "parts": None,
    "tile": None,
    "one": None,
}
POOL_AXES = "pages", "pool_heads"  # the leading axes of each of a pool's arrays


def partition(*axes: str) -> PartitionSpec:
    return PartitionSpec(*(RULES[axis] for axis in axes))


def placement(mesh: Mesh, *axes: str) -> NamedSharding:
    """Returns the sharding of an array with these axes. With no axes, every device has a whole copy."""
    return NamedSharding(mesh, partition(*axes))


def stored_kv_heads(kv_heads: int, mesh: Mesh) -> int:
    """Counts KV heads with their repeats. With more devices than heads, each device has a copy: 0, 0, 1, 1."""
    return max(kv_heads, mesh.shape[TENSOR])


def padded_rows(rows: int, mesh: Mesh) -> np.ndarray:
    """Returns an order for a table's rows that the devices can share equally. The padding repeats the first rows."""
    return np.arange(round_up(rows, mesh.shape[TENSOR])) % rows


def interleave(sizes: Sequence[int], mesh: Mesh) -> np.ndarray:
    """Returns an order for the rows of stacked parts of these sizes, in which each device's share lies together."""
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return np.concatenate([part.reshape(mesh.shape[TENSOR], -1) for part in parts], axis=1).ravel()


def make_mesh(devices: Sequence[jax.Device], split: Split = Split()) -> Mesh:  # noqa: B008 - a tuple
    """Returns the mesh. Tensor parallelism communicates most, so it gets neighbouring devices."""
    return Mesh(np.array(devices[: split.devices]).reshape(split.context, split.tensor), (CONTEXT, TENSOR))


def total_bytes(tree: Any) -> int:
    """Returns the bytes of one whole copy, however it is spread over devices."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)
