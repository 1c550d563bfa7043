"""The layout of 4-bit weights, and every backend of their matmul, against the formats' definitions."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.cpu import FUSED_SUMS, WIDE_VECTORS
from pallas_kernels.four_bit import Packed, four_bit_matmul, gpu, gpu_widen, pack, tpu
from pallas_kernels.four_bit.samples import sample_matrix, sample_weights
from pallas_kernels.grouped_matmul import Clamp, GroupedWeights, grouped_matmul
from pallas_kernels.matmul import Method
from tests.kernels.four_bit import KINDS, layout_of, values_of
from tests.kernels.races import no_races  # noqa: F401 - a fixture
from tests.kernels.test_grouped_matmul import BACKENDS, PLATFORM, WIDEST, assert_close
from tests.marks import AS_FOR_USERS, in_ci

ON_CPU = PLATFORM == "cpu"
KERNELS = BACKENDS[1:]


def multiply(x, matrix, backend="xla", invariant=False, on_cpu=ON_CPU):
    op = partial(four_bit_matmul, dtype=jnp.float32, method=Method(on_cpu, invariant), backend=backend)
    return np.asarray(jax.jit(op)(x, matrix)).sum(axis=0)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_devices_share_gives_exactly_the_values_that_are_stored(kind, tiled):
    """A share of 160 inputs cuts groups, and one of 40 outputs is part of a tile."""
    whole = sample_weights(layout_of(kind, 80, 640))
    layout = layout_of(kind, 80, 640, tiled=tiled, output_shards=2, input_shards=4)
    arrays = pack(layout, *whole).arrays
    share = []
    for array, shape in zip(arrays, layout.shapes(), strict=True):
        assert (array is None) == (shape is None)
        if shape:
            assert (array.dtype, array.shape) == (shape.dtype, tuple(shape.axes.values()))
            for axis, name in enumerate(shape.axes):
                array = np.split(array, {"outputs": 2, "inputs": 4, "tile": 1}[name], axis)[name != "tile"]
        share.append(array)
    for on_cpu in {False, ON_CPU and not tiled}:
        with jax.default_matmul_precision("highest"):
            found = multiply(np.eye(160, dtype=np.float32), Packed(layout, *share), on_cpu=on_cpu)
        np.testing.assert_array_equal(found.T, values_of(*whole)[40:, 160:320].astype(np.float32))


@pytest.mark.parametrize("tiled", [False, True])
def test_weights_of_usual_sizes_take_their_stored_bytes(tiled):
    layout = layout_of("mxfp4", 128, 2880, tiled=tiled)
    assert sum(array.nbytes for array in jax.tree.leaves(pack(layout, *sample_weights(layout, 3)))) == 3 * 128 * 90 * 17


def tokens_of(count, inputs, dtype=WIDEST):
    return np.random.default_rng(1).standard_normal((count, inputs), np.float32).astype(dtype)


def check_dense(backend, kind, tokens, outputs, inputs, dtype=WIDEST, **more):
    layout = layout_of(kind, outputs, inputs, tiled=backend.startswith("gpu"), **more)
    x = tokens_of(tokens, inputs, dtype)
    expected = x.astype(float) @ values_of(*sample_weights(layout)).T
    assert_close(multiply(x, sample_matrix(layout), backend), expected, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "kind"), in_ci(list(product(KERNELS, KINDS)), 1, 3, 6, 9))
def test_one_token_is_right_in_parts_and_over_several_steps(backend, kind, monkeypatch):
    """On a GPU there are two parts, whose ring goes round. A TPU takes the inputs in two runs."""
    monkeypatch.setattr(gpu, "SHARED_BYTES", 48 << 10)
    check_dense(backend, kind, 1, 64, 1280)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "kind", "inputs", "group"),
    in_ci([(backend, *case) for backend in KERNELS for case in [("nvfp4", 80, 16), ("zero_points", 72, 8)]], 0, 3),
)
def test_sizes_that_fill_no_tile_are_right(backend, kind, inputs, group, monkeypatch):
    """The last tile of tokens and the last block of outputs both pass the end."""
    monkeypatch.setattr(gpu, "MULTIPROCESSORS", 1)
    monkeypatch.setattr(tpu, "MOST_OUTPUTS", 128)
    monkeypatch.setattr(tpu, "MOST_ROWS", 128)
    check_dense(backend, kind, 131, 168, inputs, jnp.bfloat16, group=group)


@pytest.mark.rotating
@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_groups_that_are_no_power_of_two_are_right(backend):
    check_dense(backend, "zero_points", 1, 64, 1152, group=192)


@pytest.mark.rotating
@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_invariant_token_gets_the_same_bits_in_any_batch(backend):
    """The GPU's interpreter multiplies with NumPy, whose sums depend on a row's place in its tile."""
    first = 0 if backend == "gpu-interpret" else 13
    matrix = sample_matrix(layout_of("symmetric", 64, 1024, tiled=backend.startswith("gpu")))
    x = tokens_of(24, 1024, jnp.bfloat16)
    few, many = (multiply(rows, matrix, backend, invariant=True) for rows in (x[first : first + 8], x))
    np.testing.assert_array_equal(few, many[first : first + 8])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "kind", "size"),
    in_ci([*product(BACKENDS, ["mxfp4"], [64, 40]), *product(BACKENDS, ["nvfp4"], [96])], 0, 2, 3, 5),
)
def test_experts_with_biases_and_a_clamped_gate_are_right_at_any_width(backend, kind, size):
    """Like an eighth of gpt-oss's, experts of 40 do not fill a block."""
    offsets = np.array([0, 8, 8, 32], np.int32)
    layout = layout_of(kind, 2 * size, 96, tiled=backend.startswith("gpu"))
    x = tokens_of(40, 96)
    x[32:] = np.nan
    bias = tokens_of(3, 2 * size, np.float32)
    op = partial(grouped_matmul, method=Method(ON_CPU), usual=4, swiglu=True, clamp=Clamp(1.7, 1.5), backend=backend)
    found = jax.jit(op)(x, GroupedWeights(sample_matrix(layout, 3)), offsets, bias=bias)

    expert = np.repeat(range(3), np.diff(offsets))
    products = np.einsum("ti,toi->to", x[:32].astype(float), values_of(*sample_weights(layout, 3))[expert])
    gate, gated = np.split(np.minimum(products + bias[expert], 1.5), 2, axis=1)
    expected = gate / (1 + np.exp(-1.7 * gate)) * (np.maximum(gated, -1.5) + 1)
    assert_close(np.asarray(found, np.float32)[:32], expected, WIDEST)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("floats", [False, True])
def test_moving_the_bits_of_a_whole_register_gives_both_halves_their_values(floats, dtype):
    """This follows the compiled kernel, which the interpreter cannot."""
    halfwords = np.random.default_rng(0).integers(0, 2**16, 512, np.uint16)
    words = halfwords.view(np.uint32)
    recipe = gpu_widen.recipe_for(floats, dtype)
    for nibble in range(4):
        bits = np.full_like(words, recipe.ones * gpu_widen.BOTH_HALVES)
        for shift, mask in recipe.moves_of(nibble):
            bits |= (words << shift if shift >= 0 else words >> -shift) & mask * gpu_widen.BOTH_HALVES
        codes = (halfwords >> 4 * nibble & 15).astype(np.uint8)
        expected = (codes.view(jnp.float4_e2m1fn) if floats else codes).astype(float)
        np.testing.assert_array_equal((bits.view(dtype).astype(float) - recipe.offset) * recipe.factor, expected)


def test_a_tpu_reads_every_finite_float16_scale_exactly():
    bits = np.arange(2**16, dtype=np.uint16).view(np.int16)
    bits = bits[np.isfinite(bits.view(np.float16))]
    np.testing.assert_array_equal(jax.jit(tpu._from_float16)(bits), bits.view(np.float16).astype(np.float32))


@pytest.mark.slow
@pytest.mark.skipif(not ON_CPU, reason="these forms are a CPU's")
@pytest.mark.parametrize("kind", in_ci(list(KINDS), 1, 4))
def test_one_token_on_a_cpu_is_right_and_widens_no_matrix(kind):
    layout = layout_of(kind, 96, 1792)
    x = tokens_of(1, 1792, np.float32)
    matrix = sample_matrix(layout)
    op = jax.jit(partial(four_bit_matmul, dtype=jnp.float32, method=Method(on_cpu=True), backend="xla"))
    compiled = op.lower(x, matrix).compile(AS_FOR_USERS | FUSED_SUMS | WIDE_VECTORS)
    assert_close(compiled(x, matrix)[0], x.astype(float) @ values_of(*sample_weights(layout)).T, jnp.float32)
    assert compiled.memory_analysis().temp_size_in_bytes < 96 * 1792 // 2
