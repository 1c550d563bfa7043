"""What the shared suite cannot see in the TPU kernel: its copies, its two cores, and the real compiler's verdict."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.paged_attention import View, paged_attention, tpu, unsupported
from pallas_kernels.paged_attention.layout import Tiles
from pallas_kernels.paged_attention.samples import sample_batch
from tests.kernels.dense import assert_same, dense
from tests.kernels.mosaic import ACCEPTED, TPU7X, V5E, V5P, V6E, lower_for, read_kernel
from tests.kernels.races import RACE, UNAWAITED_COPY, find_faults
from tests.marks import in_ci, in_turn
from tests.tpu import abstract_mesh, tpu_devices

FP8 = jnp.float8_e4m3fn
SHAPE = {"heads": 4, "kv_heads": 2, "head_dim": 64, "page_size": 16, "dtype": jnp.float32}
# Each core gets several tiles of each sweep, and tiles of one, two and three blocks.
BUSY = [(1100, 1), (0, 1), (500, 140), (0, 0), (30, 1), (7, 2), (64, 1), (0, 3), (1030, 2), (5, 1)]

# The interpreter misses a race between copies that share an entry of the vector clock, so it gets many. An eager copy
# that nobody awaits leaves its semaphore raised, where a lazy one would never run.
STRICT = pltpu.InterpretParams(
    detect_races=True, dma_execution_mode="eager", num_cores_or_threads=2, vector_clock_size=1024
)


def run(sample, **options):
    attention = jax.jit(functools.partial(paged_attention, backend="tpu-interpret", **options))
    with jax.default_matmul_precision("highest"):
        return jax.block_until_ready(attention(*sample))


def faults(capsys):
    """Returns the faults that the interpreter has printed. One that it raises for has already failed the test."""
    return set(re.findall(f"{RACE}|{UNAWAITED_COPY}", capsys.readouterr().out))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    # Three patches share a page's scales, and a batch of patches ends among them.
    [{"kv_dtype": jnp.int8, "page_size": 24}, {"view": View(offset=2, stride=3, window=2)}],
    ids=["causal_with_scales", "tiles_with_no_keys"],
)
def test_two_cores_neither_race_nor_leave_a_copy_unawaited(changes, capsys):
    sample = sample_batch(BUSY, **SHAPE | changes)
    with pltpu.force_tpu_interpret_mode(STRICT):
        actual = run(sample)
    assert faults(capsys) == set()
    assert_same(actual, dense(sample))


@pytest.mark.parametrize(
    ("order", "expected"),
    [("wait read", set()), ("read wait", {RACE}), ("", {UNAWAITED_COPY})],
    ids=["sound", "read_too_soon", "never_awaited"],
)
def test_the_check_catches_a_faulty_kernel(order, expected, capsys, caplog):
    def kernel(source, output, buffer, semaphore):
        copy = pltpu.async_copy(source.at[0], buffer.at[0], semaphore)
        for action in order.split():
            if action == "wait":
                copy.wait()
            else:
                output[...] = buffer[0]

    source = jnp.ones((1, 8, 128))
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(source.shape[1:], source.dtype),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.VMEM(source.shape, source.dtype), pltpu.SemaphoreType.DMA(())],
        interpret=STRICT,
    )
    assert find_faults(lambda: call(source), capsys, caplog) == expected


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize(
    ("spans", "changes"),
    [
        ([(530, 1), (505, 20), (3, 140)], {"page_size": 4, "heads": 1, "kv_heads": 1}),
        ([(800, 1), (370, 20), (3, 40)], {"page_size": 48, "heads": 21, "kv_heads": 3, "kv_dtype": FP8}),
    ],
    ids=["table_in_two_segments_and_write_in_two_batches", "fp8_pages_of_48_and_groups_of_7_in_three_turns"],
)
def test_kernel_is_dense_attention_across_its_own_boundaries(spans, changes, capsys):
    sample = sample_batch(spans, **SHAPE | changes)
    assert_same(run(sample), dense(sample))
    assert faults(capsys) == set()


@pytest.mark.slow
@pytest.mark.thorough
def test_layers_with_heads_split_over_devices_read_the_last_position_of_a_131072_token_table(capsys):
    """The interpreter raises on a read out of bounds."""
    mesh, by_head = Mesh(jax.devices()[:2], ("heads",)), P(None, "heads")
    sample = sample_batch([(63, 1), (55, 9)], **SHAPE, kv_dtype=jnp.int8, view=View(window=40))
    # The window never reaches the earlier pages, so the pool need not have them.
    table = np.pad(sample.rows.page_table[:, :4], ((0, 0), (8188, 0)), "edge")
    sample = sample._replace(rows=sample.rows._replace(position=sample.rows.position + 8188 * 16, page_table=table))
    arrays = jax.device_put(sample[:4], NamedSharding(mesh, by_head))
    arguments = *arrays, jax.device_put(sample.rows, NamedSharding(mesh, P()))
    attention = functools.partial(paged_attention, view=sample.view, backend="tpu-interpret")
    layer = jax.shard_map(attention, mesh=mesh, in_specs=(*[by_head] * 4, P()), out_specs=by_head, check_vma=False)

    def model(queries, keys, values, pool, rows):
        queries, _, pool = layer(queries, keys, values, pool, rows)
        return layer(queries, keys, values, pool, rows)

    with jax.default_matmul_precision("highest"):
        actual = jax.jit(model).lower(*arguments).compile()(*arguments)
    queries, _, pool = dense(sample)
    assert_same(actual, dense(sample._replace(queries=queries, pool=pool)))
    assert faults(capsys) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spans", "padding"),
    in_ci([([(300, 4), (7, 1), (30, 5), (0, 0), (14, 3), (64, 4)], 3), ([(15, 3), (40, 1)], 0)], 0),
    ids=["beside_a_chunk", "in_a_batch_of_one_tile"],
)
def test_rows_with_drafts_are_dense_attention(spans, padding, capsys):
    sample = sample_batch(spans, **SHAPE, padding=padding)
    assert_same(run(sample, drafts=3), dense(sample))
    assert faults(capsys) == set()


@pytest.mark.parametrize(("drafts", "small", "large"), [(0, [1], [2, 4, 5]), (3, [1, 2, 4], [5])])
def test_a_row_of_a_token_and_its_drafts_takes_the_small_sweep(drafts, small, large, monkeypatch):
    sample = sample_batch([(20, 4), (9, 1), (30, 5), (0, 0), (3, 2)], **SHAPE)

    def tiles_for_a_pool(queries, pool, rows, view, scale, sweeps, tile_lists, write, **_):
        return queries, queries[..., 0], {sweep.queries: tiles for sweep, tiles in zip(sweeps, tile_lists, strict=True)}

    monkeypatch.setattr(tpu, "launch", tiles_for_a_pool)
    monkeypatch.setattr(tpu, "write_and_attend", tpu.write_and_attend.__wrapped__)  # or its cache would keep this trace
    *_, tile_lists = jax.device_get(run(sample, drafts=drafts))
    launched = {size: sorted(filter(None, Tiles(*tiles).count)) for size, tiles in tile_lists.items()}
    assert launched == {1 + drafts: small, len(sample.queries): large}


@pytest.mark.slow
def test_bounds_are_checked_only_when_asked():
    def disabled(**options):
        kernel = read_kernel(lower_for(abstract_mesh(V5E), tokens=1, **options)[0])
        return kernel["parameters"]["custom_call_config"].get("disable_bounds_checks", False)

    assert (disabled(), disabled(check_bounds=True)) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group", "dtype", "padded"),
    in_ci([(7, "bfloat16", 8), (3, "float32", 3), (3, "bfloat16", 4), (5, "bfloat16", 6), (1, "bfloat16", 1)], 0, 1),
)
def test_an_odd_group_of_16_bit_heads_is_padded_to_whole_words(group, dtype, padded):
    lowered, _ = lower_for(abstract_mesh(V6E), heads=2 * group, kv_heads=2, tokens=1, dtype=jnp.dtype(dtype))
    queries_and_output = re.findall(r"tensor<2x1x(\d+)x128x(?:bf16|f32)>", read_kernel(lowered)["call"])
    assert queries_and_output.count(str(padded)) == 3  # the queries, and the output going in and coming out


def test_pages_that_do_not_fill_registers_are_refused_on_hardware_only():
    assert unsupported("tpu", 4, 128, 8, jnp.bfloat16) == "needs a page size that is a multiple of 16, not 8"
    assert unsupported("tpu", 4, 128, 8, jnp.float32) is None
    assert unsupported("tpu-interpret", 4, 128, 8, jnp.bfloat16) is None


@pytest.mark.parametrize(("kv_dtype", "least"), [("int8", 128), ("float8_e4m3fn", 32)])
def test_8_bit_pools_need_larger_pages_on_hardware(kv_dtype, least):
    reason = f"needs a page size that is a multiple of {least} for a pool of {kv_dtype}, not {least // 2}"
    assert unsupported("tpu", 4, 128, least // 2, jnp.bfloat16, kv_dtype=kv_dtype) == reason
    assert unsupported("tpu", 4, 128, least, jnp.bfloat16, kv_dtype=kv_dtype) is None


def test_float16_and_huge_pages_are_refused():
    assert unsupported("tpu", 4, 128, 16, jnp.float16) == "needs bfloat16 or float32, not float16"
    assert unsupported("tpu", 4, 128, 512, jnp.bfloat16) == "needs a page size of at most 256, not 512"


IN_PLACE = {"parameter", "bitcast", "get-tuple-element"}
EIGHT_BIT_SHAPES = {
    V5E: {"heads": 9, "kv_heads": 3, "head_dim": 64, "tokens": 200},
    V5P: {"heads": 8, "kv_heads": 2, "tokens": 16, "stride": 4, "window": 4096, "dtype": jnp.float32},
    V6E: {},
    TPU7X: {"heads": 8, "kv_heads": 4, "head_dim": 256, "tokens": 128, "page_size": 256},
}
COMPILES = ACCEPTED | {
    f"{kv_dtype}_on_{topology}": (topology, {"kv_dtype": kv_dtype, "page_size": least} | shape)
    for kv_dtype, least in (("int8", 128), ("float8_e4m3fn", 32))
    for topology, shape in EIGHT_BIT_SHAPES.items()
}


@pytest.mark.slow
@pytest.mark.parametrize("case", in_turn(COMPILES, 0))
def test_kernel_lowers_to_one_mosaic_call_that_writes_the_pool_itself(case):
    topology, options = COMPILES[case]
    lowered, pool = lower_for(abstract_mesh(topology), **options)
    text = lowered.as_text()
    assert text.count("@tpu_custom_call") == 1
    for index, leaf in enumerate(jax.tree.leaves(pool), start=2):
        leaf_type = "x".join(map(str, leaf.shape))
        assert set(re.findall(rf"(stablehlo\.\w+).*<{leaf_type}x", text)) == {"stablehlo.custom_call"}
        assert f"output_tuple_indices = [{index}], operand_index = {index + 1}" in text


@pytest.mark.slow
@pytest.mark.parametrize("case", COMPILES)
def test_real_compiler_takes_the_kernel_and_updates_the_pool_in_place(case):
    topology, options = COMPILES[case]
    lowered, pool = lower_for(Mesh(tpu_devices(topology)[:1], ("device",)), **options)
    compiled = lowered.compile()
    memory, text = compiled.memory_analysis(), compiled.as_text()
    assert memory.alias_size_in_bytes == sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pool))
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 8
    results = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", text)
    lines, *scales = jax.tree.leaves(pool)
    pool_sized = {operation for shape, operation in results if math.prod(map(int, shape.split(","))) == lines.size}
    assert "parameter" in pool_sized <= IN_PLACE
    for leaf in scales:  # by shape, since the batch's own arrays may be as large
        assert {operation for shape, operation in results if shape == ",".join(map(str, leaf.shape))} <= IN_PLACE
    assert re.search(r'"cost_estimate":\{"flops":"[1-9]', text)
