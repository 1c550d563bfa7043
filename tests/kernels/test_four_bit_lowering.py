"""The 4-bit matmuls at real sizes, as far through each compiler as a machine with no accelerator can go."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.four_bit import Packed, four_bit_matmul
from pallas_kernels.grouped_matmul import GroupedWeights, grouped_matmul
from pallas_kernels.matmul import Method
from tests.gpu import compile_without_spills, count_loops, gpu_devices
from tests.kernels.four_bit import layout_of
from tests.marks import in_ci
from tests.tpu import TOPOLOGIES, abstract_mesh, tpu_devices

pytestmark = pytest.mark.slow

CASES = {  # the kind, the experts, the tokens of each, the outputs, the inputs, and how many devices share those
    "llama_decode": ("symmetric", 0, 1, 4096, 14336, 1),
    "llama_batch": ("zero_points", 0, 128, 6144, 4096, 1),
    "llama_prompt": ("nvfp4", 0, 2048, 28672, 4096, 1),
    "llama_drafts": ("whole_rows", 0, 24, 4096, 4096, 1),
    "gpt_oss_up": ("mxfp4", 32, 128, 5760, 2880, 1),
    "gpt_oss_down": ("mxfp4", 32, 1, 2880, 2880, 1),
    "gpt_oss_up_of_four": ("mxfp4", 32, 32, 1440, 2880, 1),
    "gpt_oss_down_of_eight": ("mxfp4", 32, 128, 2880, 2880, 8),
    "gemma_up": ("zero_points", 128, 64, 1408, 2816, 1),
    "gemma_down": ("nvfp4", 128, 4, 2816, 704, 1),
}


def lower(backend, mesh, case, dtype=jnp.bfloat16, invariant=False):
    """Under `shard_map`, as a model calls it."""
    kind, experts, tokens, outputs, inputs, shards = CASES[case]
    layout = layout_of(kind, outputs, inputs, tiled=backend == "gpu", input_shards=shards)

    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P()))

    def share(dtype, axes):
        sizes = [size // shards if axis == "inputs" else size for axis, size in axes.items()]
        return array(dtype, *[experts][:experts], *sizes)

    matrix = Packed(layout, *(shape and share(*shape) for shape in layout.shapes()))
    settings = {"method": Method(False, invariant), "backend": backend}
    x = array(dtype, tokens * max(experts, 1), layout.inputs)
    if experts:
        arguments = x, GroupedWeights(matrix), array(jnp.int32, experts + 1), array(jnp.float32, experts, outputs)

        def op(x, matrices, offsets, bias):
            return grouped_matmul(x, matrices, offsets, usual=tokens, bias=bias, swiglu="_up" in case, **settings)
    else:
        arguments = x, matrix
        op = partial(four_bit_matmul, dtype=dtype, **settings)
    step = jax.jit(jax.shard_map(op, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return step.trace(*arguments).lower(lowering_platforms=("tpu" if backend == "tpu" else "cuda",))


def assert_no_copy_of_the_weights(compiled, case):
    _, experts, _, outputs, inputs, shards = CASES[case]
    assert compiled.memory_analysis().temp_size_in_bytes < max(experts, 1) * outputs * inputs // shards // 4


@pytest.mark.parametrize("case", in_ci(list(CASES), 0, 4))
def test_real_gpu_compiler_takes_the_kernels_with_no_spill_loop_or_copy(case):
    compiled = compile_without_spills(lower("gpu", Mesh(gpu_devices(), ("device",)), case))
    assert not count_loops(compiled)
    assert_no_copy_of_the_weights(compiled, case)


@pytest.mark.thorough
@pytest.mark.parametrize(("case", "invariant"), [("llama_decode", True), ("llama_batch", False), ("gpt_oss_up", True)])
def test_real_gpu_compiler_takes_float16_and_invariant_tiles(case, invariant):
    compile_without_spills(lower("gpu", Mesh(gpu_devices(), ("device",)), case, jnp.float16, invariant))


@pytest.mark.parametrize("case", in_ci(list(CASES), 1, 5))
def test_tpu_kernels_lower_and_alone_read_the_codes(case):
    text = lower("tpu", abstract_mesh(TOPOLOGIES[list(CASES).index(case) % len(TOPOLOGIES)]), case).as_text()
    *_, outputs, inputs, shards = CASES[case]
    codes = f"{inputs // shards // 8}x{outputs}xui32>"
    readers = [line for line in text.splitlines() if "= stablehlo." in line and codes in line]
    assert len(readers) == 1
    assert "@tpu_custom_call" in readers[0]


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES)
def test_real_tpu_compiler_takes_the_kernels_and_copies_no_weights(case):
    mesh = Mesh(tpu_devices(TOPOLOGIES[0])[:1], ("device",))
    assert_no_copy_of_the_weights(lower("tpu", mesh, case).compile(), case)
