"""One suite for every backend, against dense NumPy attention.

On a CPU the kernels run in their interpreters with race detection on. On an accelerator the real kernel runs.
Compiling takes most of the time, so a program varies several things at once, and its batches are padded to one shape.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.cpu import FUSED_SUMS
from pallas_kernels.paged_attention import View, paged_attention, unsupported
from pallas_kernels.paged_attention.reference import MOST_IN_PLACE
from pallas_kernels.paged_attention.samples import Sample, sample_batch
from pallas_kernels.ragged import Rows
from tests.kernels.dense import assert_same, dense
from tests.kernels.races import no_races  # noqa: F401 - a fixture
from tests.marks import AS_FOR_USERS, in_ci

PLATFORM = jax.default_backend()
KERNELS = ["tpu-interpret", "gpu-interpret"] if PLATFORM == "cpu" else [PLATFORM]
BACKENDS = ["xla", *KERNELS]
SHAPE = {"heads": 4, "kv_heads": 2, "head_dim": 64, "page_size": 16, "dtype": jnp.bfloat16}
ONE_KV_HEAD = {"heads": 2, "kv_heads": 1}
UNGROUPED = {"heads": 2, "kv_heads": 2, "head_dim": 256, "page_size": 256}
WIDEST = jnp.bfloat16 if PLATFORM == "gpu" else jnp.float32
INT8, FP8 = {"kv_dtype": jnp.int8, "page_size": 128}, {"kv_dtype": jnp.float8_e4m3fn, "page_size": 32}
MIXED = [(149, 1), (40, 30), (0, 0), (2, 1), (0, 5)]  # (position, count) a row


class Program(NamedTuple):
    tokens: int
    changes: dict  # to SHAPE
    batches: dict
    scale: float | None = None


PROGRAMS = {
    "plain": Program(
        40,
        {},
        {
            "mixed": MIXED,
            "page_edges_and_no_padding": [(0, 34), (15, 1), (16, 1), (63, 2), (127, 1), (128, 1)],
            "only_padding": [(0, 0), (0, 0)],
        },
    ),
    "heads_of_128_and_pages_of_32": Program(
        153,
        ONE_KV_HEAD | {"head_dim": 128, "page_size": 32},
        {
            "long_chunk": [(500, 150)],
            "long_decode": [(2200, 1)],
            "long_rows_among_short": [(3, 20), (900, 3), (70, 1), (500, 1)],
        },
    ),
    "window_and_groups_of_3": Program(
        63, {"heads": 9, "kv_heads": 3, "view": View(window=20)}, {"slid": [(600, 1), (140, 35), (0, 25)]}
    ),
    "stride_and_scale_with_heads_of_256": Program(
        40,
        UNGROUPED | {"dtype": WIDEST, "view": View(offset=3, stride=4)},
        {"mixed": MIXED, "over_a_page_s_edge": [(1200, 1), (1000, 39)]},
        scale=1 / 32,
    ),
    "int8": Program(100, INT8 | ONE_KV_HEAD, {"mixed": MIXED, "long_chunk": [(700, 1), (250, 97)]}),
    "int8_with_stride_and_window": Program(
        40, INT8 | {"head_dim": 128, "view": View(offset=1, stride=3, window=2)}, {"mixed": MIXED}
    ),
    "fp8_with_a_window_of_1": Program(40, FP8 | {"view": View(window=1)}, {"mixed": MIXED}),
    "fp8_with_one_token": Program(1, FP8, {"first": [(0, 1)], "later": [(149, 1)]}),
}
CASES = [(program, batch) for program in PROGRAMS for batch in PROGRAMS[program].batches]

attend = jax.jit(paged_attention, static_argnames=("backend", "scale", "invariant"))


@functools.cache
def samples(program):
    """Its batches by name. Rows of no tokens, and copies of pages and of table entries, give them one shape."""
    tokens, changes, batches, _ = PROGRAMS[program]
    rows = max(map(len, batches.values()))
    made = [
        sample_batch(spans + [(0, 0)] * (rows - len(spans)), **SHAPE | changes, padding=tokens - np.sum(spans, 0)[1])
        for spans in batches.values()
    ]

    def grow(own, *others):
        missing = np.max([np.shape(other) for other in others], axis=0) - np.shape(own)
        return np.pad(own, [(0, more) for more in missing], "edge") if np.ndim(own) else own

    return {name: jax.tree.map(grow, sample, *made) for name, sample in zip(batches, made, strict=True)}


def run(backend, sample, scale=None, invariant=False):
    with jax.default_matmul_precision("highest" if sample.queries.dtype == jnp.float32 else "default"):
        return jax.device_get(attend(*sample, backend=backend, scale=scale, invariant=invariant))


@functools.cache
def result(backend, program, batch):
    return run(backend, samples(program)[batch], PROGRAMS[program].scale)


@functools.cache
def defined(program, batch):
    return dense(samples(program)[batch], PROGRAMS[program].scale)


def cases_of(*programs):
    return [case for case in CASES if case[0] in programs]


@pytest.mark.slow
@pytest.mark.parametrize(("program", "batch"), CASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_backend_is_dense_attention_and_stores_the_same_pool(backend, program, batch):
    assert_same(result(backend, program, batch), defined(program, batch))


@pytest.mark.slow
@pytest.mark.parametrize("program", ["heads_of_128_and_pages_of_32", "window_and_groups_of_3"])
def test_xla_version_is_right_with_an_accelerator_s_sizes_too(program, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    traced_anew = jax.jit(functools.partial(paged_attention, backend="xla"))
    for batch, sample in samples(program).items():
        assert_same(traced_anew(*sample), defined(program, batch))


@pytest.mark.slow
@pytest.mark.parametrize(("program", "batch"), cases_of("int8", "window_and_groups_of_3"))
def test_invariant_xla_version_is_dense_attention(program, batch):
    sample = samples(program)[batch]
    assert_same(run("xla", sample, invariant=True), defined(program, batch))
    only_padding = sample._replace(rows=sample.rows._replace(count=0 * sample.rows.count))
    assert_same(run("xla", only_padding, invariant=True), dense(only_padding))


@pytest.mark.slow
@pytest.mark.parametrize(("page_size", "kv_dtype"), [(1, None), (5, jnp.int8), (100, jnp.float8_e4m3fn)])
def test_xla_version_takes_any_page_and_head_size(page_size, kv_dtype):
    changes = {"page_size": page_size, "head_dim": 24, "dtype": jnp.float32, "kv_dtype": kv_dtype}
    sample = sample_batch(MIXED, **SHAPE | changes)
    assert_same(run("xla", sample), dense(sample))


@pytest.mark.slow
@pytest.mark.parametrize("group", [MOST_IN_PLACE, MOST_IN_PLACE + 1])
def test_xla_version_is_right_with_fused_sums_whether_it_copies_pages_or_not(group):
    changes = {"heads": 2 * group, "dtype": jnp.float32, "view": View(window=300)}
    sample = sample_batch([(349, 1), (40, 3), (0, 1), (16, 1)], **SHAPE | changes)
    with jax.default_matmul_precision("highest"):
        lowered = attend.lower(*sample, backend="xla")
    assert_same(lowered.compile(AS_FOR_USERS | FUSED_SUMS if PLATFORM == "cpu" else None)(*sample), dense(sample))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "view"),
    in_ci(
        [(backend, view) for view in (View(), View(offset=1, stride=2, window=128)) for backend in BACKENDS],
        0,
        len(BACKENDS) - 1,
    ),
)
def test_a_sink_takes_its_share_of_the_softmax_once_however_the_row_is_split(backend, view):
    """On a GPU the long decode is split, and the chunk takes the wide launch. With a stride, one query sees no key."""
    sample = sample_batch([(700, 1), (0, 1), (130, 66)], **SHAPE | {"heads": 6, "page_size": 64, "view": view})
    sinks = np.array([-50, 0, 5, 8, 200, 3], np.float32)
    output, log_sum_exp, pool = dense(sample)
    total = np.logaddexp(log_sum_exp, sinks)
    assert_same(attend(*sample, sinks, backend=backend), (output * np.exp(log_sum_exp - total)[..., None], total, pool))


def with_nan(sample, **places):
    changed = {name: getattr(sample, name).copy() for name in places}
    for name, place in places.items():
        changed[name][place] = np.nan
    return sample._replace(**changed)


def assert_only_these_changed(tokens, actual, clean):
    np.testing.assert_array_equal(*(np.delete(np.float32(output), tokens, axis=0) for output in (actual, clean)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_of_nan_leaves_its_neighbours_alone(backend):
    row = slice(1, 31)
    output = run(backend, with_nan(samples("plain")["mixed"], queries=row, keys=row, values=row))[0]
    assert np.isnan(output[row]).all()
    assert_only_these_changed(row, output, result(backend, "plain", "mixed")[0])


@pytest.mark.slow
@pytest.mark.parametrize("program", ["int8", "fp8_with_a_window_of_1"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_one_nan_key_or_value_survives_8_bits_and_spoils_its_own_row_alone(backend, program):
    decodes = [0, 31]
    output = run(backend, with_nan(samples(program)["mixed"], keys=(decodes[0], 0, 7), values=(decodes[1], 0, 7)))[0]
    assert np.isnan(output[decodes]).any(axis=(1, 2)).all()
    assert_only_these_changed(decodes, output, result(backend, program, "mixed")[0])


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize("backend", BACKENDS)
def test_strided_parts_merge_into_the_whole_by_log_sum_exp(backend):
    program = "stride_and_scale_with_heads_of_256"
    sample, scale = samples(program)["mixed"], PROGRAMS[program].scale
    whole = sample_batch([(0, 36), (0, 1)], **UNGROUPED, dtype=WIDEST)
    # A part of either row fits one page, and this way it has the shapes of a program that is compiled already.
    table = np.indices(sample.rows.page_table.shape, np.int32)[0]
    count, position, slot = np.array([[36, 1, 0, 0, 0], [0] * 5, range(5)], np.int32)
    arguments = Sample(*map(np.asarray, whole[:3]), sample.pool, Rows(count, position, slot, table), View())
    parts = [run(backend, arguments._replace(view=View(offset, stride=4)), scale) for offset in range(4)]
    log_sum_exp = np.logaddexp.reduce([part for _, part, _ in parts])
    merged = sum(np.float32(output) * np.exp(part - log_sum_exp)[..., None] for output, part, _ in parts)
    np.testing.assert_allclose(merged, dense(whole, scale)[0], atol=2e-2, rtol=2e-2, equal_nan=False)


@pytest.mark.parametrize("backend", KERNELS)
def test_unsupported_shape_is_refused_by_name(backend):
    assert "page size" in unsupported(backend, 2, 64, 5, jnp.bfloat16)
    with pytest.raises(ValueError, match="head size of 64, 128 or 256, not 80"):
        run(backend, sample_batch(MIXED, **SHAPE | {"head_dim": 80}))


@pytest.mark.parametrize("backend", BACKENDS)
def test_other_8_bit_pools_are_refused(backend):
    reason = unsupported(backend, 2, 64, 128, jnp.bfloat16, kv_dtype=jnp.float8_e5m2)
    assert reason == "needs an 8-bit pool to be int8 or float8_e4m3fn, not float8_e5m2"
