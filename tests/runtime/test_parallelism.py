"""Context and expert parallelism, on virtual devices."""

import re
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.config.parallel import Split, choose_split, with_split
from jaxserve.runtime import kv_codec
from jaxserve.runtime.compile.programs import Programs
from jaxserve.runtime.startup import start
from jaxserve.runtime.startup.sizing import FreeMemory, bytes_per_device, choose_shapes
from pallas_kernels.paged_attention.pool import Scaled
from scripts.bench.configs import GEMMA4, LLAMA_8B, PUBLISHED
from tests import families, tiny
from tests.marks import in_turn

PARAMS = SamplingParams(max_tokens=families.OUTPUT, temperature=0, ignore_eos=True, logprobs=0)
CROWDED = {"dtype": "float32", "max_num_seqs": 3, "max_num_batched_tokens": 7, "preemption": "swap", "swap_space": 0.01}
CROWDED |= {"speculative": "ngram", "num_speculative_tokens": 2}
ODD_HEADS = tiny.LLAMA | {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}
MIXTURE = PUBLISHED["qwen3_moe"] | {"num_experts": 6, "num_experts_per_tok": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "split"),
    in_turn(
        [
            ("qwen2", {"context_parallel_size": 3, "page_size": 6, "num_pages": 22}),
            ("qwen3_5_moe", {"context_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}),
            (
                "gpt_oss",
                {
                    "context_parallel_size": 2,
                    "tensor_parallel_size": 2,
                    "enable_expert_parallel": True,
                    "num_pages": 30,
                },
            ),
            ("kimi_linear", {"context_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}),
            ("deepseek_v3", {"context_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}),
            ("glm4_moe", {"tensor_parallel_size": 4, "enable_expert_parallel": True}),
        ],
        0,
        1,
    ),
)
def test_a_split_with_prefix_hits_swap_and_drafts_gives_transformers_logprobs(family, split):
    with LLM(families.FOLDER / family, **CROWDED | {"page_size": 4, "num_pages": 24} | split) as llm:
        for _ in "cold", "from the cache":
            outputs = llm.generate(families.PROMPTS, PARAMS)
            for output, expected in zip(outputs, families.expected(family), strict=True):
                assert output.token_ids == expected["tokens"]
                found = [entry.logprob for entry in output.logprobs]
                np.testing.assert_allclose(found, expected["logprobs"], atol=2e-3, rtol=0)
        scheduler = llm._stepper.engine.scheduler
        assert any(output.usage.cached_tokens for output in outputs) and scheduler.stats().pages_swapped_in
        assert scheduler._drafts._overall.proposed


@pytest.mark.slow
@pytest.mark.rotating
def test_context_parallel_ranks_serve_a_context_that_one_devices_pool_cannot_hold(tiny_llama, monkeypatch):
    options = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 8, "memory_fraction": 0.5}
    token_bytes, prompt = 2 * 2 * 2 * 16 * 4, tiny.PROMPT
    monkeypatch.setattr(start, "measure_memory", lambda _: FreeMemory(2**30, 2**30))
    monkeypatch.setattr("jaxserve.runtime.startup.sizing._share", lambda *_: 16 * token_bytes)  # of each device
    with LLM(tiny_llama, **options) as llm, pytest.raises(InvalidArgument, match="context length is 16 tokens"):
        llm.generate([prompt])
    with LLM(tiny_llama, context_parallel_size=4, **options) as llm:
        (output,) = llm.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=0))
        assert bytes_per_device(llm._stepper.engine.weight_manager.target.caches) == 16 * token_bytes
    found = [entry.logprob for entry in output.prompt_logprobs[1:]]
    np.testing.assert_allclose(found, tiny.expected_logprobs("untied"), atol=2e-3, rtol=0)


def compiled_layers(config, tokens, **options):
    spec = replace(tiny.spec_of(config), layers=1, layer_types=())
    model_context, options = start.choose_model_context(Options(dtype="float32", num_pages=64, **options), spec)
    shapes = choose_shapes(options, [model_context], [1], FreeMemory(2**40, None))
    programs = Programs(model_context, shapes, 1, processed_logprobs=False)
    return programs.lower(programs.layers[0], tokens).compile()


@pytest.mark.slow
@pytest.mark.rotating
def test_context_parallel_ranks_divide_a_chunks_arithmetic_and_repeat_a_decodes():
    def flops(tokens, cp_size):
        return compiled_layers(LLAMA_8B, tokens, context_parallel_size=cp_size).cost_analysis()["flops"]

    assert flops(256, 4) == pytest.approx(flops(256, 1) / 4, rel=0.05)
    assert flops(64, 4) == pytest.approx(flops(64, 1), rel=0.05)


@pytest.mark.slow
def test_whole_experts_stay_on_their_devices_and_cost_no_more_collectives():
    text = compiled_layers(MIXTURE, 16, tensor_parallel_size=2, expert_parallel=True).as_text()
    assert f"f32[3,{MIXTURE['hidden_size']},{MIXTURE['moe_intermediate_size']}]" in text
    assert re.findall(r" (all-\w+|reduce-scatter|collective-permute)[-\w]*\(", text) == ["all-reduce"] * 2


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (ODD_HEADS, {"tensor_parallel_size": 2}, r"2 cannot split 9 heads, 3 KV heads .* one of 1, 3$"),
        (tiny.LLAMA, {"tensor_parallel_size": 8}, "takes 8 devices, and JAX sees 4; use .*size 4$"),
        (tiny.LLAMA, {"tensor_parallel_size": 2, "context_parallel_size": 3}, "size 2 --context-parallel-size 2, or"),
        (tiny.LLAMA, {"context_parallel_size": 3, "page_size": 8}, "page-size of 8; use one of 1, 2, 4, 8, or leave"),
        (tiny.LLAMA, {"expert_parallel": True}, "this llama model has none"),
        (MIXTURE, {"tensor_parallel_size": 4, "expert_parallel": True}, "6 experts; use one of 1, 2$"),
    ],
)
def test_an_impossible_split_is_refused_with_those_that_work(config, options, message):
    with pytest.raises(InvalidArgument, match=message):
        start.choose_model_context(Options(**options), tiny.spec_of(config))


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (PUBLISHED["gpt_oss"], [2, 4, 8]),
        (GEMMA4["26B-A4B"], [2, 4, 8]),
        (PUBLISHED["glm4_moe"], [4, 8]),
        (PUBLISHED["qwen3_moe"], [8]),
        (PUBLISHED["mixtral"], []),
        (MIXTURE, []),  # whose six experts cannot be dealt to eight devices
        (LLAMA_8B, []),
    ],
)
def test_by_default_gpus_keep_experts_whole_where_the_kernel_takes_no_slice_of_them(config, sizes):
    spec = tiny.spec_of(config)

    def sizes_with_whole_experts(platform, **given):
        chosen = {size: with_split(Options(**given), spec, Split(size), platform) for size in (1, 2, 4, 8)}
        return [size for size, options in chosen.items() if options.expert_parallel]

    assert sizes_with_whole_experts("gpu") == sizes
    assert sizes_with_whole_experts("gpu", expert_parallel=False) == sizes_with_whole_experts("tpu") == []


def test_by_default_tensor_parallelism_is_widest_and_on_several_hosts_context_parallelism_takes_the_rest():
    spec = tiny.spec_of(ODD_HEADS)
    assert choose_split(spec, Options(), 8) == Split(3, 1)
    assert choose_split(spec, Options(context_parallel_size=4), 8) == Split(1, 4)
    assert choose_split(spec, Options(), 6, all_of_them=True) == Split(3, 2)
    with pytest.raises(InvalidArgument, match="must all work; use --tensor-parallel-size 1 --context-parallel-size 8"):
        choose_split(spec, Options(tensor_parallel_size=3), 8, all_of_them=True)
    assert start.choose_model_context(Options(), spec, jax.devices()[:2])[0].cp_size == 2


def test_a_context_parallel_page_is_handed_over_in_order_of_position():
    """Each vector and scale holds its head and position. 2 devices have 2 heads each, on 2 ranks of 3 positions."""
    model_context = SimpleNamespace(mesh=SimpleNamespace(shape={"tensor": 2}), cp_size=2)
    plain = 10 * np.arange(4)[:, None] + np.arange(6)
    in_pool = np.array([plain[2 * device + head, rank::2] for device, rank, head in product(range(2), repeat=3)])
    page = Scaled(in_pool[None, :, :, None].repeat(5, axis=-1), in_pool[None, :, None, :])
    (sent,) = kv_codec._reorder([page], model_context, to_pool=False)
    assert sent.scales.ravel().tolist() == sent.vectors[..., 4].ravel().tolist() == plain.ravel().tolist()
    assert all(map(np.array_equal, kv_codec._reorder([sent], model_context, to_pool=True)[0], page))
