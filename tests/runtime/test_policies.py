"""Every policy on the real engine gives the tokens of the plain one."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.core.plan import Copy
from jaxserve.runtime import runner
from jaxserve.runtime.step.batch import pack
from tests import tiny

PROMPTS = [tiny.PROMPT[start : start + length] for start, length in enumerate([40, 3, 17, 1, 33, 9])]
SAMPLED = SamplingParams(seed=3, ignore_eos=True, logprobs=0, frequency_penalty=0.3, prompt_logprobs=0)
PARAMS = [replace(SAMPLED, max_tokens=count) for count in (88, 70, 1, 90, 5, 60)]


def answers(llm):
    outputs = llm.generate(PROMPTS, PARAMS, cache_salt=str(np.random.random()), progress=False)
    logprobs = [entry.logprob for output in outputs for entry in output.prompt_logprobs[1:] + output.logprobs]
    return [output.token_ids for output in outputs], logprobs


@pytest.fixture(scope="module")
def plain(tiny_llama):
    return answers(LLM(tiny_llama, **tiny.OPTIONS))


def stats_after_the_same_answers(llm, plain):
    tokens, logprobs = answers(llm)
    assert tokens == plain[0]
    np.testing.assert_allclose(logprobs, plain[1], atol=1e-4)
    stats = llm._stepper.engine.step().stats
    assert stats.compilations_after_warmup == 0
    return stats


@pytest.mark.slow
def test_padding_changes_no_answer(tiny_llama, plain, monkeypatch):
    llm, rows = LLM(tiny_llama, **tiny.OPTIONS, batching="static", max_batch_delay_ms=20), []
    monkeypatch.setattr(runner, "pack", lambda plan, shapes: rows.extend(plan.rows) or pack(plan, shapes))
    stats_after_the_same_answers(llm, plain)
    prompts, ended = (37 + 23 + 39) + 24, (2 + 20 + 89) + 55
    assert sum(row.padding for row in rows) == prompts + ended


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefix_caching": False, "swap_space": 3 * 8192 / 2**30},  # 3 pages
        pytest.param({"tensor_parallel_size": 4}, marks=pytest.mark.rotating),
    ],
)
def test_swapping_changes_no_answer(tiny_llama, plain, options):
    llm = LLM(tiny_llama, **tiny.OPTIONS | {"num_pages": 9}, preemption="swap", **options)
    stats = stats_after_the_same_answers(llm, plain)
    assert stats.preemptions > 0 and stats.pages_swapped_in > 0


@pytest.mark.slow
def test_copies_keep_their_order_and_rest_in_host_memory(tiny_llama):
    device = LLM(tiny_llama, **tiny.OPTIONS | {"num_pages": 9}, preemption="swap")._stepper.engine._executor.target
    before = jax.tree.map(lambda pool: np.random.rand(*pool.shape).astype("f"), device.caches)
    pools = jax.tree.map(lambda values, pool: jax.device_put(values.copy(), pool.sharding), before, device.caches)
    device.swap_stores[0]._staging = 8  # so that the ninth page has to wait for room
    reverse = [Copy(page, page, True) for page in range(9)] + [Copy(8 - page, page, False) for page in range(9)]
    device.swap_stores[0].copy(pools, [*reverse, Copy(0, 3, True), Copy(1, 3, False)])
    for pool, values in zip(jax.tree.leaves(pools), jax.tree.leaves(before), strict=True):
        np.testing.assert_array_equal(pool, values[[8, 8, 6, 5, 4, 3, 2, 1, 0]])
    copies = jax.tree.leaves(list(device.swap_stores[0]._buffers.values()))
    assert {array.sharding.memory_kind for array in copies} == {"pinned_host"}


def test_swap_space_that_the_host_lacks_is_refused_at_start(tiny_llama):
    with pytest.raises(InvalidArgument, match=r"--swap-space is 100000.00 GiB, and the host has .* free"):
        LLM(tiny_llama, **tiny.OPTIONS, preemption="swap", swap_space=100_000)
