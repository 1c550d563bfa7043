"""Merges a PEFT adapter into a published checkpoint. Each tensor is merged when it is read, in float32."""

from copy import copy
from functools import partial

import numpy as np

from jaxserve.config.adapter import AdapterConfig
from jaxserve.core.messages import Adapter
from jaxserve.families.base import WRAPPING
from jaxserve.hub.adapters import Parts, list_tensors
from jaxserve.hub.tensors import Tensor
from jaxserve.models.loader.published import Published
from jaxserve.utils.errors import InvalidArgument, brief


def with_adapter(base: Published, adapter: Adapter) -> Published:
    """Returns the merged checkpoint. Raises, with nothing read, unless all of the adapter's tensors fit the base."""
    base = copy(base)
    loras, whole = list_tensors(adapter)
    base.tensors = dict(base.tensors)
    for name, tensor in whole.items():
        key = _key_in(base, name)
        if tensor.shape != base.tensors[key].shape:
            raise InvalidArgument(f"the adapter's {name} is {tensor.shape}, and its base's {base.tensors[key].shape}")
        base.tensors[key] = tensor

    merged = copy(base)
    merged.tensors = base.tensors | dict(_merged(base, *entry, adapter.config) for entry in loras.items())
    return merged


def _key_in(base: Published, name: str) -> str:
    if (key := WRAPPING.sub("", name)) not in base.tensors:
        raise InvalidArgument(f"the adapter changes {brief(name)}, and its base has no such tensor")
    return key


def _merged(base: Published, module: str, parts: Parts, config: AdapterConfig) -> tuple[str, Tensor]:
    key = _key_in(base, f"{module}.weight")
    shape = base.checked(key).shape
    is_embedding = parts.keys() == {"embedding_A", "embedding_B"}
    if not is_embedding and parts.keys() - {"magnitude_vector"} != {"A", "B"}:
        found = ", ".join(f"lora_{part}" for part in sorted(parts))
        raise InvalidArgument(f"the adapter has {found} for {module}, which cannot be merged")
    parts = {part.removeprefix("embedding_"): tensor for part, tensor in parts.items()}

    input_first = is_embedding or (base.names.input_first and key.startswith(f"{base.names.layers}."))
    outputs, inputs = (shape[-1], shape[0]) if input_first else (shape[0], shape[-1])
    rank = sum(parts["A"].shape[:1])
    wanted = {"A": (rank, inputs), "B": (outputs, rank), "magnitude_vector": (outputs,)}
    if len(shape) != 2 or not rank or any(tensor.shape != wanted[part] for part, tensor in parts.items()):
        found = " and ".join(str(tensor.shape) for tensor in parts.values())
        raise InvalidArgument(f"the adapter has {found} for {module}, which is {shape} in its base")
    return key, Tensor(shape, "F32", partial(_read, base, key, parts, config.factor(module, rank), input_first))


def _read(base: Published, key: str, parts: Parts, factor: float, input_first: bool) -> np.ndarray:
    values = {part: tensor.read().astype(np.float32) for part, tensor in parts.items()}
    stored = base.read_widened(key)
    weight = (factor * values["B"]) @ values["A"]
    weight += stored.T if input_first else stored
    if "magnitude_vector" in values:  # DoRA, which learns each output's length apart from its direction
        weight *= (values["magnitude_vector"] / np.linalg.norm(weight, axis=1))[:, None]
    return weight.T if input_first else weight
