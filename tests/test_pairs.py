"""Every feature with every other, through real servers. CI runs two cases, which the commit chooses."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from jaxserve import LLM, Client, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.processing.model_config import read_spec
from jaxserve.processing.tenants import key_name
from scripts.bench.random_adapter import write_adapter
from tests import families, heads, pairs, quick_engine, tiny
from tests.distributed import groups
from tests.server.helpers import metric

# The other models have their folders' names.
FAMILIES = {
    "dense": "qwen3",
    "windowed": "gemma3",
    "experts": "mixtral",
    "hybrid": "qwen3_5_moe",
    "latent": "deepseek_v3",
}
SIZES = {"dtype": "float32", "max_num_seqs": 3, "max_num_batched_tokens": 8, "page_size": 4, "max_model_len": 56}
# These are too few for three requests.
PAGES = dict.fromkeys(pairs.FEATURES["model"], 20) | {"windowed": 40, "gpt_oss": 30, "gemma4": 25}
BATCH_DELAY_MS = 20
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
ROUNDS_ACTIVATIONS = "w8a8", "fp8"
KEYS = "first-key", "second-key"
ADAPTER_SLOTS = 2

PROMPTS = [*families.PROMPTS, tiny.PROMPT[:21], tiny.PROMPT[3:9] * 4]
ADAPTERS = ["", "whole", "low", "high", "whole"]  # of each prompt, in a case that has them
GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
SCORED = replace(GREEDY, logprobs=0)
SEEDED = replace(SCORED, temperature=0.7, seed=5, presence_penalty=0.3)
BRIEF = replace(SCORED, max_tokens=3)  # so that its output evicts none of its prompt's pages
PARAMS = [SCORED, SEEDED, SCORED, SEEDED, GREEDY]
CONSTRAINED = 1, 2  # the prompts that have the grammar, in a case that has one
EMBEDDED = 1, 3, 0
MOST_ROUNDS = 20

CASES = pairs.make_cases()


class Answers(NamedTuple):
    outputs: list
    vectors: list


def family_of(case):
    return FAMILIES.get(case["model"], case["model"])


def write_drafter(case, scratch):
    """Returns the model's folder, and what `--speculative` takes."""
    model = families.FOLDER / family_of(case)
    if case["speculation"] == "mtp" and case["model"] in pairs.WITH_MTP:
        return heads.write_target(family_of(case), scratch / "target"), "mtp"
    if case["speculation"] == "eagle3":
        layers = read_spec(str(model), Options()).layers
        config = shutil.copytree(heads.FOLDER / "speculators", scratch / "head") / "config.json"
        taps = {"eagle_aux_hidden_state_layer_ids": [0, layers // 2, layers]}
        config.write_text(json.dumps(json.loads(config.read_text()) | taps))
        return model, config.parent
    return model, {"off": None, "draft": families.FOLDER / "qwen3"}.get(case["speculation"], case["speculation"])


def write_adapters(case, scratch):
    """One changes every matrix. The others have other ranks, and leave the embedding and the head alone."""
    write = partial(write_adapter, spec=read_spec(str(families.FOLDER / family_of(case)), Options()), deviation=0.15)
    in_layers = partial(write, changes=lambda place: place.name.layer is not None)
    return {
        "whole": write(scratch / "whole", rank=2, seed=0),
        "low": in_layers(scratch / "low", rank=1, seed=1),
        "high": in_layers(scratch / "high", rank=3, seed=2),
    }


def options_of(case, speculative):
    return (
        SIZES
        | {"num_pages": PAGES[case["model"]], "batching": case["batching"], "preemption": case["preemption"]}
        | {"async_scheduling": case["overlap"], "prefix_caching": case["prefix_cache"], "swap_space": 0.01}
        | ({} if case["batching"] == "continuous" else {"max_batch_delay_ms": BATCH_DELAY_MS})
        | ({"speculative": speculative, "num_speculative_tokens": 2} if speculative else {})
        | {"batch_invariant": case["invariance"]}
        | QUANTIZED[case["quantization"]]
        | PARALLEL.get(case["parallelism"], {})
    )


def engines_of(case):
    return (2 if case["role"] == "split" else 1) * (2 if case["parallelism"] in ("hosts", "data") else 1)


def calls_of(case, callers, **labels):
    """Returns the calls that generate, and those that embed. The callers take turns."""
    generating, embedding = [], []
    for index, (prompt, params) in enumerate(zip(PROMPTS, PARAMS, strict=True)):
        caller = callers[index % len(callers)]
        own = labels | {"adapter": ADAPTERS[index] * case["adapters"]}
        if case["grammar"] and index in CONSTRAINED:
            params = replace(params, regex="([a-h]{2,3}-){9}")  # which is too long to end early
        generating.append(partial(caller.generate, prompt, params, progress=False, **own))
        if case["embeddings"] and index in EMBEDDED:
            embedding.append(partial(caller.embed, prompt, normalize=True, **own))
    return generating, embedding


def plain_answers(case, adapters, tokenizer):
    """Returns what one device gives to each request alone, with no cache, no overlap and no drafts."""
    plain = {"max_num_seqs": 1, "num_pages": 64, "prefix_caching": False, "async_scheduling": False}
    # Invariant programs sum in another order, and rounding activations to 8 bits magnifies the difference.
    plain["batch_invariant"] = case["invariance"] and case["quantization"] in ROUNDS_ACTIVATIONS
    plain |= {"lora_modules": adapters, "max_loras": 1} if adapters else {}
    options = SIZES | plain | QUANTIZED[case["quantization"]]
    with pytest.MonkeyPatch.context() as patch:
        quick_engine.start_sooner(one_bucket=True, replace=patch.setattr)
        with LLM(families.FOLDER / family_of(case), tokenizer=tokenizer, **options) as llm:
            answers = Answers(*([call()[0] for call in calls] for calls in calls_of(case, [llm])))
            if adapters:
                of_base, _ = calls_of(case | {"adapters": False}, [llm])
                check_adapters_act(answers.outputs, [call()[0] for call in of_base])
    return answers


def check_adapters_act(adapted, base):
    """A tiny Gemma mostly repeats its last token, so there some adapters show only in the logprobs."""
    assert [one.token_ids for one in adapted] != [one.token_ids for one in base]
    for name, own, other in zip(ADAPTERS, adapted, base, strict=True):
        if name and own.logprobs:
            assert not np.allclose(logprobs_of(own), logprobs_of(other), rtol=0, atol=0.01)


def start_servers(stack, case, scratch, adapters, tokenizer):
    """Returns the server that clients call. A decode server starts second, and so finds its programs compiled."""
    model, speculative = write_drafter(case, scratch)
    arguments = [model, "--tokenizer", tokenizer, *tiny.flags(options_of(case, speculative))]
    if adapters:
        arguments += (
            "--max-loras",
            ADAPTER_SLOTS,
            "--lora-modules",
            *(f"{name}={path}" for name, path in adapters.items()),
        )
    if case["tenants"]:
        arguments += "--api-key", ",".join(KEYS), "--tenant-weight", f"{KEYS[0]}=3"
    settings = quick_engine.server_settings(os.environ, one_bucket=not case["small_buckets"])

    def start(*role):
        if case["parallelism"] == "hosts":
            group = groups.begin_hosts(stack, *arguments, *role, **settings)
        else:
            group = [groups.begin(stack, *arguments, *role, **settings)]
        groups.wait_for(*group)
        return group[0]

    return start(*groups.prefill_flags(start("--role", "prefill", *groups.KEY))) if case["role"] == "split" else start()


def ask_together(case, clients, salts):
    """Makes every call at once under each salt, with an embedding between every two that generate."""
    with ThreadPoolExecutor(len(salts) * (len(PROMPTS) + len(EMBEDDED))) as threads:
        started = []
        for salt in salts:
            generating, embedding = calls_of(case, clients, cache_salt=salt)
            started.append(futures := Answers([], []))
            for call in generating:
                futures.outputs.append(threads.submit(call))
                if embedding:
                    futures.vectors.append(threads.submit(embedding.pop(0)))
        return [Answers(*([one.result()[0] for one in own] for own in futures)) for futures in started]


def logprobs_of(output):
    return [entry.logprob for entry in output.logprobs]


def check_answers(case, answers, plain):
    assert [one.token_ids for one in answers.outputs] == [one.token_ids for one in plain.outputs]
    # A value that falls on the other side of an 8-bit step changes what follows by about as much as the rounding does.
    rounds = case["quantization"] in ROUNDS_ACTIVATIONS
    np.testing.assert_allclose(answers.vectors, plain.vectors, rtol=0, atol=0.1 if rounds else 1e-4)
    if not rounds:
        for own, other in zip(answers.outputs, plain.outputs, strict=True):
            np.testing.assert_allclose(logprobs_of(own), logprobs_of(other), rtol=0, atol=1e-3)
    assert all(re.fullmatch("[a-h-]+", answers.outputs[index].text) for index in CONSTRAINED) == case["grammar"]


def counters_of(case, server):
    """Returns which counters have risen, and which of them the case must raise."""
    preempts = case["batching"] == "continuous"
    expected = {
        "draft_tokens": case["speculation"] != "off",
        "preemptions": preempts,
        "handoffs": case["role"] == "split",
        "adapters_paged_in": case["adapters"],
    }
    if case["role"] == "both" and (preempts or case["preemption"] == "recompute"):  # or pages come for other reasons
        expected["pages_swapped_in"] = case["preemption"] == "swap"
    least = {"adapters_paged_in": ADAPTER_SLOTS + 1}
    labels = {"handoffs": {"outcome": "done"}}
    counts = {name: metric(server, f"jaxserve_{name}_total", **labels.get(name, {})) for name in expected}
    return {name: count >= least.get(name, 1) for name, count in counts.items()}, expected


def check_a_lone_request(case, server, clients, among_others):
    """Shows that batching, the prefix cache, tenants, invariance and quantization each have their effect."""
    waited = partial(metric, server, "jaxserve_queue_time_seconds_sum")
    before = waited()
    first, again, other = (
        client.generate(PROMPTS[0], BRIEF, cache_salt="alone", progress=False)[0]
        for client in (clients[0], clients[0], clients[-1])
    )
    assert first.token_ids == again.token_ids == other.token_ids == among_others.token_ids[: BRIEF.max_tokens]
    if case["batching"] != "continuous":
        assert waited() - before >= 3 * BATCH_DELAY_MS / 1000
    hits = [output.usage.cached_tokens > 0 for output in (first, again, other)]
    assert hits == [False, case["prefix_cache"], case["prefix_cache"] and not case["tenants"]]
    if case["tenants"]:
        assert all(metric(server, "jaxserve_tenant_tokens_total", tenant=key_name(key)) for key in KEYS)
    if case["invariance"]:
        assert logprobs_of(first) == logprobs_of(again) == logprobs_of(among_others)[: BRIEF.max_tokens]
    unquantized = families.expected(family_of(case))[0]["logprobs"][: BRIEF.max_tokens]
    assert np.allclose(logprobs_of(first), unquantized, rtol=0, atol=5e-4) == (case["quantization"] == "none")


@pytest.mark.slow
@pytest.mark.rotating(one_in=len(CASES) // 2)
@pytest.mark.parametrize("case", sorted(CASES, key=engines_of), ids=pairs.label)  # so one is light and one is heavy
def test_a_case_gives_the_plain_answers_and_each_of_its_features_acts(case, tiny_llama, tmp_path):
    adapters = write_adapters(case, tmp_path) if case["adapters"] else {}
    plain = plain_answers(case, adapters, tiny_llama)
    with ExitStack() as stack:
        server = start_servers(stack, case, tmp_path, adapters, tiny_llama)
        keys = KEYS if case["tenants"] else [None]
        clients = [stack.enter_context(Client(server.address, api_key=key)) for key in keys]
        salts = "ab" if case["parallelism"] == "data" else "a"  # so that each replica is crowded
        # The first round is cold. Timing decides which requests meet, so rounds go on until every feature has acted.
        for number in range(MOST_ROUNDS):
            for answers in ask_together(case, clients, salts):
                check_answers(case, answers, plain)
            risen, expected = counters_of(case, server)
            if number and risen == expected:
                break
        assert risen == expected
        check_a_lone_request(case, server, clients, answers.outputs[0])

        info = clients[0].info()
        assert info.devices == (1 if case["parallelism"] == "none" else 2)
        assert info.options["async_scheduling"] == str(case["overlap"]).lower()
        assert ("Each device has whole experts" in server.log) == (case["parallelism"] == "expert")
        assert clients[0].stats().compilations_after_warmup == 0
        assert not any(metric(server, "jaxserve_handoffs_total", outcome=one) for one in ("failed", "refused"))


def test_the_cases_have_every_pair_that_is_not_refused():
    assert set().union(*map(pairs.pairs_of, CASES)) == set(pairs.wanted_pairs())


@pytest.mark.parametrize(("pair", "message"), pairs.REFUSED.items())
def test_a_pair_that_cannot_work_is_refused_at_start(pair, message, tmp_path):
    case = pairs.PLAIN | dict(pair)
    model, speculative = write_drafter(case, tmp_path)
    with pytest.raises(InvalidArgument, match=message):
        LLM(model, **options_of(case, speculative))
