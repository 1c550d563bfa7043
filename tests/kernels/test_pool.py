"""The 8-bit forms of a pool: their size, their error, and what they make of extreme numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.paged_attention import paged_attention, pool_shapes
from pallas_kernels.paged_attention.samples import sample_batch
from tests.kernels.dense import jitted_encode, numbers

FP8 = jnp.float8_e4m3fn
each_form = pytest.mark.parametrize("kv_dtype", [jnp.int8, FP8])


def bytes_of(pool):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pool))


def round_trip(vectors, kv_dtype):
    return numbers(*jax.tree.leaves(jitted_encode(*np.split(np.float32(vectors), 2, axis=-1), kv_dtype)))


def test_pool_of_16_bits_is_one_array():
    assert pool_shapes(7, 3, 16, 64, jnp.bfloat16) == jax.ShapeDtypeStruct((7, 3, 16, 128), jnp.bfloat16)


@each_form
def test_8_bits_hold_nearly_twice_the_tokens_in_leaves_led_by_pages_and_heads(kv_dtype):
    pool = pool_shapes(7, 3, 16, 64, kv_dtype)
    assert bytes_of(pool_shapes(7, 3, 16, 64, jnp.bfloat16)) / bytes_of(pool) >= 1.9
    assert {leaf.shape[:2] for leaf in jax.tree.leaves(pool)} == {(7, 3)}


def test_int8_errs_by_half_a_step_of_each_key_s_and_each_value_s_own_peak():
    random = np.random.default_rng(0)
    halves = np.float32(random.normal(size=(2000, 2, 64)) * 10 ** random.uniform(-20, 20, size=(2000, 2, 1)))
    error = np.abs(round_trip(halves.reshape(-1, 128), jnp.int8).reshape(halves.shape) - halves)
    assert (error <= np.abs(halves).max(axis=-1, keepdims=True) / 127 * 0.503).all()


def test_fp8_rounds_to_the_nearest_and_clamps_what_would_overflow():
    vectors = [[0.3, -17.5, 0.002, 448, 465, -1e30]]
    np.testing.assert_array_equal(round_trip(vectors, FP8), [[0.3125, -18, 2**-9, 448, 448, -448]])


@each_form
def test_zeros_stay_zeros_and_what_is_not_finite_becomes_nan(kv_dtype):
    decoded = round_trip([[0, 0, np.nan, 1], [np.inf, 1, 0, 0], [0, 0, 1, -np.inf]], kv_dtype)
    assert np.isnan(decoded[[0, 1, 2], [2, 0, 3]]).all()
    np.testing.assert_array_equal([decoded[0, :2], decoded[1, 2:], decoded[2, :2]], 0)


@each_form
def test_xla_version_changes_a_donated_pool_in_place_and_makes_no_wider_copy(kv_dtype):
    sample = sample_batch([(5, 1)], heads=2, kv_heads=2, head_dim=64, page_size=16, dtype=jnp.bfloat16, padding=0)
    pool = pool_shapes(1 << 18, 2, 16, 64, kv_dtype)
    step = jax.jit(functools.partial(paged_attention, backend="xla"), donate_argnums=3)
    memory = step.lower(*sample._replace(pool=pool)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == bytes_of(pool)
    assert memory.temp_size_in_bytes < min(map(bytes_of, jax.tree.leaves(pool)))
