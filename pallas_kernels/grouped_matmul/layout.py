"""What every backend takes, and the small steps that they share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.matmul import Method, peaks_of, quantize_tokens

GPU_ALIGNMENT = 8  # rows; Hopper copies swizzled memory in blocks of so many


class GroupedWeights(NamedTuple):
    """A matrix for each group. Inputs are the last axis, since Hopper multiplies 8-bit values in no other order."""

    weights: Any  # [groups, outputs, inputs], as an array or as `Packed`
    scales: Array | None = None  # float32 [groups, outputs] or [groups, blocks, outputs], if the weights have 8 bits


class Clamp(NamedTuple):
    """Turns SwiGLU into gpt-oss's form, which `gate` defines."""

    gain: float
    limit: float


class Form(NamedTuple):
    """What a backend is specialised for, besides its shapes. `grouped_matmul` describes the fields."""

    method: Method
    usual: int
    swiglu: bool
    interpret: bool
    clamp: Clamp | None = None


def quantize_rows(x: Array, weights: Array, peaks: Array | None, method: Method) -> tuple[Array, Array | None]:
    """Returns the rows as the scheme multiplies them and, if it rounds them to 8 bits, their scales `[rows, 1]`."""
    if not quantizes_activations(method):
        return x, None
    return quantize_tokens(x, weights.dtype, peaks_of(x) if peaks is None else peaks)


def quantizes_activations(method: Method) -> bool:
    """Returns whether the scheme quantizes activations as well as weights."""
    return method.scheme in ("w8a8", "fp8") and not method.blocks


def group_of_rows(offsets: Array, rows: int) -> Array:
    """Returns each row's group, `[rows]`. The rows after the last group's count as its own."""
    return (jnp.arange(rows)[:, None] >= offsets[1:-1]).sum(axis=1)


def pad_rows(x: Array, length: int) -> Array:
    return jnp.pad(x, ((0, length - len(x)), (0, 0)))


def gate(first: Array, second: Array, clamp: Clamp | None) -> Array:
    """Returns SwiGLU, computed in float32."""
    gates = first.astype(jnp.float32)
    gated = second.astype(jnp.float32)
    if clamp is None:
        return (jax.nn.silu(gates) * gated).astype(first.dtype)
    gates = jnp.minimum(gates, clamp.limit)
    gated = jnp.maximum(jnp.minimum(gated, clamp.limit), -clamp.limit)
    return (gates * jax.nn.sigmoid(clamp.gain * gates) * (gated + 1)).astype(first.dtype)


def finish_rows(products: Array, bias: Array | None, offsets: Array, form: Form) -> Array:
    """Adds each row's bias and applies the gate, for a backend that leaves both to XLA."""
    y = products
    if bias is not None:
        y = y + jnp.take(bias, group_of_rows(offsets, len(y)), axis=0, mode="clip")
    if form.swiglu:
        first, second = jnp.split(y, 2, axis=1)
        y = gate(first, second, form.clamp)
    return y.astype(products.dtype)
