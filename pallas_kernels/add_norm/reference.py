"""The residual sum and the norms in plain XLA. This version defines the op."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NormWeights:
    """An RMS norm or, with a bias, a layer norm, which also centres."""

    weight: Array  # [size]
    bias: Array | None  # [size]
    epsilon: float = field(metadata={"static": True})
    offset: int = field(default=0, metadata={"static": True})  # is added to the weight


class Update(NamedTuple):
    """What a sublayer adds to the residual stream."""

    parts: Array  # [parts, tokens, hidden], whose sum is the sublayer's output
    norm: NormWeights | None = None  # is applied to that sum first
    scale: Array | None = None  # [1], by which the whole stream is multiplied afterwards


def normalize(x: Array, norm: NormWeights) -> Array:
    """The norm is over the last axis, and is computed in float32."""
    y = x.astype(jnp.float32)
    if norm.bias is not None:
        y -= y.mean(axis=-1, keepdims=True)
    y *= inverse_rms(y, norm.epsilon) * (norm.weight.astype(jnp.float32) + norm.offset)
    return (y if norm.bias is None else y + norm.bias).astype(x.dtype)


def inverse_rms(x: Array, epsilon: float) -> Array:
    return lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + epsilon)


def add(residual: Array, update: Update) -> Array:
    output = sum(update.parts[1:], update.parts[0]).astype(residual.dtype)
    total = residual + (output if update.norm is None else normalize(output, update.norm))
    return total if update.scale is None else total * update.scale
