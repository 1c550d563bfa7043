"""Rotary positions. Angles are float32 in any model: bfloat16 cannot tell position 256 from 257."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.core.model_spec import Rope

type Turns = tuple[Array, Array]  # cosines and sines, `[tokens, 1, head_dim / 2]`


def frequencies(rope: Rope, head_dim: int) -> np.ndarray:
    """Radians a position, `[head_dim / 2]`."""
    base = rope.theta ** (-np.arange(0, head_dim, 2) / head_dim)
    match rope.kind:
        case "default":
            kept = np.ones_like(base)
        case "linear":
            kept = np.zeros_like(base)
        case "llama3":  # fast waves stay, slow ones stretch, and those between blend
            turns = rope.original_max_position_embeddings * base / (2 * np.pi)
            kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return (base * (kept + (1 - kept) / rope.factor)).astype(np.float32)


def turns(positions: Array, rope: Rope, head_dim: int) -> Turns:
    angles = positions.astype(jnp.float32)[:, None, None] * frequencies(rope, head_dim)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Array, by: Turns) -> Array:
    """Rotate `[tokens, heads, head_dim]`, pairing each lane of the first half with its twin in the second."""
    cos, sin = by
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
