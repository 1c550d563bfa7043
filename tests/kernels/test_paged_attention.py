"""One suite for every backend. The XLA version answers to dense NumPy attention, and the kernels to the XLA version.

On a CPU the kernels run in their interpreters with race detection on. On an accelerator the real kernel runs.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.paged_attention import MASKED, View, paged_attention, unsupported
from pallas_kernels.paged_attention.samples import sample_batch

PLATFORM = jax.default_backend()
KERNELS = ["tpu-interpret", "gpu-interpret"] if PLATFORM == "cpu" else [PLATFORM]
MIXED = [(149, 1), (40, 30), (0, 0), (2, 1), (0, 5)]  # (position, count) a row
SHAPE = {"heads": 4, "kv_heads": 2, "head_dim": 64, "page_size": 16, "dtype": jnp.bfloat16}
CASES = {
    "mixed": (MIXED, {}),
    "heads_of_128": (MIXED, {"heads": 4, "kv_heads": 1, "head_dim": 128}),
    "heads_of_256": (MIXED, {"heads": 2, "kv_heads": 1, "head_dim": 256}),
    "groups_of_3": (MIXED, {"heads": 9, "kv_heads": 3}),
    "no_grouping": (MIXED, {"heads": 2, "kv_heads": 2}),
    "float32": (MIXED, {"dtype": jnp.float32}),
    "pages_of_32": (MIXED, {"page_size": 32}),
    "pages_of_256": ([(300, 1), (250, 12)], {"page_size": 256}),
    "one_token": ([(0, 1)], {"padding": 0}),
    "page_edges": ([(15, 1), (16, 1), (63, 2), (127, 1), (128, 1)], {"padding": 0}),
    "long_chunk": ([(500, 150)], {"heads": 2, "kv_heads": 1}),
    "long_decode": ([(2200, 1)], {"heads": 2, "kv_heads": 1}),
    "long_rows_among_short": ([(3, 20), (900, 3), (70, 1), (500, 1)], {"heads": 2, "kv_heads": 1, "page_size": 64}),
    "only_padding": ([(0, 0), (0, 0)], {}),
    "window": ([(600, 1), (130, 40), (0, 30)], {"view": View(window=20)}),
    "window_of_1": (MIXED, {"view": View(window=1)}),
    "stride": (MIXED, {"view": View(offset=3, stride=4)}),
    "stride_and_window": (MIXED, {"view": View(offset=1, stride=3, window=2)}),
}


@pytest.fixture(autouse=True)
def no_races(capfd):
    """The interpreters only print a race. Each kernel's own tests show that they do."""
    yield
    jax.effects_barrier()
    assert "RACE DETECTED" not in capfd.readouterr().out


@functools.cache
def make(case):
    spans, changes = CASES[case]
    return sample_batch(spans, **SHAPE | changes)


def run(backend, sample, **options):
    with jax.default_matmul_precision("highest" if sample.pool.dtype == jnp.float32 else "default"):
        results = jax.jit(functools.partial(paged_attention, backend=backend, **options))(*sample)
    return [np.asarray(result, np.float32) for result in results]


@functools.cache
def defined(case):
    return run("xla", make(case))


def dense(sample):
    """Attention a query at a time, from the definition."""
    queries, keys, values, pool = (np.array(array, np.float32) for array in sample[:4])
    count, start, slots, table = map(np.asarray, sample.rows)
    view, page_size, head_dim = sample.view, pool.shape[2], queries.shape[2]
    output, log_sum_exp = np.zeros_like(queries), np.full(queries.shape[:2], MASKED, np.float32)
    tokens = [(slot, first + i) for slot, first, n in zip(slots, start, count, strict=True) for i in range(n)]
    for token, (slot, position) in enumerate(tokens):
        held = np.arange(view.offset, position + 1, view.stride)
        cells = np.flatnonzero(held > position - (view.window or position + 1))
        where = table[slot, cells // page_size], slice(None), cells % page_size
        if position in held:
            pool[where[0][-1], :, where[2][-1]] = np.concatenate([keys[token], values[token]], axis=-1)
        if len(cells):
            kv = np.repeat(pool[where], queries.shape[1] // keys.shape[1], axis=1)
            scores = np.einsum("hd,chd->hc", queries[token], kv[..., :head_dim]) / head_dim**0.5
            log_sum_exp[token] = np.logaddexp.reduce(scores, axis=1)
            output[token] = np.einsum("hc,chd->hd", np.exp(scores - log_sum_exp[token, :, None]), kv[..., head_dim:])
    return output, log_sum_exp, pool


def assert_same(actual, expected, dtype):
    tolerance = 2e-5 if dtype == jnp.float32 else 2e-2
    np.testing.assert_allclose(actual[0], expected[0], atol=tolerance, rtol=tolerance, equal_nan=False)
    np.testing.assert_allclose(actual[1], expected[1], atol=tolerance, rtol=1e-6, equal_nan=False)
    np.testing.assert_array_equal(actual[2], expected[2])


def quick_first(cases):
    return [pytest.param(case, marks=pytest.mark.slow) if number else case for number, case in enumerate(cases)]


@pytest.mark.parametrize("case", quick_first(CASES))
def test_xla_version_is_dense_attention(case):
    sample = make(case)
    assert_same(defined(case), dense(sample), sample.pool.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mixed", "long_chunk", "window"])
def test_xla_version_is_right_with_an_accelerator_s_sizes_too(case, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    sample = make(case)
    assert_same(run("xla", sample), dense(sample), sample.pool.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["long_rows_among_short", "window", "only_padding"])
def test_invariant_xla_version_is_dense_attention(case):
    sample = make(case)
    assert_same(run("xla", sample, invariant=True), dense(sample), sample.pool.dtype)


@pytest.mark.parametrize("page_size", [1, 5, 100])
def test_xla_version_takes_any_page_and_head_size(page_size):
    sample = sample_batch(MIXED, **SHAPE | {"page_size": page_size, "head_dim": 24, "dtype": jnp.float32})
    assert_same(run("xla", sample), dense(sample), jnp.float32)


@pytest.mark.parametrize("case", quick_first(CASES))
@pytest.mark.parametrize("backend", KERNELS)
def test_kernel_matches_the_xla_version(backend, case):
    sample = make(case)
    if backend == "gpu" and sample.pool.dtype == jnp.float32:
        pytest.skip("the GPU kernel takes 16-bit inputs")
    assert_same(run(backend, sample), defined(case), sample.pool.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", *KERNELS])
def test_a_row_of_nan_leaves_its_neighbours_alone(backend):
    clean = make("mixed")
    row = slice(1, 31)
    broken = clean._replace(**{name: getattr(clean, name).at[row].set(jnp.nan) for name in clean._fields[:3]})
    actual, expected = run(backend, broken)[0], run(backend, clean)[0]
    assert np.isnan(actual[row]).all()
    np.testing.assert_array_equal(np.delete(actual, row, axis=0), np.delete(expected, row, axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", *KERNELS])
def test_scale_multiplies_the_scores(backend):
    sample = make("mixed")
    expected = run("xla", sample._replace(queries=sample.queries / 2))
    assert_same(run(backend, sample, scale=1 / 16), expected, jnp.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", *KERNELS])
def test_strided_parts_merge_into_the_whole_by_log_sum_exp(backend):
    whole = sample_batch([(0, 40), (0, 1)], **SHAPE)
    parts = [run(backend, whole._replace(view=View(offset=offset, stride=2))) for offset in range(2)]
    log_sum_exp = np.logaddexp(parts[0][1], parts[1][1])
    merged = sum(output * np.exp(part - log_sum_exp)[..., None] for output, part, _ in parts)
    np.testing.assert_allclose(merged, run("xla", whole)[0], atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("backend", KERNELS)
def test_unsupported_shape_is_refused_by_name(backend):
    assert "page size" in unsupported(backend, 2, 64, 5, jnp.bfloat16)
    with pytest.raises(ValueError, match="head size of 64, 128 or 256, not 80"):
        run(backend, sample_batch(MIXED, **SHAPE | {"head_dim": 80}))
