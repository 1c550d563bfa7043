"""Which requests are refused, and which values the engine gets for the rest."""

import json
import math

import numpy as np
import pytest

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.core.messages import Sampling
from jaxserve.core.shapes import Shapes
from jaxserve.processing.input_processor import InputProcessor
from jaxserve.processing.served_model import open_model
from scripts.bench.configs import TOY, write_config
from tests import tiny

pytestmark = pytest.mark.usefixtures("scripted_engine")

FLOATS = "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
BAD_VALUES = [
    *({name: value} for name in FLOATS for value in (math.nan, math.inf, -math.inf, -3, "1")),
    *({"max_tokens": value} for value in (0, -1, 1.5, True, 2**31)),
    *({"stop_token_ids": [id]} for id in (-1, 2**32 + 5, "1")),
    *({"logit_bias": bias} for bias in ({-1: 1}, {2**32 + 5: 1}, {1: math.nan}, {1: 101}, [1])),
    {"logit_bias": dict.fromkeys(range(1025), 1.0)},
    {"max_tokens": 0, "logprobs": 1},
    {"min_tokens": 5, "max_tokens": 4},
    {"temperature": 10**400},
    {"top_p": 0},
    {"top_p": 1.01},
    {"top_k": -1},
    {"repetition_penalty": 0},
    {"seed": 2**64},
    {"n": 0},
    {"n": 129},
    {"logprobs": 21},
    {"prompt_logprobs": 21},
    {"stop": ""},
    {"stop": ["x" * 257]},
    {"stop": ["x"] * 65},
    {"stop": ["\ud800"]},
    {"stop_token_ids": 5},
    {"stop_token_ids": [1] * 1025},
    {"ignore_eos": "no"},
]


@pytest.mark.parametrize("values", BAD_VALUES, ids=lambda values: ascii(values)[:40])
def test_bad_sampling_value_is_refused_by_name(values):
    with pytest.raises(InvalidArgument, match=next(iter(values))):
        SamplingParams(**values)


def test_values_at_their_limits_are_accepted():
    stop, bias = ["x" * 256] * 64, dict.fromkeys(range(1024), -100)
    params = SamplingParams(stop=stop, logit_bias=bias, n=128, logprobs=20, seed=2**64 - 1, top_k=np.int64(3))
    assert (params.stop, params.logit_bias, type(params.top_k)) == (tuple(stop), bias, int)


@pytest.mark.parametrize(
    ("prompt", "values", "reason"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([-1], {}, "token id"),
        ([tiny.VOCAB], {}, "prompt has token id 259, outside the vocabulary of 259"),
        ([2**32 + 5], {}, "token id"),
        ([1.5], {}, "a prompt must be"),
        (None, {}, "a prompt must be"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"role": "user"}], {}, "content must be a string"),
        ("a", {"stop_token_ids": [tiny.VOCAB]}, "stop_token_ids has token id"),
        ("a", {"logit_bias": {tiny.VOCAB: 1}}, "logit_bias has token id"),
        ([5] * 127, {"max_tokens": 2}, "length is 128 tokens .* the prompt's 127 tokens plus max_tokens 2 exceed"),
        ([5] * 127, {"min_tokens": 2}, "min_tokens 2 exceed"),
        ([5] * 128, {"max_tokens": 1}, "context length is 128 tokens"),
        ([5] * 128, {}, "context length is 128 tokens"),
        ([5] * 129, {}, "context length is 128 tokens"),
        ("a" * 10**7, {}, "10000000 characters"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_request_is_refused_and_the_next_is_served(tiny_llama, prompt, values, reason):
    llm = LLM(tiny_llama)
    with pytest.raises(InvalidArgument, match=reason):
        llm.generate([prompt], SamplingParams(**values))
    assert llm.generate("a", SamplingParams(max_tokens=2))[0].text == "FG"


@pytest.mark.parametrize("max_tokens", [1, None])
def test_the_last_position_of_the_context_can_be_filled(tiny_llama, max_tokens):
    (output,) = LLM(tiny_llama).generate([[5] * 127], SamplingParams(max_tokens=max_tokens))
    assert (len(output.token_ids), output.finish_reason) == (1, "length")


def test_request_larger_than_the_pool_is_refused_at_once(tiny_llama):
    llm = LLM(tiny_llama, num_pages=4)
    for length, max_tokens in (100, 1), (60, 50):
        with pytest.raises(InvalidArgument, match=r"64 tokens .* KV pool"):
            llm.generate([[5] * length], SamplingParams(max_tokens=max_tokens))
    assert len(llm.generate([[5] * 5])[0].token_ids) == 59


def test_without_a_tokenizer_only_ids_go_in_and_out(tmp_path):
    llm = LLM(write_config(tmp_path, TOY), load_format="dummy")
    (output,) = llm.generate([[1, 2]], SamplingParams(max_tokens=2))
    assert (output.text, output.token_ids) == ("", [40, 41])
    with pytest.raises(InvalidArgument, match="no tokenizer"):
        llm.generate("text")
    with pytest.raises(InvalidArgument, match="stop needs a tokenizer"):
        llm.generate([[1]], SamplingParams(stop="x"))


def process(folder, params, **options):
    shapes = Shapes(context=100, slots=1, max_num_batched_tokens=8, page_size=16, pages=8)
    return InputProcessor(open_model(Options(model=str(folder), **options)), shapes).process([5, 6], params)


def test_unset_values_come_from_the_generation_config_and_zero_is_not_unset(tmp_path):
    folder = tiny.write_model(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 7, "max_new_tokens": 500}))
    spec = process(folder, SamplingParams(seed=0)).spec
    assert (spec.sampling, spec.max_total_tokens) == (Sampling(seed=0, temperature=0.5, top_k=7), 100)
    spec = process(folder, SamplingParams(seed=0, temperature=0, top_k=0, max_tokens=3)).spec
    assert (spec.sampling, spec.max_total_tokens) == (Sampling(seed=0, temperature=0, top_k=0), 5)
    assert process(folder, SamplingParams(seed=0), generation_config="vllm").spec.sampling == Sampling()

    (other := tmp_path / "other").mkdir()
    (other / "generation_config.json").write_text(json.dumps({"top_p": 0.5, "max_new_tokens": 4}))
    spec = process(folder, SamplingParams(seed=0), generation_config=str(other)).spec
    assert (spec.sampling, spec.max_total_tokens) == (Sampling(top_p=0.5), 6)


def test_engine_seed_fixes_the_seeds_of_requests_that_bring_none(tiny_llama):
    seeds = [process(tiny_llama, SamplingParams(), seed=seed).spec.sampling.seed for seed in (1, 1, 2, None, None)]
    assert seeds[0] == seeds[1] and len(set(seeds)) == 4
