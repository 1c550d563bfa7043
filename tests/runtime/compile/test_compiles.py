"""The whole step at Llama-3.1-8B's shape, through the real TPU compiler and the CUDA lowering. Nothing runs."""

import math
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from jaxserve.config.options import Options
from jaxserve.config.parallel import Split
from jaxserve.core.defaults import most_drafts, with_defaults
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.sharding import make_mesh
from jaxserve.runtime.compile.programs import SCORE_TILE, Programs
from jaxserve.runtime.startup.sizing import FreeMemory, bytes_per_device, choose_shapes
from jaxserve.runtime.step.samplers import ARGMAX, SAMPLE
from jaxserve.tools.sim.chips import CHIPS
from pallas_kernels.backends import Kernels
from pallas_kernels.matmul import STORED
from scripts.bench.configs import LLAMA_8B, PUBLISHED
from tests import tiny
from tests.marks import in_ci, in_turn
from tests.tpu import KINDS, TOPOLOGIES, tpu_devices

pytestmark = pytest.mark.slow

GIB_A_DEVICE = {name: chip.device_bytes / 2**30 for name, chip in CHIPS.items()} | {"h100": 75, "cpu": 64}


def programs_for(devices, platform, chip, split=None, config=LLAMA_8B, **options):
    """With the default options, as `serve` would make them."""
    spec, size = tiny.spec_of(config), int(GIB_A_DEVICE[chip] * 2**30)
    options = with_defaults(Options(**options), platform)
    attention = "xla" if platform == "cpu" else platform
    split = Split(split or (1 if devices[0].platform == "cpu" else len(devices)), options.context_parallel_size or 1)
    kernels = Kernels(devices[0].platform, attention=attention, gated_delta=attention, grouped_matmul=attention)
    if spec.latent and platform == "tpu":  # whose pools pad the rope key, even where CPUs stand in for it
        kernels = replace(kernels, platform="tpu")
    model_context = ModelContext(
        spec, make_mesh(devices, split), jnp.dtype(options.dtype), kernels, max_replicated_tokens=256
    )
    model_context = replace(model_context, expert_parallel=bool(options.expert_parallel), drafts=most_drafts(options))
    scheme = "none" if options.quantization == "auto" else options.quantization
    model_context = replace(model_context, quantization=scheme, kv_dtype=STORED.get(options.kv_cache_dtype))
    weights = bytes_per_device(Decoder(model_context))
    shapes = choose_shapes(options, [model_context], [weights], FreeMemory(size, size))
    return Programs(model_context, shapes, spec.vocab_size, processed_logprobs=False), size - weights


def assert_pool_stays_in_place(programs, compiled):
    memory, pool = compiled.memory_analysis(), programs.caches[0]
    assert memory.alias_size_in_bytes >= len(programs.blocks[0].layers) * bytes_per_device(pool)
    assert memory.temp_size_in_bytes < bytes_per_device(pool)
    size = math.prod(pool.sharding.shard_shape(pool.shape))
    assert size not in map(math.prod, results_of("copy|copy-start|transpose", compiled))


def assert_weights_stay_in_place_and_a_layer_reduces_twice(programs, compiled):
    """The step's tokens must be no axis of a weight. A TPU's `copy-start` of a weight is a prefetch, and is welcome."""
    weights = jax.tree.leaves(Decoder(programs.model_context).layers[0])
    matrices = [sorted(weight.sharding.shard_shape(weight.shape)) for weight in weights if weight.ndim == 2]
    assert len(matrices) == 4
    assert not [shape for shape in results_of("copy|transpose", compiled) if sorted(shape) in matrices]
    split = programs.model_context.mesh.size > 1
    assert len(results_of("all-reduce|all-reduce-start", compiled)) == 2 * len(programs.blocks[0].layers) * split
    assert not re.search(r" (all-gather|all-to-all|reduce-scatter|collective-permute)[-\w]*\(", compiled.as_text())


def results_of(operations, compiled):
    shapes = re.findall(rf"= \(?\w+\[([\d,]+)\][^=\n]* (?:{operations})\(", compiled.as_text())
    return [tuple(map(int, shape.split(","))) for shape in shapes]


@pytest.mark.parametrize(("topology", "split"), list(zip(TOPOLOGIES, (None, None, 1, 2), strict=True)))
def test_whole_step_compiles_for_tpu_with_the_pool_aliased(topology, split):
    devices = tpu_devices(topology)
    programs, spare = programs_for(devices, "tpu", topology.partition(":")[0], split)
    assert (len(programs.blocks[0].layers), programs.model_context.mesh.size) == (32, split or len(devices))
    rows = 256 if topology.startswith("v5e") else 1  # many rows compile slowly, and matter where memory is tightest
    buckets = {programs.bind: programs.bind.buckets[0], programs.begin: 2048, programs.layers[0]: 2048}
    buckets |= {programs.samplers[SAMPLE]: rows, programs.samplers[ARGMAX]: rows, programs.score: SCORE_TILE}
    compiled = {program: programs.lower(program, bucket).compile() for program, bucket in buckets.items()}
    layers = compiled[programs.layers[0]]

    assert_pool_stays_in_place(programs, layers)
    assert len(results_of("all-reduce|all-reduce-start", layers)) == (0 if split == 1 else 2 * 32)
    assert layers.as_text().count('custom_call_target="tpu_custom_call"') == 32
    head = programs.model_context.spec.vocab_size * programs.model_context.spec.hidden_size * 2
    assert compiled[programs.score].memory_analysis().temp_size_in_bytes < head / 4  # logits are gathered, not weights
    for program in programs.bind, programs.begin, programs.samplers[SAMPLE]:
        assert compiled[program].memory_analysis().alias_size_in_bytes >= bytes_per_device(programs.slots)
    temporary = max(program.memory_analysis().temp_size_in_bytes for program in compiled.values())
    assert bytes_per_device([programs.slots, programs.caches]) + temporary < spare


@pytest.mark.parametrize(("topology", "tokens"), list(zip(TOPOLOGIES, (1, 8, 37, 384), strict=True)))
def test_a_layer_compiles_for_tpu_in_small_and_odd_buckets(topology, tokens):
    programs, _ = programs_for(tpu_devices(topology), "tpu", topology.partition(":")[0])
    programs = programs.layer_by_layer()
    compiled = programs.lower(programs.layers[0], tokens).compile()
    assert_pool_stays_in_place(programs, compiled)
    assert_weights_stay_in_place_and_a_layer_reduces_twice(programs, compiled)


@pytest.mark.parametrize("split", [1, 4])
def test_a_cpu_step_moves_no_weight_and_reduces_twice_a_layer(split):
    programs, _ = programs_for(jax.devices(), "cpu", "cpu", split, max_model_len=1024, num_pages=8192)
    assert_weights_stay_in_place_and_a_layer_reduces_twice(programs, programs.lower(programs.layers[0], 64).compile())


@pytest.mark.parametrize("topology", [TOPOLOGIES[0], TOPOLOGIES[-1]])
def test_page_copies_compile_for_tpu_and_leave_the_pool_in_place(topology):
    programs, _ = programs_for(
        tpu_devices(topology), "tpu", topology.partition(":")[0], preemption="swap", swap_space=1
    )
    assert_pool_stays_in_place(programs, programs.lower(programs.imports[0], 8).compile())
    export = programs.lower(programs.exports[0], 8).compile()
    assert export.memory_analysis().temp_size_in_bytes <= 8 * bytes_per_device(programs.kinds.pages.item)
    assert not re.search("all-(gather|reduce)", export.as_text())


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_published_size_of_each_family_compiles_for_a_tpu_slice(family):
    programs, spare = programs_for(tpu_devices("v5p:2x2x1"), "tpu", "v5p", config=PUBLISHED[family])
    memory = programs.lower(programs.layers[0], 256).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= bytes_per_device(programs.caches)
    assert bytes_per_device([programs.slots, programs.caches]) + memory.temp_size_in_bytes < spare


@pytest.mark.parametrize("family", in_turn(PUBLISHED, list(PUBLISHED).index("qwen3_5_moe")))
def test_a_published_size_of_each_family_fits_a_tpu_slice_and_its_layers_lower_for_it(family, monkeypatch):
    """This needs no TPU compiler, and proves less."""
    devices = jax.devices()[::-1]  # a mesh that no other test has, since JAX remembers what kind of device one has
    programs, spare = programs_for(devices, "tpu", "v5p", 4, config=PUBLISHED[family])
    assert programs.shapes.context == 32768 and bytes_per_device(programs.caches) < spare
    described = AbstractMesh(
        (1, 4), ("context", "tensor"), (AxisType.Auto,) * 2, abstract_device=AbstractDevice(*KINDS["v5p:2x2x1"], "tpu")
    )
    monkeypatch.setattr(Mesh, "abstract_mesh", property(lambda _: described))
    texts = [programs.lower(program, 256, "tpu").as_text() for program in programs.layers]
    assert all("tpu_custom_call" in text for text in texts)
    assert any("@gmm" in text for text in texts) == bool(programs.model_context.spec.experts)


SCALED = {"context_parallel_size": 2, "expert_parallel": True, "speculative": "ngram", "kv_cache_dtype": "int8"}


@pytest.mark.parametrize("platform", in_turn(["tpu", "cuda"], 0))
def test_context_parallelism_whole_experts_and_drafts_lower_for_an_accelerator(platform, monkeypatch):
    devices, chip = jax.devices()[1:] + jax.devices()[:1], {"tpu": ("tpu", "v5p"), "cuda": ("gpu", "h100")}[platform]
    programs, _ = programs_for(devices, *chip, 2, PUBLISHED["qwen3_5_moe"], **SCALED)
    if platform == "tpu":
        kind = AbstractDevice(*KINDS["v5p:2x2x1"], "tpu")
        described = AbstractMesh((2, 2), ("context", "tensor"), (AxisType.Auto,) * 2, abstract_device=kind)
        monkeypatch.setattr(Mesh, "abstract_mesh", property(lambda _: described))
    text = programs.lower(programs.layers[programs.blocks[3].variant], 512, platform).as_text()
    assert ("tpu_custom_call" if platform == "tpu" else "mosaic_gpu") in text and "reduce_scatter" in text
    for program in programs.samplers[ARGMAX], programs.propose_ngrams, programs.commit_states:
        assert "@main" in programs.lower(program, 8, platform).as_text()


def test_context_parallelism_and_whole_experts_compile_for_a_slice_of_four_hosts():
    programs, _ = programs_for(tpu_devices("v6e:4x4"), "tpu", "v6e", 8, PUBLISHED["qwen3_moe"], **SCALED)
    programs = programs.layer_by_layer()
    for tokens in 8, 512:
        memory = programs.lower(programs.layers[0], tokens).compile().memory_analysis()
        assert memory.alias_size_in_bytes >= bytes_per_device(programs.caches[0])


def test_quantized_step_lowers_for_cuda_with_8_bit_matmuls(monkeypatch):
    for scheme, operand in ("w8a8", "i8"), ("fp8", "f8E4M3FN"):
        programs, _ = programs_for(jax.devices(), "gpu", "h100", quantization=scheme)
        monkeypatch.setattr(Kernels, "on_cpu", False)
        text = programs.lower(programs.layers[0], 8, "cuda").as_text()
        assert len(re.findall(rf"dot_general.*\(tensor<\S+x{operand}>, tensor<\S+x{operand}>\)", text)) == 4


@pytest.mark.parametrize("split", in_ci([1, 2], rotating=[1]))
def test_whole_step_lowers_for_cuda(split):
    programs, _ = programs_for(jax.devices(), "gpu", "h100", split)
    programs = programs.with_blocks([tuple(range(32))])  # as on a GPU
    for program in programs.bind, programs.begin, programs.samplers[SAMPLE], programs.score:
        assert "@main" in programs.lower(program, program.buckets[-1], "cuda").as_text()
    argmax = programs.lower(programs.samplers[ARGMAX], 128, "cuda")
    assert not re.search("stablehlo.(case|if|while)", argmax.as_text())
    for tokens in 1, 128, 2048:
        text = programs.lower(programs.layers[0], tokens, "cuda").as_text()
        assert "mosaic_gpu" in text
        assert len(re.findall("tf.aliasing_output|jax.buffer_donor", text)) == 32 + 1  # the pools, and the hidden state


def test_cpu_step_copies_nothing_large_and_its_work_does_not_grow_with_the_longest_context():
    costs = []
    for context in 1024, 131072:
        programs, _ = programs_for(jax.devices(), "cpu", "cpu", max_model_len=context, num_pages=8192)
        compiled = programs.lower(programs.layers[0], 16).compile()
        assert_pool_stays_in_place(programs, compiled)
        weights = bytes_per_device(Decoder(programs.model_context).layers[0].attention.qkv)
        assert compiled.memory_analysis().temp_size_in_bytes < weights  # nor a weight
        costs.append((compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes))
    assert costs[1] == pytest.approx(costs[0], rel=0.001)
