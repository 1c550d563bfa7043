"""The whole server on each Pallas kernel, against the same engine on the XLA version."""

import os

import jax
import numpy as np
import pytest

from jaxserve import LLM, Client, SamplingParams
from scripts.bench.configs import write_config
from tests import tiny
from tests.forked import ForkedServer
from tests.marks import in_ci

pytestmark = pytest.mark.slow

ON_CPU = jax.default_backend() == "cpu"
KERNELS = ["tpu-interpret", "gpu-interpret"] if ON_CPU else [jax.default_backend()]
CONFIG = tiny.LLAMA | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
CONFIG |= {"hidden_size": 128, "intermediate_size": 1024}  # the least that a GPU's norm kernel and split matmul take
OPTIONS = {"max_num_seqs": 3, "max_num_batched_tokens": 8, "page_size": 16, "num_pages": 8}
OPTIONS |= {"dtype": "float32" if ON_CPU else "bfloat16"}
PROMPTS = [tiny.PROMPT[:3], tiny.PROMPT[:21], tiny.PROMPT[5:14]]
COUNT = 4 if ON_CPU else 20
PARAMS = SamplingParams(max_tokens=COUNT, temperature=0, ignore_eos=True, logprobs=0)
# A chip runs bfloat16, where rounding can flip a close choice. So the kernel's tokens are scored by the XLA engine,
# and each must be the best one there, or within rounding of it. In float32 that means the same tokens.
TOLERANCE = 1e-4 if ON_CPU else 0.15


def serve(folder, attention):
    return ForkedServer(
        folder, *tiny.flags(OPTIONS), "--attention", attention, env=os.environ | {"PYTHONUNBUFFERED": "1"}
    )


@pytest.mark.parametrize("attention", KERNELS)
def test_server_gives_the_tokens_of_the_xla_path(tmp_path, attention):
    folder = tiny.write_model(tmp_path, CONFIG)
    with serve(folder, attention) as server, Client(server.address) as client:
        outputs = client.generate(PROMPTS, PARAMS)
        norms = attention if attention.startswith("gpu") else "xla"
        assert client.info().kernels == {"attention": attention, "add_norm": norms}
        assert client.info().attention == attention
        assert f"with {attention} attention" in server.log and "RACE DETECTED" not in server.log

    whole = [prompt + output.token_ids for prompt, output in zip(PROMPTS, outputs, strict=True)]
    with LLM(folder, **OPTIONS, attention="xla") as llm:
        scored = llm.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=1))
    for output, reference in zip(outputs, scored, strict=True):
        expected = reference.prompt_logprobs[-COUNT:]
        logprobs = [entry.logprob for entry in expected]
        np.testing.assert_allclose([entry.logprob for entry in output.logprobs], logprobs, atol=TOLERANCE)
        np.testing.assert_allclose([entry.top[0].logprob for entry in expected], logprobs, atol=TOLERANCE)


@pytest.mark.skipif(ON_CPU, reason="needs a chip: an interpreter is not checked at start, and compiles as it goes")
@pytest.mark.parametrize("attention", KERNELS)
def test_a_chip_s_kernel_is_checked_at_start_and_nothing_compiles_after_it(tmp_path, attention):
    with serve(tiny.write_model(tmp_path, CONFIG), attention) as server, Client(server.address) as client:
        client.generate(PROMPTS, PARAMS)
        assert client.stats().compilations_after_warmup == 0
        assert "agrees with the XLA version" in server.log


@pytest.mark.parametrize("attention", KERNELS)
@pytest.mark.thorough
def test_recurrent_layers_and_an_8_bit_pool_give_the_logprobs_of_the_xla_path(tmp_path, attention):
    linear = {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "layer_types": ["linear_attention", "full_attention"],
    }
    folder = write_config(tmp_path, CONFIG | linear | {"model_type": "qwen3_5_text"})
    options = OPTIONS | {"max_num_seqs": 1, "page_size": 64, "load_format": "dummy", "kv_cache_dtype": "int8"}

    def scores(backend):
        with LLM(folder, **options, attention=backend) as llm:
            assert llm._stepper.engine.weight_manager.target.programs.model_context.kernels.gated_delta == backend
            (output,) = llm.generate([tiny.PROMPT[:17]], SamplingParams(max_tokens=1, prompt_logprobs=0))
        return [entry.logprob for entry in output.prompt_logprobs[1:]]

    np.testing.assert_allclose(scores(attention), scores("xla"), atol=max(TOLERANCE, 5e-3))


@pytest.mark.parametrize(
    ("family", "quantization"), in_ci([("gpt2", "int8"), ("gemma3", "none"), ("gemma3", "int4")], rotating=[0])
)
def test_biases_scales_and_after_norms_pass_through_a_gpus_split_matmuls(tmp_path, family, quantization):
    options = OPTIONS | {"max_num_seqs": 1, "quantization": quantization}
    if family == "gpt2":
        folder = tiny.write_model(tmp_path, tiny.GPT2 | {"n_embd": 256, "n_head": 4})
    else:
        folder = write_config(tmp_path, CONFIG | {"model_type": "gemma3_text", "sliding_window": 4})
        options |= {"load_format": "dummy"}

    def scores(backend):
        with LLM(folder, **options, attention=backend) as llm:
            (output,) = llm.generate([tiny.PROMPT[:7]], SamplingParams(max_tokens=1, prompt_logprobs=0))
        return [entry.logprob for entry in output.prompt_logprobs[1:]]

    np.testing.assert_allclose(scores(KERNELS[-1]), scores("xla"), atol=TOLERANCE)
