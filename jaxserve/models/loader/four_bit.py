"""Reads the published formats of 4-bit weights. Each spreads a matrix over several tensors, in its own way."""

import math
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np

from jaxserve.config.model import Packing, ScaleType, Scaling, Scheme
from jaxserve.hub.tensors import Tensor
from jaxserve.models.codes import Codes, join_nibbles, split_nibbles
from jaxserve.utils.errors import InvalidArgument
from pallas_kernels.four_bit.layout import MIDDLE, WORD

SCALE_TYPES: dict[str, ScaleType] = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}  # beside integers
AWQ_NIBBLES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # which nibble of a word has each of its eight outputs


class PackedTensor:
    """One published matrix, `[*experts, outputs, inputs]`. Making it checks its tensors' types and shapes."""

    MAIN: str  # how the name of the codes' tensor ends
    WEIGHT = ".weight"  # how the name of the unquantized tensor would end
    scheme: Scheme = "int4"

    def __init__(self, tensors: Mapping[str, Tensor], module: str, scaling: Scaling) -> None:
        self._tensors = tensors
        self._module = module
        self._scaling = scaling
        self.keys: list[str] = []  # the names of all its tensors
        self.shape: tuple[int, ...] = ()
        self._zero: Tensor | None = None
        self._group_of_input: Tensor | None = None
        self._codes, self._scale = self._find()

    def _find(self) -> tuple[Tensor, Tensor]:
        """Sets the shape, and returns the tensors of the codes and of the scales."""
        raise NotImplementedError

    @property
    def group(self) -> int:
        return min(self._scaling.block or self.shape[-1], self.shape[-1])

    @property
    def _groups(self) -> int:
        return -(-self.shape[-1] // self.group)

    @property
    def scale_dtype(self) -> ScaleType:
        if self.scheme == "int4":
            return SCALE_TYPES[self._scale.dtype]
        return "uint8" if self.scheme == "mxfp4" else "float8_e4m3fn"

    def read(self) -> Codes:
        codes = self._read_codes()[..., : -(-self.shape[-1] // 2)]
        order = self.read_order()
        if order is not None:
            codes = join_nibbles(split_nibbles(codes).take(order[0], axis=-1))
        scale = self._read_scale().view(jnp.dtype(self.scale_dtype))
        return Codes(self.shape[-1], self.group, codes, scale, self.read_zero(), self._read_output_scale(), order)

    def read_zero(self) -> np.ndarray | None:
        """Returns `[outputs, groups]`, or None if the weights are symmetric."""
        zero = None if self._zero is None else self._unpack_zero(self._zero.read())
        return None if zero is None or (zero == MIDDLE).all() else zero

    def read_order(self) -> np.ndarray | None:
        """Returns `[1, inputs]`, the inputs sorted by their groups, or None if they are so already."""
        if self._group_of_input is None:
            return None
        groups = self._group_of_input.read()
        in_place = np.arange(len(groups)) // self.group
        if np.array_equal(groups, in_place) or (groups == -1).all():  # which compressed-tensors writes for no order
            return None
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], in_place):
            raise InvalidArgument(f"the g_idx of {self._module} does not put {self.group} inputs in each group")
        return order.astype(np.int32)[None]

    def _read_codes(self) -> np.ndarray:
        return self._codes.read().view(np.uint8)

    def _read_scale(self) -> np.ndarray:
        return self._scale.read()

    def _unpack_zero(self, stored: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _read_output_scale(self) -> np.ndarray | None:
        return None

    def _has(self, end: str) -> bool:
        return self._module + end in self._tensors

    def _part(self, end: str, dtypes: Collection[str], *shapes: tuple[int | None, ...]) -> Tensor:
        """Returns one of its tensors, which must have one of these types and shapes. None stands for any size."""
        key = self._module + end
        if (tensor := self._tensors.get(key)) is None:
            raise InvalidArgument(f"the weights have {self._module}{self.MAIN}, and no {key}")

        def has(shape: tuple[int | None, ...]) -> bool:
            sizes = zip(tensor.shape, shape, strict=False)
            return len(shape) == len(tensor.shape) and all(size and wanted in (size, None) for size, wanted in sizes)

        if tensor.dtype not in dtypes or not any(map(has, shapes)):
            wanted = f"{' or '.join(dtypes)} {shapes[0]}".replace("None", "any")
            raise InvalidArgument(f"{key} is {tensor.dtype} {tensor.shape}, but config.json implies {wanted}")
        self.keys.append(key)
        return tensor


class Gptq(PackedTensor):
    """A word has eight inputs of one output, or the zero points of eight outputs. Outputs are the last axis."""

    MAIN = ".qweight"

    def _find(self) -> tuple[Tensor, Tensor]:
        codes = self._part(self.MAIN, ["I32"], (None, None))
        self.shape = outputs, inputs = self._shape_of(*codes.shape)
        scale = self._part(".scales", SCALE_TYPES, (self._groups, outputs))
        self._zero = self._part(".qzeros", ["I32"], (self._groups, -(-outputs // WORD)))
        if self._has(".g_idx"):
            self._group_of_input = self._part(".g_idx", ["I32", "I64"], (inputs,))
        return codes, scale

    def _shape_of(self, rows: int, columns: int) -> tuple[int, int]:
        return columns, rows * WORD

    def _read_codes(self) -> np.ndarray:
        return np.ascontiguousarray(self._codes.read().T).view(np.uint8)

    def _read_scale(self) -> np.ndarray:
        return self._scale.read().T

    def _unpack_zero(self, stored: np.ndarray) -> np.ndarray:
        zero = split_nibbles(stored).T[: self.shape[0]]
        return (zero + 1) % 16 if self._scaling.packing == "gptq" else zero  # version 1 stores each less 1


class Awq(Gptq):
    """Has GPTQ's tensors, but a word of codes has eight outputs too, and the even ones come first."""

    def _shape_of(self, rows: int, columns: int) -> tuple[int, int]:
        return columns * WORD, rows

    def _read_codes(self) -> np.ndarray:
        return join_nibbles(self._by_output(self._codes.read()))

    def _unpack_zero(self, stored: np.ndarray) -> np.ndarray:
        return self._by_output(stored)

    def _by_output(self, words: np.ndarray) -> np.ndarray:
        """Takes `[rows, outputs / 8]` to `[outputs, rows]`. Whole words are quicker to transpose than nibbles."""
        columns = np.ascontiguousarray(words.T)
        nibbles = np.empty((len(columns), WORD, len(words)), np.uint8)
        for output, nibble in enumerate(AWQ_NIBBLES.tolist()):
            nibbles[:, output] = columns >> 4 * nibble & 15
        return nibbles.reshape(-1, len(words))


class CompressedTensors(PackedTensor):
    """Has integers, eight to a word and offset by 8, or else E2M1 codes, two to a byte."""

    MAIN = ".weight_packed"

    def _find(self) -> tuple[Tensor, Tensor]:
        codes = self._part(self.MAIN, ["I32", "U8"], (None, None))
        outputs, columns = codes.shape
        if codes.dtype == "I32":
            return codes, self._find_integers(outputs, columns)
        self.shape = outputs, 2 * columns
        scale = self._part(".weight_scale", ["F8_E4M3", "U8", "F8_E8M0"], (outputs, self._groups))
        self.scheme = "nvfp4" if scale.dtype == "F8_E4M3" else "mxfp4"
        if self.scheme == "nvfp4":
            self._divisor = self._part(".weight_global_scale", SCALE_TYPES, (1,), ())
        if self._has(".weight_zero_point"):
            raise InvalidArgument(f"the weights have {self._module}.weight_zero_point, which E2M1 codes cannot have")
        self.keys.append(f"{self._module}.input_global_scale")  # for activations, which are not rounded
        return codes, scale

    def _find_integers(self, outputs: int, words: int) -> Tensor:
        inputs = words * WORD
        if self._has(".weight_shape"):
            shape = self._part(".weight_shape", ["I64", "I32"], (2,))
            if not self._scaling.block or inputs % self._scaling.block:  # a large model has too many to read each
                inputs = int(shape.read()[1])
        if -(-inputs // WORD) != words:
            raise InvalidArgument(f"{self._module}.weight_shape does not fit {self._module}{self.MAIN}")
        self.shape = outputs, inputs
        zero = self._tensors.get(f"{self._module}.weight_zero_point")
        if zero or self._scaling.zero_points:
            rows = outputs if zero and zero.dtype == "I8" else -(-outputs // WORD)  # early savers did not pack them
            self._zero = self._part(".weight_zero_point", ["I32", "I8"], (rows, self._groups))
        if self._has(".weight_g_idx"):
            self._group_of_input = self._part(".weight_g_idx", ["I32", "I64"], (inputs,))
        return self._part(".weight_scale", SCALE_TYPES, (outputs, self._groups))

    def _unpack_zero(self, stored: np.ndarray) -> np.ndarray:
        if stored.dtype == np.int8:
            return (stored + MIDDLE).astype(np.uint8)
        return split_nibbles(stored.T).T[: self.shape[0]]

    def _read_output_scale(self) -> np.ndarray | None:
        if self.scheme != "nvfp4":
            return None
        with np.errstate(divide="ignore"):  # an infinity is refused with the tensor's name
            return np.full(self.shape[0], 1 / self._divisor.read().astype(np.float32))


class ModelOpt(PackedTensor):
    """Has NVFP4, with the codes under the weight's own name, and a second scale for the whole matrix."""

    MAIN = ".weight_scale_2"
    scheme = "nvfp4"

    def _find(self) -> tuple[Tensor, Tensor]:
        self._factor = self._part(self.MAIN, SCALE_TYPES, (), (1,))
        codes = self._part(".weight", ["U8"], (None, None))
        self.shape = codes.shape[0], 2 * codes.shape[1]
        self.keys.append(f"{self._module}.input_scale")  # for activations, which are not rounded
        return codes, self._part(".weight_scale", ["F8_E4M3"], (codes.shape[0], self._groups))

    def _read_output_scale(self) -> np.ndarray:
        return np.full(self.shape[0], self._factor.read().astype(np.float32))


class Mxfp4Blocks(PackedTensor):
    """Has all of a layer's experts, as gpt-oss does: `[experts, outputs, groups, 16]` bytes, and E8M0 scales."""

    MAIN = "_blocks"
    WEIGHT = ""
    scheme = "mxfp4"

    def _find(self) -> tuple[Tensor, Tensor]:
        assert self._scaling.block
        codes = self._part(self.MAIN, ["U8"], (None, None, None, self._scaling.block // 2))
        self.shape = *codes.shape[:2], 2 * math.prod(codes.shape[2:])
        return codes, self._part("_scales", ["U8", "F8_E8M0"], codes.shape[:3])

    def _read_codes(self) -> np.ndarray:
        return self._codes.read().reshape(*self.shape[:2], -1)


FORMATS: dict[Packing, type[PackedTensor]] = {
    "awq": Awq,
    "gptq": Gptq,
    "gptq_v2": Gptq,
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4Blocks,
}


def find_packed(tensors: Mapping[str, Tensor], scaling: Scaling) -> dict[str, PackedTensor]:
    """Returns the 4-bit matrices among the tensors, each under the name that it would have unquantized."""
    if scaling.packing is None:
        return {}
    reader = FORMATS[scaling.packing]
    modules = (key.removesuffix(reader.MAIN) for key in tensors if key.endswith(reader.MAIN))
    return {module + reader.WEIGHT: reader(tensors, module, scaling) for module in modules}
