"""Reads a PEFT adapter's tensors, and fits them to a model's matrices, to be served beside other adapters."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from msgspec import msgpack
from msgspec.structs import replace

from jaxserve.config.adapter import MERGE_IT
from jaxserve.config.matrices import TABLES, LoraLimits, MatrixName, MatrixShape
from jaxserve.config.model import ModelSpec
from jaxserve.core.messages import Adapter, AdapterMatrix, Weights
from jaxserve.families.adapters import Place, list_places
from jaxserve.families.base import NOT_TEXT, WRAPPING
from jaxserve.families.registry import FAMILIES
from jaxserve.hub.tensors import FLOATS, Tensor, from_safetensors
from jaxserve.utils.errors import InvalidArgument, brief

type Parts = dict[str, Tensor]  # the tensors of one module's LoRA, by PEFT's name for each

LORA_PART = re.compile(r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
EXPERT = re.compile(r"(?<=\bexperts\.)\d{1,9}(?=\.)")
LARGEST = 1e30  # of a factor's values, which are then finite in any type that a model runs in


class LoadedAdapter(NamedTuple):
    """An adapter's content in host memory, which no later change of its files can reach."""

    digest: str
    matrices: list[AdapterMatrix]


class _Pair(NamedTuple):
    """The factors that one stored module gives to one place."""

    place: Place
    experts: slice
    down: np.ndarray  # [experts, rank, inputs]
    up: np.ndarray  # [experts, rank, outputs]
    scale: float


def list_tensors(adapter: Adapter) -> tuple[dict[str, Parts], dict[str, Tensor]]:
    """Returns the LoRA of each module of the text model, and the tensors that the adapter has whole."""
    loras = defaultdict[str, Parts](dict)
    whole = {}
    for stored, tensor in from_safetensors([adapter.file]).items():
        name = stored.removeprefix("base_model.model.")
        if WRAPPING.sub("", name).startswith(NOT_TEXT):
            continue
        if tensor.dtype not in FLOATS:
            raise InvalidArgument(f"the adapter's {brief(name)} is {tensor.dtype}, which is not supported")
        if found := LORA_PART.fullmatch(name):
            loras[found["module"]][found["part"]] = tensor
        else:
            whole[name.replace(".base_layer.", ".")] = tensor
    return dict(loras), whole


def read_adapter(adapter: Adapter, spec: ModelSpec, base: Weights, limits: LoraLimits) -> LoadedAdapter:
    """Raises `InvalidArgument` unless the whole adapter can be served in a batch on this model."""
    loras, whole = list_tensors(adapter)
    places = list_places(spec)
    readers = defaultdict[MatrixName, list[Callable[[], _Pair]]](list)
    for module, parts in loras.items():
        for name, reader in _fit(module, parts, adapter, places, limits):
            readers[name].append(reader)
    _check_unchanged(whole, spec, base)
    if not readers:
        raise InvalidArgument("it changes none of the text model's linear layers")
    names = sorted(readers, key=lambda name: (name.module, name.layer or 0))
    matrices = [_join(name, [read() for read in readers[name]]) for name in names]
    content = sha256()
    for matrix in matrices:
        content.update(msgpack.encode(matrix))
    digest = content.hexdigest()
    return LoadedAdapter(digest, [replace(matrix, adapter=digest) for matrix in matrices])


def _fit(
    module: str, parts: Parts, adapter: Adapter, places: Mapping[str, list[Place]], limits: LoraLimits
) -> Iterator[tuple[MatrixName, Callable[[], _Pair]]]:
    """Checks one module's LoRA with nothing read, and yields a reader for each matrix that it belongs to."""
    if "magnitude_vector" in parts:
        raise InvalidArgument(f"it is a DoRA, which cannot share a step with other adapters; {MERGE_IT}")
    is_table = parts.keys() == {"embedding_A", "embedding_B"}
    if not is_table and parts.keys() != {"A", "B"}:
        raise InvalidArgument(f"it has only lora_{' and lora_'.join(sorted(parts))} for {brief(module)}")
    first, second = (parts[part] for part in sorted(parts))
    module = module.replace(".base_layer", "")  # PEFT nests the wrappers of one module's parameters
    key = WRAPPING.sub("", module)
    expert = int(found[0]) if (found := EXPERT.search(key)) else None
    key = EXPERT.sub("*", key)
    # A LoRA on a parameter has only its module's name, so its shape must tell which parameter it is.
    candidates = {f"{module}.weight" if _is_parameter(module, adapter) else module: places.get(key)}
    if key.endswith("experts"):
        candidates = {f"{module}.{end}": places.get(f"{key}.{end}") for end in ("gate_up_proj", "down_proj")}
    known = {name: own for name, own in candidates.items() if own and (own[0].name.module in TABLES) == is_table}
    if not known or any(expert is not None and expert >= own[0].shape.experts for own in known.values()):
        raise InvalidArgument(f"it changes {brief(module)}, and the model has no such linear layer")

    def sizes(place: Place) -> tuple[int, int]:
        """Returns the inputs and outputs of the LoRA. A table takes an id to a row."""
        return (len(place.outputs), place.shape.inputs) if is_table else (place.shape.inputs, len(place.outputs))

    stored_sizes = (*first.shape[1:], *second.shape[:1])
    name = next((name for name, own in known.items() if sizes(own[0]) == stored_sizes), next(iter(known)))
    own = known[name]
    inputs, outputs = sizes(own[0])
    experts = 1 if expert is not None else own[0].shape.experts or 1
    rank = sum(first.shape[:1]) // experts
    if not rank or (first.shape, second.shape) != ((experts * rank, inputs), (outputs, experts * rank)):
        stored = f"{first.shape} and {second.shape}"
        raise InvalidArgument(f"it has {stored} for {name}, which takes {inputs} values to {outputs} in this model")
    if rank > limits.rank:
        raise InvalidArgument(f"it has rank {rank} for {name}, and --max-lora-rank is {limits.rank}; raise that")
    if own[0].name.module not in limits.modules:
        raise InvalidArgument(f"it changes {name}, which --lora-target-modules leaves out; add it there")
    scale = adapter.config.factor(name, rank)

    def read(place: Place) -> _Pair:
        down = _read_finite(first, name, scale).reshape(experts, rank, inputs)
        up = _read_finite(second, name, scale).reshape(outputs, rank, experts).T
        rows = slice(None) if expert is None else slice(expert, expert + 1)
        return _Pair(place, rows, up, down, scale) if is_table else _Pair(place, rows, down, up, scale)

    for place in own:
        yield place.name, partial(read, place)


def _is_parameter(module: str, adapter: Adapter) -> bool:
    return any(f".{module}.weight".endswith(f".{target}") for target in adapter.config.target_parameters or ())


def _read_finite(tensor: Tensor, name: str, scale: float) -> np.ndarray:
    try:
        values = tensor.read()
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"its file changed while it was read; try again ({brief(error)})") from None
    if not float(np.abs(values.astype(np.float32)).max()) * max(abs(scale), 1) < LARGEST:
        raise InvalidArgument(f"its weights for {name} are not finite")
    return values if values.itemsize < 4 else values.astype(np.float32, copy=False)


def _join(name: MatrixName, pairs: list[_Pair]) -> AdapterMatrix:
    """Joins a matrix's parts and experts. Those that the adapter leaves alone, or gives a lower rank, get zeros."""
    shape: MatrixShape = pairs[0].place.shape
    experts = shape.experts or 1
    rank = max(pair.down.shape[1] for pair in pairs)
    dtypes = {values.dtype.name for pair in pairs for values in (pair.down, pair.up)}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    down = np.zeros((experts, len(shape.parts), rank, shape.inputs), dtype)
    up = np.zeros((experts, rank, sum(shape.parts)), dtype)
    scales = np.full((experts, len(shape.parts)), np.nan)
    for pair in pairs:
        own_rank = pair.down.shape[1]
        parts, outputs = (slice(some.start, some.stop) for some in (pair.place.parts, pair.place.outputs))
        if not np.isnan(scales[pair.experts, parts]).all():
            raise InvalidArgument(f"it has two LoRAs for {name.module} of layer {name.layer}, under different names")
        down[pair.experts, parts, :own_rank] = pair.down[:, None]
        up[pair.experts, :own_rank, outputs] = pair.up
        scales[pair.experts, parts] = pair.scale
    return AdapterMatrix("", name, rank, dtype, down.tobytes(), up.tobytes(), np.nan_to_num(scales).ravel().tolist())


def _check_unchanged(whole: Mapping[str, Tensor], spec: ModelSpec, base: Weights) -> None:
    """PEFT saves an embedding or a head whole beside its LoRA. That is harmless if it is still the base's."""
    if not whole:
        return
    ours = {WRAPPING.sub("", key): tensor for key, tensor in from_safetensors(base.shards).items()}
    if spec.tied_head:
        tied = [f"{FAMILIES[spec.family].names.stem[module]}.weight" for module in ("tokens", "head")]
        ours = {key: ours[other] for key, other in (tied, tied[::-1]) if other in ours} | ours
    for name, tensor in whole.items():
        own = ours.get(WRAPPING.sub("", name))
        comparable = own is not None and own.shape == tensor.shape and own.dtype in FLOATS and not base.adapter
        # The trainer may have loaded the base in another type.
        if own and comparable and any(_equal(own, tensor, dtype) for dtype in (bfloat16, np.float16)):
            continue
        relation = "differs from the base's" if comparable else "cannot be compared with the base's"
        raise InvalidArgument(
            f"it has all of {brief(name)}, which {relation}, and only a LoRA can share a step with other adapters; "
            f"if training left that tensor alone, save with save_embedding_layers=False, and otherwise {MERGE_IT}"
        )


def _equal(first: Tensor, second: Tensor, dtype: type) -> bool:
    return np.array_equal(first.read().astype(dtype, copy=False), second.read().astype(dtype, copy=False))
