"""A busy server, as its callers and its operator see it: fair shares, and refusals with a time to retry."""

import json
from contextlib import ExitStack

import grpc
import pytest

from jaxserve import Client, SamplingParams
from jaxserve.compat import jetstream_pb2, jetstream_pb2_grpc, vllm_pb2, vllm_pb2_grpc
from jaxserve.processing.tenants import key_name
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub
from tests.scripted import script
from tests.server.helpers import eventually, http, metric, scripted_server
from tests.tools.sim.helpers import command

pytestmark = pytest.mark.slow

KEYS = FLOODER, OTHER = "secret-one", "secret-two"
SLOW = script(delay=0.05)
MAX_WAITING = 200


def bearer(key):
    return [("authorization", f"Bearer {key}")]


def start(model, *flags):
    return scripted_server(
        model, "--api-key", ",".join(KEYS), "--max-num-seqs", 1, "--max-waiting", MAX_WAITING, *flags
    )


@pytest.fixture
def server(tiny_llama):
    with start(tiny_llama, "--tenant-weight", f"{OTHER}=3") as server:
        yield server


def flood(server, stack, samples, tokens):
    """Has the engine measure slow steps, and then queues samples. Returns a channel."""
    channel = stack.enter_context(grpc.insecure_channel(server.address))
    client = stack.enter_context(Client(server.address, api_key=FLOODER))
    eventually(lambda: client.stats().running == client.stats().waiting == 0)
    client.generate("a", SamplingParams(max_tokens=10), cache_salt=SLOW, progress=False)
    for count in samples:
        sampling = {"n": count, "max_tokens": tokens, "ignore_eos": True}
        request = pb.GenerateRequest(prompt="a", sampling=sampling, cache_salt=SLOW)
        stack.callback((call := InferenceServiceStub(channel).Generate(request, metadata=bearer(FLOODER))).cancel)
        next(call) if count == samples[0] else None
    eventually(lambda: client.stats().waiting > sum(samples) - 20)
    return channel


def pushback(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    return int(dict(caught.value.trailing_metadata())["grpc-retry-pushback-ms"]), caught.value.details()


def test_a_flood_is_refused_while_another_tenant_is_served_and_no_key_is_shown(server):
    with ExitStack() as stack:
        stub = InferenceServiceStub(flood(server, stack, [128, 127], tokens=20))
        request = pb.GenerateRequest(prompt="abc", sampling={"max_tokens": 2}, priority=-1)
        assert "--max-waiting" in pushback(lambda: stub.Generate(request, metadata=bearer(FLOODER)))[1]
        before = metric(server, "jaxserve_tenant_tokens_total")
        assert list(stub.Generate(request, metadata=bearer(OTHER)))[-1].usage.completion_tokens == 2
        assert metric(server, "jaxserve_tenant_requests_waiting", tenant=key_name(FLOODER)) > 100
        assert metric(server, "jaxserve_tenant_tokens_total", tenant=key_name(OTHER)) == 5 < before
        assert metric(server, "jaxserve_preemptions_total") == 0
        refused = {"tenant": key_name(FLOODER), "code": "RESOURCE_EXHAUSTED"}
        assert metric(server, "jaxserve_tenant_requests_total", **refused) >= 1
        shown = stack.enter_context(http(server)).get("/metrics").text + server.log
    assert "secret" not in shown and key_name(OTHER) in server.log


def test_every_grpc_protocol_refuses_a_deadline_that_the_queue_would_outlast(tiny_llama):
    with start(tiny_llama) as server, ExitStack() as stack:  # its own, which has measured only slow steps
        channel = flood(server, stack, [128], tokens=100)  # which take ten minutes
        own, settings = InferenceServiceStub(channel), {"timeout": 30, "metadata": bearer(FLOODER)}
        whole = pb.CompleteRequest(url="/v1/completions", body=json.dumps({"prompt": ["a", "b"]}).encode())
        calls = (
            lambda: own.Generate(pb.GenerateRequest(prompt="a"), **settings),
            lambda: [own.Complete(whole, **settings)],
            lambda: vllm_pb2_grpc.VllmEngineStub(channel).Generate(vllm_pb2.GenerateRequest(text="a"), **settings),
            lambda: jetstream_pb2_grpc.OrchestratorStub(channel).Decode(
                jetstream_pb2.DecodeRequest(text_content={"text": "a"}), **settings
            ),
        )
        for milliseconds, message in map(pushback, calls):
            assert milliseconds >= 100 and "deadline" in message
        assert metric(server, "jaxserve_late_refusals_total") == len(calls)


def test_every_http_protocol_refuses_a_request_that_would_miss_the_target(tiny_llama):
    messages = [{"role": "user", "content": "a"}]
    bodies = {
        "completions": {"prompt": "a"},
        "chat/completions": {"messages": messages},
        "responses": {"input": "a"},
        "messages": {"messages": messages, "max_tokens": 1},
    }
    with start(tiny_llama, "--target-ttft-ms", 20_000) as server, ExitStack() as stack:
        flood(server, stack, [128], tokens=100)
        web = stack.enter_context(http(server, headers=bearer(FLOODER)))
        for route, body in bodies.items():
            reply = web.post(f"/v1/{route}", json=body | {"stream": True, "model": str(tiny_llama)})
            assert (reply.status_code, "--target-ttft-ms" in reply.text) == (429, True)
            assert int(reply.headers["retry-after"]) >= 1


def test_bench_sends_each_tenants_conversations_with_its_key_and_as_simulate_does(tiny_llama, tmp_path):
    load = "--num-prompts 4 --num-tenants 2 --input-len 33 --output-len 4 --turns 3 --turn-len 12 --pause-ms 5"
    with start(tiny_llama) as server:
        (measured,) = command(tmp_path, f"bench --server {server.address} {load} --tenant-keys {FLOODER} {OTHER}")[
            "runs"
        ]
        tokens = [metric(server, "jaxserve_tenant_tokens_total", tenant=key_name(key)) for key in KEYS]
    (modelled,) = command(tmp_path, f"simulate --weights-gb 1 --kv-mib 1 --page-size 16 {load}")["runs"]
    for run in measured, modelled:
        assert (run["total_input_tokens"], run["computed_prompt_tokens"]) == (4 * (33 + 49 + 65), 4 * (33 + 17 + 17))
        assert [tenant["completed"] for tenant in run["tenants"].values()] == [6, 6]
    assert tokens == [2 * (67 + 12)] * 2
