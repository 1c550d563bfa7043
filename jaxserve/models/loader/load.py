"""Fills a decoder with weights, a tensor at a time, each sent straight to the devices that hold it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.config.model import ModelSpec
from jaxserve.core.messages import Weights
from jaxserve.families.registry import FAMILIES
from jaxserve.hub.tensors import from_safetensors
from jaxserve.models.codes import Codes
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.basic import Matrix, ReordersRows, SomeRows, values_of
from jaxserve.models.loader.adapters import with_adapter
from jaxserve.models.loader.finite import check_finite
from jaxserve.models.loader.heads import open_head
from jaxserve.models.loader.published import Published
from jaxserve.models.loader.scaling import complete_scaling
from jaxserve.models.loader.sources import EMBEDDING, HEAD, Name, RandomWeights, Shape, Source
from jaxserve.models.quantization import Arrays, QuantizationMethod
from jaxserve.models.stored import Held, map_experts
from jaxserve.utils.checksums import checksum
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.logs import progress
from pallas_kernels.huge_pages import put


class Target(NamedTuple):
    """Says how one of the decoder's tensors is made from a source's."""

    name: Name
    shape: Shape  # in the source
    row_axis: int
    row_order: np.ndarray | None  # the source's row for each of the decoder's, unless they are the same
    method: QuantizationMethod
    params: Arrays

    @property
    def dtype(self) -> np.dtype:
        """The type whose range the weights must be within, which is that of their scales if they have any."""
        return np.dtype((self.params.scale if self.quantized else self.params.weight).get_value().dtype)

    @property
    def quantized(self) -> bool:
        return self.params.scale is not None

    def read(self, source: Source) -> Held:
        stored = source.read(self.name, self.shape)
        check_finite(self.name, stored, self.dtype)
        return stored

    def convert(self, stored: Held) -> Held:
        convert = partial(self.method.convert, described=values_of(self.params))
        has_experts = self.row_axis == 1 and self.name.kind == "weight"
        if has_experts and self.would_round(stored):
            return map_experts(convert, stored, self.shape[0])
        return convert(stored)

    def has_same_type(self, stored: Held) -> bool:
        return self.method.has_same_type(stored, values_of(self.params))

    def would_round(self, stored: Held) -> bool:
        return not self.method.keeps(stored, values_of(self.params))

    def fill(self, converted: Held) -> None:
        arranged = self.method.device_arrays(take_rows(converted, self.row_order, self.row_axis))
        for param, values in zip(self.params, arranged, strict=True):
            if param is not None:
                # Waiting keeps the host from reading ahead of the transfers, and so from holding many tensors.
                param.set_value(put(values, param.get_value().sharding).block_until_ready())


def take_rows(held: Held, order: np.ndarray | None, axis: int) -> Held:
    if order is None:
        return held
    if isinstance(held, Codes):
        return held.take_outputs(order)
    return jax.tree.map(lambda part: part.take(order, axis), held)


def open_source(weights: Weights, spec: ModelSpec, seed: int, dtype: DTypeLike) -> tuple[Source, ModelSpec]:
    """Returns the source, and the spec with what only the tensors can tell: a tied head, and where scales are."""
    if weights.orbax:
        from jaxserve.models.loader.orbax_store import Converted  # Orbax takes seconds to import

        return Converted(weights.orbax, weights.checksums), spec
    if not weights.shards:
        return RandomWeights(seed, dtype), spec
    if spec.draft_head:
        return open_head(weights, spec)
    source = Published(from_safetensors(weights.shards), FAMILIES[spec.family].names, weights.scaling)
    if weights.may_lack_head and not spec.tied_head and source.keys(HEAD)[0] not in source.tensors:
        spec = replace(spec, tied_head=True, headless=True)
    if spec.tied_head:
        source.tie_head()
    if weights.adapter:
        source = with_adapter(source, weights.adapter)
    if spec.quantization != "none":
        spec = replace(spec, scaling=complete_scaling(source, spec))
    return source, replace(spec, tied_head=spec.tied_head and not has_own_head(source, spec))


def has_own_head(source: Published, spec: ModelSpec) -> bool:
    """Returns whether the stored head differs from the embedding. As in transformers, it is then used."""
    shape = spec.vocab_size, spec.hidden_size
    head, embedding = (source.tensors.get(source.keys(name)[0]) for name in (HEAD, EMBEDDING))
    if head is embedding or spec.headless:
        return False
    source.check(HEAD, shape)
    source.check(EMBEDDING, shape)
    return not np.array_equal(source.read(HEAD, shape).widened(), source.read(EMBEDDING, shape).widened())


def list_targets(model: nnx.Module, model_context: ModelContext) -> list[Target]:
    """Returns a target for each weight and bias, as its module describes it. A layer's targets come together."""
    modules = dict(nnx.iter_modules(model))
    orders = {
        (*path, child): order
        for path, module in modules.items()
        if isinstance(module, ReordersRows)
        for child, order in module.row_orders().items()
    }
    targets = []
    for path, param in nnx.to_flat_state(nnx.state(model)):
        module, kind = modules[path[:-1]], str(path[-1])
        if kind not in ("weight", "bias"):  # scales are loaded with their weight
            continue
        layer, inner_path = (path[1], path[2:-1]) if isinstance(path[1], int) else (None, path[1:-1])
        name = Name(".".join(map(str, inner_path)), layer, kind)
        shape = list(param.get_value().shape)
        if isinstance(module, Matrix) and kind == "weight":
            shape = list(module.shape)
            target = Target(name, tuple(shape), len(shape) - 2, None, module.method, module.params)
        else:
            row_axis = len(shape) - 1 if kind == "bias" else 0  # experts have a bias each
            target = Target(name, tuple(shape), row_axis, None, model_context.unquantized, Arrays(param))
        order = orders.get(path[:-1])
        if order is not None:  # the decoder may repeat rows, or leave some out
            shape[target.row_axis] = module.stored_rows if isinstance(module, SomeRows) else int(order.max()) + 1
            if not np.array_equal(order, np.arange(shape[target.row_axis])):
                target = target._replace(shape=tuple(shape), row_order=order)
        targets.append(target)
    return targets


def check_weights(targets: Sequence[Target], source: Source) -> None:
    for target in targets:
        source.check(target.name, target.shape)


def check_all_read(targets: Sequence[Target], source: Published) -> None:
    """Refuses a tensor that no target reads, since a draft head that lacks a part fails only by being rejected."""
    modules = {key.removesuffix(".weight") for target in targets for key in source.keys(target.name)}
    for key in source.tensors:
        if key not in modules and (key.endswith(".bias") or key.rpartition(".")[0] not in modules):
            raise InvalidArgument(f"the EAGLE-3 head has {brief(key)}, which its config.json does not call for")


def load_weights(targets: Sequence[Target], source: Source) -> dict[Name, str]:
    """Each tensor replaces the one before it, so the devices never hold two models. Returns a digest of each."""
    digests = {}
    for target in progress(targets, "Loading weights"):
        converted = target.convert(target.read(source))
        digests[target.name] = digest_of(converted)
        target.fill(converted)
    return digests


def digest_of(stored: Held) -> str:
    """Returns a checksum of every value and scale, since a fine-tune may differ from its base in a few rows."""
    parts = [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in stored if part is not None]
    return "".join(checksum(cast(bytes, part)) for part in parts)
