"""Sources of weights. Each gives a module's tensor as `[outputs, inputs]`, with fused parts and experts stacked."""

import math
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched, chain, product
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxserve.config.model import LARGEST_BLOCK, ModelSpec, Scaling
from jaxserve.families.weight_names import WRAPPING, Names, check_tensor_names
from jaxserve.models.loader.tensors import DTYPES, Tensor
from jaxserve.models.quantization import Stored, block_side, concatenate, with_scales
from jaxserve.utils.errors import InvalidArgument
from pallas_kernels.matmul import STORED

type Shape = tuple[int, ...]

READERS = 16  # a bucket answers each request slowly, and a layer may have hundreds of experts
QUANTIZABLE = (
    *("attention.qkv", "attention.out", "attention.inputs", "attention.output"),
    *("mlp.up", "mlp.down", "mlp.experts_up", "mlp.experts_down", "mlp.shared.up", "mlp.shared.down"),
)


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
        check_tensor_names(tensors)
        self.tensors, self.names = {WRAPPING.sub("", key): tensor for key, tensor in tensors.items()}, names

    def keys(self, name: Name, shape: Shape) -> list[list[str]]:
        """The parts of each expert that is stored by itself, or else of the whole. They need not be there."""
        table = self.names.stem if name.layer is None else self.names.layer
        prefix = "" if name.layer is None else f"{self.names.layers}.{name.layer}."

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
            shapes = [self.checked(key).shape[:: -1 if self._transposed(name) else 1] for key in keys]
            wanted = shape[1:] if name.has_experts and len(shapes[0]) == 2 else shape
            if any(one[1:] != wanted[1:] for one in shapes) or sum(sum(one[:1]) for one in shapes) != wanted[0]:
                found = " and ".join(map(str, shapes))
                raise InvalidArgument(f"{', '.join(keys)}: the weights have {found}, but config.json implies {wanted}")

    def read(self, name: Name, shape: Shape) -> Stored:
        groups = self.keys(name, shape)
        with ThreadPoolExecutor(READERS) as threads:
            parts = list(threads.map(self.read_tensor, chain(*groups)))
        if self._transposed(name):
            parts = [Stored(part.widened().T) for part in parts]
        if name.has_experts and parts[0].values.ndim == 2:
            parts = [jax.tree.map(lambda x: x[None], concatenate(own)) for own in batched(parts, len(groups[0]))]
        return concatenate(parts)

    def scaling(self, spec: ModelSpec) -> Scaling:
        """Completes what the config says from the tensors, since each tool has its own way to list what it skipped."""
        sides, unquantized = set(filter(None, [spec.scaling.block])), []
        for layer, module in product(range(spec.layers), filter(self.names.layer.__contains__, QUANTIZABLE)):
            name = Name(module, layer)
            keys = list(chain(*self.keys(name, (spec.experts.count if spec.experts else 1,))))
            if not all(key in self.tensors for key in keys):
                continue
            dtypes = {np.dtype(DTYPES[self.checked(key).dtype]) for key in keys}
            if self._transposed(name) or dtypes != {np.dtype(STORED[spec.quantization])}:
                unquantized.append((layer, module))
                continue
            for key in keys:
                shape, blocks = self.tensors[key].shape, _blocks(self.tensors[self.scale_of(key) or ""].shape)
                if len(blocks) == len(shape) and blocks[-1] > 1:
                    sides.add(block_side(shape[-1], blocks[-1]))
        block = min(*sides, LARGEST_BLOCK) if sides else None
        return replace(spec.scaling, block=block, unquantized=tuple(unquantized))

    def tie_head(self) -> None:
        """Gives both the head and the embedding a tensor, where a tied checkpoint stores only one of them."""
        head, embedding = (self.keys(name, ())[0][0] for name in (HEAD, EMBEDDING))
        if shared := self.tensors.get(embedding) or self.tensors.get(head):
            self.tensors = {head: shared, embedding: shared} | self.tensors

    def scale_of(self, key: str) -> str | None:
        return next((key + end for end in ("_scale", "_scale_inv") if key + end in self.tensors), None)

    def input_scale_of(self, key: str) -> str | None:
        module = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
        return next((module + end for end in ("input_scale", "activation_scale") if module + end in self.tensors), None)

    def checked(self, key: str) -> Tensor:
        """Returns a tensor, unread, or raises if `read_tensor` could not give its true values."""
        if (tensor := self.tensors.get(key)) is None:
            raise InvalidArgument(f"the weights have no tensor {key}, which config.json calls for")
        if tensor.dtype not in DTYPES:
            raise InvalidArgument(f"{key} is {tensor.dtype}, which is not supported")
        if np.dtype(DTYPES[tensor.dtype]).itemsize == 1:
            scale = self.tensors.get(self.scale_of(key) or "")
            if scale is None or scale.dtype not in DTYPES or not _scales(_blocks(scale.shape), tensor.shape):
                raise InvalidArgument(f"{key} is {tensor.dtype}, and has no {key}_scale that fits it")
            zero = self.tensors.get(f"{key}_zero_point")  # early savers wrote zeros for symmetric weights
            if zero and (zero.dtype not in DTYPES or zero.read().any()):
                raise InvalidArgument(f"the weights have {key}_zero_point, which is not supported")
            inputs = self.tensors.get(found := self.input_scale_of(key) or "")
            if inputs and (
                inputs.dtype not in DTYPES or math.prod(inputs.shape) not in (1, math.prod(tensor.shape[:-2]))
            ):
                raise InvalidArgument(f"{found} must be one number for each matrix, and is {inputs.shape}")
        return tensor

    def read_tensor(self, key: str) -> Stored:
        values, scale_key, input_key = self.tensors[key].read(), self.scale_of(key), self.input_scale_of(key)
        if values.itemsize > 1 or not scale_key:
            return Stored(values)
        scale = self.tensors[scale_key].read()
        input_scale = self.tensors[input_key].read() if input_key else None
        return with_scales(values, scale.reshape(_blocks(scale.shape)), input_scale)

    def _transposed(self, name: Name) -> bool:
        return self.names.input_first and name.layer is not None


def _blocks(scale: Shape) -> Shape:
    """Returns how many blocks a scale has on each axis. ModelOpt stores `[outputs, 1, inputs, 1]`."""
    return scale[::2] if len(scale) == 4 and scale[1::2] == (1, 1) else scale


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
