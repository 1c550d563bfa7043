"""The Pallas Mosaic GPU kernel. One thread block takes one token, and holds it in registers from end to end.

    parts --sum--> (norm) --+--(scale)--> total --norm--> normed
    residual ---------------+

A token's bits depend on nothing but its own inputs, so the kernel is batch-invariant.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import Ref
from pallas_kernels.add_norm.reference import NormWeights, Update
from pallas_kernels.hopper import INTERPRETER

THREADS = 128
WIDEST_LOAD = 4  # values that a thread loads at once: 16 bytes of float32
MOST_HIDDEN = 8192  # a wider token would spill out of the registers


def unsupported(hidden: int) -> str | None:
    if hidden % THREADS or hidden > MOST_HIDDEN:
        return f"needs a hidden size that is a multiple of {THREADS}, up to {MOST_HIDDEN}, not {hidden}"
    return None


# Under its own jit, the kernel is traced and lowered once for all of a model's layers.
@functools.partial(jax.jit, static_argnames="interpret")
def add_norm(residual: Array, update: Update, norm: NormWeights, *, interpret: bool) -> tuple[Array, Array]:
    inputs, structure = jax.tree.flatten((residual, update, norm))

    def kernel(*references: Ref) -> None:
        _kernel(*jax.tree.unflatten(structure, references[:-2]), *references[-2:])

    result = jax.ShapeDtypeStruct(residual.shape, residual.dtype)
    return plgpu.kernel(
        kernel,
        out_type=(result, result),
        grid=(len(residual),),
        grid_names=("token",),
        kernel_name="add_norm",
        interpret=INTERPRETER if interpret else None,
    )(*inputs)


def _kernel(residual: Ref, update: Update, norm: NormWeights, total: Ref, normed: Ref) -> None:
    token, parts = lax.axis_index("token"), update.parts

    def rounded(x: Array) -> Array:
        """Rounding where the XLA version does keeps the two together."""
        return x.astype(total.dtype).astype(jnp.float32)

    output = rounded(functools.reduce(jnp.add, (_load(parts.at[part, token]) for part in range(parts.shape[0]))))
    if update.norm is not None:
        output = rounded(_normalize(output, update.norm))
    x = rounded(_load(residual.at[token]) + output)
    if update.scale is not None:
        x = rounded(x * update.scale[0].astype(jnp.float32))
    total[token] = x.astype(total.dtype)
    normed[token] = _normalize(x, norm).astype(normed.dtype)


def _normalize(x: Array, norm: NormWeights) -> Array:
    if norm.bias is not None:
        x -= x.sum() / len(x)
    x *= lax.rsqrt((x * x).sum() / len(x) + norm.epsilon) * (_load(norm.weight) + norm.offset)
    return x if norm.bias is None else x + _load(norm.bias)


def _load(vector: Ref) -> Array:
    """Loads from global memory to float32 registers. Neighbouring threads read neighbouring values."""
    layout = plgpu.Layout.WG_STRIDED(vector.shape, math.gcd(vector.shape[0] // THREADS, WIDEST_LOAD))
    return plgpu.load(vector, layout=layout, optimized=False).astype(jnp.float32)
