"""Fills a decoder with weights, a tensor at a time, each sent straight to the devices that hold it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.config.model import ModelSpec
from jaxserve.core.messages import Weights
from jaxserve.families.registry import FAMILIES
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.loader.adapters import with_adapter
from jaxserve.models.loader.finite import check_finite
from jaxserve.models.loader.sources import EMBEDDING, HEAD, Name, Published, RandomWeights, Shape, Source
from jaxserve.models.loader.tensors import from_safetensors
from jaxserve.models.quantization import SCALES, Stored
from jaxserve.models.sharding import TENSOR, stored_kv_heads
from jaxserve.utils.checksums import checksum
from jaxserve.utils.logs import progress
from pallas_kernels.huge_pages import put


class Target(NamedTuple):
    """One of the decoder's tensors, and how it is made from a source's."""

    name: Name
    shape: Shape  # in the source
    order: np.ndarray | None  # of the source's outputs
    param: nnx.Param
    scale: nnx.Param | None
    input_scale: nnx.Param | None

    @property
    def dtype(self) -> DTypeLike:
        return np.dtype(self.param.get_value().dtype)

    @property
    def blocks(self) -> int | None:
        """How many scales each output has, if it has one for each block of inputs."""
        scale: Shape = () if self.scale is None else self.scale.get_value().shape
        return scale[-2] if len(scale) == len(self.shape) else None


def open_source(weights: Weights, spec: ModelSpec, seed: int, dtype: DTypeLike) -> tuple[Source, ModelSpec]:
    """Also settles what only the tensors can tell: whether the head is tied, and which matrices have which scales."""
    if weights.orbax:
        from jaxserve.models.loader.orbax_store import Converted  # Orbax takes seconds to import

        return Converted(weights.orbax, weights.checksums), spec
    if not weights.shards:
        return RandomWeights(seed, dtype), spec
    source = Published(from_safetensors(weights.shards), FAMILIES[spec.family].names)
    if spec.tied_head:
        source.tie_head()
    if weights.adapter:
        source = with_adapter(source, weights.adapter)
    if spec.quantization != "none":
        spec = replace(spec, scaling=source.scaling(spec))
    return source, replace(spec, tied_head=spec.tied_head and not has_own_head(source, spec))


def has_own_head(source: Published, spec: ModelSpec) -> bool:
    """As in transformers, a stored head that differs from the embedding is used, whatever the config says."""
    shape = spec.vocab_size, spec.hidden_size
    head, embedding = (source.tensors.get(source.keys(name, shape)[0][0]) for name in (HEAD, EMBEDDING))
    if head is embedding:
        return False
    source.check(HEAD, shape)
    source.check(EMBEDDING, shape)
    return not np.array_equal(source.read(HEAD, shape).values, source.read(EMBEDDING, shape).values)


def list_targets(model: Decoder, model_context: ModelContext) -> list[Target]:
    """A layer's come together."""
    params, targets = dict(nnx.to_flat_state(nnx.state(model))), []
    for path, param in params.items():
        if path[-1] in SCALES:
            continue
        layer, module = (path[1], path[2:-1]) if isinstance(path[1], int) else (None, path[1:-1])
        name, shape = Name(".".join(map(str, module)), layer, str(path[-1])), list(param.get_value().shape)
        shape[name.has_experts], order = _outputs(name, model_context, shape[name.has_experts])
        scales = [params.get((*path[:-1], kind)) if name.kind == "weight" else None for kind in SCALES]
        targets.append(Target(name, tuple(shape), order, param, *scales))
    return targets


def check_weights(targets: Sequence[Target], source: Source) -> None:
    for target in targets:
        source.check(target.name, target.shape)


def load_weights(targets: Sequence[Target], source: Source) -> dict[Name, str]:
    """Each tensor replaces the one before it, so the devices never hold two models. Returns a digest of each."""
    digests = {}
    for target in progress(targets, "Loading weights"):
        stored = source.read(target.name, target.shape)
        check_finite(target.name, stored, target.dtype)
        stored = stored.to(target.dtype, target.blocks)
        digests[target.name] = digest_of(stored)
        _fill(target, stored)
    return digests


def digest_of(stored: Stored) -> str:
    """Covers every value and scale, since a fine-tune may differ from its base in a few rows."""
    parts = [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in stored if part is not None]
    return "".join(checksum(cast(bytes, part)) for part in parts)


def _fill(target: Target, stored: Stored) -> None:
    if (order := target.order) is not None:
        stored = jax.tree.map(lambda part: part.take(order, int(target.name.has_experts)), stored)
    _put(target.param, stored.values)
    if target.scale is not None:
        assert stored.scale is not None
        _put(target.scale, stored.scale.swapaxes(-1, -2) if target.blocks else stored.scale)
    if target.input_scale is not None:  # a fused matrix's parts see the same inputs, and so were calibrated alike
        by_output = np.zeros(stored.values.shape[:-1], np.float32) if stored.input_scale is None else stored.input_scale
        _put(target.input_scale, by_output.max(axis=-1, keepdims=True))


def _put(param: nnx.Param, values: np.ndarray) -> None:
    # Waiting keeps the host from reading ahead of the transfers, and so from holding many tensors.
    param.set_value(put(values, param.get_value().sharding).block_until_ready())


def _outputs(name: Name, model_context: ModelContext, count: int) -> tuple[int, np.ndarray | None]:
    """How many outputs the source has for a tensor with `count`, and the order in which the decoder wants them."""
    spec, devices = model_context.spec, model_context.mesh.shape[TENSOR]
    if name in (EMBEDDING, HEAD):  # what pads the vocabulary is never read
        return spec.vocab_size, None if count == spec.vocab_size else np.arange(count) % spec.vocab_size
    if name.module == "attention.qkv":
        heads = _heads_by_group(spec, stored_kv_heads(spec, model_context.mesh))
        order = (heads.reshape(-1, 1) * spec.head_dim + np.arange(spec.head_dim)).ravel()
        return int(order.max()) + 1, order
    parts: tuple[int, ...] = (count,)
    if (
        name.module in ("mlp.up", "mlp.shared.up", "mlp.experts_up") and spec.gated_mlp
    ) or name.module == "attention.rates":
        parts = count // 2, count // 2
    elif spec.delta and name.module in ("attention.inputs", "attention.convolution"):
        parts = *spec.delta.widths, count - sum(spec.delta.widths)
    if devices == 1 or len(parts) == 1 or (name.has_experts and model_context.expert_parallel):
        return count, None
    shares = [part.reshape(devices, len(part) // devices) for part in np.split(np.arange(count), np.cumsum(parts)[:-1])]
    return count, np.concatenate(shares, axis=1).ravel()


def _heads_by_group(spec: ModelSpec, groups: int) -> np.ndarray:
    """`[groups, its queries + its key + its value]`, as indices into the stored query, key and value heads."""
    kv_head, heads = np.arange(groups) * spec.kv_heads // groups, (1 + spec.output_gate) * spec.heads
    return np.column_stack([np.arange(heads).reshape(groups, -1), heads + kv_head, heads + spec.kv_heads + kv_head])
