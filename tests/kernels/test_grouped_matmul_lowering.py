"""The grouped matmul at real sizes, as far through each compiler as a machine with no accelerator can go."""

import math
import re
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.grouped_matmul import GroupedWeights, grouped_matmul
from pallas_kernels.matmul import STORED, Method
from tests.gpu import compile_without_spills, gpu_devices
from tests.marks import in_ci
from tests.tpu import TOPOLOGIES, abstract_mesh, tpu_devices

pytestmark = pytest.mark.slow

SCHEMES = ("none", *STORED, "fp8_blocks")
GROUPS = 24
SIZES = {  # the lines that a group usually has, the inputs, the outputs, and whether with SwiGLU
    "prompt_up": (128, 2048, 1536, True),
    "prompt_down": (512, 14336, 4096, False),
    "decode_up": (0, 2048, 384, True),
    "decode_down": (8, 192, 2048, False),
}


def lower(backend, mesh, scheme, sizes, dtype=jnp.bfloat16, invariant=False):
    """Under `shard_map`, as a model calls it."""
    usual, inputs, outputs, swiglu = SIZES[sizes]

    def array(*shape, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P()))

    scheme, _, in_blocks = scheme.partition("_")
    blocks = [inputs // math.gcd(inputs, 128)] if in_blocks else []
    method = Method(False, invariant, scheme, bool(blocks))
    scales = array(GROUPS, *blocks, outputs, dtype=jnp.float32) if scheme in STORED else None
    matrices = GroupedWeights(array(GROUPS, outputs, inputs, dtype=STORED.get(scheme, dtype)), scales)
    arguments = array(max(usual * GROUPS, 8), inputs, dtype=dtype), matrices, array(GROUPS + 1, dtype=jnp.int32)
    op = partial(grouped_matmul, method=method, usual=usual, swiglu=swiglu, backend=backend)
    step = jax.jit(jax.shard_map(op, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return step.trace(*arguments).lower(lowering_platforms=("tpu" if backend == "tpu" else "cuda",))


@pytest.mark.parametrize(("scheme", "sizes"), in_ci(list(product(SCHEMES, SIZES)), 4, 9, 16))
def test_real_gpu_compiler_takes_the_kernel_and_spills_nothing(scheme, sizes):
    compile_without_spills(lower("gpu", Mesh(gpu_devices(), ("device",)), scheme, sizes))


@pytest.mark.thorough
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("sizes", "invariant"), [("prompt_up", False), ("decode_up", True)])
def test_real_gpu_compiler_takes_float16_and_invariant_tiles(scheme, sizes, invariant):
    compile_without_spills(lower("gpu", Mesh(gpu_devices(), ("device",)), scheme, sizes, jnp.float16, invariant))


@pytest.mark.parametrize(("scheme", "sizes"), in_ci(list(product(SCHEMES, SIZES)), 0, 7, 13, 18))
def test_tpu_kernels_lower_and_read_the_weights_as_they_are_stored(scheme, sizes):
    text = lower("tpu", abstract_mesh(TOPOLOGIES[SCHEMES.index(scheme) % len(TOPOLOGIES)]), scheme, sizes).as_text()
    _, inputs, outputs, _ = SIZES[sizes]
    readers = re.findall(rf"= stablehlo\.(\w+).*[(, ]tensor<{GROUPS}x{outputs}x{inputs}x", text)
    assert text.count("@tpu_custom_call") == 1
    assert readers == ["transpose" if inputs % 128 else "custom_call"]


@pytest.mark.parametrize(("topology", "scheme", "sizes"), in_ci(list(product(TOPOLOGIES, SCHEMES, SIZES)), 3, 20))
def test_real_tpu_compiler_takes_the_kernels_and_copies_no_weights(topology, scheme, sizes):
    compiled = lower("tpu", Mesh(tpu_devices(topology)[:1], ("device",)), scheme, sizes).compile()
    assert not re.search(rf"= \w+\[{GROUPS},\d\d+,\d\d+\]\S* (copy|transpose|fusion)\(", compiled.as_text())
