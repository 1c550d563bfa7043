"""One suite for every backend. The XLA version answers to a token-by-token NumPy definition, and so do the kernels.

On a CPU the kernels run in their interpreters with race detection on. On an accelerator the real kernel runs.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gated_delta import fold_drafts, gated_delta, unsupported
from pallas_kernels.gated_delta.samples import sample_batch
from tests.kernels.races import no_races  # noqa: F401 - a fixture
from tests.marks import in_ci, in_turn

PLATFORM = jax.default_backend()
KERNELS = ["tpu-interpret", "gpu-interpret"] if PLATFORM == "cpu" else [PLATFORM]
BACKENDS = ["xla", *(pytest.param(kernel, marks=pytest.mark.slow) for kernel in KERNELS)]
INVARIANT_BACKENDS = ["xla", *(pytest.param(kernel, marks=pytest.mark.slow) for kernel in KERNELS if "gpu" in kernel)]
SHAPE = {"key_heads": 1, "heads": 2, "key_dim": 128, "value_dim": 128}
TOKENS, ROWS = 150, 6
MIXED = [(9, 1), (4, 3), (0, 0), (0, 135), (0, 1), (70, 5)]  # (position, count) a row
LONG = [(7, 140)]


def with_harsh_decays(sample):
    """Small decays after huge ones, where a difference of running sums is at its worst."""
    harsh = (np.arange(TOKENS) % 32 < 20)[:, None]
    return sample._replace(log_decay=np.where(harsh, np.float32(-100), sample.log_decay))


def with_one_key(sample):
    """The first head's beta is 1. Powers of such a chunk's overlaps reach 1e8 and more."""
    beta = np.where(np.arange(sample.beta.shape[1]) == 0, np.float32(1), sample.beta)
    keys = np.broadcast_to(sample.keys[:1], sample.keys.shape)
    return sample._replace(keys=keys, beta=beta, log_decay=np.zeros_like(beta))


CASES = {
    "mixed": (MIXED, None),
    "only_decodes": ([(0, 0), (3, 1), (0, 1)], None),
    "block_edges": ([(0, 64), (5, 63), (2, 2)], None),
    "only_padding": ([], None),
    "harsh_decays": (LONG, with_harsh_decays),
    "one_key": (LONG, with_one_key),
}


def make(backend, spans, dtype=None, **changes):
    """Batches have one size, so that cases share a program, and the finest dtype that the backend takes."""
    dtype = dtype or (jnp.bfloat16 if unsupported(backend, 128, 128, jnp.float32) else jnp.float32)
    padding = TOKENS - sum(count for _, count in spans)
    sample = sample_batch(spans + [(0, 0)] * (ROWS - len(spans)), **SHAPE | changes, dtype=dtype, padding=padding)
    sample = jax.tree.map(np.array, sample)
    spare = np.ones((ROWS - len(sample.state), *sample.state.shape[1:]), np.float32)
    rows = sample.rows._replace(slot=np.where(sample.rows.count > 0, sample.rows.slot, ROWS), page_table=None)
    return sample._replace(state=np.concatenate([sample.state, spare]), rows=rows)


@functools.cache
def program(backend, invariant):
    return jax.jit(functools.partial(gated_delta, backend=backend, invariant=invariant))


def run(backend, sample, invariant=False):
    output, state = program(backend, invariant)(*sample)
    assert output.dtype == sample.values.dtype
    return np.asarray(output, np.float32), np.asarray(state)


def defined(sample):
    queries, keys, values, log_decay, beta, places = (np.array(array, np.float64) for array in sample[:6])
    queries, keys = (array.repeat(values.shape[1] // array.shape[1], axis=1) for array in (queries, keys))
    output, rows = np.zeros_like(values), sample.rows
    certain = rows.count - (sample.drafts.count if sample.drafts else 0)
    for first, count, position, slot, kept in zip(np.asarray(rows.first), *rows[:3], certain, strict=True):
        state = places[slot] if count and position else np.zeros_like(places[0])
        for token in range(first, first + count):
            state = state * np.exp(log_decay[token].reshape(len(state), -1, 1))
            error = values[token] - np.einsum("hk,hkv->hv", keys[token], state)
            state = state + np.einsum("hk,h,hv->hkv", keys[token], beta[token], error)
            output[token] = np.einsum("hk,hkv->hv", queries[token], state)
            if token - first < kept:
                places[slot] = state
    return output, places


def assert_follows_the_definition(backend, sample, tolerance=1e-5, invariant=False):
    tolerance = tolerance if sample.values.dtype == jnp.float32 else 4e-2
    output, state = run(backend, sample, invariant)
    for actual, expected in zip((output, state), defined(sample), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=False)
    others = np.setdiff1d(np.arange(len(state)), sample.rows.slot)
    assert state[others].tobytes() == sample.state[others].tobytes()
    assert not output[sample.rows.count.sum() :].any()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_backend_follows_the_definition(backend, case):
    spans, change = CASES[case]
    sample = make(backend, spans)
    # The GPU kernels do subtract running sums. That costs far less than the rounding of the bfloat16 they serve.
    tolerance = 3e-4 if (backend, case) == ("gpu-interpret", "harsh_decays") else 1e-5
    assert_follows_the_definition(backend, change(sample) if change else sample, tolerance)


def with_harsh_channels(sample):
    """A third of the channels forget everything at most tokens. `exp(-running sum)` would overflow at the first."""
    harsh = (np.arange(TOKENS) % 32 < 20)[:, None, None] & (np.arange(128) % 3 == 0)
    return sample._replace(log_decay=np.where(harsh, np.float32(-100), sample.log_decay))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "dtype"),
    in_turn([(backend, dtype) for backend in ["xla", *KERNELS] for dtype in (None, jnp.bfloat16)], 0),
)
def test_a_decay_for_each_channel_follows_the_definition_however_strong_it_is(backend, dtype):
    """Decodes, chunks that share a block, drafts and padding of NaN are all in the batch."""
    sample = make(backend, MIXED, dtype, by_channel=True, drafts=2)
    assert_follows_the_definition(backend, with_harsh_channels(sample))


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize("backend", KERNELS)
def test_bfloat16_holds_up_with_one_key_when_each_step_takes_the_least_work(backend, monkeypatch):
    """A GPU's thread block then takes several runs in turn, and a TPU's steps share a key head."""
    for size in "gpu.THREAD_BLOCKS", "gpu.CHUNK_THREAD_BLOCKS", "tpu.DECODE_HEADS", "tpu.CHUNK_HEADS":
        monkeypatch.setattr(f"pallas_kernels.gated_delta.{size}", 1)
    sample = make(backend, [(9, 1), (0, 70), (0, 1), (4, 5)], jnp.bfloat16, key_heads=2, heads=4, drafts=2)
    assert_follows_the_definition(backend, with_one_key(sample))


@pytest.mark.slow
@pytest.mark.skipif(PLATFORM == "gpu", reason="a GPU's thread block has one head")
def test_one_tpu_step_takes_several_key_heads():
    assert_follows_the_definition(KERNELS[0], make(KERNELS[0], [(9, 1), (4, 20)], key_heads=2, heads=4))


@pytest.mark.slow
@pytest.mark.parametrize("spans", [[(5, 1)], [(0, 2), (0, 1), (3, 8)]], ids=["one_token", "less_than_a_chunk"])
def test_xla_version_takes_any_sizes(spans):
    sample = sample_batch(spans, key_heads=2, heads=6, key_dim=5, value_dim=12, dtype=jnp.bfloat16, padding=0)
    assert_follows_the_definition("xla", jax.tree.map(np.array, sample))


@pytest.mark.parametrize("backend", BACKENDS)
def test_rows_of_nan_leave_their_neighbours_alone(backend):
    sample = make(backend, [(9, 1), (4, 3), (2, 6), (5, 1), (3, 4)])
    expected = defined(sample)
    tokens, places = np.r_[0, 4:10], sample.rows.slot[[0, 2]]
    for array, broken in zip((*sample[:6], *expected), [tokens] * 5 + [places, tokens, places], strict=True):
        array[broken] = np.nan
    for actual, wanted in zip(run(backend, sample), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=4e-2, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_tokens_with_no_beta_and_no_decay_leave_the_state_as_it_is(backend):
    sample = make(backend, [(9, 1), (4, 20)])
    idle = sample._replace(beta=np.zeros_like(sample.beta), log_decay=np.zeros_like(sample.beta))
    np.testing.assert_array_equal(run(backend, idle)[1], sample.state)


@pytest.mark.slow
@pytest.mark.skipif(PLATFORM != "cpu", reason="only a CPU's programs are the same everywhere")
def test_xla_version_updates_a_donated_state_with_no_copy_of_it():
    state = jax.ShapeDtypeStruct((256, 2, 128, 128), jnp.float32)
    step = jax.jit(functools.partial(gated_delta, backend="xla"), donate_argnums=5)
    memory = step.lower(*make("xla", MIXED)._replace(state=state)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == state.size * 4
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 8


@pytest.mark.parametrize("backend", BACKENDS)
def test_drafts_read_on_from_the_state_and_leave_no_mark_on_it(backend):
    """They follow a decode, a first token and a prompt's chunk, and one row has none."""
    assert_follows_the_definition(backend, make(backend, [(9, 4), (0, 0), (0, 2), (5, 1), (3, 9)], drafts=3))


def fold(backend, sample, accepted, invariant=False):
    """The state after each row's first token and `accepted` of its three drafts, by way of `fold_drafts`."""
    rows, state = sample.rows, run(backend, sample, invariant)[1]
    tokens = np.zeros((len(state) + 1, 3), int)
    tokens[rows.slot] = np.asarray(rows.first)[:, None] + np.arange(1, 4)
    aside = [array[tokens[:-1]] for array in sample[1:5]]
    accepted = np.array(accepted + [0] * (ROWS - len(accepted)), np.int32)
    return np.asarray(fold_drafts(*aside, state, rows.slot, accepted, backend=backend, invariant=invariant))


def cut_short(sample, counts):
    """The same rows with only their first tokens, and no drafts."""
    counts = np.array(counts + [0] * (ROWS - len(counts)), np.int32)
    taken = np.concatenate([first + np.arange(count) for first, count in zip(sample.rows.first, counts, strict=True)])
    tokens = [array[np.resize(taken, TOKENS)] for array in sample[:5]]
    return type(sample)(*tokens, sample.state, sample.rows._replace(count=counts), None)


@pytest.mark.parametrize("by_channel", in_ci([False, True], 0))
@pytest.mark.parametrize("backend", BACKENDS)
def test_folding_takes_the_state_through_the_accepted_drafts_alone(backend, by_channel):
    sample = make(backend, [(9, 4), (2, 4), (5, 3)], drafts=3, by_channel=by_channel)
    expected = defined(cut_short(sample, [4, 1, 2]))[1]
    np.testing.assert_allclose(fold(backend, sample, [3, 0, 1]), expected, atol=1e-5, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize("by_channel", in_ci([False, True], 0))
@pytest.mark.parametrize("backend", INVARIANT_BACKENDS)
def test_invariant_token_gets_the_same_bits_in_a_chunk_as_a_draft_and_as_a_decode(backend, by_channel):
    drafted = make(backend, [(9, 4), (0, 4)], drafts=3, by_channel=by_channel)
    whole = drafted._replace(drafts=None)
    assert_follows_the_definition(backend, whole, invariant=True)
    output, state = run(backend, whole, invariant=True)
    assert run(backend, drafted, invariant=True)[0].tobytes() == output.tobytes()
    assert fold(backend, drafted, [3, 3], invariant=True).tobytes() == state.tobytes()

    before = run(backend, cut_short(whole, [3, 3]), invariant=True)[1]
    rows = whole.rows._replace(count=np.minimum(whole.rows.count, 1), position=whole.rows.position + 3)
    last = type(whole)(*(array[np.resize([3, 7], TOKENS)] for array in whole[:5]), before, rows, None)
    decoded, after = run(backend, last, invariant=True)
    assert (decoded[:2].tobytes(), after.tobytes()) == (output[[3, 7]].tobytes(), state.tobytes())


@pytest.mark.slow
def test_unsupported_shape_or_dtype_is_refused_by_name():
    assert unsupported("tpu", 128, 256, jnp.bfloat16) == "needs heads of 128, not 256"
    assert unsupported("tpu", 128, 128, jnp.float16) == "needs bfloat16 or float32, not float16"
    assert unsupported("gpu", 128, 128, jnp.float32) == "needs bfloat16, not float32"
    assert unsupported("tpu", 128, 128, jnp.bfloat16, invariant=True) == "is not batch-invariant"
    with pytest.raises(ValueError, match="gpu gated delta rule needs heads of 128, not 16"):
        run("gpu", make("gpu", MIXED, key_dim=16))
