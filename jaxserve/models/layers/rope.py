"""Rotary positions. Angles are float32 in any model: bfloat16 cannot tell position 256 from 257."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.config.model import LayerKind, Rope
from jaxserve.models.layers.basic import AttentionMetadata
from pallas_kernels.backends import Kernels

type Rotation = tuple[Array, Array]  # cosines and sines, `[tokens, 1, pairs]`


def frequencies(rope: Rope, head_dim: int) -> np.ndarray:
    """Returns radians a position, for each pair of lanes that turns."""
    lanes = int(head_dim * rope.partial_rotary_factor)
    if rope.kind == "proportional":  # the pairs are those of a whole head, and the slow ones stand still
        pair = np.arange(head_dim // 2)
        return np.where(pair < lanes // 2, rope.theta ** (-2 * pair / head_dim) / rope.factor, 0).astype(np.float32)
    base = rope.theta ** (-np.arange(0, lanes, 2) / lanes)
    match rope.kind:
        case "default" | "dynamic":
            kept = np.ones_like(base)
        case "linear":
            kept = np.zeros_like(base)
        case "llama3":  # fast waves stay, slow ones stretch, and those between blend
            turns = rope.original_max_position_embeddings * base / (2 * np.pi)
            kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        case "yarn":  # as for llama3, but the blend is linear in the pair's number
            lengths = rope.original_max_position_embeddings / (2 * np.pi * np.array([rope.beta_fast, rope.beta_slow]))
            low, high = lanes / 2 * np.log(lengths) / np.log(rope.theta)
            low, high = (np.floor(low), np.ceil(high)) if rope.truncate else (low, high)
            first, last = max(float(low), 0), min(float(high), lanes - 1)
            kept = 1 - np.clip((np.arange(len(base)) - first) / (last - first or 1e-3), 0, 1)
    return (base * (kept + (1 - kept) / rope.factor)).astype(np.float32)


def rotation(positions: Array, prompt_sizes: Array, rope: Rope, head_dim: int) -> Rotation:
    """Returns the rotation of each position. `prompt_sizes` is the length of each token's prompt."""
    angles = positions.astype(jnp.float32)[:, None, None] * frequencies(rope, head_dim)
    if rope.kind == "dynamic":
        angles *= _slowing(jnp.maximum(prompt_sizes, positions + 1), rope, angles.shape[-1])
    gain = (rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))) if rope.kind == "yarn" else 1
    return gain * jnp.cos(angles), gain * jnp.sin(angles)


def layer_rotation(kind: LayerKind, metadata: AttentionMetadata, kernels: Kernels) -> Rotation | None:
    """Returns the rotation of a step's tokens in a layer of this kind, or None if it has no rope."""
    if not kind.rope:
        return None
    cos_sin = rotation(metadata.positions, metadata.prompt_sizes, kind.rope, kind.head_dim)
    return lax.optimization_barrier(cos_sin) if kernels.stores_rope_angles else cos_sin


def _slowing(lengths: Array, rope: Rope, pairs: int) -> Array:
    """Returns `[tokens, 1, pairs]`. Dynamic NTK scaling raises theta once a sequence is past the original length.

    As in transformers, a prompt's tokens all take the prompt's length, and each later one the length that it ends.
    """
    excess = jnp.maximum(lengths / rope.original_max_position_embeddings - 1, 0)
    return (1 + rope.factor * excess)[:, None, None] ** -np.linspace(0, 1, pairs, dtype=np.float32)


def rotate(x: Array, cos_sin: Rotation) -> Array:
    """Rotates the leading lanes of `[tokens, heads, head_dim]`, pairing their first half with their second."""
    cos, sin = cos_sin
    first, second, rest = jnp.split(x.astype(jnp.float32), [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)
