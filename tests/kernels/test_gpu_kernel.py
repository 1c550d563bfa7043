"""What only the GPU kernel needs: its race check, its sharing of work, its lowering, and the shapes at its limits."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import make_single_device_sharding

from pallas_kernels import hopper
from pallas_kernels.paged_attention import (
    View,
    gpu,
    gpu_merge,
    gpu_work,
    paged_attention,
    pool_shapes,
    unsupported,
)
from pallas_kernels.paged_attention.layout import cut_tiles, write_kv
from pallas_kernels.paged_attention.samples import sample_batch
from pallas_kernels.ragged import Rows
from tests.gpu import compile_without_spills, gpu_devices
from tests.kernels.dense import assert_same, dense
from tests.kernels.races import RACE, find_faults, no_races  # noqa: F401 - a fixture
from tests.marks import in_ci, in_turn

FP8 = jnp.float8_e4m3fn
SHAPE = {"heads": 2, "kv_heads": 1, "head_dim": 64, "page_size": 32, "dtype": jnp.float32}

ON_CPU = jax.default_backend() == "cpu"
interpreted = pytest.mark.skipif(not ON_CPU, reason="the interpreter runs on a CPU")


def assert_is_dense_attention(sample):
    assert_same(jax.jit(paged_attention, static_argnames="backend")(*sample, backend="gpu-interpret"), dense(sample))


@interpreted
def test_kernel_has_no_race(capfd, caplog):
    # Four blocks and both ends ragged, so that a stage is refilled after its values were zeroed.
    sample = sample_batch([(290, 2)], **SHAPE, view=View(window=200), padding=0)
    whole = functools.partial(paged_attention, backend="gpu-interpret", invariant=True)  # or it would be split
    assert find_faults(lambda: jax.jit(whole)(*sample), capfd, caplog) == set()


@interpreted
@pytest.mark.slow
def test_warpgroups_that_share_blocks_have_no_race_and_give_dense_attention():
    # A full tile, and one that leaves the second warpgroup a single token. Each has four blocks with ragged ends. The
    # decode is split, and goes through the other launch.
    sample = sample_batch([(700, 1), (450, 97)], **SHAPE | {"page_size": 64}, view=View(window=340))
    assert_is_dense_attention(sample)


@pytest.mark.slow
@pytest.mark.rotating
def test_invariant_query_gets_the_same_bits_as_a_decode_and_in_any_chunk(monkeypatch):
    """In a process of its own, since the quicker compiler of `conftest.py` rounds the interpreter's sums by shape."""
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    code = "from tests.kernels.test_gpu_kernel import check_invariant_bits; check_invariant_bits()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


def check_invariant_bits():
    sample = sample_batch([(0, 330), (0, 200)], **SHAPE | {"page_size": 64, "dtype": jnp.bfloat16}, padding=0)
    pool = jax.jit(write_kv)(sample.pool, sample.keys, sample.values, sample.rows, sample.view)

    @functools.partial(jax.jit, static_argnames="invariant")
    def run(queries, rows, invariant):
        return gpu.attend(queries, pool, rows, View(), 0.125, interpret=ON_CPU, invariant=invariant)

    def bits(tokens, *spans, invariant=True):
        """Of position 255 of the first sequence, in a batch with a row for each (sequence, position, count)."""
        sequence, position, count = np.array(spans, np.int32).T
        taken = np.concatenate([330 * row + np.arange(first, first + n) for row, first, n in spans])
        rows = Rows(count, position, np.asarray(sample.rows.slot)[sequence], sample.rows.page_table)
        results = run(np.asarray(sample.queries)[np.resize(taken, tokens)], rows, invariant)
        return [np.asarray(result)[list(taken).index(255)].tobytes() for result in results]

    alone = bits(1, (0, 255, 1))
    assert bits(96, (1, 199, 1), (0, 255, 1)) == alone
    assert bits(96, (1, 10, 7), (0, 250, 80)) == alone  # its tile goes on to a block that it does not see
    assert bits(96, (0, 185, 71), (1, 0, 3)) == alone  # it ends a chunk, so its own block is masked
    assert bits(1, (0, 255, 1), invariant=False) != alone


@jax.jit
def cut(rows):
    """As for 128 tokens at Llama-3.1-8B's shape."""
    tiles, location = cut_tiles(rows, View(), 128, 16, align=2)
    return gpu_work.cut_work_items(tiles, location, 4, 16, 64, gpu_work.Split(33, 2, 16))[0]


def blocks_of_items(contexts):
    """(slot, first block, end block) for each item of a batch of decodes."""

    def padded(values):
        return np.pad(np.array(values, np.int32), (0, 128 - len(contexts)))

    for_each = [1] * len(contexts), np.array(contexts) - 1, range(len(contexts))
    items = cut(Rows(*map(padded, for_each), np.zeros((128, 1), np.int32)))
    return [item for item in np.transpose([items.slot, items.first_block, items.end_block]).tolist() if item[2]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("contexts", "items", "longest"),
    [
        pytest.param([32768], 33, 16, id="one long decode fills the chip"),
        pytest.param([1024] * 128, 128, 16, id="an even batch stays whole"),
        pytest.param([500] * 127 + [32768], 138, 47, id="a long tail is cut to a fair share"),
    ],
)
def test_work_items_cover_each_block_once_with_the_longest_row_first(contexts, items, longest):
    found = blocks_of_items(contexts)
    covered = sorted((slot, block) for slot, first, end in found for block in range(first, end))
    assert covered == [(slot, block) for slot, context in enumerate(contexts) for block in range(-(-context // 64))]
    assert (len(found), max(end - first for _, first, end in found)) == (items, longest)
    assert contexts[found[0][0]] == max(contexts)


@pytest.mark.parametrize(("size", "align"), [(16, 2), (64, 8), (8, 1)])
def test_aligned_tiles_hold_every_token_once_and_see_no_key_before_the_window(size, align):
    random, view = np.random.default_rng(0), View(window=20)
    cut_aligned = jax.jit(lambda rows: cut_tiles(rows, view, 256, size, align=align))
    for _ in range(200):
        count = random.choice([0, 1, 2, size - 1, size, size + 2], 4).astype(np.int32)
        count = np.where(np.cumsum(count) <= 256, count, 0)
        position = random.integers(0, 40, 4, np.int32)
        tiles, location = jax.device_get(cut_aligned(Rows(count, position, np.arange(4), np.zeros((4, 1), np.int32))))
        row, tokens = np.repeat(np.arange(4), count), np.arange(count.sum())
        own_position = position[row] + tokens - (np.cumsum(count) - count)[row]
        tile, index = np.divmod(location[tokens], size)
        assert (location[len(tokens) :] == -1).all() and (tiles.token % align == 0).all()
        assert (tiles.token[tile] + index == tokens).all() and (index < tiles.count[tile]).all()
        assert (tiles.slot[tile] == row).all() and (tiles.position[tile] + index == own_position).all()
        assert (tiles.kv_start[tile] >= position[row] - 19).all()
        assert (tiles.kv_start[tile] <= np.maximum(own_position - 19, 0)).all()


def test_merge_weighs_more_work_items_than_one_load_holds_and_reads_nothing_unwritten():
    """The tokens have 70 items, one, none, and the last three of the results."""
    locations = gpu_work.Locations(*map(np.array, ([0, 70, 0, 77], [70, 1, 0, 3], [2, 0, 0, 6])))
    random = np.random.default_rng(0)
    output, sums = np.full((80, 2, 8, 64), np.nan, np.float32), np.full((80, 2, 8), np.nan, np.float32)
    expected = np.zeros((4, 2, 2, 64))
    for token in 0, 1, 3:
        first, items, q_row = (field[token] for field in locations)
        own = np.s_[first : first + items, :, q_row : q_row + 2]
        output[own], sums[own] = random.normal(size=output[own].shape), random.normal(0, 3, sums[own].shape)
        expected[token] = (output[own] * jax.nn.softmax(sums[own], axis=0)[..., None]).sum(axis=0)
    merge = functools.partial(gpu_merge.merge_outputs, group=2, split=gpu_work.Split(73, 1, 3), interpret=ON_CPU)
    merged = jax.jit(merge)([gpu_merge.Launched(gpu_work.Results(output, sums), locations)])
    np.testing.assert_allclose(merged, expected.reshape(4, 4, 64), atol=1e-5)


@interpreted
@pytest.mark.parametrize("fenced", [False, True])
def test_race_check_catches_a_missing_fence(fenced, capfd, caplog):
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
        interpret=hopper.INTERPRETER,
    )
    assert find_faults(jax.jit(kernel), capfd, caplog) == (set() if fenced else {RACE})


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize(
    ("group", "page_size", "kv_dtype"), in_turn([(7, 8, None), (33, 24, jnp.int8), (64, 128, FP8)], 1)
)
def test_odd_groups_and_pages_give_dense_attention_and_stay_inside_the_page_table(group, page_size, kv_dtype):
    """Unless pages are whole blocks, the last block ends past the table. The interpreter raises on a read there."""
    spans = [(126, 64 // group + 2), (70, 1)]  # more than a tile, over the edge of a block
    sample = sample_batch(spans, **SHAPE | {"heads": group, "page_size": page_size}, kv_dtype=kv_dtype)
    assert_is_dense_attention(sample._replace(rows=sample.rows._replace(page_table=sample.rows.page_table[:, :-1])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "head_dim", "page_size", "view", "dtype", "kv_dtype"),
    in_ci(
        [
            (2048, 32, 8, 128, 8, View(), "bfloat16", None),
            (2048, 32, 8, 128, 16, View(), "bfloat16", "float8_e4m3fn"),
            (2048, 32, 8, 128, 64, View(), "bfloat16", "int8"),
            (2048, 32, 8, 128, 256, View(), "bfloat16", None),
            (1, 32, 8, 128, 64, View(), "bfloat16", None),
            (128, 32, 8, 128, 16, View(stride=4, window=4096), "bfloat16", None),
            (2048, 9, 3, 64, 16, View(), "bfloat16", None),
            (2048, 9, 3, 64, 32, View(), "float16", "int8"),
            (128, 12, 12, 64, 32, View(), "float16", None),
            (128, 12, 12, 64, 8, View(), "float16", "float8_e4m3fn"),
            (2048, 8, 4, 256, 64, View(window=1024), "bfloat16", None),
            (2048, 8, 4, 256, 128, View(window=1024), "bfloat16", "int8"),
        ],
        1,
        4,
        5,
        7,
        10,
    ),
)
def test_kernel_lowers_for_cuda(tokens, heads, kv_heads, head_dim, page_size, view, dtype, kv_dtype):
    """Lowering checks the limit on shared memory too."""
    per_row = jax.ShapeDtypeStruct((min(tokens, 256),), jnp.int32)
    rows = Rows(per_row, per_row, per_row, jax.ShapeDtypeStruct((256, 8192), jnp.int32))
    queries = jax.ShapeDtypeStruct((tokens, heads, head_dim), dtype)
    pool = pool_shapes(4096, kv_heads, page_size, head_dim, kv_dtype or dtype)
    traced = gpu.attend.trace(queries, pool, rows, view, head_dim**-0.5, interpret=False)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_int8_needs_pages_whose_scales_fill_an_aligned_copy():
    reason = "needs a page size that is a multiple of 32 for a pool of int8, not 16"
    assert unsupported("gpu", 4, 128, 16, jnp.bfloat16, kv_dtype=jnp.int8) == reason
    assert unsupported("gpu", 4, 128, 32, jnp.bfloat16, kv_dtype=jnp.int8) is None
    assert unsupported("gpu", 4, 128, 8, jnp.bfloat16, kv_dtype=FP8) is None


def test_scale_that_would_turn_the_mask_round_is_refused():
    with pytest.raises(ValueError, match="positive scale"):
        gpu.attend(*sample_batch([(0, 1)], **SHAPE)[::3], None, View(), 0.0, interpret=True)


def test_float32_is_for_the_interpreter_alone():
    assert gpu.unsupported(4, 16, jnp.float32, interpret=True) is None
    assert gpu.unsupported(4, 16, jnp.float32, interpret=False) == "needs bfloat16 or float16, not float32"


def test_group_taller_than_a_tile_is_refused():
    assert gpu.unsupported(64, 16, jnp.bfloat16, interpret=False) is None
    assert "not 65" in gpu.unsupported(65, 16, jnp.bfloat16, interpret=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "head_dim", "kv_dtype"),
    in_ci([(512, 8, 2, 256, "bfloat16"), (512, 9, 3, 64, "int8"), (8, 8, 1, 128, "float8_e4m3fn")], 0),
)
def test_kernels_compile_for_a_gpu_and_spill_nothing(tokens, heads, kv_heads, head_dim, kv_dtype):
    per_row = jax.ShapeDtypeStruct((min(tokens, 16),), jnp.int32)
    rows = Rows(per_row, per_row, per_row, jax.ShapeDtypeStruct((16, 512), jnp.int32))
    queries = jax.ShapeDtypeStruct((tokens, heads, head_dim), jnp.bfloat16)
    arguments = queries, pool_shapes(4096, kv_heads, 64, head_dim, kv_dtype), rows
    device = make_single_device_sharding(gpu_devices()[0])
    arguments = jax.tree.map(lambda leaf: leaf.update(sharding=device), arguments)
    attend = jax.jit(lambda *arguments: gpu.attend(*arguments, View(), 0.1, interpret=False)[0])
    assert compile_without_spills(attend.lower(*arguments)).as_text().count('"mosaic_gpu') == 2 + (tokens > 16)
