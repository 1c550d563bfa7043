"""Tensor parallelism: one table from an array's named axes to the mesh."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxserve.core.errors import InvalidArgument
from jaxserve.core.model_spec import ModelSpec

TENSOR = "tensor"
RULES: dict[str, str | None] = {
    "heads": TENSOR,
    "kv_heads": TENSOR,
    "mlp": TENSOR,
    "vocab": TENSOR,
    "hidden": None,
    "head_dim": None,
    "tokens": None,
    "positions": None,
    "pages": None,
    "experts": None,
    "slots": None,
    "taps": None,
    "drafts": None,
    "key_dim": None,
    "one": None,
}
POOL_AXES = "pages", "kv_heads"  # the leading ones of each of a pool's arrays


def partition(*axes: str) -> PartitionSpec:
    return PartitionSpec(*(RULES[axis] for axis in axes))


def placement(mesh: Mesh, *axes: str) -> NamedSharding:
    """With no axes, a whole copy on every device."""
    return NamedSharding(mesh, partition(*axes))


def stored_kv_heads(spec: ModelSpec, mesh: Mesh) -> int:
    """With more devices than KV heads, each head is repeated (0, 0, 1, 1), so that every device has its own."""
    return max(spec.kv_heads, mesh.shape[TENSOR])


def _divided(spec: ModelSpec) -> dict[str, int]:
    """The sizes that the devices must divide, besides the heads', as an error names them."""
    sizes = {"an MLP of {}": spec.mlp_size} if not all(kind.sparse for kind in spec.kinds) else {}
    if spec.experts:
        sizes |= {"experts of {}": spec.experts.size, "a shared expert of {}": spec.experts.shared_size}
    if spec.delta:
        sizes["{} linear key heads"] = spec.delta.key_heads
    return {name.format(size): size for name, size in sizes.items() if size}


def possible_splits(spec: ModelSpec) -> list[int]:
    most = math.gcd(spec.heads, *_divided(spec).values())
    divisors = (size for size in range(1, most + 1) if most % size == 0)
    return [size for size in divisors if spec.kv_heads % size == 0 or size % spec.kv_heads == 0]


def make_mesh(spec: ModelSpec, devices: Sequence[jax.Device], size: int | None) -> Mesh:
    splits = possible_splits(spec)
    if size is None:
        size = 1 if devices[0].platform == "cpu" else max(split for split in splits if split <= len(devices))
    if size not in splits:
        raise InvalidArgument(
            f"--tensor-parallel-size {size} cannot split {spec.heads} heads, {spec.kv_heads} KV heads and "
            f"{' and '.join(_divided(spec))}; use one of {', '.join(map(str, splits))}"
        )
    if size > len(devices):
        raise InvalidArgument(f"--tensor-parallel-size {size} needs that many devices, and JAX sees {len(devices)}")
    return Mesh(np.array(devices[:size]), (TENSOR,))


def total_bytes(tree: Any) -> int:
    """Of one whole copy, however it is spread over devices."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)
