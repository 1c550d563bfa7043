"""A CPU's weights lie in memory that asks for huge pages, and that goes back to the system with them."""

import gc
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.config.parallel import Split
from jaxserve.models.sharding import make_mesh, placement
from pallas_kernels.huge_pages import LEAST_BYTES, REGION_BYTES, put
from tests.marks import in_turn

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs a CPU, and Linux with transparent huge pages",
)


def asks_for_huge_pages(address):
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return any(int(start, 16) <= address < int(end, 16) and "hg" in flags.split() for start, end, flags in mappings)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", in_turn([jnp.float32, jnp.bfloat16, jnp.int8], 1))
@pytest.mark.parametrize("devices", [1, 2])
def test_weights_that_share_a_region_keep_their_values_and_are_not_copied_out_of_it(dtype, devices):
    sharding = placement(make_mesh(jax.devices(), Split(devices)), "mlp", "hidden")
    random = np.random.default_rng(0)
    weights = [random.integers(-99, 99, (LEAST_BYTES // 3 + 2, 6)).astype(dtype).T for _ in range(3)]
    for placed, weight in zip([put(weight, sharding) for weight in weights], weights, strict=True):
        np.testing.assert_array_equal(np.float32(placed), np.float32(weight))
        assert all(asks_for_huge_pages(shard.data.unsafe_buffer_pointer()) for shard in placed.addressable_shards)


@pytest.mark.slow
def test_a_region_is_unmapped_with_its_last_weight():
    sharding = placement(make_mesh(jax.devices(), Split()))
    weights = [put(np.ones(REGION_BYTES // 4, np.int8), sharding).block_until_ready() for _ in range(9)]
    address = weights[4].unsafe_buffer_pointer()
    assert asks_for_huge_pages(address)
    del weights
    gc.collect()
    assert not asks_for_huge_pages(address)
