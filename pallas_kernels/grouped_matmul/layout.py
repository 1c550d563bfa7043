"""What every backend takes, and the small steps that they share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.matmul import Method, peaks_of, quantize_tokens

GPU_ALIGNMENT = 8  # rows; Hopper copies swizzled memory in blocks of so many


class GroupedWeights(NamedTuple):
    """A matrix for each group. Inputs are the last axis, since Hopper multiplies 8-bit values in no other order."""

    weights: Array  # [groups, outputs, inputs]
    scales: Array | None  # float32 [groups, outputs] or [groups, blocks, outputs], if the weights are quantized


class Form(NamedTuple):
    """What a backend is specialised for, besides its shapes. `grouped_matmul` describes the fields."""

    method: Method
    usual: int
    swiglu: bool
    interpret: bool


def quantize_rows(x: Array, weights: Array, peaks: Array | None, method: Method) -> tuple[Array, Array | None]:
    """Returns the rows as the scheme multiplies them and, if it rounds them to 8 bits, their scales `[rows, 1]`."""
    if not quantizes_activations(method):
        return x, None
    return quantize_tokens(x, weights.dtype, peaks_of(x) if peaks is None else peaks)


def quantizes_activations(method: Method) -> bool:
    """Returns whether the scheme quantizes activations as well as weights."""
    return method.scheme in ("w8a8", "fp8") and not method.blocks


def pad_rows(x: Array, length: int) -> Array:
    return jnp.pad(x, ((0, length - len(x)), (0, 0)))


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


def gate(first: Array, second: Array) -> Array:
    """Returns SwiGLU, computed in float32."""
    return (jax.nn.silu(first.astype(jnp.float32)) * second.astype(jnp.float32)).astype(first.dtype)
