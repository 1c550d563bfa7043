"""Sources of weights. Each gives a module's tensor as `[outputs, inputs]`, with fused parts and experts stacked."""

import math
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched, chain
from typing import NamedTuple, Protocol

import numpy as np
from jax.typing import DTypeLike

from jaxserve.config.model import FOUR_BITS, LARGEST_BLOCK, ModelSpec, Scaling, Scheme
from jaxserve.families.base import NOT_TEXT, WRAPPING, WeightNames, check_tensor_names
from jaxserve.hub.tensors import DTYPES, FLOATS, Tensor
from jaxserve.models.codes import distinct_orders
from jaxserve.models.decoder import quantizable_modules
from jaxserve.models.loader.four_bit import PackedTensor, find_packed
from jaxserve.models.stored import Held, Stored, block_side, join_parts, stack_experts, with_scales
from jaxserve.utils.errors import InvalidArgument
from pallas_kernels.matmul import STORED

type Shape = tuple[int, ...]
type Matrices = list[tuple[str, list[str]]]  # for each matrix or expert, its module and its parts' stored names

READERS = 16  # a bucket answers each request slowly, and a layer may have hundreds of experts


class Name(NamedTuple):
    """Names one of the decoder's tensors. Its `repr` seeds dummy weights and enters a handoff's identity."""

    module: str  # a key of `WeightNames.stem`, or of `WeightNames.layer`
    layer: int | None
    kind: str = "weight"  # or "bias"


EMBEDDING = Name("tokens", None)
HEAD = Name("head", None)


class Source(Protocol):
    def check(self, name: Name, shape: Shape) -> None:
        """Raises, with nothing read, if the tensor is missing or has another shape."""

    def read(self, name: Name, shape: Shape) -> Held: ...


class _Parts(NamedTuple):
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
        self._packed = find_packed(text, scaling)
        for key, packed in self._packed.items():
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
        return list(chain(*self._find(name, experts).groups))

    def _find(self, name: Name, experts: int) -> _Parts:
        """Returns the first form of the tensor of which the checkpoint has any part, or else the first form."""
        table = self.names.stem if name.layer is None else self.names.layer
        prefix = "" if name.layer is None else self.names.only_layer or f"{self.names.layers}.{name.layer}."

        def key(stored: str, expert: int) -> str:
            bare = prefix + stored.replace("*", str(expert))
            parameter = bare if name.kind == "weight" else f"{bare}_{name.kind}"  # where no module holds it
            return parameter if parameter in self.tensors else f"{bare}.{name.kind}"

        forms = []
        for form in table[name.module].split(" | "):
            numbers = range(experts if "*" in form else 1)
            forms.append(_Parts([[key(part, expert) for part in form.split(" + ")] for expert in numbers], "*" in form))
        return next((form for form in forms if not self.tensors.keys().isdisjoint(chain(*form.groups))), forms[0])

    def check(self, name: Name, shape: Shape) -> None:
        groups, by_expert = self._find(name, shape[0])
        wanted = shape[1:] if by_expert else shape
        for keys in groups:
            shapes = [self.checked(key).shape for key in keys]
            if len(wanted) == 1:  # a vector may be stored with more axes, of size 1, for broadcasting
                shapes = [(math.prod(one),) if math.prod(one) in one else one for one in shapes]
            if self._transposed(name):
                shapes = [one[:-2] + one[-2:][::-1] for one in shapes]
            if any(one[1:] != wanted[1:] for one in shapes) or sum(sum(one[:1]) for one in shapes) != wanted[0]:
                found = " and ".join(map(str, shapes))
                raise InvalidArgument(f"{', '.join(keys)}: the weights have {found}, but config.json implies {wanted}")

    def read(self, name: Name, shape: Shape) -> Held:
        with ThreadPoolExecutor(READERS) as threads:
            parts = list(threads.map(self.read_tensor, self.keys(name, shape[0])))
        return self.assembly(name, shape).join(parts)

    def assembly(self, name: Name, shape: Shape) -> Assembly:
        groups, by_expert = self._find(name, shape[0])
        return Assembly(len(shape) == 1, self._transposed(name), len(groups[0]) if by_expert else None)

    def scaling(self, spec: ModelSpec) -> Scaling:
        """Completes what the config says from the tensors, since each tool has its own way to list what it skipped."""
        quantized = []
        unquantized = []
        for layer, module in ((n, path) for n, kind in enumerate(spec.kinds) for path in quantizable_modules(kind)):
            name = Name(module, layer)
            if module not in self.names.layer:
                continue
            groups = self._find(name, spec.experts.count if spec.experts else 1).groups
            if not all(key in self.tensors for key in chain(*groups)):
                continue
            if all(self._is_in_scheme(key, name, spec.quantization) for key in chain(*groups)):
                quantized += [(module, keys) for keys in groups]
            else:
                unquantized.append((layer, module))
        complete = self._with_groups if spec.quantization in FOUR_BITS else self._with_blocks
        return complete(replace(spec.scaling, unquantized=tuple(unquantized)), quantized)

    def _is_in_scheme(self, key: str, name: Name, scheme: Scheme) -> bool:
        dtype = self.checked(key).dtype
        if dtype in FOUR_BITS or scheme in FOUR_BITS:
            return dtype == scheme
        return not self._transposed(name) and np.dtype(DTYPES[dtype]) == STORED[scheme]

    def _with_blocks(self, scaling: Scaling, matrices: Matrices) -> Scaling:
        """Adds the smallest block of these 8-bit matrices."""
        sides = {scaling.block} if scaling.block else set()
        for key in chain.from_iterable(keys for _, keys in matrices):
            shape = self.tensors[key].shape
            blocks = _blocks(self.tensors[self.scale_of(key) or ""].shape)
            if len(blocks) == len(shape) and blocks[-1] > 1:
                sides.add(block_side(shape[-1], blocks[-1]))
        return replace(scaling, block=min(*sides, LARGEST_BLOCK) if sides else None)

    def _with_groups(self, scaling: Scaling, matrices: Matrices) -> Scaling:
        """Adds what these 4-bit matrices' groups have. As in transformers, it counts whatever the config says."""

        def inspect(keys: list[str]) -> tuple[bool, int]:
            parts = [self._packed[key] for key in keys]
            has_zeros = scaling.zero_points or any(part.read_zero() is not None for part in parts)
            return has_zeros, len(distinct_orders([part.read_order() for part in parts]))

        with ThreadPoolExecutor(READERS) as threads:
            found = list(threads.map(inspect, (keys for _, keys in matrices)))
        orders: dict[str, int] = {}
        for (module, _), (_, count) in zip(matrices, found, strict=True):
            orders[module] = max(orders.get(module, 0), count)
        dtypes = {self._packed[key].scale_dtype for _, keys in matrices for key in keys} or {scaling.scale_dtype}
        return replace(
            scaling,
            scale_dtype=dtypes.pop() if len(dtypes) == 1 else "float32",
            zero_points=any(has_zeros for has_zeros, _ in found),
            input_orders=tuple((module, count) for module, count in orders.items() if count),
        )

    def tie_head(self) -> None:
        """Gives both the head and the embedding a tensor, where a tied checkpoint stores only one of them."""
        head, embedding = (self.keys(name)[0] for name in (HEAD, EMBEDDING))
        if shared := self.tensors.get(embedding) or self.tensors.get(head):
            self.tensors = {head: shared, embedding: shared} | self.tensors
        if packed := self._packed.get(embedding) or self._packed.get(head):
            self._packed = {head: packed, embedding: packed} | self._packed

    def scale_of(self, key: str) -> str | None:
        return next((key + end for end in ("_scale", "_scale_inv") if key + end in self.tensors), None)

    def input_scale_of(self, key: str) -> str | None:
        module = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
        return next((module + end for end in ("input_scale", "activation_scale") if module + end in self.tensors), None)

    def checked(self, key: str) -> Tensor:
        """Returns a tensor, unread, or raises if `read_tensor` could not give its true values."""
        if (tensor := self.tensors.get(key)) is None:
            raise InvalidArgument(f"the weights have no tensor {key}, which config.json calls for")
        if tensor.dtype in FOUR_BITS and key in self._packed:
            return tensor
        if tensor.dtype not in DTYPES:
            raise InvalidArgument(f"{key} is {tensor.dtype}, which is not supported")
        if np.dtype(DTYPES[tensor.dtype]).itemsize == 1:
            scale = self.tensors.get(self.scale_of(key) or "")
            if scale is None or scale.dtype not in DTYPES or not _divides_into(_blocks(scale.shape), tensor.shape):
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
            return self._packed[key].read()
        return as_stored(*(tensor.read() for tensor in self.with_its_scales(key)))

    def with_its_scales(self, key: str) -> list[Tensor]:
        """Returns the tensors that `as_stored` takes."""
        tensor = self.tensors[key]
        scale_key = self.scale_of(key)
        if tensor.dtype in FLOATS or not scale_key:
            return [tensor]
        return [self.tensors[one] for one in (key, scale_key, self.input_scale_of(key)) if one]

    def _transposed(self, name: Name) -> bool:
        input_first = self.names.input_first or name.module in self.names.input_first_modules
        return input_first and name.layer is not None and name.kind == "weight"


def as_stored(values: np.ndarray, scale: np.ndarray | None = None, input_scale: np.ndarray | None = None) -> Stored:
    return Stored(values) if scale is None else with_scales(values, scale.reshape(_blocks(scale.shape)), input_scale)


def _blocks(scale: Shape) -> Shape:
    """Returns how many blocks a scale has on each axis. ModelOpt stores `[outputs, 1, inputs, 1]`."""
    return scale[::2] if len(scale) == 4 and scale[1::2] == (1, 1) else scale


def _divides_into(blocks: Shape, shape: Shape) -> bool:
    """Returns whether a matrix can be cut into so many blocks."""
    sides = [2**power for power in range(32)]
    fitting = (count in [-(-size // side) for side in sides] for count, size in zip(blocks, shape, strict=False))
    return len(shape) > 1 and len(blocks) <= len(shape) and all(fitting)


class RandomWeights:
    """Makes weights of a sane scale, for load tests. They repeat one block of noise, since drawing billions is slow."""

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
