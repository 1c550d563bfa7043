"""On a CPU no program copies a pool, or keeps attention on one core. They are compiled as for users, and not run."""

from dataclasses import replace
from itertools import product

import jax
import jax.numpy as jnp
import pytest

from jaxserve.config.parallel import Split
from jaxserve.core.shapes import Shapes
from jaxserve.models.context import ModelContext
from jaxserve.models.sharding import make_mesh
from jaxserve.runtime.compile.programs import Programs
from jaxserve.runtime.startup.sizing import bytes_per_device
from pallas_kernels.backends import Kernels
from pallas_kernels.matmul import STORED
from tests import tiny
from tests.marks import AS_FOR_USERS, in_ci

pytestmark = pytest.mark.slow

POOLS = ["float32", "bfloat16", "int8", "fp8"]
# name: (KV heads, queries for each, head size, page size, devices)
HEADS = {
    "one KV head": (1, 4, 256, 16, Split()),
    "one head in all": (1, 1, 64, 16, Split()),
    "two KV heads": (2, 7, 128, 16, Split()),
    "three KV heads": (3, 3, 64, 16, Split()),
    "no groups": (5, 1, 80, 16, Split()),
    "a KV head on each device": (2, 2, 64, 16, Split(2)),
    "a KV head on two devices": (1, 2, 64, 16, Split(2)),
    "one KV head on two context-parallel ranks": (1, 2, 64, 32, Split(1, 2)),
    "pages of one token": (2, 2, 64, 1, Split()),
}


def programs_for(heads, pool, cells=2**24, **changes):
    kv_heads, group, head_dim, page_size, split = HEADS[heads]
    sizes = {"num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * group, "head_dim": head_dim}
    spec = tiny.spec_of(tiny.LLAMA | sizes | {"num_hidden_layers": 1, "hidden_size": 8 * kv_heads * group})
    dtype = jnp.dtype("bfloat16" if pool == "bfloat16" else "float32")
    model_context = ModelContext(
        spec, make_mesh(jax.devices(), split), dtype, Kernels(jax.default_backend()), kv_dtype=STORED.get(pool)
    )
    # By default, so many pages that a pool's smallest array, an int8 pool's scales, outweighs all that a step needs.
    shapes = Shapes(
        context=128, slots=8, max_num_batched_tokens=64, page_size=page_size, pages=cells // page_size, host_pages=8
    )
    return Programs(replace(model_context, **changes), shapes, spec.vocab_size, processed_logprobs=False)


def assert_copies_no_pool(programs, program, bucket):
    options = AS_FOR_USERS | programs.compiler_options(program, bucket)
    memory = programs.lower(program, bucket).compile(options).memory_analysis()
    smallest = min(map(bytes_per_device, jax.tree.leaves(programs.caches)))
    assert memory.temp_size_in_bytes < smallest / 2, (program.name, bucket)
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < smallest / 2, (program.name, bucket)


STEPS = list(product(HEADS, POOLS, [1, 8, 64]))
STEPS_IN_CI = [
    ("one KV head", "float32", 1),
    ("one KV head", "bfloat16", 8),
    ("a KV head on each device", "int8", 1),
    ("three KV heads", "fp8", 1),
]


@pytest.mark.parametrize(("heads", "pool", "tokens"), in_ci(STEPS, *map(STEPS.index, STEPS_IN_CI)))
def test_a_step_writes_its_pool_in_place(heads, pool, tokens):
    programs = programs_for(heads, pool)
    assert_copies_no_pool(programs, programs.layers[0], tokens)


@pytest.mark.parametrize(("pool", "tokens"), in_ci(list(product(POOLS, [1, 8]))))
def test_a_batch_invariant_step_writes_its_pool_in_place(pool, tokens):
    programs = programs_for("one KV head", pool, invariant=True)
    assert_copies_no_pool(programs, programs.layers[0], tokens)


def test_attention_is_not_compiled_into_a_kernel_for_one_core():
    programs = programs_for("three KV heads", "bfloat16", cells=1024)  # XLA leaves the loop over a huge pool alone
    options = AS_FOR_USERS | programs.compiler_options(programs.layers[0], 8)
    assert "xla_cpu_small_call" not in programs.lower(programs.layers[0], 8).compile(options).as_text()


@pytest.mark.parametrize(("heads", "pool"), in_ci(list(product(HEADS, POOLS)), 2))
def test_pages_are_exported_and_imported_in_place(heads, pool):
    programs = programs_for(heads, pool)
    for program, pages in product([programs.exports[0], programs.imports[0]], programs.kinds.pages.copy_sizes):
        assert_copies_no_pool(programs, program, pages)
