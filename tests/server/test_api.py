"""The gRPC API and its clients, on a real front and a scripted engine."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc._cython import cygrpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import jaxserve
from jaxserve import AsyncClient, Client, Error, InvalidArgument, SamplingParams
from jaxserve.processing import sizes
from jaxserve.server.grpc_api.server import OPTIONS
from jaxserve.utils import limits
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub
from tests import tiny
from tests.scripted import script, usual_token
from tests.server.helpers import eventually, health, scripted_server

SLOTS, MAX_WAITING, CONTEXT = 8, 2100, 40000
REQUEST_MEMORY = 2**29
SLOW = script(delay=0.02)
SMALL_WINDOW = [("grpc.http2.lookahead_bytes", 1024), ("grpc.http2.bdp_probe", 0)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), tiny.LLAMA | {"max_position_embeddings": CONTEXT})
    options = {"max_num_seqs": SLOTS, "max_waiting": MAX_WAITING, "served_model_name": "tiny"}
    options["request_memory"] = REQUEST_MEMORY / 2**30
    with scripted_server(folder, *tiny.flags(options)) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    with Client(server.address, timeout=120) as client:
        yield client
        eventually(lambda: (stats := client.stats()).running == stats.waiting == stats.pages_used == 0)


@pytest.fixture
def stub(server, client):
    with grpc.insecure_channel(server.address) as channel:
        yield InferenceServiceStub(channel)


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call)
    return caught.value


def test_health_info_and_reflection(server, client):
    assert health(server) == health(server, "jaxserve.v1.InferenceService") == ("SERVING", 200)
    info = {"model": "tiny", "max_model_len": CONTEXT, "vocab_size": tiny.VOCAB, "platform": "cpu", "attention": "xla"}
    info |= {"devices": 1, "version": jaxserve.__version__, "weight_bytes": 10**6, "kv_bytes_per_token": 512}
    info |= {"kernels": {"attention": "xla"}}
    got = client.info()
    info["weights_version"] = 0
    assert got.fingerprint and got == pb.GetInfoResponse(**info, options=got.options, fingerprint=got.fingerprint)
    assert (got.options["max_model_len"], got.options["batching"]) == (str(CONTEXT), "continuous")
    assert "target_tpot_ms" not in got.options
    with grpc.insecure_channel(server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "grpc.health.v1.Health" in database.get_services()
        service = DescriptorPool(database).FindServiceByName("jaxserve.v1.InferenceService")
    assert list(service.methods_by_name) == [
        "Generate",
        "Embed",
        "Complete",
        "Abort",
        "Tokenize",
        "GetInfo",
        "GetStats",
        "UpdateWeights",
        "LoadAdapter",
        "UnloadAdapter",
        "WatchSteps",
    ]


def test_only_the_last_message_has_the_ending_and_only_the_first_has_the_prompt(stub):
    sampling = {"max_tokens": 3, "logprobs": 2, "prompt_logprobs": 0}
    first, *_, last = messages = list(
        stub.Generate(pb.GenerateRequest(prompt="FG", sampling=sampling, cache_salt=SLOW))
    )
    assert "".join(message.text for message in messages) == "FGH"
    assert [(entry.token_id, len(entry.top)) for m in messages for entry in m.logprobs] == [(40, 2), (41, 2), (42, 2)]
    assert [(entry.token_id, entry.HasField("logprob")) for entry in first.prompt_logprobs] == [(40, False), (41, True)]
    assert first.request_id and not (first.finish_reason or first.HasField("usage"))
    assert not (last.request_id or last.prompt_logprobs)
    assert (last.finish_reason, last.usage) == (pb.FINISH_REASON_LENGTH, pb.Usage(prompt_tokens=2, completion_tokens=3))


def test_client_gives_the_same_objects_as_the_in_process_llm(client, scripted_engine, tiny_llama):
    prompts = ["FG", [7, 8], [{"role": "user", "content": "Hi"}]]
    params = [
        SamplingParams(max_tokens=9, stop="IJ", n=2, logprobs=1, prompt_logprobs=0),
        *[SamplingParams(max_tokens=2)] * 2,
    ]
    outputs = client.generate(prompts, params, cache_salt="objects")
    assert outputs == jaxserve.LLM(tiny_llama).generate(prompts, params)
    assert [(sample.index, sample.text, sample.matched_stop) for sample in outputs[0].samples] == [
        (0, "FGH", "IJ"),
        (1, "FGH", "IJ"),
    ]
    assert client.tokenize("FG") == [40, 41] and client.tokenize(prompts[2])[0] == 1


def test_async_client(server, client):
    async def run():
        async with AsyncClient(server.address) as twin:
            params = SamplingParams(max_tokens=5)
            assert await twin.generate(["a", "b"], params) == client.generate(["a", "b"], params)
            assert (await twin.tokenize("F"), await twin.info()) == ([40], client.info())
            with pytest.raises(InvalidArgument, match=r"prompts\[1\]: the prompt is empty"):
                await twin.generate(["a", ""], cache_salt=SLOW)
            async for chunk in twin.stream("a", request_id="mine", cache_salt=SLOW):
                await twin.abort("mine")
                reason = chunk.finish_reason
            assert reason == "abort"
            async with aclosing(twin.stream("a", cache_salt=SLOW)) as chunks:
                await anext(chunks)
            while (await twin.stats()).running:
                await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(run(), 60))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "set one of prompt, tokens, chat"),
        ({"prompt": ""}, "empty"),
        ({"tokens": {}}, "empty"),
        ({"chat": {}}, "empty"),
        ({"tokens": {"ids": [-1]}}, "token id"),
        ({"tokens": {"ids": [tiny.VOCAB]}}, "vocabulary of 259"),
        ({"tokens": {"ids": [5] * 5_000_000}}, "context length is 40000 tokens"),
        ({"chat": {"messages": [{}] * 50_000}}, "context length is 40000 tokens"),
        ({"prompt": "secret " * 2_000_000}, "characters"),  # and above gRPC's own limit of 4 MiB
        ({"prompt": "secret " * 10_000}, "70000 tokens"),
        ({"prompt": "secret " * 20_000}, "140000 characters"),  # found from its first piece
        ({"prompt": "secret", "sampling": {"max_tokens": 0, "logprobs": 1}}, "max_tokens"),
        ({"prompt": "secret", "sampling": {"temperature": math.nan}}, "temperature"),
        ({"prompt": "secret", "sampling": {"n": 0}}, "n must"),
        ({"prompt": "secret", "sampling": {"logit_bias": {-1: 1}}}, "logit_bias"),
        ({"prompt": "secret", "sampling": {"stop": ["secret" * 10_000]}}, "256 characters"),
        ({"prompt": "secret", "request_id": "secret" * 10_000}, "request_id"),
        ({"prompt": "secret", "cache_salt": "secret" * 10_000}, "cache_salt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_request_is_invalid_argument_and_is_not_quoted(stub, fields, reason):
    error = failure(stub.Generate(pb.GenerateRequest(**fields)))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert reason in error.details() and "secret" not in error.details()


def test_malformed_message_is_invalid_argument(server):
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_stream("/jaxserve.v1.InferenceService/Generate")(b"\xff\xff")
        assert failure(call).code() == grpc.StatusCode.INVALID_ARGUMENT


def test_message_past_16_mib_is_refused(stub):
    assert failure(stub.Generate(pb.GenerateRequest(prompt="a" * 2**24))).code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_request_id_is_taken_while_live_and_abort_ends_every_index(client):
    client.abort("unknown")
    stream = client.stream("a", SamplingParams(n=SLOTS + 2), request_id="one", cache_salt=SLOW)
    next(stream)
    with pytest.raises(Error, match="request_id") as caught:
        next(client.stream("b", request_id="one"))
    assert caught.value.code == "ALREADY_EXISTS"
    client.abort("one")
    endings = [(chunk.index, chunk.finish_reason) for chunk in stream if chunk.finish_reason]
    assert sorted(endings) == [(index, "abort") for index in range(SLOTS + 2)]
    assert next(client.stream("b", request_id="one")).token_ids


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "deadline", "abort", "stop string", "disconnect"])
def test_request_is_freed_within_two_steps(server, client, how):
    """Steps are long here, so that the news takes no time beside them."""
    sampling = {"stop": ["G"] if how == "stop string" else []}
    request = pb.GenerateRequest(prompt="a", sampling=sampling, request_id=how, cache_salt=script(delay=0.4))
    with grpc.insecure_channel(server.address) as channel:
        call = InferenceServiceStub(channel).Generate(request, timeout=1.5 if how == "deadline" else None)
        next(call)
        endings = {"cancel": call.cancel, "disconnect": channel.close, "abort": lambda: client.abort(how)}
        endings |= {"deadline": lambda: failure(call), "stop string": lambda: list(call)}
        endings[how]()
        steps = client.stats().steps
        eventually(lambda: client.stats().pages_used == 0)
        time.sleep(1)
        assert client.stats().steps - steps <= 2


def test_full_queue_refuses_with_pushback_and_no_headers_then_recovers(stub, client):
    def samples(n):
        return stub.Generate(pb.GenerateRequest(prompt="a", sampling={"n": n}, cache_salt=script(delay=0.002)))

    held = [samples(124) for _ in range(17)]  # 2,108, which fills the slots and the queue exactly
    eventually(lambda: client.stats().waiting == MAX_WAITING)
    error = failure(samples(1))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "--max-waiting" in error.details()
    assert int(dict(error.trailing_metadata())["grpc-retry-pushback-ms"]) > 0
    held.pop().cancel()
    eventually(lambda: client.stats().waiting < MAX_WAITING)
    queued = samples(1)
    eventually(lambda: client.stats().waiting == MAX_WAITING - 123)
    assert queued._state.initial_metadata is None  # no headers before the first token, so gRPC could still retry
    for call in *held, queued:
        call.cancel()


def test_non_finite_logits_fail_one_request_after_its_good_tokens(client):
    neighbour = client.stream("a", SamplingParams(max_tokens=10), cache_salt=SLOW)
    tokens, received = next(neighbour).token_ids, []
    with pytest.raises(Error, match="non-finite") as caught:
        for chunk in client.stream("b", cache_salt=script(nan=3)):
            received += chunk.token_ids
    assert (caught.value.code, received) == ("INTERNAL", [40, 41, 42])
    assert tokens + [id for chunk in neighbour for id in chunk.token_ids] == list(range(40, 50))


@pytest.mark.slow
def test_stalled_reader_gets_every_token_in_order_and_holds_up_nobody(server, client):
    """With a tiny window the server's writes really block, and what piles up has to be merged."""
    count = 5000
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        request = pb.GenerateRequest(prompt="a", sampling={"max_tokens": count, "logprobs": 20})
        call = InferenceServiceStub(channel).Generate(request)
        messages = [next(call)]
        assert len(client.generate("b", SamplingParams(max_tokens=count))[0].token_ids) == count
        eventually(lambda: client.stats().pages_used == 0)  # the stalled request has left the engine too
        messages += call
    assert [id for message in messages for id in message.token_ids] == list(map(usual_token, range(count)))
    assert max(len(message.token_ids) for message in messages) == 1024


@pytest.mark.slow
def test_reader_that_never_catches_up_is_cut_off_after_a_bounded_backlog(server, client):
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        request = pb.GenerateRequest(prompt="a", sampling={"n": SLOTS, "logprobs": 20, "ignore_eos": True})
        call = InferenceServiceStub(channel).Generate(request)
        tokens = len(next(call).token_ids)
        eventually(lambda: client.stats().pages_used == 0, 120)
        with pytest.raises(grpc.RpcError, match="behind") as caught:
            for message in call:
                tokens += len(message.token_ids)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    most = REQUEST_MEMORY / limits.REQUEST_SHARES / (sizes.CHUNK + sizes.TOKEN + 21 * sizes.LOGPROB)
    assert most <= tokens < 2 * most


@pytest.mark.slow
def test_batch_keeps_going_past_a_long_answer(client):
    lengths = ([1500] + [1] * 299) * 2
    before = client.stats().steps
    outputs = client.generate(
        [[5]] * 600, [SamplingParams(max_tokens=length) for length in lengths], cache_salt=script(delay=0.006)
    )
    assert [len(output.token_ids) for output in outputs] == lengths
    assert client.stats().steps - before < 3000  # the two long ones ran side by side


def test_failed_batch_cancels_its_other_calls(client):
    with pytest.raises(InvalidArgument, match=r"prompts\[0\]"):
        client.generate(["", "a", "b"], cache_salt=SLOW)  # the fixture sees that nothing is left running


@pytest.mark.slow
def test_batch_waits_for_room_in_a_small_queue_and_any_n_can_enter(tiny_llama):
    async def run(address):
        async with AsyncClient(address) as twin:
            return await twin.generate(["a"] * 3, params, cache_salt=SLOW)

    params = SamplingParams(max_tokens=2, n=8)
    with (
        scripted_server(tiny_llama, "--max-num-seqs", 2, "--max-waiting", 2) as server,
        Client(server.address) as client,
    ):
        for outputs in client.generate(["a"] * 3, params, cache_salt=SLOW), asyncio.run(run(server.address)):
            assert [[sample.text for sample in output.samples] for output in outputs] == [["FG"] * 8] * 3


def test_another_grpc_server_cannot_share_the_port(server):
    with pytest.raises(RuntimeError, match="bind"):
        grpc.server(ThreadPoolExecutor(1)).add_insecure_port(server.address)


def test_grpc_knows_each_of_the_servers_options():
    library = Path(cygrpc.__file__).read_bytes()
    assert [name for name in OPTIONS if name.encode() + b"\0" not in library] == []


@pytest.mark.slow
def test_burst_of_2000_calls_is_queued_whole(server, client):
    async def run():
        async with AsyncClient(server.address) as twin:
            return await asyncio.gather(*(twin.generate([[5]], SamplingParams(max_tokens=2)) for _ in range(2000)))

    assert [output.token_ids for (output,) in asyncio.run(run())] == [[40, 41]] * 2000
