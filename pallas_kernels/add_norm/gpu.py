"""The Pallas Mosaic GPU kernel. One thread block takes one token, and holds it in registers from end to end.

    parts --sum--> (norm) --+--(scale)--> total --norm--> normed
    residual ---------------+

A token's bits depend on nothing but its own inputs, so the kernel is batch-invariant.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import Ref
from pallas_kernels.add_norm.reference import NormWeights, Update
from pallas_kernels.hopper import INTERPRETER

# A token in registers. All threads must hold equal shares, so where they do not divide the hidden size, a second piece
# has the token's last `THREADS` values, and overlaps the first.
type Token = list[Array]

THREADS = 128
WIDEST_LOAD = 4  # values that a thread loads at once: 16 bytes of float32
MOST_HIDDEN = 8192  # a wider token would spill out of the registers


def unsupported(hidden: int) -> str | None:
    if hidden % WIDEST_LOAD or not THREADS <= hidden <= MOST_HIDDEN:
        return f"needs a hidden size that is a multiple of {WIDEST_LOAD}, from {THREADS} to {MOST_HIDDEN}, not {hidden}"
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

    def rounded(x: Token) -> Token:
        """Rounding where the XLA version does keeps the two together."""
        return [piece.astype(total.dtype).astype(jnp.float32) for piece in x]

    output = rounded(functools.reduce(_add, (_load(parts.at[part, token]) for part in range(parts.shape[0]))))
    if update.norm is not None:
        output = rounded(_normalize(output, update.norm))
    x = rounded(_add(_load(residual.at[token]), output))
    if update.scale is not None:
        x = rounded([piece * update.scale[0].astype(jnp.float32) for piece in x])
    _store(total.at[token], x)
    _store(normed.at[token], _normalize(x, norm))


def _normalize(x: Token, norm: NormWeights) -> Token:
    (hidden,) = norm.weight.shape
    if norm.bias is not None:
        mean = _mean(x, hidden)
        x = [piece - mean for piece in x]
    inverse = lax.rsqrt(_mean([piece * piece for piece in x], hidden) + norm.epsilon)
    x = [piece * (inverse * (weight + norm.offset)) for piece, weight in zip(x, _load(norm.weight), strict=True)]
    return x if norm.bias is None else _add(x, _load(norm.bias))


def _add(x: Token, y: Token) -> Token:
    return list(map(jnp.add, x, y))


def _mean(x: Token, hidden: int) -> Array:
    total = x[0].sum()
    if rest := hidden % THREADS:
        lane = plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=_layout(THREADS))
        total += jnp.where(lane >= THREADS - rest, x[1], 0.0).sum()
    return total / hidden


def _pieces(vector: Ref) -> list[Ref]:
    (hidden,) = vector.shape
    if hidden % THREADS == 0:
        return [vector]
    return [vector.at[pl.ds(0, hidden - hidden % THREADS)], vector.at[pl.ds(hidden - THREADS, THREADS)]]


def _layout(size: int) -> Any:
    """Neighbouring threads hold neighbouring values."""
    return plgpu.Layout.WG_STRIDED((size,), math.gcd(size // THREADS, WIDEST_LOAD))


def _load(vector: Ref) -> Token:
    """Loads from global memory to float32 registers."""
    loaded = (plgpu.load(piece, layout=_layout(piece.shape[0]), optimized=False) for piece in _pieces(vector))
    return [piece.astype(jnp.float32) for piece in loaded]


def _store(vector: Ref, x: Token) -> None:
    for target, piece in zip(_pieces(vector), x, strict=True):
        target[...] = piece.astype(vector.dtype)
