"""Every feature with every other, through real servers. CI runs two cases, which the commit chooses."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import pytest

from jaxserve import LLM, Client, InvalidArgument, SamplingParams
from tests import families, pairs, tiny
from tests.distributed import groups
from tests.server.helpers import metric

# The other models have their folders' names.
FOLDERS = {
    "dense": "qwen3",
    "windowed": "gemma3",
    "experts": "mixtral",
    "hybrid": "qwen3_5_moe",
    "latent": "deepseek_v3",
}
SIZES = {"dtype": "float32", "max_num_seqs": 3, "max_num_batched_tokens": 8, "page_size": 4, "max_model_len": 56}
# These are too few for three requests.
PAGES = dict.fromkeys(pairs.FEATURES["model"], 20) | {"windowed": 40, "gpt_oss": 30, "gemma4": 40}
PARALLEL = {
    "tensor": {"tensor_parallel_size": 2},
    "context": {"context_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "expert_parallel": True},
    "data": {"data_parallel_size": 2},
}
QUANTIZED = {
    "none": {},
    "int8": {"quantization": "int8"},
    "w8a8": {"quantization": "w8a8", "kv_cache_dtype": "int8"},
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "int4": {"quantization": "int4"},
}
PROMPTS = [*families.PROMPTS, tiny.PROMPT[:21], tiny.PROMPT[3:9] * 4]
GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
SEEDED = replace(GREEDY, temperature=0.7, seed=5, presence_penalty=0.3)
PARAMS = {False: [GREEDY, SEEDED, GREEDY, SEEDED, GREEDY]}
PARAMS[True] = [replace(one, regex="([a-h]{2,3}-)+") if index < 3 else one for index, one in enumerate(PARAMS[False])]

CASES = pairs.make_cases()


def folder_of(case):
    return families.FOLDER / FOLDERS.get(case["model"], case["model"])


def options_of(case):
    draft = families.FOLDER / "qwen3"
    return (
        SIZES
        | {"num_pages": PAGES[case["model"]], "batching": case["batching"], "preemption": case["preemption"]}
        | {"async_scheduling": case["overlap"], "prefix_caching": case["prefix_cache"], "swap_space": 0.01}
        | ({} if case["batching"] == "continuous" else {"max_batch_delay_ms": 20})
        | {"off": {}, "ngram": {"speculative": "ngram"}, "draft": {"speculative": draft}}[case["speculation"]]
        | {"num_speculative_tokens": 2, "batch_invariant": case["invariance"]}
        | QUANTIZED[case["quantization"]]
        | PARALLEL.get(case["parallelism"], {})
    )


def engines_of(case):
    return (2 if case["role"] == "split" else 1) * (2 if case["parallelism"] in ("hosts", "data") else 1)


@cache
def plain_tokens(folder, quantization, invariant, tokenizer):
    plain = {"max_num_seqs": 1, "num_pages": 64, "prefix_caching": False, "async_scheduling": False}
    # Invariant programs sum in another order, and rounding activations to 8 bits magnifies the difference.
    plain["batch_invariant"] = invariant and quantization in ("w8a8", "fp8")
    with LLM(folder, tokenizer=tokenizer, **SIZES | plain | QUANTIZED[quantization]) as llm:
        return {key: [output.token_ids for output in llm.generate(PROMPTS, own)] for key, own in PARAMS.items()}


@pytest.mark.slow
@pytest.mark.rotating(one_in=len(CASES) // 2)
@pytest.mark.parametrize("case", sorted(CASES, key=engines_of), ids=pairs.label)  # so one is light and one is heavy
def test_a_case_gives_the_plain_tokens(case, tiny_llama):
    def begin(*role):
        arguments = folder_of(case), "--tokenizer", tiny_llama, *tiny.flags(options_of(case)), *role
        if case["parallelism"] == "hosts":
            return groups.begin_hosts(stack, *arguments)
        return [groups.begin(stack, *arguments)]

    with ExitStack() as stack:
        started = [begin("--role", "prefill", *groups.KEY)] if case["role"] == "split" else []
        started.append(begin(*groups.prefill_flags(started[0][0])) if started else begin())
        expected = plain_tokens(folder_of(case), case["quantization"], case["invariance"], tiny_llama)[case["grammar"]]
        for group in started:
            groups.wait_for(*group)
        with Client((server := started[-1][0]).address) as client:
            for _ in "cold", "again":
                assert [output.token_ids for output in client.generate(PROMPTS, PARAMS[case["grammar"]])] == expected
            assert client.stats().compilations_after_warmup == 0
        assert (metric(server, "jaxserve_handoffs_total", outcome="done") > 0) == (case["role"] == "split")
        assert metric(server, "jaxserve_handoffs_total", outcome="failed") == 0
        assert (metric(server, "jaxserve_draft_tokens_total") > 0) <= (case["speculation"] != "off")


def test_the_cases_have_every_pair_that_is_not_refused():
    assert set().union(*map(pairs.pairs_of, CASES)) == pairs.all_pairs() - pairs.REFUSED.keys()


@pytest.mark.parametrize(("pair", "message"), pairs.REFUSED.items())
def test_a_pair_that_cannot_work_is_refused_at_start(pair, message):
    case = {name: values[0] for name, values in pairs.FEATURES.items()} | dict(pair)
    with pytest.raises(InvalidArgument, match=message):
        LLM(folder_of(case), **options_of(case))
