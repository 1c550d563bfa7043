"""Embeddings and reranking on every protocol, on the scripted engine, whose vector any change to the tokens changes."""

import asyncio
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import openai
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from jaxserve import AsyncClient, Error, InvalidArgument
from jaxserve.cli import main
from jaxserve.client import _embed_requests
from jaxserve.generator import make_embedding_request
from jaxserve.server.http_api.openai import tiktoken_ids
from tests import retrievers
from tests.retrievers import DOCUMENTS, END, PROMPTS, QUERY
from tests.scripted import script, state_after
from tests.server.helpers import eventually, http, metric, scripted_server
from tests.server.http_api.test_agent_sdks import only_loopback  # noqa: F401 - which applies here too

pytestmark = pytest.mark.slow

MODEL = "Qwen/Qwen3-Embedding-0.6B"
HOW_TO = (Path(__file__).parents[3] / "docs/how-to/embeddings.md").read_text()

assert_close = partial(np.testing.assert_allclose, atol=1e-6)


def ids(text):
    return [*retrievers.tokenizer().encode(text).ids, END]


def vector(tokens, dimensions=None):
    state = state_after(ids(tokens) if isinstance(tokens, str) else tokens)[:dimensions]
    return state / np.linalg.norm(state)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = retrievers.write(tmp_path_factory.mktemp("embedder"), "qwen3")
    flags = "--served-model-name", MODEL, "--max-num-batched-tokens", 32, "--request-memory", 0.03
    with scripted_server(folder, *flags, "--log-requests", "prompts") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize("format", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openais_client_gets_a_vector_for_each_form_of_input(api, format):
    def embed(input, **values):
        reply = api.embeddings.create(model=MODEL, input=input, **format, **values)
        assert [(one.object, one.index) for one in reply.data] == [("embedding", n) for n in range(len(reply.data))]
        assert (reply.object, reply.model) == ("list", MODEL)
        return [one.embedding for one in reply.data]

    assert_close(embed(DOCUMENTS[::-1], user="me"), list(map(vector, DOCUMENTS[::-1])))
    assert_close(embed(QUERY, dimensions=7), [vector(QUERY, 7)])
    assert_close(embed([5, 6]), [vector([5, 6])])
    assert_close(embed([[5], [6]], extra_body={"add_special_tokens": False}), [vector([5]), vector([6])])
    assert_close(embed(QUERY, extra_body={"prompt_name": "query"}), [vector(PROMPTS["query"] + QUERY)])
    assert_close(embed("x" * 3000, extra_body={"truncate_prompt_tokens": 4}), [vector("xxx")])


def test_usage_and_metrics_count_the_prompt_and_its_cached_part_and_no_output(server, web):
    names = "prompt_tokens", "cached_prompt_tokens", "generated_tokens"
    before = [metric(server, f"jaxserve_{name}_total") for name in names]
    usages = [
        web.post("/v1/embeddings", json={"input": "u" * 40, "cache_salt": salt}).json()["usage"] for salt in "aab"
    ]
    details = [{"prompt_tokens_details": {"cached_tokens": count}} for count in (0, 32, 0)]
    assert usages == [{"prompt_tokens": 41, "total_tokens": 41} | one for one in details]
    assert [metric(server, f"jaxserve_{name}_total") - was for name, was in zip(names, before, strict=True)] == [
        123,
        32,
        0,
    ]


def test_rerank_sorts_by_score_and_keeps_the_best(web):
    scores = [float(vector(PROMPTS["query"] + QUERY) @ vector(document)) for document in DOCUMENTS]
    best = sorted(range(3), key=lambda index: -scores[index])
    body = {"model": MODEL, "query": QUERY, "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]}
    reply = web.post("/v1/rerank", json=body).json()
    assert reply["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(scores[index], abs=1e-6),
            "document": {"text": DOCUMENTS[index]},
        }
        for index in best
    ]
    assert reply["usage"]["total_tokens"] == sum(len(ids(text)) for text in [PROMPTS["query"] + QUERY, *DOCUMENTS])
    (only,) = web.post("/v1/rerank", json=body | {"top_n": 1, "return_documents": False}).json()["results"]
    assert only.keys() == {"index", "relevance_score"} and only["index"] == best[0]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("embeddings", {"input": []}, 400, "input"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "the limit is 2048"),
        ("embeddings", {"input": ["a" * 400] * 2000}, 400, "a quarter of --request-memory"),
        ("embeddings", {"input": "a" * 600}, 400, "context_length_exceeded"),
        ("embeddings", {"input": "a" * 200_000}, 400, "context_length_exceeded"),
        ("embeddings", {"input": "a", "stream": True}, 400, "the field stream"),
        ("embeddings", {"input": "a", "model": "text-embedding-3-large"}, 404, "this server has the model"),
        ("embeddings", {"input": [[200_000]], "model": "text-embedding-ada-002"}, 400, "ids of cl100k_base"),
        ("embeddings", {"input": [[1, -1]], "model": "text-embedding-ada-002"}, 400, "ids of cl100k_base"),
        ("embeddings", {"input": [[1, "a"]], "model": "text-embedding-ada-002"}, 400, "ids of cl100k_base"),
        ("embeddings", {"input": [[5]], "model": MODEL}, 400, "set add_special_tokens to false"),
        ("embeddings", {"input": "a", "cache_salt": script(nan=0)}, 500, "non-finite"),
        ("rerank", {"query": "a", "documents": []}, 400, "documents"),
        ("rerank", {"query": "a", "documents": [{"image": "b"}]}, 400, "image"),
    ],
)
def test_a_failure_names_its_cause(web, path, body, status, cause):
    reply = web.post(f"/v1/{path}", json=body)
    assert reply.status_code == status and cause in reply.text


def test_the_grpc_clients_split_a_large_batch_and_keep_its_order(server, client):
    texts = list(map(str, range(520)))
    assert_close(client.embed(texts, dimensions=3), [vector(text, 3) for text in texts])
    assert_close(client.embed(np.array([[5, 6]]), normalize=False), [state_after([5, 6])])
    assert_close(client.embed("y" * 200_000, truncate_prompt_tokens=3), [vector("yy")])
    with pytest.raises(Error, match="adapter"):
        client.embed("a", adapter="missing")

    async def embed():
        async with AsyncClient(server.address) as other:
            return await other.embed(QUERY, prompt_name="query")

    assert_close(asyncio.run(embed()), [vector(PROMPTS["query"] + QUERY)])


def test_the_grpc_clients_split_a_batch_that_is_too_large_for_one_message():
    texts = [letter * 2**19 for letter in "abc"]
    request = make_embedding_request(texts, {}, 0, "", "")
    parts = [[one.prompt for one in part.inputs] for part in _embed_requests(request)]
    assert parts == [texts[:2], texts[2:]]


def test_vllms_embed(server):
    with grpc.insecure_channel(server.address) as channel:
        stub = vllm_engine_pb2_grpc.VllmEngineStub(channel)
        reply = stub.Embed(vllm_engine_pb2.EmbedRequest(tokenized={"original_text": "x", "input_ids": ids("ab")}))
        assert not stub.GetModelInfo(vllm_engine_pb2.GetModelInfoRequest()).is_generation
    assert (reply.prompt_tokens, reply.embedding_dim) == (3, 32)
    assert_close(reply.embedding, vector("ab"))


def test_an_abort_frees_a_call_and_a_lost_engine_does_not_end_one(server, client, web, tmp_path):
    (delay := tmp_path / "delay").write_text("0.2")
    body = {"input": ["z" * 500, "w" * 500], "cache_salt": script(delay=str(delay)), "request_id": "slow"}
    with ThreadPoolExecutor(1) as threads:
        aborted = threads.submit(web.post, "/v1/embeddings", json=body)
        eventually(lambda: client.stats().running)
        client.abort("slow")
        assert aborted.result().status_code == 499
        eventually(lambda: not client.stats().running)
        survivor = threads.submit(web.post, "/v1/embeddings", json=body)
        eventually(lambda: client.stats().running)
        server.engine.send_signal(signal.SIGKILL)
        delay.write_text("0")
        assert_close([one["embedding"] for one in survivor.result().json()["data"]], list(map(vector, body["input"])))
    eventually(lambda: web.get("/health").status_code == 200)


def test_a_batch_file_takes_embeddings_and_leaves_sampling_flags_off_them(server, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxserve.cli.show_logs", lambda: None)
    bodies = {
        "embeddings": {"input": QUERY},
        "rerank": {"query": "a", "documents": ["b"]},
        "completions": {"prompt": "a"},
    }
    lines = [{"custom_id": name, "method": "POST", "url": f"/v1/{name}", "body": body} for name, body in bodies.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    files = "--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")
    assert not main(["generate", *files, "--server", server.address, "--max-tokens", "2"])
    embedded, ranked, completed = (
        json.loads(line)["response"]["body"] for line in (tmp_path / "out.jsonl").read_text().splitlines()
    )
    assert_close(embedded["data"][0]["embedding"], vector(QUERY))
    assert (ranked["results"][0]["index"], completed["usage"]["completion_tokens"]) == (0, 2)


def langchain(server, settings=""):
    code = re.search(r"## LangChain\n.*?```python\n(.*?)```", HOW_TO, re.DOTALL)[1]
    exec(code.replace("localhost:8000", server.http_address).replace("base_url", settings + "base_url"), scope := {})
    return scope["embeddings"]


@pytest.mark.parametrize("settings", ["", f"model={MODEL!r}, check_embedding_ctx_length=False, "])
def test_langchain_gets_the_vectors_of_its_texts(server, settings):
    embeddings = langchain(server, settings)
    assert_close(embeddings.embed_documents(DOCUMENTS), list(map(vector, DOCUMENTS)))
    for query in QUERY, "a":  # tiktoken's id of the second is one of the model's too
        assert_close(embeddings.embed_query(query), vector(query))


def test_langchains_ids_under_the_models_name_are_refused_with_the_remedy(server):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        langchain(server, f"model={MODEL!r}, ")


@pytest.mark.parametrize(
    "body",
    [
        {"input": [[64]]},
        {"input": [64], "model": MODEL},
        {"input": [[64]], "model": MODEL, "add_special_tokens": False},
        {"input": [[64]], "model": tiktoken_ids.OPENAI_MODEL, "add_special_tokens": False},
    ],
)
def test_a_callers_own_ids_are_embedded_as_they_are(web, body):
    assert_close(web.post("/v1/embeddings", json=body).json()["data"][0]["embedding"], vector([64]))


def test_openais_name_says_nothing_of_the_ids_if_the_model_is_served_under_it(tiny_llama):
    name = tiktoken_ids.OPENAI_MODEL
    with scripted_server(tiny_llama, "--served-model-name", name) as server, http(server) as web:
        reply = web.post("/v1/embeddings", json={"input": [[64]], "model": name})
    assert reply.status_code == 400 and "may be this model's, or tiktoken's" in reply.text


def test_without_tiktokens_vocabulary_its_ids_are_refused_until_it_loads(monkeypatch):
    def fail(name):
        raise OSError("no network")

    engine = SimpleNamespace(run_in_thread=lambda size, work: asyncio.to_thread(work))
    tiktoken_ids._start_loading.cache_clear()
    monkeypatch.setattr(tiktoken_ids, "LOAD_SECONDS", None)
    with monkeypatch.context() as patch, pytest.raises(InvalidArgument, match="TIKTOKEN_CACHE_DIR"):
        patch.setattr("tiktoken.get_encoding", fail)
        asyncio.run(tiktoken_ids.to_texts(engine, [[64]]))
    assert asyncio.run(tiktoken_ids.to_texts(engine, [[64], "b"])) == ["a", "b"]
