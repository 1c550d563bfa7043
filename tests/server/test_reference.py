"""Real models over gRPC, against the greedy tokens and logprobs that transformers gives in float32."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from jaxserve import Client, SamplingParams
from jaxserve.config.options import DEFAULT_MODEL
from scripts.bench.server import Server
from tests import tiny
from tests.marks import in_ci
from tests.unreliable_hub import download_or_skip

pytestmark = pytest.mark.slow

CASES = json.loads((Path(__file__).parent.parent / "data/greedy.json").read_text())["cases"]
MODELS = sorted({case["model"] for case in CASES})
SETUPS = list(product(MODELS, ["--async-scheduling", "--no-async-scheduling"]))
PARAMS = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True, skip_special_tokens=False, logprobs=0)


@pytest.fixture(autouse=True)
def compiled_as_for_users(monkeypatch):
    for name in "JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def default_model_may_be_withheld(model):
    if model == DEFAULT_MODEL:
        download_or_skip(model)


def cases_of(model):
    return [case for case in CASES if case["model"] == model]


def check(client, cases, salt):
    outputs = client.generate([case["messages"] or case["prompt"] for case in cases], PARAMS, cache_salt=salt)
    for case, output in zip(cases, outputs, strict=True):
        assert (output.token_ids, output.text) == (case["token_ids"], case["text"]), case["case"]
        np.testing.assert_allclose([entry.logprob for entry in output.logprobs], case["logprobs"], atol=2e-3, rtol=0)
    assert client.stats().compilations_after_warmup == 0
    return outputs


@pytest.mark.parametrize(("model", "overlap"), in_ci(SETUPS, 0, 2))
def test_alone_all_at_once_and_with_prefix_hits(model, overlap):
    cases = cases_of(model)
    options = {"dtype": "float32", "max_num_seqs": len(cases), "num_pages": 256}
    with Server(model, *tiny.flags(options), overlap) as server, Client(server.address) as client:
        for case in cases:
            assert client.tokenize(case["messages"] or case["prompt"]) == case["prompt_token_ids"]
            check(client, [case], case["case"])
        check(client, cases, "together")
        hits = [output.usage.cached_tokens for output in check(client, cases, "together")]
        assert hits == [(len(case["prompt_token_ids"]) - 1) // 16 * 16 for case in cases]

        for case in (case for case in cases if case["first_eos_index"] is not None):
            (output,) = client.generate([case["messages"]], SamplingParams(temperature=0))
            assert (output.token_ids, output.finish_reason) == (
                case["token_ids"][: case["first_eos_index"] + 1],
                "stop",
            )
            assert output.text == case["text"].partition("<|im_end|>")[0]


@pytest.mark.parametrize(("model", "overlap"), in_ci(SETUPS))
def test_with_an_odd_budget_and_under_preemption(model, overlap):
    cases = sorted(cases_of(model), key=lambda case: -len(case["prompt_token_ids"]))
    # The longest prompt and any other fit the pool together, but not with their outputs.
    pages = -(-(len(cases[0]["prompt_token_ids"]) + 1) // 16) + 4
    options = {"dtype": "float32", "max_num_batched_tokens": 37, "max_num_seqs": 5, "num_pages": pages}
    with Server(model, *tiny.flags(options), overlap) as server, Client(server.address) as client:
        check(client, cases, "")
        assert client.stats().preemptions > 0
