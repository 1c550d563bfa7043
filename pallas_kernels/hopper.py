"""What all the Mosaic GPU kernels share: swizzled shared memory, and matrices in the register layout of wgmma."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import Ref

SWIZZLE_ROWS, SWIZZLE_BYTES = 8, 128  # the unit of swizzled memory
INTERPRETER = plgpu.InterpretGPUParams(detect_races=True)


def swizzled(dtype: DTypeLike, *shape: int, columns: int | None = None) -> Ref:
    """Describes swizzled shared memory. A copy's source must start at a multiple of its tiles' `columns`."""
    itemsize = jnp.dtype(dtype).itemsize
    span = min(SWIZZLE_BYTES, (columns or shape[-1]) * itemsize)
    tiling, swizzle = plgpu.TilingTransform((SWIZZLE_ROWS, span // itemsize)), plgpu.SwizzleTransform(span)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def load_along(axis: int, vector: Ref) -> Array:
    """Loads a vector from global memory, to the threads that hold its entries of a matrix's `axis`."""
    return plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def store(target: Ref, value: Array) -> None:
    """Stores registers straight to global memory, in any layout. From JAX 0.12, an assignment must be coalesced."""
    if hasattr(plgpu, "store"):
        plgpu.store(target, value, optimized=False)
    else:
        target[...] = value


def matmul(left: Ref, right: Ref) -> Array:
    def product(sums: Ref) -> Array:
        plgpu.wgmma(sums, left, right)
        return sums[...]  # reading the accumulator awaits the matmul

    return pl.run_scoped(product, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def scores_of(queries: Sequence[Ref], keys: Sequence[Ref]) -> Array:
    """Returns `queries @ keys.T`, where both lie in several runs of columns. One accumulator sums the runs."""

    def product(sums: Ref) -> Array:
        for left, right in zip(queries, keys, strict=True):
            plgpu.wgmma(sums, left, right.transpose((1, 0)))
        return sums[...]

    return pl.run_scoped(product, plgpu.ACC((queries[0].shape[0], keys[0].shape[0]), jnp.float32))


def unknown_zero(count: Array) -> Array:
    """Returns 0, unknown to the compiler. It would hoist a buffer's fixed addresses out of loops, and spill them."""
    return jnp.minimum(count, 0)


def stage_transposed(blocks: list[Array], staging: Ref) -> None:
    """Puts blocks of `[outputs, rows]` side by side in `[rows, outputs]`, ready to be copied to global memory."""
    for i, block in enumerate(blocks):
        transposed = staging.at[:, pl.ds(i * len(block), len(block))].transpose((1, 0))
        transposed[...] = plgpu.layout_cast(block, plgpu.Layout.WGMMA_TRANSPOSED)
    plgpu.commit_smem()


def unsupported_type(dtype: DTypeLike, interpret: bool) -> str | None:
    """Returns why a kernel cannot take activations of this type, or None."""
    names = ["bfloat16", "float16", "float32"] if interpret else ["bfloat16", "float16"]
    name = jnp.dtype(dtype).name
    return None if name in names else f"needs {' or '.join(names)}, not {name}"
