"""Attention a query at a time in NumPy, which every backend answers to. It has nothing to compile for a new shape."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.paged_attention import MASKED
from pallas_kernels.paged_attention.pool import Scaled, encode, kv_dtype_of, kv_vectors

jitted_encode = jax.jit(encode, static_argnums=2)


def numbers(vectors, words=None, head_dim=None):
    """What stored vectors stand for, in float32, as the format is documented."""
    vectors = np.asarray(vectors)
    if words is None:
        return (vectors.view(jnp.float8_e4m3fn) if vectors.dtype == np.uint8 else vectors).astype(np.float32)
    scales = np.asarray(words)[..., None].view(jnp.bfloat16).astype(np.float32)
    head_dim = head_dim or vectors.shape[-1] // 2
    return vectors * scales.repeat([head_dim, vectors.shape[-1] - head_dim], axis=-1)


def dense(sample, scale=None):
    """The results of `paged_attention`."""
    queries, pool = np.asarray(sample.queries, np.float32), jax.tree.map(np.array, sample.pool)
    fresh = jax.tree.map(np.asarray, jitted_encode(sample.keys, sample.values, kv_dtype_of(pool)))
    by_position = [pool.vectors, pool.scales[:, :, 0]] if isinstance(pool, Scaled) else [pool]
    count, start, slots, table = map(np.asarray, sample.rows)
    view, (_, kv_heads, page_size, _), (_, heads, width) = sample.view, kv_vectors(pool).shape, queries.shape
    head_dim = sample.keys.shape[-1]  # a latent query is wider, and meets the value too
    output = np.zeros((*queries.shape[:2], sample.values.shape[-1]), np.float32)
    log_sum_exp = np.full(queries.shape[:2], MASKED, np.float32)
    tokens = [(slot, first + i) for slot, first, n in zip(slots, start, count, strict=True) for i in range(n)]
    for token, (slot, position) in enumerate(tokens):
        held = np.arange(view.offset, position + 1, view.stride)
        positions = np.flatnonzero(held > position - (view.window or position + 1))
        where = table[slot, positions // page_size], slice(None), positions % page_size
        if position in held:
            for stored, new in zip(by_position, jax.tree.leaves(fresh), strict=True):
                stored[where[0][-1], :, where[2][-1]] = new[token]
        if len(positions):
            kv = numbers(*(stored[where] for stored in by_position), head_dim=head_dim).repeat(
                heads // kv_heads, axis=1
            )
            scores = np.einsum("hd,chd->hc", queries[token], kv[..., :width]) * (scale or width**-0.5)
            log_sum_exp[token] = np.logaddexp.reduce(scores.astype(np.float64), axis=1)
            output[token] = np.einsum("hc,chd->hd", np.exp(scores - log_sum_exp[token, :, None]), kv[..., head_dim:])
    return output, log_sum_exp, pool


def assert_same(actual, expected):
    """Results agree to the rounding of the `actual` output's dtype, and pools exactly."""
    tolerance = 2e-5 if actual[0].dtype == jnp.float32 else 2e-2
    np.testing.assert_allclose(np.float32(actual[0]), expected[0], atol=tolerance, rtol=tolerance, equal_nan=False)
    np.testing.assert_allclose(actual[1], expected[1], atol=tolerance, rtol=1e-6, equal_nan=False)
    assert jax.tree.structure(actual[2]) == jax.tree.structure(expected[2])
    for one, other in zip(jax.tree.leaves(actual[2]), jax.tree.leaves(expected[2]), strict=True):
        assert one.dtype == other.dtype
        # NumPy does not know bfloat16's NaN for one.
        np.testing.assert_array_equal(*(np.float32(x) if x.dtype == jnp.bfloat16 else x for x in (one, other)))
