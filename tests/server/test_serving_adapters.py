"""Adapters through real servers: every protocol, loading, a lost engine, a handoff, replicas and several hosts."""

import json
import shutil
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

from jaxserve import Client, Error, SamplingParams
from jaxserve.cli import main
from jaxserve.compat import jetstream_pb2, jetstream_pb2_grpc
from jaxserve.core.outputs import collect
from tests import tiny
from tests.adapters import with_whole_head, write_adapter
from tests.distributed.groups import hosts, split_servers
from tests.forked import ForkedServer
from tests.server.helpers import eventually, http, metric, scripted_server

pytestmark = pytest.mark.slow

FLAGS = tiny.flags(tiny.OPTIONS | {"max_num_seqs": 1, "max_num_batched_tokens": 1, "max_loras": 1})
GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("allowed")
    for name in "lora", "lora_with_patterns", "lora_on_gpt2":
        write_adapter(root / name, name)
    return root


@pytest.fixture(scope="module")
def server(tiny_llama, root):
    named = "--served-model-name", "tiny", "--lora-modules", f"sql={root / 'lora'}"
    with ForkedServer(tiny_llama, *FLAGS, *named, "--allow-weight-updates", root) as server:
        yield server
        assert "Traceback" not in server.log and metric(server, "jaxserve_compilations_after_warmup_total") == 0


@pytest.fixture
def client(server):
    with Client(server.address, timeout=300) as client:
        yield client


def assert_scores(client, adapter, expected):
    (output,) = client.generate([tiny.PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0), adapter=adapter)
    found = [entry.logprob for entry in output.prompt_logprobs[1:]]
    np.testing.assert_allclose(found, tiny.expected_logprobs(expected), atol=2e-3, rtol=0)


def test_an_adapter_s_whole_head_is_compared_with_the_updated_weights(client, root):
    old = tiny.make_weights()
    for name, weights in ("old", old), ("new", old | {"lm_head.weight": old["lm_head.weight"] * 2}):
        tiny.write_model(root / name, weights=weights)
    with_whole_head(root / "with_old_head", old)
    client.update_weights("new")
    try:
        with pytest.raises(Error, match="differs from the base's"):
            client.load_adapter("stale", "with_old_head")
    finally:
        client.update_weights("old")


def test_every_protocol_chooses_an_adapter_by_its_name(server, client):
    assert_scores(client, "sql", "lora")
    assert_scores(client, "", "untied")
    chat = [{"role": "user", "content": "a"}]
    base, tuned = client.generate([chat, chat], GREEDY, adapter=["tiny", "sql"])
    assert base.text != tuned.text
    common = {"model": "sql", "temperature": 0, "ignore_eos": True}
    with http(server) as web:
        for path, body in {
            "completions": {"prompt": client.tokenize(chat), "max_tokens": 6},
            "chat/completions": {"messages": chat, "max_tokens": 6},
            "responses": {"input": chat, "max_output_tokens": 6},
            "messages": {"messages": chat, "max_tokens": 6},
        }.items():
            reply = web.post(f"/v1/{path}", json=common | body).json()
            assert reply["model"] == "sql" and json.dumps(tuned.text) in json.dumps(reply), path
            assert web.post(f"/v1/{path}", json=body | {"model": "absent"}).status_code == 404
        cards = web.get("/v1/models").json()["data"]
        assert [(card["id"], card.get("parent")) for card in cards] == [("tiny", None), ("sql", "tiny")]
        assert web.get("/v1/models/sql").json() == cards[1]
    with grpc.insecure_channel(server.address) as channel:
        tokens = {"token_ids": client.tokenize(chat)}
        request = jetstream_pb2.DecodeRequest(token_content=tokens, has_bos=True, max_tokens=1, lora_adapter_id="sql")
        (reply,) = jetstream_pb2_grpc.OrchestratorStub(channel).Decode(request)
        assert reply.stream_content.samples[0].token_ids == tuned.token_ids[:1] != base.token_ids[:1]
    with pytest.raises(Error, match="no adapter 'absent'; it has sql") as refusal:
        client.generate("a", adapter="absent")
    assert refusal.value.code == "NOT_FOUND"


def test_adapters_come_and_go_and_a_bad_one_changes_nothing(server, client, tiny_llama):
    with http(server) as web:

        def load(name, path, **more):
            return web.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **more})

        assert load("new", "lora").json()["id"] == "new"
        misfit = load("new", "lora_on_gpt2", load_inplace=True)
        assert misfit.status_code == 400 and "the adapter 'new'" in misfit.text
        assert [load("new", path).status_code for path in (tiny_llama, "..", "lora_with_patterns")] == [403, 403, 409]
        assert_scores(client, "new", "lora")
        before = client.info()
        assert load("new", "lora_with_patterns", load_inplace=True).is_success
        assert_scores(client, "new", "lora_with_patterns")
        after = client.info()
        assert before.fingerprint == after.fingerprint and before.adapters["new"] != after.adapters["new"]
        assert [web.post("/v1/unload_lora_adapter", json={"lora_name": "new"}).status_code for _ in "12"] == [200, 404]
    assert list(client.info().adapters) == ["sql"]


def test_files_and_bench_name_adapters_and_a_changed_one_is_not_resumed(server, client, tmp_path, capsys):
    client.load_adapter("rows", "lora")
    rows = {"prompt": "a"}, {"prompt": "a", "adapter": "rows"}, {"prompt": "a", "model": "tiny"}
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = "--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")
    command = (
        "generate",
        "--server",
        server.address,
        *files,
        "--adapter",
        "sql",
        "--max-tokens",
        "6",
        "--temperature",
        "0",
    )
    assert main(command) == main(command) == 0
    texts = [json.loads(line)["text"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert texts[0] == texts[1] != texts[2]
    client.load_adapter("rows", "lora_with_patterns", replace=True)
    assert main(command) == 2 and "(1 in all)" in capsys.readouterr().err

    paged = client.stats().adapters_paged_in
    bench = "bench", "--server", server.address, "--num-prompts", "4", "--input-len", "2", "--output-len", "2"
    assert main([*bench, "--max-concurrency", "1", "--adapter", "rows", "sql"]) == 0
    assert client.stats().adapters_paged_in == paged + 4
    client.unload_adapter("rows")
    assert main([*bench, "--adapter", "rows"]) == 2


def test_a_stream_outlives_its_adapter_s_name_its_files_and_its_engine(server, client, root):
    client.load_adapter("brief", write_adapter(root / "brief", lora_alpha=5))
    params = SamplingParams(max_tokens=100, temperature=0, ignore_eos=True, n=8)
    (expected,) = client.generate("a", SamplingParams(max_tokens=100, temperature=0, ignore_eos=True), adapter="brief")
    stream = client.stream("a", params, adapter="brief")
    chunks = [next(stream)]
    (engine := server.engine).suspend()
    client.unload_adapter("brief")
    shutil.rmtree(root / "brief")
    engine.kill()
    assert [sample.token_ids for sample in collect([*chunks, *stream]).samples] == [expected.token_ids] * 8
    eventually(lambda: server.log.count("SERVING") == 2, seconds=300)
    assert_scores(client, "sql", "lora")


def test_without_the_allowed_folder_nothing_is_loaded_or_unloaded(tiny_llama, root):
    with scripted_server(tiny_llama, "--lora-modules", f"sql={root / 'lora'}") as server, http(server) as web:
        for path, body in ("load", {"lora_path": str(root / "lora")}), ("unload", {}):
            reply = web.post(f"/v1/{path}_lora_adapter", json={"lora_name": "sql", **body})
            assert reply.status_code == 400 and "--allow-weight-updates" in reply.text
        assert metric(server, "jaxserve_adapters") == 1


@pytest.mark.rotating
def test_a_handoff_finds_the_adapter_by_its_content_and_otherwise_the_decode_server_computes(tiny_llama, root):
    common = tiny_llama, *FLAGS, "--swap-space", 0.01, "--lora-modules"
    ours = f"sql={root / 'lora'}", f"other={root / 'lora_with_patterns'}"
    with (
        split_servers((*common, *ours), (*common, f"other={root / 'lora'}")) as (decode, _),
        Client(decode.address) as client,
    ):
        for adapter, name, outcome in ("sql", "lora", "done"), ("other", "lora_with_patterns", "failed"):
            params = SamplingParams(max_tokens=1, logprobs=0, logit_bias={tiny.PROMPT[-1]: 100})
            (output,) = client.generate([tiny.PROMPT[:-1]], params, adapter=adapter)
            assert output.logprobs[0].logprob == pytest.approx(tiny.expected_logprobs(name)[-1], abs=2e-3)
            assert metric(decode, "jaxserve_handoffs_total", outcome=outcome) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["hosts", "replicas"])
def test_every_host_and_replica_gets_an_adapter_that_is_loaded_later(tiny_llama, root, form):
    flags = tiny_llama, *FLAGS, "--enable-lora", "--allow-weight-updates", root
    with ExitStack() as stack:
        if form == "hosts":
            server, _ = stack.enter_context(hosts(*flags))
        else:
            server = stack.enter_context(ForkedServer(*flags, "--data-parallel-size", 2))
        client = stack.enter_context(Client(server.address))
        eventually(lambda: metric(server, "jaxserve_replicas_up") == 1 + (form == "replicas"))
        for name in "lora", "lora_with_patterns":
            client.load_adapter("sql", name, replace=True)
            params = SamplingParams(max_tokens=60, ignore_eos=True, prompt_logprobs=0)
            for output in client.generate([tiny.PROMPT] * 4, params, adapter="sql"):
                found = [entry.logprob for entry in output.prompt_logprobs[1:]]
                np.testing.assert_allclose(found, tiny.expected_logprobs(name), atol=2e-3, rtol=0)
        assert client.stats().adapters_paged_in == (4 if form == "replicas" else 2)
