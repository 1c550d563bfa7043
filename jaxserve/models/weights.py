"""Fills a decoder with weights, a tensor at a time, each sent straight to the devices that hold it."""

from dataclasses import replace

import jax
import numpy as np
from flax import nnx

from jaxserve.core.console import progress
from jaxserve.core.model_spec import ModelSpec
from jaxserve.models.checkpoint import Name, Safetensors, Source
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers import Blueprint
from jaxserve.models.sharding import TENSOR, stored_kv_heads

EMBEDDING, HEAD = Name("stem.tokens", None, "weight"), Name("stem.head", None, "weight")


def settle_head(spec: ModelSpec, checkpoint: Safetensors) -> ModelSpec:
    """As in transformers, a stored head that differs from the embedding is used, whatever the config says."""
    if not (spec.tied_head and checkpoint.has(HEAD)):
        return spec
    checkpoint.fall_back(EMBEDDING, HEAD)  # some savers keep this one of two tied names
    shape = spec.vocab_size, spec.hidden_size
    return replace(spec, tied_head=np.array_equal(checkpoint.read(HEAD, shape), checkpoint.read(EMBEDDING, shape)))


def load_weights(model: Decoder, blueprint: Blueprint, source: Source) -> None:
    for path, param in progress(list(nnx.to_flat_state(nnx.state(model))), "Loading weights"):
        module = ".".join("{}" if isinstance(part, int) else str(part) for part in path[:-1])
        layer = next((part for part in path if isinstance(part, int)), None)
        target = param.get_value()
        values = _read(source, Name(module, layer, str(path[-1])), blueprint, target.shape).astype(
            target.dtype, copy=False
        )
        # Waiting keeps the host from reading ahead of the transfers, and so from holding many tensors.
        param.set_value(jax.device_put(values, target.sharding).block_until_ready())


def _read(source: Source, name: Name, blueprint: Blueprint, shape: tuple[int, ...]) -> np.ndarray:
    """Read a tensor, and put its rows in the decoder's order."""
    spec, mesh, inputs = blueprint.spec, blueprint.mesh, shape[1:]
    if name in (EMBEDDING, HEAD):
        stored = source.read(name, (spec.vocab_size, *inputs))
        return stored if stored.shape == shape else np.pad(stored, [(0, shape[0] - spec.vocab_size), (0, 0)])
    if name.module.endswith(".qkv"):
        stored = source.read(name, ((spec.heads + 2 * spec.kv_heads) * spec.head_dim, *inputs))
        order = _heads_by_group(spec, stored_kv_heads(spec, mesh))
        return stored.reshape(-1, spec.head_dim, *inputs)[order].reshape(shape)
    if name.module.endswith(".up") and spec.gated_mlp:
        return source.read(name, shape).reshape(2, mesh.shape[TENSOR], -1, *inputs).swapaxes(0, 1).reshape(shape)
    return source.read(name, shape)


def _heads_by_group(spec: ModelSpec, groups: int) -> np.ndarray:
    """`[groups, its queries + its key + its value]`, as indices into the stored query, key and value heads."""
    kv_head = np.arange(groups) * spec.kv_heads // groups
    queries = np.arange(spec.heads).reshape(groups, -1)
    return np.column_stack([queries, spec.heads + kv_head, spec.heads + spec.kv_heads + kv_head])
