"""The layers of every kind of model, at a published size, through XLA's GPU compiler, Mosaic and ptxas. None runs."""

import math
import re
from itertools import product

import jax
import pytest
from transformers import AutoConfig

from jaxserve.config.options import Options
from jaxserve.families.heads import describe_eagle3, describe_mtp
from jaxserve.models.decoder import Decoder
from jaxserve.runtime.startup.ops import kernels_of
from jaxserve.runtime.startup.sizing import bytes_per_device
from jaxserve.tools.plan import compiler, hlo
from jaxserve.tools.plan.fit import fit
from jaxserve.tools.plan.slices import find_gpus
from scripts.bench.configs import EAGLE3_8B, LLAMA_8B, MXFP4, PUBLISHED
from tests import tiny
from tests.gpu import as_for_users, compile_without_spills, count_loops, gpu_devices
from tests.marks import in_ci

pytestmark = pytest.mark.slow

MODELS = PUBLISHED | {"llama": LLAMA_8B, "gpt2": {"model_type": "gpt2"}}
for large in "mixtral", "qwen3_5_moe", "glm4_moe", "kimi_linear", "glm4_moe_lite":
    MODELS[large] = MODELS[large] | {"num_hidden_layers": 12}  # so that it fits one GPU
SCHEMES = {  # each with a pool that suits it, so that every kind of pool is compiled too
    "none": {},
    "int8": {"quantization": "int8"},
    "w8a8": {"quantization": "w8a8", "kv_cache_dtype": "int8"},
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "int4": {"quantization": "int4"},
}
STORED_SCALES = {"blocks": {"weight_block_size": [128, 128]}, "static": {"activation_scheme": "static"}}
DECODES, PROMPT = 8, 512
# CI has every family, at least in turn, and on one GPU and on four it has every kind of layer and every scheme.
IN_CI = [
    ("gpt2", "none", 1, DECODES),
    ("qwen2", "int8", 1, DECODES),
    ("gemma3", "w8a8", 1, DECODES),
    ("qwen3_moe", "fp8", 1, DECODES),
    ("qwen3_5", "none", 1, DECODES),
    ("llama", "fp8", 4, PROMPT),
    ("mistral", "int4", 4, DECODES),
    ("qwen3", "none", 4, DECODES),
    ("mistral", "w8a8", 4, DECODES),
    ("mixtral", "int8", 4, DECODES),
    ("qwen3_5_moe", "none", 4, DECODES),
]
ROTATING = [("glm4_moe", "none", 4, DECODES), ("gpt_oss", "none", 4, PROMPT), ("kimi_linear", "none", 1, PROMPT)]
CASES = list(product(MODELS, SCHEMES, (1, 4), (DECODES, PROMPT)))


def programs_for(config, gpus=1, **options):
    devices = gpu_devices(gpus)
    options = Options(max_num_seqs=64, tensor_parallel_size=gpus // options.get("context_parallel_size", 1), **options)
    (programs,) = fit([tiny.spec_of(config)], options, find_gpus(f"h100x{gpus}")).programs(devices)
    return programs


def sizes_of(launch):
    return {math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", launch.result)}


def size_on_a_device(array):
    return math.prod(array.sharding.shard_shape(array.shape))


def assert_compiles_with_no_waste(programs, tokens):
    """One layer of each kind is compiled."""
    model_context, kinds = programs.model_context, programs.model_context.spec.kinds
    assert set(kernels_of(model_context).values()) == {"gpu"}
    layers = tuple(kinds.index(kind) for kind in dict.fromkeys(kinds))
    programs = programs.with_blocks([layers])
    (block,) = programs.blocks
    program = compile_without_spills(programs.lower(programs.taking(programs.layers[0], programs.adapted), tokens))
    caches, memory = [programs.caches[cache] for cache in block.caches], program.memory_analysis()

    assert count_loops(program) == 0
    assert memory.alias_size_in_bytes >= bytes_per_device(caches)
    # A copy of a pool would need room, so this finds one under any name.
    assert memory.temp_size_in_bytes < max(map(bytes_per_device, jax.tree.leaves(caches)))
    weights = jax.tree.leaves([Decoder(model_context).layers[layer] for layer in layers])
    large = {size for size in map(size_on_a_device, jax.tree.leaves([caches, weights])) if size > 2**21}
    moves = [launch for launch in hlo.launches(program) if re.search("copy|transpose", launch.name)]
    assert not [launch for launch in moves if sizes_of(launch) & large]
    return program


@pytest.mark.parametrize(
    ("family", "scheme", "gpus", "tokens"),
    in_ci(CASES, *map(CASES.index, IN_CI), rotating=[*map(CASES.index, ROTATING)]),
)
def test_layers_compile_with_the_pool_in_place_and_no_loop_or_spill(family, scheme, gpus, tokens):
    program = assert_compiles_with_no_waste(programs_for(MODELS[family], gpus, **SCHEMES[scheme]), tokens)
    assert bool(hlo.collectives(program)) == (gpus > 1)


@pytest.mark.parametrize(
    ("family", "published", "gpus", "tokens"),
    in_ci(list(product(("qwen3_moe", "qwen3"), STORED_SCALES, (1, 4), (DECODES, PROMPT))), 0),
)
def test_layers_compile_with_a_checkpoint_s_own_scales(family, published, gpus, tokens):
    config = MODELS[family] | {"quantization_config": {"quant_method": "fp8"} | STORED_SCALES[published]}
    assert_compiles_with_no_waste(programs_for(config, gpus), tokens)


@pytest.mark.parametrize(
    ("gpus", "tokens", "whole"),
    in_ci([(1, DECODES, None), (1, PROMPT, None), (4, DECODES, None), (4, DECODES, False)], 0),
)
def test_gpt_oss_compiles_as_it_is_published(gpus, tokens, whole):
    assert_compiles_with_no_waste(programs_for(MODELS["gpt_oss"] | MXFP4, gpus, expert_parallel=whole), tokens)


@pytest.mark.rotating
@pytest.mark.parametrize("gpus", [1, 4])
def test_layers_compile_with_an_activation_order(gpus):
    config = MODELS["qwen3_moe"] | {"quantization_config": {"quant_method": "gptq", "desc_act": True}}
    assert_compiles_with_no_waste(programs_for(config, gpus), DECODES)


@pytest.mark.thorough
@pytest.mark.parametrize("tokens", [DECODES, 1024])
def test_context_parallelism_whole_experts_and_drafts_compile_together(tokens):
    options = {"context_parallel_size": 2, "expert_parallel": True, "speculative": "ngram", "kv_cache_dtype": "int8"}
    assert_compiles_with_no_waste(programs_for(MODELS["qwen3_5_moe"], 4, **options), tokens)


@pytest.mark.parametrize(
    ("family", "gpus", "scheme", "costs"),
    in_ci(
        [
            ("llama", 1, "none", (0, 0.5)),
            ("glm4_moe_lite", 4, "fp8", (0, 0.5)),
            ("qwen3_5_moe", 1, "int4", (0.73, 0.76)),  # its output head is 1.02 of the 1.38 GB that a token reads
        ],
        rotating=[0, 1],
    ),
)
def test_a_draft_head_compiles_with_no_loop_and_stores_its_kv_without_attending(family, gpus, scheme, costs):
    target = tiny.spec_of(MODELS[family])
    if family == "llama":
        head = describe_eagle3(EAGLE3_8B, tiny.spec_of(EAGLE3_8B), target)
    else:
        head = describe_mtp(AutoConfig.for_model(**MODELS[family]), target)
    options = Options(max_num_seqs=64, tensor_parallel_size=gpus, speculative="mtp", **SCHEMES[scheme])
    tapped, programs = fit([target, head], options, find_gpus(f"h100x{gpus}")).programs(gpu_devices(gpus))
    assert set(kernels_of(programs.model_context).values()) == {"gpu"}
    assert costs[0] < programs.shapes.draft_cost < costs[1]
    launches = {}
    for program in programs.follow, programs.propose:
        compiled = compile_without_spills(programs.lower(program, DECODES))
        memory = compiled.memory_analysis()
        assert count_loops(compiled) == 0
        assert memory.temp_size_in_bytes < bytes_per_device(programs.caches) <= memory.alias_size_in_bytes
        launches[program] = [launch.name for launch in hlo.launches(compiled)]
    assert len(launches[programs.follow]) < len(launches[programs.propose]) / 1.5
    if family == "llama":
        tapped = tapped.with_blocks([(1, 2)])
        assert tapped.blocks[0].taps == (1,)
        assert count_loops(compile_without_spills(tapped.lower(tapped.layers[0], DECODES))) == 0


@pytest.mark.rotating
def test_a_4_bit_decode_has_no_more_launches_than_a_16_bit_one_and_no_room_for_a_widened_weight():
    programs = programs_for(LLAMA_8B, quantization="int4")
    assert assert_compiles_with_no_waste(programs, 1).memory_analysis().temp_size_in_bytes < 4096 * 4096
    with as_for_users():
        assert compiler.added_launches(programs, [1]) == {1: 11}


WITH_ADAPTERS = [("llama", "none", 1, DECODES), ("llama", "int4", 4, PROMPT), ("qwen3_moe", "none", 1, DECODES)]
WITH_ADAPTERS += [("kimi_linear", "none", 4, DECODES)]


@pytest.mark.parametrize(("family", "scheme", "gpus", "tokens"), in_ci(WITH_ADAPTERS, rotating=[0, 2]))
def test_layers_with_adapters_compile_with_no_loop_and_no_copy_of_a_bank(family, scheme, gpus, tokens):
    config = MODELS[family] | {"num_hidden_layers": 12}  # so that the experts' banks fit too
    programs = programs_for(config, gpus, quantization=scheme, lora=True)
    program = assert_compiles_with_no_waste(programs, tokens)
    banks = jax.tree.leaves([site.layout.bank for site in programs.bank_groups[1].sites])
    large = {size for size in map(size_on_a_device, banks) if size > 2**21}
    moves = [launch for launch in hlo.launches(program) if re.search("copy|transpose", launch.name)]
    assert banks and not [launch for launch in moves if sizes_of(launch) & large]


@pytest.mark.thorough
def test_a_dense_layer_keeps_to_its_launches_in_every_bucket():
    """`test_plan.py` has the smallest and largest buckets in CI."""
    (programs,) = fit([tiny.spec_of(LLAMA_8B)], Options(), find_gpus("h100")).programs(gpu_devices())
    shapes = programs.shapes
    with as_for_users():
        added = compiler.added_launches(programs, shapes.token_buckets)
    assert added == {tokens: 11 if tokens <= shapes.rows else 12 for tokens in shapes.token_buckets}
