"""`VllmEngine`, through the stubs of smg-grpc-proto."""

import hashlib
import io
import json
import time
import zipfile

import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

import jaxserve
from tests import tiny
from tests.server.grpc_api.servers import BOS, CONTEXT, MODEL_DEFAULTS, SLOTS, failure, ids_of, with_fields
from tests.server.helpers import eventually


def request(prompt=(10, 11, 12), stream=False, fields=None, **sampling):
    given = {"text": prompt} if isinstance(prompt, str) else {"tokenized": {"input_ids": prompt}}
    return pb.GenerateRequest(**given, stream=stream, sampling_params={"max_tokens": 5} | sampling, **fields or {})


def complete(parrot, *arguments, **keywords):
    (message,) = parrot.vllm.Generate(request(*arguments, **keywords))
    return message.complete


def endless(parrot, name, stream=True, prompt=(10, 11, 12)):
    return parrot.vllm.Generate(request(prompt, stream, {"request_id": name}, max_tokens=None))


def load(parrot):
    (one,) = parrot.vllm.GetLoads(pb.GetLoadsRequest()).loads
    return one


def test_without_stream_there_is_one_whole_message(parrot):
    assert complete(parrot) == pb.GenerateComplete(
        output_ids=[10, 11, 12, 10, 11], finish_reason="length", prompt_tokens=3, completion_tokens=5
    )


def test_chunks_are_deltas_and_the_last_message_is_the_whole(parrot):
    *messages, last = parrot.vllm.Generate(request(stream=True, max_tokens=300))
    chunks = [message.chunk for message in messages]
    assert {message.WhichOneof("response") for message in messages} == {"chunk"}
    assert [id for chunk in chunks for id in chunk.token_ids] == last.complete.output_ids == [10, 11, 12] * 100
    assert all(chunk.completion_tokens == len(chunk.token_ids) > 0 and chunk.prompt_tokens == 3 for chunk in chunks)
    assert (last.complete.finish_reason, last.complete.completion_tokens) == ("length", 300)


def test_text_gets_the_tokenizers_bos_and_ids_do_not(parrot):
    assert complete(parrot, "ab", max_tokens=3).output_ids == [BOS, *ids_of("ab")]
    assert complete(parrot, ids_of("ab"), max_tokens=2).output_ids == ids_of("ab")


@pytest.mark.parametrize("stream", [False, True])
def test_every_sample_has_its_own_ending_and_all_the_logprobs(parrot, stream):
    messages = list(parrot.vllm.Generate(request(stream=stream, n=3, max_tokens=4, logprobs=2, prompt_logprobs=1)))
    wholes = [message.complete for message in messages if message.HasField("complete")]
    assert sorted(whole.index for whole in wholes) == [0, 1, 2]
    assert stream or [message.complete.index for message in messages] == [0, 1, 2]
    output = pb.OutputLogProbs(
        token_ids=[10, 11, 12, 10],
        token_logprobs=[-2.5, -2.75, -3, -2.5],
        top_logprobs=[{"token_ids": [0, 1], "values": [0, -0.25]}] * 4,
    )
    prompt = pb.InputLogProbs(
        token_ids=[10, 11, 12],
        token_logprobs=[{}, {"value": -2.75}, {"value": -3}],
        top_logprobs=[{}, *[{"token_ids": [0], "values": [0]}] * 2],
    )
    assert [(whole.output_logprobs, whole.input_logprobs) for whole in wholes] == [(output, prompt)] * 3
    for index in range(3 * stream):
        first, *rest = (m.chunk for m in messages if m.HasField("chunk") and m.chunk.index == index)
        assert first.input_logprobs == prompt and not any(chunk.HasField("input_logprobs") for chunk in rest)
        assert [value for c in (first, *rest) for value in c.output_logprobs.token_logprobs] == output.token_logprobs


def test_zero_logprobs_gives_the_chosen_tokens_alone(parrot):
    whole = complete(parrot, max_tokens=1, logprobs=0, prompt_logprobs=0)
    assert whole.output_logprobs == pb.OutputLogProbs(token_ids=[10], token_logprobs=[-2.5])
    assert len(whole.input_logprobs.token_logprobs) == 3 and not whole.input_logprobs.top_logprobs


@pytest.mark.parametrize(
    ("prompt", "sampling", "tokens", "reason", "matched"),
    [
        ([10, tiny.END, 12], {}, 2, "stop", {}),
        ([10, tiny.END, 12], {"ignore_eos": True}, 5, "length", {}),
        ([10, 11, 12], {"stop_token_ids": [11]}, 2, "stop", {"matched_token_id": 11}),
        ([10, 0, 12], {"stop_token_ids": [0]}, 2, "stop", {"matched_token_id": 0}),
        (ids_of("abcd"), {"stop": ["bc"]}, 3, "stop", {"matched_stop_str": "bc"}),
        (ids_of("a<s>b"), {"stop": ["<s>"]}, 2, "stop", {"matched_stop_str": "<s>"}),
        (ids_of("a<s>b"), {"stop": ["<s>"], "skip_special_tokens": True}, 5, "length", {}),
    ],
)
def test_the_ending_says_what_matched(parrot, prompt, sampling, tokens, reason, matched):
    whole = complete(parrot, prompt, **sampling)
    assert (whole.output_ids, whole.finish_reason) == ((prompt * 2)[:tokens], reason)
    assert {field.name: value for field, value in whole.ListFields() if field.containing_oneof} == matched


def test_fields_left_out_are_neutral_and_not_the_models_defaults(parrot):
    (message,) = parrot.vllm.Generate(pb.GenerateRequest(tokenized={"input_ids": [tiny.END]}))
    seen = parrot.last_request()
    assert message.complete.finish_reason == "stop" and seen["max_total_tokens"] == CONTEXT
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert {name: seen["sampling"][name] for name in MODEL_DEFAULTS} == neutral


def test_every_sampling_field_reaches_the_engine(parrot):
    given = {"temperature": 0, "top_p": 0.5, "top_k": 3, "min_p": 0.25, "seed": 0, "min_tokens": 2, "logprobs": 1}
    given |= {"repetition_penalty": 2, "presence_penalty": -1, "frequency_penalty": 0.75, "prompt_logprobs": 0}
    complete(parrot, **given, logit_bias={9: -4})
    unmasked = {"grammar": "", "slow_grammar": False, "allowed": "", "bad_words": [], "thought_limit": None}
    assert parrot.last_request()["sampling"] == given | {"logit_bias": {"9": -4}} | unmasked


@pytest.mark.parametrize(
    ("constraint", "sign"),
    [({"regex": "a+b"}, "/a+b/"), ({"json_object": True}, '"object"'), ({"choice": {"choices": ["yes"]}}, "yes")],
)
def test_a_constraint_reaches_the_engine(parrot, constraint, sign):
    complete(parrot, max_tokens=1, **constraint)
    assert sign in parrot.last_request()["sampling"]["grammar"]


def test_a_negative_seed_is_a_seed_but_minus_one_is_none(parrot):
    def seed_for(seed):
        complete(parrot, seed=seed)
        return parrot.last_request()["sampling"]["seed"]

    assert seed_for(-2) == seed_for(-2) != seed_for(2)
    assert seed_for(-1) != seed_for(-1)


def test_truncation_keeps_the_end_of_the_prompt(parrot):
    assert complete(parrot, truncate_prompt_tokens=2, max_tokens=2).output_ids == [11, 12]
    assert complete(parrot, "abc", truncate_prompt_tokens=2, max_tokens=2).output_ids == ids_of("bc")
    assert complete(parrot, [10] * 100_000, truncate_prompt_tokens=2).prompt_tokens == 2
    assert complete(parrot, truncate_prompt_tokens=9).prompt_tokens == 3
    whole = complete(parrot, [10] * CONTEXT + [11, tiny.END], truncate_prompt_tokens=-1, max_tokens=CONTEXT - 2)
    assert (whole.prompt_tokens, whole.output_ids) == (2, [11, tiny.END])


def test_values_that_ask_for_nothing_pass(parrot):
    fields = {"data_parallel_rank": 0, "kv_transfer_params_json": "{}", "mm_inputs": {}, "media_refs": {}}
    sampling = {"json_object": False, "top_k": 2**32 - 1, "grammar_from_first_token": True}
    sampling |= {"include_stop_str_in_output": True, "spaces_between_special_tokens": True}
    assert complete(parrot, fields=fields | {"kv_transfer_params": {}}, **sampling) == complete(parrot)


@pytest.mark.parametrize(
    ("named", "message"),
    [
        *((name, request(**{name: "("})) for name in ("json_schema", "regex", "grammar", "structural_tag")),
        ("regex", request(regex="")),
        ("choice", request(choice={"choices": []})),
        ("mm_inputs", request(fields={"mm_inputs": {"mm_hashes": ["a"]}})),
        ("extra_mm_inputs", request(fields={"extra_mm_inputs": [{"mm_hashes": ["a"]}]})),
        ("media_refs", request(fields={"media_refs": {"items": [{"url": "data:,"}]}})),
        ("kv_transfer_params", request(fields={"kv_transfer_params": {"remote_port": 1}})),
        ("kv_transfer_params_json", request(fields={"kv_transfer_params_json": '{"do_remote_decode": true}'})),
        ("data_parallel_rank", request(fields={"data_parallel_rank": 1})),
        ("field 15 of GenerateRequest", with_fields(request(), b"\x78\x01")),
        ("field 31 of SamplingParams", with_fields(request(), b"\x22\x03\xf8\x01\x01")),
        ("a field of GenerateRequest", with_fields(request(), b"\x78\x01" * 40000)),
        ("logprobs", request(logprobs=-1)),
        ("max_tokens", request(max_tokens=0)),
        ("max_tokens", request(max_tokens=CONTEXT)),
        ("temperature", request(temperature=float("nan"))),
        ("truncate_prompt_tokens", request(truncate_prompt_tokens=0)),
        ("vocabulary", request([tiny.VOCAB])),
        ("context", request([10] * (CONTEXT + 1))),
        ("empty", request([])),
        ("no prompt", pb.GenerateRequest()),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(parrot, named, message):
    code, text = failure(parrot.vllm.Generate, message)
    assert code == "INVALID_ARGUMENT" and named in text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("StartProfile", common_pb2.StartProfileRequest(num_steps=1)),
        ("StopProfile", common_pb2.StopProfileRequest()),
        ("SubscribeKvEvents", common_pb2.SubscribeKvEventsRequest()),
    ],
)
def test_a_method_that_is_lacking_says_so(parrot, name, message):
    code, text = failure(getattr(parrot.vllm, name), message)
    assert code == "UNIMPLEMENTED" and text.startswith(name)


def test_abort_ends_the_named_calls_with_what_they_had(parrot):
    streamed, unary = endless(parrot, "one"), endless(parrot, "two", stream=False)
    first = next(streamed)
    eventually(lambda: load(parrot).num_running_reqs == 2)
    assert failure(parrot.vllm.Generate, request(fields={"request_id": "one"}))[0] == "ALREADY_EXISTS"
    parrot.vllm.Abort(pb.AbortRequest(request_ids=["one", "unknown", "two"]))
    (*chunks, last), (only,) = streamed, unary
    assert last.complete.finish_reason == only.complete.finish_reason == "abort"
    assert last.complete.output_ids == [id for message in (first, *chunks) for id in message.chunk.token_ids]


def test_loads_count_the_queue_and_a_cancel_empties_it(parrot):
    calls = [endless(parrot, f"runs-{number}", stream=False) for number in range(SLOTS)]
    eventually(lambda: load(parrot).num_running_reqs == SLOTS)
    calls.append(endless(parrot, "waits", prompt=[10] * 1000))
    busy = eventually(lambda: (now := load(parrot)).num_waiting_reqs and now)
    assert (busy.num_running_reqs, busy.num_total_reqs, busy.max_running_requests) == (SLOTS, SLOTS + 1, SLOTS)
    assert busy.num_waiting_uncached_tokens == round(1000 * (1 - busy.cache_hit_rate)) > 0
    assert 0 < busy.token_usage == busy.num_used_tokens / busy.max_total_num_tokens
    assert parrot.vllm.GetServerInfo(pb.GetServerInfoRequest()).active_requests == SLOTS + 1
    for call in calls:
        call.cancel()
    eventually(lambda: (now := load(parrot)).num_total_reqs == now.num_waiting_uncached_tokens == 0, seconds=2)
    assert failure(parrot.vllm.GetLoads, pb.GetLoadsRequest(dp_rank=1))[0] == "INVALID_ARGUMENT"


@pytest.mark.slow
def test_loads_give_the_rates_since_an_earlier_call(parrot):
    time.sleep(1)
    load(parrot)
    assert [complete(parrot, [20] * 40, max_tokens=50).cached_tokens for _ in range(2)] == [0, 32]
    time.sleep(1)
    now = load(parrot)
    assert now.cache_hit_rate == 32 / 80 and 10 < now.gen_throughput <= 100


def test_a_flush_forgets_cached_prompts(parrot):
    def cached():
        *_, chunk, last = parrot.vllm.Generate(request([21] * 40, stream=True))
        assert chunk.chunk.cached_tokens == last.complete.cached_tokens
        return last.complete.cached_tokens

    assert [cached(), cached()] == [0, 32]
    assert parrot.vllm.FlushCache(common_pb2.FlushCacheRequest()).success
    assert [cached(), cached()] == [0, 32]


def test_a_router_can_learn_the_model_and_the_server(parrot):
    model = parrot.vllm.GetModelInfo(pb.GetModelInfoRequest())
    assert json.loads(model.default_sampling_params_json) == MODEL_DEFAULTS
    model.ClearField("default_sampling_params_json")
    facts = {"model_path": str(parrot.folder), "tokenizer_path": str(parrot.folder), "served_model_name": "polly"}
    facts |= {"max_context_length": CONTEXT, "max_req_input_len": CONTEXT, "vocab_size": tiny.VOCAB}
    facts |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "is_generation": True}
    assert model == pb.GetModelInfoResponse(**facts, bos_token_id=BOS, eos_token_ids=[tiny.END])
    server = parrot.vllm.GetServerInfo(pb.GetServerInfoRequest())
    facts = {"server_type": "vllm-grpc", "data_parallel_size": 1, "max_num_seqs": SLOTS, "block_size": 16}
    facts |= {"attention_backend": "xla", "model_dtype": "torch.float32", "kv_cache_dtype": "auto"}
    assert server == pb.GetServerInfoResponse(**facts, uptime_seconds=server.uptime_seconds) and server.uptime_seconds
    loads = parrot.vllm.GetLoads(pb.GetLoadsRequest(dp_rank=0, include=["core"]))
    assert (loads.version, loads.dp_rank_count) == (jaxserve.__version__, 1)


def test_the_tokenizer_comes_as_a_zip_with_its_digest_last(parrot):
    *pieces, last = parrot.vllm.GetTokenizer(common_pb2.GetTokenizerRequest())
    data = b"".join(piece.data for piece in (*pieces, last))
    assert pieces and not any(piece.sha256 for piece in pieces) and last.sha256 == hashlib.sha256(data).hexdigest()
    archive = zipfile.ZipFile(io.BytesIO(data))
    names = "tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json"
    expected = {name: (parrot.folder / name).read_bytes() for name in names}
    assert {name: archive.read(name) for name in archive.namelist()} == expected
