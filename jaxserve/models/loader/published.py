"""The source of weights that have their Hugging Face names, in a checkpoint's files or in a trainer's arrays."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from typing import NamedTuple

import numpy as np

from jaxserve.config.model import FOUR_BITS, Scaling
from jaxserve.families.base import NOT_TEXT, WRAPPING, WeightNames, check_tensor_names, list_spellings
from jaxserve.hub.tensors import DTYPES, FLOATS, Tensor
from jaxserve.models.loader.four_bit import PackedTensor, find_packed
from jaxserve.models.loader.sources import EMBEDDING, HEAD, Name, Shape
from jaxserve.models.stored import Held, Stored, join_parts, stack_experts, with_scales
from jaxserve.utils.errors import InvalidArgument

READERS = 16  # a bucket answers each request slowly, and a layer may have hundreds of experts


class Parts(NamedTuple):
    """Lists the stored tensors that make up one of the decoder's."""

    groups: list[list[str]]  # one for each expert if `by_expert`, and else only one
    by_expert: bool


class Assembly(NamedTuple):
    """Says how one of the decoder's tensors is put together from its stored parts."""

    is_vector: bool
    transposed: bool
    parts_per_expert: int | None  # None unless each expert has parts of its own

    def join(self, parts: Sequence[Held]) -> Held:
        if self.is_vector:
            parts = [Stored(part.widened().ravel()) for part in parts]
        elif self.transposed:
            parts = [Stored(part.widened().swapaxes(-1, -2)) if isinstance(part, Stored) else part for part in parts]
        if self.parts_per_expert:
            return stack_experts([join_parts(own) for own in batched(parts, self.parts_per_expert)])
        return join_parts(parts)


class Published:
    """Reads tensors under their Hugging Face names.

    In `tensors`, a 4-bit matrix has the name and shape that it would have unquantized, and its scheme for a type.
    """

    def __init__(self, tensors: Mapping[str, Tensor], names: WeightNames, scaling: Scaling) -> None:
        self.tensors = {WRAPPING.sub("", key): tensor for key, tensor in tensors.items()}
        self.names = names
        others = () if names.only_layer else NOT_TEXT
        text = {key: tensor for key, tensor in self.tensors.items() if not key.startswith(others)}
        self.packed = find_packed(text, scaling)
        for key, packed in self.packed.items():
            for part in packed.keys:
                self.tensors.pop(part, None)
            self.tensors[key] = self._as_unquantized(key, packed)
        check_tensor_names(self.tensors)

    def _as_unquantized(self, key: str, packed: PackedTensor) -> Tensor:
        """Packed weights have their outputs first, even in a family that otherwise stores its inputs first."""
        names = self.names
        in_a_layer = key.startswith(f"{names.layers}.")
        ends = tuple(names.layer[module] for module in names.input_first_modules)
        if not in_a_layer or not (names.input_first or key.endswith(ends)):
            return Tensor(packed.shape, packed.scheme, lambda: packed.read().widened())
        *experts, outputs, inputs = packed.shape
        return Tensor((*experts, inputs, outputs), packed.scheme, lambda: packed.read().widened().swapaxes(-1, -2))

    def keys(self, name: Name, experts: int = 1) -> list[str]:
        """Returns the stored names of all of a tensor's parts, which need not be there."""
        return list(chain(*self.find_parts(name, experts).groups))

    def find_parts(self, name: Name, experts: int) -> Parts:
        """Returns the tensor's first spelling of which the checkpoint has any part, or else its very first."""
        table = self.names.stem if name.layer is None else self.names.layer
        prefix = "" if name.layer is None else self.names.only_layer or f"{self.names.layers}.{name.layer}."

        def key(stored: str, expert: int) -> str:
            bare = prefix + stored.replace("*", str(expert))
            parameter = bare if name.kind == "weight" else f"{bare}_{name.kind}"  # where no module holds it
            return parameter if parameter in self.tensors else f"{bare}.{name.kind}"

        spellings = []
        for parts in list_spellings(table[name.module]):
            by_expert = "*" in parts[0]
            groups = [[key(part, expert) for part in parts] for expert in range(experts if by_expert else 1)]
            spellings.append(Parts(groups, by_expert))
        return next((one for one in spellings if not self.tensors.keys().isdisjoint(chain(*one.groups))), spellings[0])

    def check(self, name: Name, shape: Shape) -> None:
        groups, by_expert = self.find_parts(name, shape[0])
        wanted = shape[1:] if by_expert else shape
        for keys in groups:
            shapes = [self.checked(key).shape for key in keys]
            if len(wanted) == 1:  # a vector may be stored with more axes, of size 1, for broadcasting
                shapes = [(math.prod(one),) if math.prod(one) in one else one for one in shapes]
            if self.is_transposed(name):
                shapes = [one[:-2] + one[-2:][::-1] for one in shapes]
            if any(one[1:] != wanted[1:] for one in shapes) or sum(sum(one[:1]) for one in shapes) != wanted[0]:
                found = " and ".join(map(str, shapes))
                raise InvalidArgument(f"{', '.join(keys)}: the weights have {found}, but config.json implies {wanted}")

    def read(self, name: Name, shape: Shape) -> Held:
        with ThreadPoolExecutor(READERS) as threads:
            parts = list(threads.map(self.read_tensor, self.keys(name, shape[0])))
        return self.assembly(name, shape).join(parts)

    def assembly(self, name: Name, shape: Shape) -> Assembly:
        groups, by_expert = self.find_parts(name, shape[0])
        return Assembly(len(shape) == 1, self.is_transposed(name), len(groups[0]) if by_expert else None)

    def tie_head(self) -> None:
        """Gives both the head and the embedding a tensor, where a tied checkpoint stores only one of them."""
        head, embedding = (self.keys(name)[0] for name in (HEAD, EMBEDDING))
        if shared := self.tensors.get(embedding) or self.tensors.get(head):
            self.tensors = {head: shared, embedding: shared} | self.tensors
        if packed := self.packed.get(embedding) or self.packed.get(head):
            self.packed = {head: packed, embedding: packed} | self.packed

    def scale_of(self, key: str) -> str | None:
        return next((key + end for end in ("_scale", "_scale_inv") if key + end in self.tensors), None)

    def input_scale_of(self, key: str) -> str | None:
        module = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
        return next((module + end for end in ("input_scale", "activation_scale") if module + end in self.tensors), None)

    def checked(self, key: str) -> Tensor:
        """Returns a tensor, unread, or raises if `read_tensor` could not give its true values."""
        if (tensor := self.tensors.get(key)) is None:
            raise InvalidArgument(f"the weights have no tensor {key}, which config.json calls for")
        if tensor.dtype in FOUR_BITS and key in self.packed:
            return tensor
        if tensor.dtype not in DTYPES:
            raise InvalidArgument(f"{key} is {tensor.dtype}, which is not supported")
        if np.dtype(DTYPES[tensor.dtype]).itemsize == 1:
            scale = self.tensors.get(self.scale_of(key) or "")
            if scale is None or scale.dtype not in DTYPES or not _divides_into(count_blocks(scale.shape), tensor.shape):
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

    def read_widened(self, key: str) -> np.ndarray:
        """Returns a tensor's values times any scales, in the shape that `tensors` gives."""
        tensor = self.tensors[key]
        return tensor.read() if tensor.dtype in FOUR_BITS else self.read_tensor(key).widened()

    def read_tensor(self, key: str) -> Held:
        if self.tensors[key].dtype in FOUR_BITS:
            return self.packed[key].read()
        return as_stored(*(tensor.read() for tensor in self.with_its_scales(key)))

    def with_its_scales(self, key: str) -> list[Tensor]:
        """Returns the tensors that `as_stored` takes."""
        tensor = self.tensors[key]
        scale_key = self.scale_of(key)
        if tensor.dtype in FLOATS or not scale_key:
            return [tensor]
        return [self.tensors[one] for one in (key, scale_key, self.input_scale_of(key)) if one]

    def is_transposed(self, name: Name) -> bool:
        input_first = self.names.input_first or name.module in self.names.input_first_modules
        return input_first and name.layer is not None and name.kind == "weight"


def as_stored(values: np.ndarray, scale: np.ndarray | None = None, input_scale: np.ndarray | None = None) -> Stored:
    return (
        Stored(values) if scale is None else with_scales(values, scale.reshape(count_blocks(scale.shape)), input_scale)
    )


def count_blocks(scale: Shape) -> Shape:
    """Returns how many blocks a scale has on each axis. ModelOpt stores `[outputs, 1, inputs, 1]`."""
    return scale[::2] if len(scale) == 4 and scale[1::2] == (1, 1) else scale


def _divides_into(blocks: Shape, shape: Shape) -> bool:
    """Returns whether a matrix can be cut into so many blocks."""
    sides = [2**power for power in range(32)]
    fitting = (count in [-(-size // side) for side in sides] for count, size in zip(blocks, shape, strict=False))
    return len(shape) > 1 and len(blocks) <= len(shape) and all(fitting)
