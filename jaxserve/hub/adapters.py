"""Reads a PEFT adapter's tensors, and fits them to a model's matrices, to be served beside other adapters."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from msgspec import msgpack
from msgspec.structs import replace

from jaxserve.config.adapter import MERGE_IT
from jaxserve.config.matrices import TABLES, LoraLimits, MatrixName
from jaxserve.config.model import ModelSpec
from jaxserve.core.messages import Adapter, AdapterMatrix, Weights
from jaxserve.families.adapters import Place, list_places
from jaxserve.families.base import NOT_TEXT, WRAPPING
from jaxserve.families.registry import FAMILIES
from jaxserve.hub.tensors import FLOATS, Tensor, from_safetensors
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.limits import ADAPTER_MATRIX_BYTES

type Parts = dict[str, Tensor]  # the tensors of one module's LoRA, by PEFT's name for each

LORA_PART = re.compile(r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
EXPERT = re.compile(r"(?<=\bexperts\.)\d{1,9}(?=\.)")
LARGEST = 1e30  # of a factor's values, which are then finite in any type that a model runs in


class LoadedAdapter(NamedTuple):
    """An adapter's content in host memory, which no later change of its files can reach."""

    digest: str
    matrices: list[AdapterMatrix]


class _Lora(NamedTuple):
    """The factors that one stored module gives to one place, still unread."""

    module: str  # as the adapter's config would name it
    place: Place
    experts: range  # those that it has factors for; a matrix with no experts counts as one
    rank: int
    scale: float
    first: Tensor  # PEFT's A, [experts * rank, inputs]
    second: Tensor  # PEFT's B, [outputs, rank * experts]

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns `[experts, rank, inputs]` and `[experts, rank, outputs]`. For a table, A has the outputs."""
        first = self._read_finite(self.first).reshape(len(self.experts), self.rank, -1)
        second = self._read_finite(self.second).reshape(-1, self.rank, len(self.experts)).T
        return (second, first) if self.place.name.module in TABLES else (first, second)

    def _read_finite(self, tensor: Tensor) -> np.ndarray:
        try:
            values = tensor.read()
        except (OSError, ValueError) as error:
            raise InvalidArgument(f"its file changed while it was read; try again ({brief(error)})") from None
        if not float(np.abs(values.astype(np.float32)).max()) * max(abs(self.scale), 1) < LARGEST:
            raise InvalidArgument(f"its weights for {self.module} are not finite")
        return values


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
    """Raises `InvalidArgument` unless the whole adapter can be served in a batch, on a model with these weights."""
    loras, whole = list_tensors(adapter)
    places = list_places(spec)
    by_matrix = defaultdict[MatrixName, list[_Lora]](list)
    for module, parts in loras.items():
        for lora in _fit(module, parts, adapter, places, limits):
            by_matrix[lora.place.name].append(lora)
    _check_unchanged(whole, spec, base)
    if not by_matrix:
        raise InvalidArgument("it changes none of the text model's linear layers")
    names = sorted(by_matrix, key=lambda name: (name.module, name.layer or 0))
    matrices = [_join(name, by_matrix[name]) for name in names]
    content = sha256()
    for matrix in matrices:
        content.update(msgpack.encode(matrix))
    digest = content.hexdigest()
    return LoadedAdapter(digest, [replace(matrix, adapter=digest) for matrix in matrices])


def _fit(
    module: str, parts: Parts, adapter: Adapter, places: Mapping[str, list[Place]], limits: LoraLimits
) -> list[_Lora]:
    """Checks one module's LoRA with nothing read, and returns it once for each matrix that it belongs to."""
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
    numbers = range(experts) if expert is None else range(expert, expert + 1)
    return [_Lora(name, place, numbers, rank, scale, first, second) for place in own]


def _is_parameter(module: str, adapter: Adapter) -> bool:
    return any(f".{module}.weight".endswith(f".{target}") for target in adapter.config.target_parameters or ())


def _join(name: MatrixName, loras: list[_Lora]) -> AdapterMatrix:
    """Joins a matrix's parts and experts. Those that the adapter leaves alone, or gives a lower rank, get zeros."""
    shape = loras[0].place.shape
    experts = shape.experts or 1
    rank = max(lora.rank for lora in loras)
    stored = {tensor.dtype for lora in loras for tensor in (lora.first, lora.second)}
    dtype = np.dtype(FLOATS[stored.pop()] if stored in ({"BF16"}, {"F16"}) else np.float32)
    size = experts * rank * (len(shape.parts) * shape.inputs + sum(shape.parts)) * dtype.itemsize
    if size > ADAPTER_MATRIX_BYTES:
        raise InvalidArgument(
            f"its factors for {name.module} take {math.ceil(size / 2**20)} MiB in {dtype.name}, and the limit for one "
            f"matrix is {ADAPTER_MATRIX_BYTES // 2**20} MiB; save it in 16 bits, or train it with a lower rank"
        )
    down = np.zeros((experts, len(shape.parts), rank, shape.inputs), dtype)
    up = np.zeros((experts, rank, sum(shape.parts)), dtype)
    scales = np.full((experts, len(shape.parts)), np.nan)
    for lora in loras:
        ranges = lora.experts, lora.place.parts, lora.place.outputs
        own, parts, outputs = (slice(one.start, one.stop) for one in ranges)
        if not np.isnan(scales[own, parts]).all():
            raise InvalidArgument(f"it has two LoRAs for {name.module} of layer {name.layer}, under different names")
        own_down, own_up = lora.read()
        down[own, parts, : lora.rank] = own_down[:, None]
        up[own, : lora.rank, outputs] = own_up
        scales[own, parts] = lora.scale
    by_part = np.nan_to_num(scales).ravel().tolist()
    return AdapterMatrix("", name, rank, dtype.name, down.tobytes(), up.tobytes(), by_part)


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
