"""How a matrix of 4-bit weights lies on a device, and the values that it stands for.

Each weight is a code from 0 to 15, and each output has a scale for each group of its inputs. The scales' type says
what a code means:

    16 or 32 bits             (code - zero point) * scale, where the zero point is 8 unless the group has its own
    uint8, which is E8M0      E2M1(code) * 2 ** (scale - 127), as in MXFP4
    float8_e4m3fn             E2M1(code) * scale, as in NVFP4

A float32 scale for each output may multiply that. The arrays have one of two orders, after any axis of experts:

               plain, for a CPU or a TPU         tiled, for a GPU
    codes      uint32 [inputs / 8, outputs]      uint16 [outputs / 64, inputs / 32, 64 * 8]
    scales     [groups, outputs]                 [outputs / 64, groups, 64]

In the plain order, outputs lie along a vector's lanes, and nibble `j` of word `w` is input `8 * w + j`.

In the tiled order, all that a thread block reads is contiguous. A tile has 8 halfwords for each of 64 outputs, and
nibble `j` of halfword `c` is the tile's input `8 * j + c`. So masking one nibble gives 8 neighbouring inputs, already
in the threads where wgmma wants them. Each device's share is padded with zeros to multiples of 64.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels import round_up

WORD = 8  # codes in a uint32
TILE_OUTPUTS = 64
TILE_INPUTS = 32
TILE_COLUMNS = 8  # a tile's halfwords for each output
PADDED_TO = 64  # a device's inputs are a multiple of this, in the tiled order
MIDDLE = 8  # the zero point of a group that has none of its own


class Shape(NamedTuple):
    """Describes one of a matrix's arrays."""

    dtype: DTypeLike
    axes: dict[str, int]  # in order; `outputs` and `inputs` are split as the matrix's are, and `tile` is not


@dataclass(frozen=True)
class Layout:
    """Describes one device's share of a matrix. `Layout.of` makes one."""

    outputs: int
    inputs: int
    group: int  # how many inputs share a scale
    scale_dtype: np.dtype
    has_zeros: bool = False
    has_output_scales: bool = False
    tiled: bool = False
    output_shards: int = 1
    input_shards: int = 1

    @classmethod
    def of(cls, outputs: int, inputs: int, group: int, scale_dtype: DTypeLike, **more: Any) -> "Layout":
        """Takes the whole matrix's sizes. A group that two devices would share is cut into smaller ones."""
        whole = cls(outputs, inputs, group, np.dtype(scale_dtype), **more)
        share = inputs // whole.input_shards
        group = math.gcd(group, share)
        if inputs % whole.input_shards or outputs % whole.output_shards or group % WORD:
            raise ValueError(f"4-bit weights need each device's inputs and groups to be multiples of {WORD}")
        if whole.tiled and group < share and group % PADDED_TO:  # such a group must not straddle a kernel's steps
            group = math.gcd(group, PADDED_TO)
        return replace(whole, outputs=outputs // whole.output_shards, inputs=share, group=group)

    @property
    def floats(self) -> bool:
        """Whether the codes are E2M1, and not integers."""
        return self.scale_dtype.itemsize == 1

    @property
    def padded_outputs(self) -> int:
        return round_up(self.outputs, TILE_OUTPUTS) if self.tiled else self.outputs

    @property
    def padded_inputs(self) -> int:
        return round_up(self.inputs, PADDED_TO) if self.tiled else self.inputs

    @property
    def groups(self) -> int:
        """How many scales each output has, with the padding's."""
        return 1 if self.group == self.inputs else self.padded_inputs // self.group

    def shapes(self) -> tuple[Shape, Shape, Shape | None, Shape | None]:
        """Describes the whole matrix's arrays, in the order of `Packed.arrays`."""
        outputs = self.padded_outputs * self.output_shards
        inputs = self.padded_inputs * self.input_shards
        groups = self.groups * self.input_shards
        if self.tiled:
            tiles = {"outputs": outputs // TILE_OUTPUTS, "inputs": inputs // TILE_INPUTS}
            codes = Shape(np.uint16, tiles | {"tile": TILE_OUTPUTS * TILE_COLUMNS})
            by_group = tiles | {"inputs": groups, "tile": TILE_OUTPUTS}
        else:
            codes = Shape(np.uint32, {"inputs": inputs // WORD, "outputs": outputs})
            by_group = {"inputs": groups, "outputs": outputs}
        zeros = Shape(np.uint8, by_group) if self.has_zeros else None
        output_scales = Shape(np.float32, {"outputs": outputs}) if self.has_output_scales else None
        return codes, Shape(self.scale_dtype, by_group), zeros, output_scales


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A matrix of 4-bit weights, or one for each expert. An op takes one device's share."""

    layout: Layout = field(metadata={"static": True})
    codes: Any
    scales: Any
    zeros: Any = None
    output_scales: Any = None

    @property
    def arrays(self) -> tuple[Any, Any, Any, Any]:
        return self.codes, self.scales, self.zeros, self.output_scales

    @property
    def shape(self) -> tuple[int, ...]:
        """`[*experts, outputs, inputs]`, without the padding."""
        return *self.codes.shape[: -3 if self.layout.tiled else -2], self.layout.outputs, self.layout.inputs


def code_values(codes: Array, zeros: Array | None, floats: bool) -> Array:
    """Returns in float32 what 32-bit codes stand for before they are scaled."""
    codes = codes.astype(jnp.int32)
    if not floats:
        return (codes - (MIDDLE if zeros is None else zeros.astype(jnp.int32))).astype(jnp.float32)
    # From 1 up, E2M1's bits are a float32's with another bias. Below, they are 0 and 0.5.
    size = codes & 7
    bits = jnp.where(size < 2, size * (126 << 23), (size + (126 << 1)) << 22)
    return lax.bitcast_convert_type(bits | ((codes & 8) << 28), jnp.float32)


def scale_values(scales: Array) -> Array:
    """Returns float32. The least E8M0 is below that type's normal numbers, and becomes 0."""
    if scales.dtype == jnp.uint8:
        return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
    return scales.astype(jnp.float32)
