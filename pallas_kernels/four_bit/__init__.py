"""Multiplies by 4-bit weights, which stay at that size in the device's memory. `layout.py` describes them."""

from importlib import import_module
from types import ModuleType

from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.four_bit import reference
from pallas_kernels.four_bit.layout import Layout, Packed
from pallas_kernels.four_bit.packing import pack
from pallas_kernels.matmul import Method

__all__ = ["Layout", "Packed", "four_bit_matmul", "pack", "unsupported"]


def four_bit_matmul(x: Array, matrix: Packed, dtype: DTypeLike, *, method: Method, backend: str) -> Array:
    """Takes `[tokens, inputs]` to `[parts, tokens, outputs]`, whose sum is the product.

    One part has the type `dtype`, and several are float32. `backend` is `xla`, `tpu`, `gpu`, `tpu-interpret` or
    `gpu-interpret`. None falls back to another.
    """
    if reason := unsupported(backend, matrix.layout, x.dtype):
        raise ValueError(f"{backend} 4-bit matmul {reason}")
    if backend == "xla":
        return reference.multiply(x, matrix, method).astype(dtype)[None]
    return _kernel(backend).multiply(x, matrix, dtype, method, backend.endswith("-interpret"))


def unsupported(backend: str, layout: Layout, dtype: DTypeLike) -> str | None:
    """Returns why the backend cannot take such a matrix, dense or an expert's, as "needs ...", or None."""
    return None if backend == "xla" else _kernel(backend).unsupported(layout, dtype, backend.endswith("-interpret"))


def _kernel(backend: str) -> ModuleType:
    """A kernel's module is imported on first use, since Pallas is slow to load."""
    return import_module(f"{__name__}.{backend.removesuffix('-interpret')}")
