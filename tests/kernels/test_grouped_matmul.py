"""Every backend of the grouped matmul against NumPy, and the routing that feeds it."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import round_up
from pallas_kernels.grouped_matmul import alignment, gpu, grouped_matmul, routing, tpu
from pallas_kernels.grouped_matmul.samples import sample_groups
from pallas_kernels.matmul import LARGEST, STORED, Method
from tests.kernels.races import no_races  # noqa: F401 - a fixture
from tests.marks import in_ci

PLATFORM = jax.default_backend()
BACKENDS = ("xla", "gpu-interpret", "tpu-interpret") if PLATFORM == "cpu" else ("xla", PLATFORM)
WIDEST = jnp.float32 if PLATFORM == "cpu" else jnp.bfloat16
SCHEMES = ("none", *STORED)
RAGGED = 0, 1, 0, 37, 3, 0  # empty groups at both ends and between, and one of several tiles
BLOCKS = (512, 128), (192, 64)  # inputs, and how many share a scale


def expected(sample, scheme, swiglu=False, peaks=None):
    """In float64, from rows that are rounded as the scheme says."""
    x, (weights, scales) = np.asarray(sample.x, np.float32)[: sample.offsets[-1]], sample.matrices
    if scheme in ("w8a8", "fp8"):
        steps = (np.abs(x).max(axis=1, keepdims=True) if peaks is None else peaks[: len(x)]) / LARGEST[weights.dtype]
        x = (np.round(x / steps) if scheme == "w8a8" else (x / steps).astype(weights.dtype).astype(float)) * steps
    matrices = np.asarray(weights).astype(float)
    if scales is not None:
        by_block = np.asarray(scales).reshape(len(weights), -1, weights.shape[1]).swapaxes(1, 2)
        matrices *= by_block.repeat(weights.shape[2] // by_block.shape[2], axis=2)
    y = np.concatenate(
        [run @ matrix.T for run, matrix in zip(np.split(x, sample.offsets[1:-1]), matrices, strict=True)]
    )
    gate, gated = np.split(y, 2, axis=1)
    return gate / (1 + np.exp(-gate)) * gated if swiglu else y


def multiply(backend, sample, scheme="none", peaks=None, *, usual=4, swiglu=False, invariant=False):
    blocks = np.ndim(sample.matrices.scales) == 3
    method = Method(on_cpu=PLATFORM == "cpu", invariant=invariant, scheme=scheme, blocks=blocks)
    op = jax.jit(partial(grouped_matmul, method=method, usual=usual, swiglu=swiglu, backend=backend))
    y = op(*sample, peaks)
    assert (len(y), y.dtype) == (len(sample.x), sample.x.dtype)
    return np.asarray(y, np.float32)[: sample.offsets[-1]]


def assert_close(found, wanted, dtype):
    """Line by row, so that one wrong row cannot hide among many."""
    errors = np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert errors.max() < (1e-4 if dtype == jnp.float32 else 1e-2)


def make(backend, sizes, scheme="none", *, inputs=64, outputs=128, dtype=WIDEST, **more):
    aligned = [round_up(size, alignment(backend)) for size in sizes]
    return sample_groups(aligned, inputs=inputs, outputs=outputs, dtype=dtype, scheme=scheme, **more)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "scheme"), in_ci(list(product(BACKENDS, SCHEMES)), 0, 2, 4, 5, 7, 8, 10))
def test_ragged_groups_are_right_and_neither_padding_nor_an_idle_group_reaches_them(backend, scheme, monkeypatch):
    """Small buffers make the GPU's ring go round, and a TPU take the inputs in two steps and the rows in two tiles."""
    monkeypatch.setattr(gpu, "RING_BYTES", 60 << 10)
    monkeypatch.setattr(tpu, "MOST_INPUTS", 256)
    monkeypatch.setattr(tpu, "USUAL_ROWS", 32)
    sample = make(backend, RAGGED, scheme, inputs=512)
    assert_close(multiply(backend, sample, scheme), expected(sample, scheme), WIDEST)


@pytest.mark.parametrize(("backend", "scheme"), in_ci(list(product(BACKENDS, SCHEMES)), 0, 6, 9))
def test_swiglu_pairs_each_output_with_its_gate_in_every_block(backend, scheme, monkeypatch):
    """192 inputs are a quarter of a Qwen3-30B-A3B expert's. With no padding, the last tile would pass the end."""
    monkeypatch.setattr(tpu, "MOST_OUTPUTS", 128)
    sample = make(backend, (9, 2), scheme, inputs=192, outputs=256, dtype=jnp.bfloat16, padding=0)
    assert_close(multiply(backend, sample, scheme, swiglu=True), expected(sample, scheme, swiglu=True), jnp.bfloat16)


@pytest.mark.parametrize(
    ("backend", "inputs", "block"), [(backend, *sizes) for backend in BACKENDS for sizes in BLOCKS]
)
def test_each_block_of_inputs_has_its_own_scales_and_rows_are_not_rounded(backend, inputs, block, monkeypatch):
    monkeypatch.setattr(tpu, "MOST_INPUTS", 256)
    sample = make(backend, (3, 0, 9), "fp8", inputs=inputs, block=block)
    sample = sample._replace(x=sample.x * (1 + np.arange(inputs) / inputs).astype(WIDEST))
    assert_close(multiply(backend, sample, "fp8", swiglu=True), expected(sample, "none", swiglu=True), WIDEST)


@pytest.mark.parametrize(("backend", "scheme"), in_ci(list(product(BACKENDS, ("w8a8", "fp8"))), 0))
def test_rows_are_rounded_by_the_peaks_that_are_given(backend, scheme):
    sample = make(backend, (3, 2), scheme)
    peaks = np.full((len(sample.x), 1), 37.3, np.float32)
    assert_close(multiply(backend, sample, scheme, peaks), expected(sample, scheme, peaks=peaks), WIDEST)


@pytest.mark.parametrize(("backend", "usual"), in_ci(list(product(BACKENDS, (0, 200))), 2))
def test_the_narrowest_and_the_widest_tiles_are_right(backend, usual):
    sample = make(backend, (1, 0, 2 * usual + 9), inputs=192)
    assert_close(multiply(backend, sample, usual=usual), expected(sample, "none"), WIDEST)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "scheme"), in_ci(list(product(BACKENDS[1:], ("none", "int8"))), 1, 2))
def test_sizes_that_are_odd_multiples_of_64_are_right(backend, scheme, monkeypatch):
    """gpt-oss's 2,880 is one. The last block of outputs passes the end."""
    monkeypatch.setattr(tpu, "MOST_INPUTS", 128)
    monkeypatch.setattr(tpu, "MOST_OUTPUTS", 128)
    sample = make(backend, (9, 2), scheme, inputs=320, outputs=192)
    assert_close(multiply(backend, sample, scheme), expected(sample, scheme), WIDEST)


@pytest.mark.parametrize("backend", in_ci(BACKENDS, 0))
def test_a_batch_of_nothing_but_padding_runs(backend):
    assert multiply(backend, make(backend, (0, 0), "int8", padding=8), "int8").shape == (0, 128)


@pytest.mark.parametrize(("backend", "dtype"), in_ci(list(product(BACKENDS, (WIDEST, jnp.bfloat16))), 0, 1))
def test_an_invariant_row_has_the_same_bits_in_any_batch(backend, dtype):
    """The GPU's interpreter multiplies with NumPy, whose sums depend on a row's place in its tile."""
    sample, first = make(backend, (40, 80), inputs=256, dtype=dtype), 40 if backend == "gpu-interpret" else 77
    alone = sample._replace(x=sample.x[first : first + 8], offsets=jnp.array([0, 0, 8]))
    together = multiply(backend, sample, usual=55, invariant=True)
    np.testing.assert_array_equal(multiply(backend, alone, usual=0, invariant=True), together[first : first + 8])


@pytest.mark.parametrize(
    ("backend", "inputs", "dtype", "reason"),
    [
        ("gpu", 96, jnp.bfloat16, "inputs and outputs in multiples of 64"),
        ("gpu", 64, jnp.float32, "bfloat16 or float16"),
        ("tpu", 3136, jnp.bfloat16, "at most 3072 inputs or a multiple of 128"),
        ("tpu", 128, jnp.float16, "bfloat16 or float32"),
    ],
)
def test_a_backend_says_what_it_needs_and_does_not_fall_back(backend, inputs, dtype, reason):
    with pytest.raises(ValueError, match=f"{backend} grouped matmul needs {reason}"):
        multiply(backend, make(backend, (8,), inputs=inputs, dtype=dtype))


@pytest.mark.parametrize(("tokens", "multiple"), [(1, 1), (1, 8), (5, 8), (700, 1), (700, 8)])
def test_each_choice_gets_a_row_of_its_own_group_and_those_of_no_group_come_last(tokens, multiple):
    chosen = np.random.default_rng(0).random((tokens, 8)).argsort(axis=1)[:, :3].clip(max=6).astype(np.int32)
    token, row, offsets = map(np.asarray, jax.jit(routing.sort_choices, static_argnums=(1, 2))(chosen, 6, multiple))
    sizes = [round_up((chosen == group).sum(), multiple) for group in range(6)]
    np.testing.assert_array_equal(offsets, np.cumsum([0, *sizes]))
    np.testing.assert_array_equal(np.searchsorted(offsets, row, side="right") - 1, chosen)
    assert (token[row] == np.arange(tokens)[:, None]).all() and offsets[-1] <= len(token)
