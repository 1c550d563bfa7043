"""What only the GPU kernel needs: its race check, its lowering for CUDA, and the shapes at its limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.paged_attention import Rows, View, gpu, paged_attention
from pallas_kernels.paged_attention.samples import sample_batch

SHAPE = {"heads": 2, "kv_heads": 1, "head_dim": 64, "page_size": 32, "dtype": jnp.float32}

interpreted = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreter runs on a CPU")


def races(run):
    """Whether the last kernel that `run` interprets has a race. The interpreter only prints one and sets a flag."""
    interpret_pallas_call.reset_gpu_interpret_mode_state()
    jax.block_until_ready(run())
    jax.effects_barrier()
    return interpret_pallas_call.get_races().races_found


def attend(backend, sample):
    return jax.jit(paged_attention, static_argnames="backend")(*sample, backend=backend)


@interpreted
def test_kernel_has_no_race():
    # Four blocks and both ends ragged, so that a stage is refilled after its values were zeroed.
    sample = sample_batch([(290, 2)], **SHAPE, view=View(window=200), padding=0)
    assert not races(lambda: attend("gpu-interpret", sample))


@interpreted
@pytest.mark.parametrize("fenced", [False, True])
def test_race_check_catches_a_missing_fence(fenced):
    def body(output, shared):
        shared[...] = jnp.ones(128)
        if fenced:
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(shared, output)
        plgpu.wait_smem_to_gmem(0)

    kernel = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((128,), jnp.float32),
        scratch_types=[plgpu.SMEM((128,), jnp.float32)],
        interpret=gpu.INTERPRETER,
    )
    assert races(jax.jit(kernel)) == (not fenced)


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize(("group", "page_size"), [(7, 8), (33, 24), (64, 128)])
def test_odd_groups_and_pages_match_the_xla_version(group, page_size):
    sample = sample_batch([(125, 11), (70, 1)], **SHAPE | {"heads": group, "page_size": page_size})
    for actual, expected in zip(attend("gpu-interpret", sample)[:2], attend("xla", sample)[:2], strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=2e-5, equal_nan=False)


@interpreted
@pytest.mark.slow
def test_block_that_ends_past_the_page_table_stays_inside_it():
    """The interpreter raises on a read out of bounds."""
    sample = sample_batch([(71, 1)], **SHAPE | {"page_size": 8})
    full = sample._replace(rows=sample.rows._replace(page_table=sample.rows.page_table[:, :9]))
    np.testing.assert_allclose(attend("gpu-interpret", full)[0], attend("xla", full)[0], atol=2e-5, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "head_dim", "page_size", "view", "dtype"),
    [
        *((2048, 32, 8, 128, page_size, View(), jnp.bfloat16) for page_size in (8, 16, 32, 64, 128, 256)),
        (128, 32, 8, 128, 64, View(), jnp.bfloat16),
        (1, 32, 8, 128, 64, View(), jnp.bfloat16),
        (128, 32, 8, 128, 16, View(stride=4, window=4096), jnp.bfloat16),
        (2048, 9, 3, 64, 16, View(), jnp.bfloat16),
        (128, 12, 12, 64, 32, View(), jnp.float16),
        (2048, 8, 4, 256, 64, View(window=1024), jnp.bfloat16),
    ],
)
def test_kernel_lowers_for_cuda(tokens, heads, kv_heads, head_dim, page_size, view, dtype):
    per_row = jax.ShapeDtypeStruct((min(tokens, 256),), jnp.int32)
    rows = Rows(per_row, per_row, per_row, jax.ShapeDtypeStruct((256, 8192), jnp.int32))
    queries = jax.ShapeDtypeStruct((tokens, heads, head_dim), dtype)
    pool = jax.ShapeDtypeStruct((4096, kv_heads, page_size, 2 * head_dim), dtype)
    traced = gpu.attend.trace(queries, pool, rows, view, head_dim**-0.5, interpret=False)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_float32_is_for_the_interpreter_alone():
    assert gpu.unsupported(4, 16, jnp.float32, interpret=True) is None
    assert gpu.unsupported(4, 16, jnp.float32, interpret=False) == "needs bfloat16 or float16, not float32"


def test_group_taller_than_a_tile_is_refused():
    assert gpu.unsupported(64, 16, jnp.bfloat16, interpret=False) is None
    assert "not 65" in gpu.unsupported(65, 16, jnp.bfloat16, interpret=False)
