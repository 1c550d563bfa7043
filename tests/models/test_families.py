"""Each family through a real server, against what transformers computes from a checkpoint that it saved."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from jaxserve import LLM, Client, SamplingParams
from jaxserve.core.outputs import join
from tests import families, tiny
from tests.families import PROMPTS
from tests.forked import ForkedServer
from tests.marks import in_ci, in_turn

pytestmark = pytest.mark.slow

PARAMS = SamplingParams(max_tokens=families.OUTPUT, temperature=0, ignore_eos=True, logprobs=0)
OPTIONS = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 7, "page_size": 4, "num_pages": 96}


def assert_matches(tokens, logprobs, expected):
    assert tokens == expected["tokens"]
    np.testing.assert_allclose([entry.logprob for entry in logprobs], expected["logprobs"], atol=2e-3, rtol=0)


def interrupt(client, expected, salt):
    """The second prompt outranks the first, and takes its slot."""
    chunks = []
    with ThreadPoolExecutor(1) as thread:
        for chunk in client.stream(PROMPTS[0], PARAMS, priority=1, cache_salt=salt):
            if not chunks:
                urgent = thread.submit(client.generate, [PROMPTS[1]], PARAMS, cache_salt=salt)
            chunks.append(chunk)
    assert_matches(join(chunks).token_ids, join(chunks).logprobs, expected[0])
    assert_matches(urgent.result()[0].token_ids, urgent.result()[0].logprobs, expected[1])


IN_SCALE_TESTS = "qwen2", "qwen3_5", "qwen3_5_moe"  # which hold them against transformers in CI
OTHERS = [index for index, family in enumerate(families.CONFIGS) if family not in IN_SCALE_TESTS]


@pytest.mark.parametrize("family", in_ci(families.CONFIGS, *OTHERS))
def test_served_in_chunks_on_two_devices_with_a_prefix_hit_and_a_preemption(family):
    swaps = family in ("gemma3", "qwen3_5_moe")
    flags = tiny.flags(OPTIONS | {"tensor_parallel_size": 2, "preemption": "swap" if swaps else "recompute"})
    expected = families.expected(family)
    with (
        ForkedServer(families.FOLDER / family, *flags, "--swap-space", 0.01) as server,
        Client(server.address) as client,
    ):
        (first,) = client.generate([PROMPTS[0]], replace(PARAMS, prompt_logprobs=0))
        scores = [entry.logprob for entry in first.prompt_logprobs[1:]]
        np.testing.assert_allclose(scores, expected[0]["prompt_logprobs"], atol=2e-3, rtol=0)
        (again,) = client.generate([PROMPTS[0]], PARAMS)
        assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 28)
        for output in first, again:
            assert_matches(output.token_ids, output.logprobs, expected[0])

        for attempt in range(20):  # the first may end before the second arrives
            interrupt(client, expected, str(attempt))
            if (stats := client.stats()).preemptions:
                break
        assert stats.preemptions and (stats.pages_swapped_in > 0) == swaps
        assert stats.compilations_after_warmup == 0


@pytest.mark.parametrize(("family", "batching"), in_turn([("gemma3", "continuous"), ("qwen3_5_moe", "static")], 0))
def test_rows_of_one_step_leave_each_other_alone(family, batching):
    options = OPTIONS | {"max_num_seqs": 3, "max_num_batched_tokens": 8, "num_pages": 256, "batching": batching}
    with LLM(families.FOLDER / family, **options) as llm:
        for _ in "cold", "from the cache":
            for output, expected in zip(llm.generate(PROMPTS, PARAMS), families.expected(family), strict=True):
                assert_matches(output.token_ids, output.logprobs, expected)
