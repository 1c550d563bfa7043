"""Every backend of the grouped matmul against NumPy, and the routing that feeds it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels.grouped_matmul import grouped_matmul, routing
from pallas_kernels.grouped_matmul.samples import sample_groups
from pallas_kernels.matmul import LARGEST, STORED, Method

BACKENDS = ("xla",)
SCHEMES = ("none", *STORED)
RAGGED = 0, 21, 1, 0, 3, 0  # empty groups at both ends and between, several tiles, and groups that share 8 lines


def expected(sample, scheme, swiglu=False, peaks=None):
    """In float64, from lines that are rounded as the scheme says."""
    sizes = np.diff(sample.offsets)
    x, (weights, scales) = np.asarray(sample.x, np.float32)[: sizes.sum()], sample.matrices
    if scheme in ("w8a8", "fp8"):
        steps = (np.abs(x).max(axis=1, keepdims=True) if peaks is None else peaks[: len(x)]) / LARGEST[weights.dtype]
        x = (np.round(x / steps) if scheme == "w8a8" else (x / steps).astype(weights.dtype).astype(float)) * steps
    matrices = np.asarray(weights).astype(float) * (1 if scales is None else np.asarray(scales)[..., None])
    y = np.concatenate(
        [run @ matrix.T for run, matrix in zip(np.split(x, sample.offsets[1:-1]), matrices, strict=True)]
    )
    gate, gated = np.split(y, 2, axis=1)
    return gate / (1 + np.exp(-gate)) * gated if swiglu else y


def multiply(backend, sample, scheme="none", peaks=None, *, usual=4, swiglu=False, invariant=False):
    method = Method(on_cpu=True, invariant=invariant, scheme=scheme)
    op = jax.jit(partial(grouped_matmul, method=method, usual=usual, swiglu=swiglu, backend=backend))
    y = op(*sample, peaks)
    assert (len(y), y.dtype) == (len(sample.x), sample.x.dtype)
    return np.asarray(y, np.float32)[: sample.offsets[-1]]


def assert_close(found, wanted, dtype):
    """Line by line, so that one wrong line cannot hide among many."""
    errors = np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert errors.max() < (1e-4 if dtype == jnp.float32 else 1e-2)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_ragged_groups_are_right_and_neither_padding_nor_an_idle_group_reaches_them(backend, scheme):
    sample = sample_groups(RAGGED, inputs=256, outputs=128, dtype=jnp.float32, scheme=scheme)
    assert_close(multiply(backend, sample, scheme), expected(sample, scheme), jnp.float32)


@pytest.mark.parametrize("tokens", [1, 5, 700])
def test_sorting_choices_is_stable_and_puts_those_of_no_group_last(tokens):
    chosen = np.random.default_rng(0).integers(0, 7, (tokens, 3), np.int32)
    token, line, offsets = jax.jit(routing.sort_choices, static_argnums=1)(chosen, 6)
    order = np.argsort(chosen.ravel(), kind="stable")
    np.testing.assert_array_equal(token, order // 3)
    np.testing.assert_array_equal(line.ravel(), np.argsort(order))
    np.testing.assert_array_equal(offsets, np.searchsorted(chosen.ravel()[order], np.arange(7)))


def test_top_k_breaks_ties_as_lax_does_and_passes_on_a_nan():
    scores = np.random.default_rng(0).integers(-3, 3, (9, 12)).astype(np.float32)
    scores[0, 5] = np.nan
    values, groups = jax.jit(routing.top_k, static_argnums=1)(scores, 4)
    np.testing.assert_array_equal((values[1:], groups[1:]), lax.top_k(scores[1:], 4))
    assert np.isnan(values[0]).any() and set(groups[0].tolist()) <= set(range(12))
