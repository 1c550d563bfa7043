"""Checks new weights for a model that is serving, so that a bad update is refused whole, and then loads them."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxserve.config.model import ModelSpec
from jaxserve.core.messages import Weights
from jaxserve.families.base import NOT_TEXT
from jaxserve.families.registry import FAMILIES
from jaxserve.hub.tensors import FLOATS, Tensor, from_arrays
from jaxserve.models.context import ModelContext
from jaxserve.models.loader.load import Target, check_weights, has_own_head, load_weights, open_source
from jaxserve.models.loader.on_devices import are_equal, find_on_devices
from jaxserve.models.loader.published import Published
from jaxserve.models.loader.sources import EMBEDDING, HEAD, Name, Source
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.logs import progress


def collect_pairs(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Copies each array where it is as it comes, since a trainer may free or refill it before it yields the next."""
    expected = "the weights must be a folder, a mapping of names to arrays, or pairs of a name and an array"
    if not isinstance(pairs, Iterable):
        raise InvalidArgument(f"{expected}, not a {type(pairs).__name__}")
    arrays = {}
    for pair in pairs:
        match pair:
            case str(name), _ if name in arrays:
                raise InvalidArgument(f"the update has {brief(name)} twice")
            case str(name), array:
                tensor = _list_arrays({name: array})[name]
                arrays[name] = _copy_on_devices(array) if isinstance(array, jax.Array) else tensor.read()
            case _:
                raise InvalidArgument(f"{expected}, and one is a {type(pair).__name__} that is no such pair")
    return arrays


def _copy_on_devices(array: jax.Array) -> jax.Array:
    return jax.device_put(array, array.sharding, may_alias=False).block_until_ready()


def _list_arrays(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    for name, array in arrays.items():
        if isinstance(array, jax.core.Tracer):
            raise InvalidArgument(f"{brief(name)} is being traced; call update_weights outside jax.jit")
        if isinstance(array, jax.Array) and array.is_deleted():
            raise InvalidArgument(f"{brief(name)} has been deleted or donated; give the arrays that the step returned")
    return from_arrays(arrays)


def accept_update(
    new: Weights | Mapping[str, Any], targets: Sequence[Target], model_context: ModelContext
) -> tuple[Sequence[Target], Source]:
    """Returns the tensors that the update replaces, and their source.

    Files must have every tensor. Arrays may be some of them, as long as those of one fused matrix come together.
    Every tensor is read here and again when it is loaded, since neither host nor device has room for a second model.
    """
    spec = model_context.spec
    source: Source
    if isinstance(new, Weights):
        source, updated_spec = open_source(new, spec, 0, model_context.dtype)
        unties = spec.tied_head and not updated_spec.tied_head
    else:
        source = Published(_list_arrays(new), FAMILIES[spec.family].names, spec.scaling)
        if spec.tied_head:
            source.tie_head()
        unties = spec.tied_head and _has_own_head(source, model_context)
        targets = _targets_in(source, targets, spec)
    if unties:
        raise InvalidArgument("lm_head differs from the embedding, and this model was loaded with the two tied")
    check_weights(targets, source)
    # An update that is not quantized is rounded as the server's weights are. Any other must be kept as it is stored.
    is_quantized = isinstance(new, Weights) and bool(new.adapter) and model_context.quantization == spec.quantization
    rounded = []
    for target in progress(targets, "Checking weights") if isinstance(new, Weights) else targets:
        on_devices = find_on_devices(target, source)
        stored = on_devices.check() if on_devices else target.read(source)
        if target.quantized:
            is_quantized |= target.has_same_type(stored)
            if target.would_round(stored):
                rounded.append(target.name)
    if is_quantized and rounded:
        module, layer, _ = rounded[0]
        raise InvalidArgument(
            f"{module} of layer {layer} is not quantized as the loaded model's is, and would have to be rounded again; "
            "start again with these weights"
        )
    return targets, source


def load_update(targets: Sequence[Target], source: Source) -> dict[Name, str]:
    """Loads what `accept_update` returned. A tensor that stays on the devices gets a digest that matches no other."""
    digests = {}
    for target in targets:
        if on_devices := find_on_devices(target, source):
            on_devices.fill()
            digests[target.name] = uuid.uuid4().hex
    on_host = [target for target in targets if target.name not in digests]
    return digests | load_weights(on_host, source) if on_host else digests


def _has_own_head(source: Published, model_context: ModelContext) -> bool:
    tensors = [source.tensors.get(source.keys(name)[0]) for name in (HEAD, EMBEDDING)]
    arrays = [one.array for one in tensors if one and one.dtype in FLOATS and isinstance(one.array, jax.Array)]
    if len(arrays) < 2 or arrays[0].shape != arrays[1].shape:
        return has_own_head(source, model_context.spec)
    return not are_equal(arrays[0], arrays[1], model_context.mesh)


def _targets_in(source: Published, targets: Sequence[Target], spec: ModelSpec) -> list[Target]:
    keys = [set(source.keys(target.name, target.shape[0])) for target in targets]
    known = set().union(*keys, source.keys(HEAD))
    known |= {scale for key in known for scale in (source.scale_of(key), source.input_scale_of(key)) if scale}
    if unknown := [key for key in source.tensors if key not in known and not key.startswith(NOT_TEXT)]:
        raise InvalidArgument(f"this {spec.family} model has no tensor {unknown[0]}")
    if not (named := [target for target, own in zip(targets, keys, strict=True) if own & source.tensors.keys()]):
        raise InvalidArgument("the update has none of this model's tensors")
    return named
