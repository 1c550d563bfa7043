"""Sources of weights. Each gives a module's tensor as `[outputs, inputs]`, with fused parts and experts stacked."""

import re
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxserve.core.errors import InvalidArgument
from jaxserve.core.weight_names import Names
from jaxserve.models.quantize import Stored, concatenate, with_scales
from jaxserve.models.tensors import DTYPES, Tensor

type Shape = tuple[int, ...]

WRAPPING = re.compile(r"^((model|language_model|transformer)\.)*")
READERS = 16  # a bucket answers each request slowly, and a layer may have hundreds of experts


class Name(NamedTuple):
    module: str  # a key of `Names.stem`, or of `Names.layer`
    layer: int | None
    kind: str = "weight"  # or "bias"

    @property
    def has_experts(self) -> bool:
        """As its first axis."""
        return ".experts_" in self.module


EMBEDDING, HEAD = Name("tokens", None), Name("head", None)


class Source(Protocol):
    def check(self, name: Name, shape: Shape) -> None:
        """Raise, with nothing read, if the tensor is missing or has another shape."""

    def read(self, name: Name, shape: Shape) -> Stored: ...


class Published:
    """Tensors under their Hugging Face names."""

    def __init__(self, tensors: Mapping[str, Tensor], names: Names) -> None:
        self.tensors, self._names = {WRAPPING.sub("", key): tensor for key, tensor in tensors.items()}, names

    def keys(self, name: Name, shape: Shape) -> list[list[str]]:
        """The parts of each expert that is stored by itself, or else of the whole. They need not be there."""
        table = self._names.stem if name.layer is None else self._names.layer
        prefix = "" if name.layer is None else f"{self._names.layers}.{name.layer}."

        def key(stored: str, expert: int) -> str:
            bare = prefix + stored.replace("*", str(expert))
            return bare if name.kind == "weight" and bare in self.tensors else f"{bare}.{name.kind}"

        forms = [
            [[key(part, expert) for part in form.split(" + ")] for expert in range(shape[0] if "*" in form else 1)]
            for form in table[name.module].split(" | ")
        ]
        return next((form for form in forms if not self.tensors.keys().isdisjoint(chain(*form))), forms[0])

    def check(self, name: Name, shape: Shape) -> None:
        for keys in self.keys(name, shape):
            shapes = [self._checked(key).shape[:: -1 if self._transposed(name) else 1] for key in keys]
            wanted = shape[1:] if name.has_experts and len(shapes[0]) == 2 else shape
            if any(one[1:] != wanted[1:] for one in shapes) or sum(sum(one[:1]) for one in shapes) != wanted[0]:
                found = " and ".join(map(str, shapes))
                raise InvalidArgument(f"{', '.join(keys)}: the weights have {found}, but config.json implies {wanted}")

    def read(self, name: Name, shape: Shape) -> Stored:
        groups = self.keys(name, shape)
        with ThreadPoolExecutor(READERS) as threads:
            parts = list(threads.map(self._read, chain(*groups)))
        if self._transposed(name):
            parts = [Stored(part.widened().T) for part in parts]
        if name.has_experts and parts[0].values.ndim == 2:
            parts = [jax.tree.map(lambda x: x[None], concatenate(own)) for own in batched(parts, len(groups[0]))]
        return concatenate(parts)

    def scale_of(self, key: str) -> str | None:
        return next((key + end for end in ("_scale", "_scale_inv") if key + end in self.tensors), None)

    def _transposed(self, name: Name) -> bool:
        return self._names.input_first and name.layer is not None

    def _checked(self, key: str) -> Tensor:
        if (tensor := self.tensors.get(key)) is None:
            raise InvalidArgument(f"the weights have no tensor {key}, which config.json calls for")
        if tensor.dtype not in DTYPES:
            raise InvalidArgument(f"{key} is {tensor.dtype}, which is not supported")
        if np.dtype(DTYPES[tensor.dtype]).itemsize == 1:
            scale = self.tensors.get(self.scale_of(key) or "")
            if scale is None or scale.dtype not in DTYPES or not _scales(scale.shape, tensor.shape):
                raise InvalidArgument(f"{key} is {tensor.dtype}, and has no {key}_scale that fits it")
        return tensor

    def _read(self, key: str) -> Stored:
        values, scale = self.tensors[key].read(), self.scale_of(key)
        return with_scales(values, self.tensors[scale].read()) if scale and values.itemsize == 1 else Stored(values)


def _scales(blocks: Shape, shape: Shape) -> bool:
    """Whether a matrix can be cut into so many blocks."""
    sides = [2**power for power in range(32)]
    fitting = (count in [-(-size // side) for side in sides] for count, size in zip(blocks, shape, strict=False))
    return len(shape) > 1 and len(blocks) <= len(shape) and all(fitting)


class RandomWeights:
    """Weights of a sane scale, for load tests. They repeat one block of noise, since drawing billions is slow."""

    PERIOD = 1_000_003  # prime, so that no two rows of a matrix start at the same place in the block

    def __init__(self, seed: int, dtype: DTypeLike) -> None:
        self._noise = np.random.default_rng(seed).standard_normal(self.PERIOD, np.float32)
        self._dtype = dtype

    def check(self, name: Name, shape: Shape) -> None:
        pass

    def read(self, name: Name, shape: Shape) -> Stored:
        if len(shape) == 1:
            return Stored(np.full(shape, name.kind == "weight", self._dtype))
        block = np.roll(self._noise, zlib.crc32(repr(name).encode())) * shape[-1] ** -0.5
        return Stored(np.resize(block.astype(self._dtype), shape))
