"""How a pool stores its KV vectors, each a key beside its value. Every leaf has pages, then KV heads, as axes.

    16 or 32 bits   vectors  [pages, kv_heads, page_size, 2 * head_dim]   as the model made them
    float8_e4m3fn   vectors  the same shape, as uint8                     clamped to 448, and not scaled
    int8            vectors  the same shape                               K and V each fill -127 to 127
                    scales   [pages, kv_heads, 1, page_size] int32        | V's bfloat16 | K's bfloat16 |

With latent attention, the value is a token's latent and the key is the rest of it, so the two differ in width.

A TPU pads an array's last two axes to whole tiles, and copies no less than a word. One word for each KV position,
with the positions in the lanes, wastes nothing there and lies as the scores do. XLA's CPU backend widens a whole
array of 8-bit floats to change one vector of it, so the pool holds their bits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

FLOAT8 = jnp.dtype(jnp.float8_e4m3fn)
EIGHT_BITS = ("int8", FLOAT8.name)
LEAST_SCALE = 1e-30  # a normal number, since accelerators flush the others to zero


class Scaled(NamedTuple):
    """An int8 pool, or some of its KV positions."""

    vectors: Array
    scales: Array


type Pool = Array | Scaled


def pool_shapes(pages: int, kv_heads: int, page_size: int, head_dim: int, dtype: DTypeLike, rank: int = 0) -> Any:
    """Returns a `Pool` with a `jax.ShapeDtypeStruct` for each array. With a `rank`, values are latents of that size."""
    stored = jnp.uint8 if jnp.dtype(dtype) == FLOAT8 else dtype
    vectors = jax.ShapeDtypeStruct((pages, kv_heads, page_size, head_dim + (rank or head_dim)), stored)
    scales = jax.ShapeDtypeStruct((pages, kv_heads, 1, page_size), jnp.int32)
    return Scaled._make((vectors, scales)) if vectors.dtype == jnp.int8 else vectors


def kv_vectors(pool: Pool) -> Array:
    return pool.vectors if isinstance(pool, Scaled) else pool


def kv_dtype_of(pool: Pool) -> jnp.dtype:
    """Returns the dtype that `pool_shapes` was given."""
    stored = kv_vectors(pool).dtype
    return FLOAT8 if stored == jnp.uint8 else stored


def compute_dtype(queries: Array, pool: Pool) -> jnp.dtype:
    """Returns the dtype of the matmuls' operands."""
    return queries.dtype if kv_dtype_of(pool).itemsize == 1 else kv_dtype_of(pool)


def encode(keys: Array, values: Array, dtype: DTypeLike) -> Pool:
    """Returns KV vectors, with scales `[...]` for int8. What was not finite decodes to NaN from 8 bits."""
    vectors = jnp.concatenate([keys, values], axis=-1)
    if jnp.dtype(dtype).itemsize > 1:
        return vectors.astype(dtype)
    # XLA may skip the rounding to the model's dtype when it fuses, which would make the bits depend on the program.
    vectors = lax.optimization_barrier(vectors).astype(jnp.float32)
    if jnp.dtype(dtype) == FLOAT8:
        most = float(jnp.finfo(FLOAT8).max)
        clamped = jnp.where(jnp.isfinite(vectors), jnp.clip(vectors, -most, most), jnp.nan)
        return lax.bitcast_convert_type(clamped.astype(FLOAT8), jnp.uint8)
    (keys, key_bits), (values, value_bits) = map(_to_int8, jnp.split(vectors, [keys.shape[-1]], axis=-1))
    return Scaled(jnp.concatenate([keys, values], axis=-1), key_bits | (value_bits << 16))


def _to_int8(vectors: Array) -> tuple[Array, Array]:
    """Returns the rounded vectors, and the bits of each one's scale in the lower half of a word."""
    peak = jnp.where(jnp.isfinite(vectors), jnp.abs(vectors), jnp.inf).max(axis=-1)
    scale = jnp.where(peak < jnp.inf, jnp.maximum(peak / 127, LEAST_SCALE), jnp.nan).astype(jnp.bfloat16)
    bits = lax.bitcast_convert_type(scale, jnp.uint16).astype(jnp.int32)
    # Rounding a scale to bfloat16 takes the peak to 127.496 at most, so nothing needs clipping.
    steps = jnp.where(peak[..., None] < jnp.inf, jnp.round(vectors / key_scale(bits)[..., None]), 0)
    return steps.astype(jnp.int8), bits


def key_scale(words: Array) -> Array:
    """Returns the keys' scales in float32, whose upper half is a bfloat16."""
    return lax.bitcast_convert_type(words << 16, jnp.float32)


def value_scale(words: Array) -> Array:
    return lax.bitcast_convert_type(words & -(1 << 16), jnp.float32)
