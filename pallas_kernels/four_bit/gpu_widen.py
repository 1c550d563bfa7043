"""Turns codes into 16-bit floats by moving their bits, two to a register, since Hopper has no such conversion.

An integer goes into the low bits of a float whose last place is 1, which gives the code plus a constant. An E2M1 goes
to a float's sign and to where its exponent meets its mantissa, which gives the value over a power of two.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.four_bit.layout import TILE_INPUTS, TILE_OUTPUTS

NIBBLES = 4  # in a halfword
BOTH_HALVES = 0x10001
MASK_AND_MERGE = "lop3.b32 $0, $1, $2, $3, 0xea;"  # ($1 & $2) | $3


class Recipe(NamedTuple):
    """Says how to make a float from the lowest nibble of a halfword."""

    moves: tuple[tuple[int, int], ...]  # a shift to the left, and the mask of the bits that are then kept
    ones: int  # the bits that are always set
    offset: float  # the float is `value / factor + offset`
    factor: float

    def moves_of(self, nibble: int) -> list[tuple[int, int]]:
        return [(shift - 4 * nibble, mask) for shift, mask in self.moves]


def recipe_for(floats: bool, dtype: DTypeLike) -> Recipe:
    info = jnp.finfo(dtype)
    if floats:
        return Recipe(((12, 0x8000), (info.nmant - 1, 7 << info.nmant - 1)), 0, 0.0, 2.0**-info.minexp)
    offset = 2.0**info.nmant
    return Recipe(((0, 15),), int(np.array(offset, dtype).view(np.uint16)), offset, 1.0)


def spread_plainly(halfwords: Any, recipe: Recipe, dtype: DTypeLike) -> Array:
    """Defines `spread`, for the interpreter. Compiled, it would shift each half of a register by itself."""

    def bits_of(nibble: int) -> Array:
        bits = jnp.uint16(recipe.ones)
        for shift, mask in recipe.moves_of(nibble):
            bits |= (halfwords << shift if shift >= 0 else halfwords >> -shift) & mask
        return jnp.asarray(bits)

    return lax.bitcast_convert_type(jnp.concatenate([bits_of(nibble) for nibble in range(NIBBLES)], axis=1), dtype)


def spread(halfwords: Array, recipe: Recipe, dtype: DTypeLike) -> Array:
    """Takes a tile's uint16 `[64, 8]` to its floats `[64, 32]`. Both are in wgmma's layout."""
    result = plgpu.ShapeDtypeStruct((TILE_OUTPUTS, TILE_INPUTS), jnp.dtype(dtype), layout=plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)
    def bits(_: Any, tile: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        columns = []
        for nibble in range(NIBBLES):
            registers = np.empty_like(tile.registers)
            for index, pair in np.ndenumerate(tile.registers):
                registers[index] = _move_both_halves(pair, recipe.moves_of(nibble), recipe.ones)
            columns.append(mgpu.FragmentedArray(_registers=registers, _layout=tile.layout, _is_signed=False))
        return mgpu.concatenate(columns, axis=1).bitcast(mgpu.utils.dtype_to_ir_type(dtype))

    floats: Array = bits(halfwords)
    return floats


def _move_both_halves(pair: Any, moves: list[tuple[int, int]], ones: int) -> Any:
    """Shifts a register as one word. The masks keep no bit that crossed from one half to the other."""
    i32 = ir.IntegerType.get_signless(32)

    def constant(value: int) -> Any:
        return mgpu.c(int(np.uint32(value).view(np.int32)), i32)

    word = mgpu.utils.bitcast(pair, i32)
    bits = constant(ones * BOTH_HALVES)
    for shift, mask in moves:
        moved = (arith.shli if shift >= 0 else arith.shrui)(word, constant(abs(shift)))
        bits = llvm.inline_asm(i32, [moved, constant(mask * BOTH_HALVES), bits], MASK_AND_MERGE, "=r,r,r,r")
    return mgpu.utils.bitcast(bits, pair.type)
