"""Every reply says which weights made it, on every protocol, and across replicas and restarts."""

import asyncio
import json

import grpc
import psutil
import pytest
from jetstream.core.proto import jetstream_pb2, jetstream_pb2_grpc
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from jaxserve import LLM, Chunk, Client, InvalidArgument, SamplingParams
from jaxserve.cli import main
from jaxserve.core.outputs import collect, join
from jaxserve.rpc.convert import chunk_from_proto, chunk_to_proto
from jaxserve.v1 import inference_pb2 as pb
from tests import tiny
from tests.scripted import script, usual_token
from tests.server.helpers import eventually, http, metric, scripted_server

CHAT = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 40},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 40},
    "/v1/responses": {"input": "a", "max_output_tokens": 40},
    "/v1/messages": {"messages": CHAT, "max_tokens": 40},
}
ONE = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    tiny.write_model(folder / "new")
    with scripted_server(tiny_llama, "--data-parallel-size", 2, "--allow-weight-updates", folder) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address, timeout=120) as client:
        yield client


def stated_versions(reply):
    """Returns the version in a whole reply, or in each event that has one."""
    assert reply.status_code == 200, reply.text
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")] or [reply.json()]
    holders = [event.get("response") or event.get("message") or event for event in events]
    return [holder["weights_version"] for holder in holders if "weights_version" in holder]


def test_joined_chunks_keep_each_tokens_version_over_the_wire():
    chunks = [Chunk(token_ids=[5] * count, weights_version=version) for count, version in ((2, 3), (1, 0), (2, 4))]
    nested = join([join(chunks[:2]), chunks[2], Chunk(weights_version=4)])
    assert nested.token_versions == chunk_from_proto(chunk_to_proto(nested)).token_versions == [3, 3, 0, 4, 4]
    plain = chunk_to_proto(join([chunks[1], chunks[1]]))
    assert plain.HasField("weights_version") and not plain.token_versions
    assert chunk_from_proto(plain).token_versions == [0, 0]


def test_an_llm_tokenizes_and_gives_each_sample_its_prompt(tiny_llama, scripted_engine):
    llm = LLM(tiny_llama)
    for prompt in "Hi", CHAT:
        (output,) = llm.generate([prompt], SamplingParams(n=2, max_tokens=2))
        assert [sample.prompt_token_ids for sample in (output, *output.samples)] == [llm.tokenize(prompt)] * 3
    assert llm.tokenize("Hi") == tiny.byte_tokenizer().encode("Hi").ids
    for settings in {"version": -1}, {"version": "3"}, {"version": 2**60}, {"pause": "no"}:
        with pytest.raises(InvalidArgument, match=next(iter(settings))):
            llm.update_weights({}, **settings)
    assert (llm.weights_version, llm.update_weights({}), llm.generate("a", ONE)[0].weights_version) == (0, 1, 1)


@pytest.mark.slow
def test_every_protocol_and_a_file_of_requests_give_the_version(server, client, tmp_path):
    assert client.update_weights("new", version=41) == 41
    with pytest.raises(InvalidArgument, match="version must be"):
        client._call(client._stub.UpdateWeights, pb.UpdateWeightsRequest(path="new", version=-1))
    assert client.update_weights("new") == client.info().weights_version == 42

    (output,) = client.generate([CHAT], SamplingParams(n=2, max_tokens=2))
    expected = client.tokenize(CHAT), [42, 42]
    assert [(sample.prompt_token_ids, sample.token_versions) for sample in output.samples] == [expected] * 2
    embedded = client._stub.Embed(pb.EmbedRequest(inputs=[{"prompt": "a"}]))
    assert embedded.weights_version == embedded.embeddings[0].weights_version == 42

    bodies = [(url, body | {"stream": stream}) for url, body in BODIES.items() for stream in (False, True)]
    bodies += [("/v1/embeddings", {"input": "a"}), ("/v1/rerank", {"query": "a", "documents": ["b"]})]
    with http(server) as web:
        for url, body in bodies:
            reply = web.post(url, json=body)
            assert set(stated_versions(reply)) == {42} and "_versions" not in reply.text, url

    with grpc.insecure_channel(server.address) as channel:
        vllm = vllm_engine_pb2_grpc.VllmEngineStub(channel)
        decode = jetstream_pb2.DecodeRequest(text_content={"text": "a"}, max_tokens=1)
        calls = [
            jetstream_pb2_grpc.OrchestratorStub(channel).Decode(decode),
            vllm.Generate(vllm_engine_pb2.GenerateRequest(text="a", sampling_params={"max_tokens": 1})),
        ]
        assert all(map(list, calls))
        calls.append(vllm.Embed.with_call(vllm_engine_pb2.EmbedRequest(tokenized={"input_ids": [5]}))[1])
        assert [dict(call.trailing_metadata())["weights-version"] for call in calls] == ["42"] * 3

    (tmp_path / "in.txt").write_text("a\n")
    files = "--input", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl"
    assert not main(["generate", "--server", server.address, "--max-tokens", "1", *map(str, files)])
    assert json.loads((tmp_path / "out.jsonl").read_text())["weights_version"] == 42


@pytest.mark.slow
def test_paused_replies_say_which_tokens_came_from_which_version(server, client, tmp_path):
    old = client.info().weights_version
    (delay := tmp_path / "delay").write_text("0.1")  # a request outlasts the update, and is then let go
    salt = script(delay=str(delay))
    limits = {"max_tokens": 100, "max_output_tokens": 100}

    def post(url):
        with http(server) as web:
            body = {name: limits.get(name, value) for name, value in BODIES[url].items()}
            return web.post(url, json=body | {"cache_salt": salt}, timeout=120).json()

    async def run():
        posts = [asyncio.to_thread(post, url) for url in BODIES]
        return (await asyncio.gather(asyncio.to_thread(update), *posts))[1:]

    def update():
        try:
            eventually(lambda: metric(server, "jaxserve_time_to_first_token_seconds_count") == begun + len(BODIES))
            assert client.update_weights("new", pause=True) == old + 1
        finally:
            delay.write_text("0")

    stream = client.stream("a", SamplingParams(max_tokens=100), cache_salt=salt)
    first = next(stream)
    begun = metric(server, "jaxserve_time_to_first_token_seconds_count")
    replies = asyncio.run(run())
    output = collect([first, *stream])
    assert output.token_ids == list(map(usual_token, range(100)))
    assert {output.weights_version, *(reply["weights_version"] for reply in replies)} == {old + 1}
    for versions in output.token_versions, *(reply.get("choices", [reply])[0]["token_versions"] for reply in replies):
        cut = versions.count(old)
        assert 0 < cut < 100 and versions == [old] * cut + [old + 1] * (100 - cut)


@pytest.mark.slow
def test_restarted_engines_keep_the_version(server, client):
    version = client.update_weights("new")
    restarts = metric(server, "jaxserve_engine_restarts_total")
    stream = client.stream("a", SamplingParams(max_tokens=60), cache_salt=script(delay=0.01))
    first = next(stream)
    for engine in psutil.Process(server.process.pid).children():
        engine.kill()
    assert collect([first, *stream]).token_versions == [version] * 60
    eventually(lambda: metric(server, "jaxserve_engine_restarts_total") == restarts + 2)
    eventually(lambda: metric(server, "jaxserve_replicas_up") == 2)
    outputs = client.generate([[id] for id in range(8)], ONE, cache_salt=script(delay=0.01))
    assert {client.info().weights_version, *(output.weights_version for output in outputs)} == {version}
