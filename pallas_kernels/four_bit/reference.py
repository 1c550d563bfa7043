"""The 4-bit matmul in XLA, which defines it."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.four_bit import cpu
from pallas_kernels.four_bit.layout import TILE_COLUMNS, TILE_OUTPUTS, WORD, Packed, code_values, scale_values
from pallas_kernels.matmul import Method


def multiply(x: Array, matrix: Packed, method: Method) -> Array:
    """Takes `[tokens, inputs]` to float32 `[tokens, outputs]`."""
    if method.on_cpu and not matrix.layout.tiled:
        y: Array = cpu.multiply(x, matrix, method.invariant)
    else:
        y = jnp.dot(x, widen(matrix, x.dtype), preferred_element_type=jnp.float32)
    return y if matrix.output_scales is None else y * matrix.output_scales[: matrix.layout.outputs]


def widen(matrix: Packed, dtype: DTypeLike) -> Array:
    """Returns the weights as `[inputs, outputs]`, without the outputs' own scales."""
    layout = matrix.layout
    if layout.tiled:
        halfwords = matrix.codes.reshape(*matrix.codes.shape[:2], 1, TILE_OUTPUTS, TILE_COLUMNS)
        codes = (halfwords >> _shifts(WORD // 2, jnp.uint16)[..., None] & 15).transpose(1, 2, 4, 0, 3)
    else:
        codes = matrix.codes[:, None] >> _shifts(WORD, jnp.uint32) & 15

    def by_group(values: Array) -> Array:
        return (values.swapaxes(0, 1) if layout.tiled else values).reshape(layout.groups, 1, -1)

    zeros = None if matrix.zeros is None else by_group(matrix.zeros)
    values = code_values(codes.reshape(layout.groups, -1, layout.padded_outputs), zeros, layout.floats)
    weights = (values * scale_values(by_group(matrix.scales))).astype(dtype)
    return weights.reshape(layout.padded_inputs, -1)[: layout.inputs, : layout.outputs]


def _shifts(count: int, dtype: DTypeLike) -> Array:
    return 4 * jnp.arange(count, dtype=dtype)[:, None]
