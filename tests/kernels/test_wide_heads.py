"""Heads of 512 that lie in the pool as two of 256, and attention that only reads the pool, on every backend."""

from dataclasses import replace
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import make_single_device_sharding

from pallas_kernels.paged_attention import View, join_heads, paged_attention, pool_shapes, split_heads
from pallas_kernels.paged_attention.samples import sample_batch
from pallas_kernels.ragged import Rows
from tests.gpu import compile_without_spills, gpu_devices
from tests.kernels.dense import assert_same, dense
from tests.kernels.races import no_races  # noqa: F401 - a fixture
from tests.marks import in_ci, in_turn

pytestmark = pytest.mark.slow

PLATFORM = jax.default_backend()
BACKENDS = ["xla", *(["tpu-interpret", "gpu-interpret"] if PLATFORM == "cpu" else [PLATFORM])]
ROWS = [(300, 1), (70, 66), (0, 3)]  # a decode that a GPU splits, a chunk for its wide launch, and a few tokens


def attend(backend, *arguments):
    return jax.device_get(jax.jit(partial(paged_attention, backend=backend))(*arguments))


def in_parts(pool):
    """Takes `[pages, kv_heads, page_size, K and V of 512]` to twice as many heads of 256."""
    pages, kv_heads, page_size, _ = pool.shape
    halves = pool.reshape(pages, kv_heads, page_size, 2, 2, 256)
    return halves.transpose(0, 1, 4, 2, 3, 5).reshape(pages, 2 * kv_heads, page_size, 512)


@pytest.mark.parametrize("backend", in_turn(BACKENDS, 0))
def test_a_head_in_parts_gives_dense_attention_over_the_whole_head(backend):
    whole = sample_batch(ROWS, heads=4, kv_heads=2, head_dim=512, page_size=64, dtype=jnp.bfloat16)
    output, log_sum_exp, pool = dense(whole)
    parts = [split_heads(array, 2, 2) for array in whole[:3]]
    found = attend(backend, *parts, in_parts(whole.pool), whole.rows, View(parts=2))
    by_part = log_sum_exp.reshape(-1, 2, 1, 2).repeat(2, axis=2).reshape(-1, 8)
    assert_same((join_heads(found[0], 2, 2), *found[1:]), (output, by_part, in_parts(pool)))


@pytest.mark.parametrize(("backend", "kv_dtype"), in_turn(list(product(BACKENDS[1:], ["int8", "float8_e4m3fn"]))))
def test_a_kernel_only_reads_a_pool_of_8_bit_parts_as_the_xla_version_does(backend, kv_dtype):
    view = View(offset=1, stride=2, window=90)
    shape = {"heads": 4, "kv_heads": 2, "head_dim": 256, "page_size": 128}
    sample = sample_batch([(300, 1), (70, 20)], **shape, dtype=jnp.bfloat16, kv_dtype=kv_dtype, view=view)
    view = replace(view, parts=2)
    output, log_sum_exp, pool = attend("xla", *sample._replace(view=view))
    found = attend(backend, sample.queries, None, None, pool, sample.rows, view)
    assert_same(found, (np.float32(output), log_sum_exp, pool))


@pytest.mark.parametrize(("tokens", "kv_dtype"), in_ci(list(product([512, 8], ["bfloat16", "int8", "float8_e4m3fn"]))))
def test_the_hopper_kernels_fit_a_head_of_512_and_spill_nothing(tokens, kv_dtype):
    per_row = jax.ShapeDtypeStruct((min(tokens, 16),), jnp.int32)
    rows = Rows(per_row, per_row, per_row, jax.ShapeDtypeStruct((16, 512), jnp.int32))
    arguments = jax.ShapeDtypeStruct((tokens, 32, 256), jnp.bfloat16), pool_shapes(4096, 2, 64, 256, kv_dtype), rows
    device = make_single_device_sharding(gpu_devices()[0])
    arguments = jax.tree.map(lambda leaf: leaf.update(sharding=device), arguments)

    def read(queries, pool, rows):
        return paged_attention(queries, None, None, pool, rows, View(parts=2), backend="gpu")[0]

    launches = 2 + (tokens > 16 and kv_dtype == "bfloat16")
    assert compile_without_spills(jax.jit(read).lower(*arguments)).as_text().count('"mosaic_gpu') == launches
