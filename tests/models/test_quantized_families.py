"""The families with special layers, served in bfloat16 with quantized weights, an 8-bit pool and batch invariance."""

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.config.options import Options
from jaxserve.tools.convert import convert
from tests import families

SIZES = {"max_num_batched_tokens": 8, "page_size": 4, "num_pages": 80, "prefix_caching": False}
SCORED = SamplingParams(max_tokens=1, prompt_logprobs=0)
CASES = [
    ("gpt_oss", "w8a8", "int8"),
    ("deepseek_v3", "int4", "fp8"),
    ("gemma4_text", "int4", "int8"),
    ("kimi_linear", "int4", "int8"),
]


def last_logprobs(llm, *prompts):
    return [entry.logprob for entry in llm.generate(list(prompts), SCORED)[-1].prompt_logprobs[1:]]


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(("family", "scheme", "pool"), CASES)
def test_logprobs_are_near_those_of_the_rounded_weights_and_the_same_in_any_batch(family, scheme, pool, tmp_path):
    prompt, other, _ = families.PROMPTS
    source = families.FOLDER / family
    options = {"dtype": "bfloat16", "quantization": scheme, "kv_cache_dtype": pool, "batch_invariant": True}
    with LLM(source, **SIZES, **options, max_num_seqs=2, tensor_parallel_size=2) as llm:
        found = last_logprobs(llm, prompt)
        assert last_logprobs(llm, other, prompt) == found

    convert(Options(model=str(source), quantization=scheme), str(tmp_path / "rounded"), overwrite=False)
    with LLM(tmp_path / "rounded", **SIZES, max_num_seqs=1, dtype="float32", quantization="none") as llm:
        expected = np.array(last_logprobs(llm, prompt))
    # The logprobs of an unrelated model would be off by about one standard deviation.
    assert np.median(np.abs(found - expected)) < 0.1 * expected.std()
