"""What all the Mosaic GPU kernels share: swizzled shared memory, and matrices in the register layout of wgmma."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import Ref

SWIZZLE_ROWS, SWIZZLE_BYTES = 8, 128  # the unit of swizzled memory
INTERPRETER = plgpu.InterpretGPUParams(detect_races=True)


def swizzled(dtype: DTypeLike, *shape: int) -> Ref:
    itemsize = jnp.dtype(dtype).itemsize
    span = min(SWIZZLE_BYTES, shape[-1] * itemsize)
    tiling, swizzle = plgpu.TilingTransform((SWIZZLE_ROWS, span // itemsize)), plgpu.SwizzleTransform(span)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def load_along(axis: int, vector: Ref) -> Array:
    """Loads a vector from global memory, to the threads that hold its entries of a matrix's `axis`."""
    return plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def matmul(left: Ref, right: Ref) -> Array:
    def product(sums: Ref) -> Array:
        plgpu.wgmma(sums, left, right)
        return sums[...]  # reading the accumulator awaits the matmul

    return pl.run_scoped(product, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))
