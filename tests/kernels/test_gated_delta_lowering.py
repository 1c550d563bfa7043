"""The gated delta kernels at real sizes, as far through each compiler as a machine with no accelerator can go."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.gated_delta import gated_delta
from pallas_kernels.ragged import Rows
from tests.tpu import TOPOLOGIES, abstract_mesh, tpu_devices

pytestmark = pytest.mark.slow

PLACES = 257
V5E, V5P, V6E, TPU7X = TOPOLOGIES
TPU_CASES = {
    V5E: {"heads": 48},
    V5P: {"key_heads": 1, "heads": 2, "tokens": 16, "dtype": jnp.float32},
    V6E: {"heads": 64},
    TPU7X: {"heads": 16, "tokens": 200, "by_channel": True},
}


def lower(backend, mesh, *, key_heads=16, heads, tokens=2048, dtype=jnp.bfloat16, by_channel=False):
    """For 256 rows and a donated state, under `shard_map` as a model calls it."""

    def array(*shape, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P()))

    vectors = [array(tokens, count, 128, dtype=dtype) for count in (key_heads, key_heads, heads)]
    gate, state = array(tokens, heads), array(PLACES, heads, 128, 128)
    rows = Rows(*[array(256, dtype=jnp.int32)] * 3, None)
    rule = functools.partial(gated_delta, backend=backend)
    step = jax.jit(jax.shard_map(rule, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False), donate_argnums=5)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = step.trace(*vectors, array(tokens, heads, 128) if by_channel else gate, gate, state, rows)
        return traced.lower(lowering_platforms=("tpu" if backend == "tpu" else "cuda",))


def assert_only_kernels_touch_the_state(text, launches):
    operations = re.findall(rf"^.*= (stablehlo\.\w+)(.*)<{PLACES}x\d+x128x128xf32>", text, re.MULTILINE)
    assert [name for name, _ in operations] == ["stablehlo.custom_call"] * launches
    assert all("output_operand_alias<output_tuple_indices = [1]" in details for _, details in operations)


@pytest.mark.parametrize("topology", TPU_CASES)
def test_tpu_kernels_lower_and_write_the_state_themselves(topology):
    assert_only_kernels_touch_the_state(lower("tpu", abstract_mesh(topology), **TPU_CASES[topology]).as_text(), 2)


@pytest.mark.parametrize(
    ("sizes", "launches"), [({"heads": 48}, 2), ({"key_heads": 1, "heads": 1, "tokens": 1}, 1)], ids=["most", "least"]
)
def test_gpu_kernels_lower_and_write_the_state_themselves(sizes, launches):
    mesh = jax.sharding.AbstractMesh((1,), ("device",))
    assert_only_kernels_touch_the_state(lower("gpu", mesh, **sizes).as_text(), launches)


@pytest.mark.parametrize("topology", TPU_CASES)
def test_real_tpu_compiler_takes_the_kernels_and_updates_the_state_in_place(topology):
    sizes = TPU_CASES[topology]
    memory = lower("tpu", Mesh(tpu_devices(topology)[:1], ("device",)), **sizes).compile().memory_analysis()
    assert memory.alias_size_in_bytes == PLACES * sizes["heads"] * 128 * 128 * 4
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 2
