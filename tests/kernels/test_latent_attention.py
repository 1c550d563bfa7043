"""Latent attention on every backend, against dense NumPy attention; and what the chips' compilers make of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import make_single_device_sharding

from pallas_kernels.paged_attention import View, gpu_latent, paged_attention, pool_shapes, unsupported
from pallas_kernels.paged_attention.samples import sample_batch
from pallas_kernels.ragged import Rows
from tests.gpu import compile_without_spills, gpu_devices
from tests.kernels.dense import assert_same, dense
from tests.kernels.races import no_races  # noqa: F401 - a fixture
from tests.kernels.test_paged_attention import KERNELS, PLATFORM, run, with_nan
from tests.marks import in_ci
from tests.tpu import TOPOLOGIES, abstract_mesh

FP8 = jnp.float8_e4m3fn
SHAPE = {"heads": 20, "kv_heads": 1, "head_dim": 64, "rank": 128, "page_size": 32, "dtype": jnp.bfloat16, "padding": 1}
if PLATFORM == "tpu":
    SHAPE["head_dim"] = 128
CASES = {  # changes to SHAPE, and (position, count) a row
    # The long row is cut, and tiles start between the rows at which a copy can.
    "twenty_heads": ({}, [(300, 1), (60, 7), (0, 0), (0, 1)]),
    "int8_and_stride": ({"heads": 5, "kv_dtype": jnp.int8, "page_size": 128, "view": View(2, 3)}, [(0, 4), (380, 13)]),
    "fp8_and_two_parts": ({"heads": 128, "kv_dtype": FP8}, [(130, 1), (0, 1)]),
    "published_widths": ({"heads": 16, "rank": 512, "page_size": 64}, [(190, 5), (63, 1)]),
    "more_items_than_a_merge_loads": ({"heads": 2, "page_size": 64}, [(1200, 2)]),
    "window": ({"view": View(window=70)}, [(200, 4)]),
}
EVERY = [(backend, case) for backend in ["xla", *KERNELS] for case in CASES]


@functools.cache
def sample_of(case):
    changes, spans = CASES[case]
    return sample_batch(spans, **SHAPE | changes)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "case"), in_ci(EVERY, 1, 6, 12, rotating=range(len(EVERY))))
def test_backend_is_dense_attention_and_stores_the_same_pool(backend, case):
    assert_same(run(backend, sample_of(case)), dense(sample_of(case)))


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.skipif(PLATFORM == "gpu", reason="this form is for a TPU")
def test_plain_tpu_form_is_dense_attention():
    sample = sample_of("twenty_heads")
    assert_same(run("tpu-plain" + "-interpret" * (PLATFORM == "cpu"), sample), dense(sample))


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize("backend", ["xla", *KERNELS])
def test_a_row_of_nan_leaves_its_neighbours_alone(backend):
    clean = jax.device_get(sample_of("twenty_heads"))
    row = slice(1, 8)
    output = run(backend, with_nan(clean, queries=row, keys=row, values=row))[0]
    assert np.isnan(output[row]).all()
    np.testing.assert_array_equal(*(np.delete(np.float32(one), row, 0) for one in (output, run(backend, clean)[0])))


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize("backend", [backend for backend in ["xla", *KERNELS] if "tpu" not in backend])
def test_invariant_form_is_dense_attention(backend):
    """No row is cut, so the GPU's kernel refills each of its stages."""
    sample = sample_batch([(330, 2)], **SHAPE)
    assert_same(run(backend, sample, invariant=True), dense(sample))


def test_a_gpu_tile_has_room_for_its_tokens_wherever_it_starts():
    for heads in range(1, 257):
        height, size = gpu_latent.tile_shape(heads)
        assert heads % height == 0
        assert size >= 1 and all(token * height % 8 + size * height <= 64 for token in range(8))
    assert [gpu_latent.tile_shape(heads) for heads in (16, 20, 64, 128)] == [(16, 4), (20, 3), (64, 1), (64, 1)]


def test_widths_that_a_kernel_cannot_take_are_refused_by_name():
    assert unsupported("gpu", 128, 64, 64, jnp.bfloat16, rank=512) is None
    assert unsupported("tpu", 128, 128, 64, jnp.bfloat16, rank=512) is None
    assert unsupported("gpu", 16, 32, 64, jnp.bfloat16, rank=512).endswith("not 32 and 512")
    assert unsupported("tpu", 16, 128, 64, jnp.bfloat16, rank=96).endswith("multiples of 128, not 128 and 96")


def described(tokens, heads, head_dim, page_size, kv_dtype):
    """The arguments of `paged_attention`, with a latent of 512."""
    per_row = jax.ShapeDtypeStruct((min(tokens, 128),), jnp.int32)
    rows = Rows(per_row, per_row, per_row, jax.ShapeDtypeStruct((128, 512), jnp.int32))
    shapes = (heads, head_dim + 512), (1, head_dim), (1, 512)
    new = [jax.ShapeDtypeStruct((tokens, *shape), jnp.bfloat16) for shape in shapes]
    return *new, pool_shapes(8192, 1, page_size, head_dim, kv_dtype, 512), rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "heads", "page_size", "kv_dtype"),
    in_ci([(128, 128, 64, "bfloat16"), (512, 20, 32, "int8"), (8, 5, 16, "float8_e4m3fn")], rotating=(0, 1, 2)),
)
def test_kernels_compile_for_a_gpu_and_spill_nothing(tokens, heads, page_size, kv_dtype):
    device = make_single_device_sharding(gpu_devices()[0])
    arguments = jax.tree.map(
        lambda leaf: leaf.update(sharding=device), described(tokens, heads, 64, page_size, kv_dtype)
    )
    attend = jax.jit(lambda *arguments: paged_attention(*arguments, backend="gpu")[0])
    assert compile_without_spills(attend.lower(*arguments)).as_text().count('"mosaic_gpu') == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("topology", "backend", "heads", "kv_dtype"),
    in_ci(
        [
            (TOPOLOGIES[2], "tpu", 20, "int8"),
            (TOPOLOGIES[0], "tpu", 128, "bfloat16"),
            (TOPOLOGIES[3], "tpu", 5, "float8_e4m3fn"),
            (TOPOLOGIES[1], "tpu-plain", 16, "bfloat16"),
        ],
        rotating=range(4),
    ),
)
def test_kernel_lowers_for_a_tpu(topology, backend, heads, kv_dtype):
    attend = jax.jit(functools.partial(paged_attention, backend=backend))
    with jax.sharding.use_abstract_mesh(abstract_mesh(topology)):
        lowered = attend.trace(*described(512, heads, 128, 128, kv_dtype)).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("@tpu_custom_call") == 1
