"""Multiplies by 4-bit weights, which stay at that size in the device's memory. `layout.py` describes them."""

from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.four_bit import reference
from pallas_kernels.four_bit.layout import Layout, Packed
from pallas_kernels.four_bit.packing import pack
from pallas_kernels.matmul import Method

__all__ = ["Layout", "Packed", "four_bit_matmul", "pack"]


def four_bit_matmul(x: Array, matrix: Packed, dtype: DTypeLike, *, method: Method, backend: str) -> Array:
    """Takes `[tokens, inputs]` to `[parts, tokens, outputs]`, whose sum is the product.

    One part has the type `dtype`, and several are float32.
    """
    return reference.multiply(x, matrix, method).astype(dtype)[None]
