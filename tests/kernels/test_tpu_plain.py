"""The plain form of the TPU kernel stays what the real compiler accepted, and is right."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.paged_attention import View, paged_attention, size_choices, unsupported
from pallas_kernels.paged_attention.samples import sample_batch
from tests.kernels.dense import assert_same, dense
from tests.kernels.mosaic import ACCEPTED, RECORD, lower_for, read_kernel
from tests.marks import in_ci
from tests.tpu import abstract_mesh

# `mosaic.py` says how this is made from commit 3c69fb9. It must never be made from today's kernel.
RECORDED = json.loads(RECORD.read_text())


def lower_case(case, backend, **options):
    topology, shape = ACCEPTED[case]
    return lower_for(abstract_mesh(topology), backend, **shape, **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize("case", in_ci(ACCEPTED, 0, 2, 6, 7, 8))
def test_it_lowers_to_the_accepted_operations_and_types_whatever_the_tuned_form_is_asked(case):
    lowered = lower_case(case, "tpu-plain", drafts=3, check_bounds=False, sizes=(("prompt_cells", 256),))
    kernel, accepted = read_kernel(lowered), RECORDED[case]
    assert kernel["operations"] == accepted["operations"]
    assert (kernel["call"], kernel["parameters"]) == (accepted["call"], accepted["parameters"])
    assert "stablehlo.scatter" in lowered.as_text()  # XLA writes the pool


@pytest.mark.slow
def test_the_comparison_tells_the_tuned_form_from_the_accepted_one():
    tuned, accepted = read_kernel(lower_case("one_token", "tpu")), RECORDED["one_token"]
    assert tuned["operations"].keys() - accepted["operations"].keys()
    assert tuned["call"] != accepted["call"]
    assert tuned["parameters"] != accepted["parameters"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    in_ci(
        [
            {"heads": 6, "kv_heads": 2, "head_dim": 64, "dtype": jnp.bfloat16},
            {"heads": 2, "kv_heads": 1, "head_dim": 128, "dtype": jnp.float32, "view": View(1, stride=3, window=50)},
        ],
        0,
    ),
    ids=["groups_of_3", "stride_and_window"],
)
def test_it_is_dense_attention_and_stores_the_same_pool(changes, capfd):
    sample = sample_batch([(149, 1), (40, 30), (0, 0), (2, 1), (14, 4)], page_size=16, **changes)
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(functools.partial(paged_attention, backend="tpu-plain-interpret"))(*sample)
    assert_same(actual, dense(sample))
    jax.effects_barrier()
    assert "RACE DETECTED" not in capfd.readouterr().out


def test_what_the_compiler_has_not_seen_is_refused():
    refusal = functools.partial(unsupported, "tpu-plain", 4, 128, dtype=jnp.bfloat16)
    assert refusal(128) is None
    assert refusal(128, kv_dtype=jnp.int8) == "needs a pool of bfloat16 or float32, not int8"
    assert refusal(48) == "needs a page size that is a power of two, not 48"
    assert refusal(8) == "needs a page size that is a multiple of 16, not 8"
    assert size_choices("tpu-plain") == {}
