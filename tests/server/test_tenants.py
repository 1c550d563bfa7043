"""Callers with different keys or client certificates are kept apart, and so are web pages."""

import asyncio
import json
import ssl
from contextlib import ExitStack

import grpc
import httpx2
import pytest
import trustme

from jaxserve import Client, Error, InvalidArgument, SamplingParams
from jaxserve.compat import vllm_pb2, vllm_pb2_grpc
from jaxserve.config.options import Options
from jaxserve.core.messages import RequestSpec
from jaxserve.processing.tenants import certificate_name, key_name
from jaxserve.server.http_api.browsers import BrowserPolicy
from jaxserve.server.state import ServerState
from jaxserve.v1 import inference_pb2, inference_pb2_grpc
from tests import tiny
from tests.adapters import write_adapter
from tests.scripted import script
from tests.server.helpers import eventually, http, metric, scripted_server

ONE, ENDLESS = SamplingParams(max_tokens=1), SamplingParams(max_tokens=80, ignore_eos=True)
PROMPT = list(range(40, 80))
SLOW = script(delay=0.2)


def cached_over_grpc(client):
    return client.generate([PROMPT], ONE, progress=False)[0].usage.cached_tokens


def cached_over_http(web, url="/v1/completions"):
    usage = web.post(url, json={"prompt": PROMPT, "max_tokens": 1}).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def bearer(key):
    return [("authorization", f"Bearer {key}")]


def assert_ids_are_apart(one, other):
    """Both have a live request of one name, and only its owner can end each."""
    first, second = (client.stream(PROMPT, ENDLESS, request_id="same", cache_salt=SLOW) for client in (one, other))
    assert not next(first).finish_reason and not next(second).finish_reason
    other.abort("same")
    assert list(second)[-1].finish_reason == "abort"
    with pytest.raises(Error, match="already has this request_id"):
        next(one.stream(PROMPT, ONE, request_id="same"))
    one.abort("same")
    assert list(first)[-1].finish_reason == "abort"


@pytest.mark.slow
def test_each_key_has_its_own_cache_and_request_ids_on_every_protocol(tiny_llama):
    def cached_over_vllm(key):
        request = vllm_pb2.GenerateRequest(tokenized={"input_ids": PROMPT}, sampling_params={"max_tokens": 1})
        return list(vllm.Generate(request, metadata=bearer(key)))[-1].complete.cached_tokens

    def cached_in_a_batch(key):
        body = json.dumps({"prompt": PROMPT, "max_tokens": 1}).encode()
        reply = own.Complete(inference_pb2.CompleteRequest(url="/v1/completions", body=body), metadata=bearer(key))
        return json.loads(reply.body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    with ExitStack() as stack:
        server = stack.enter_context(scripted_server(tiny_llama, "--api-key", "a,b,c,d", "--page-size", "16"))
        a, b = (stack.enter_context(Client(server.address, api_key=key)) for key in "ab")
        web_of_b = stack.enter_context(http(server, headers=bearer("b")))
        channel = stack.enter_context(grpc.insecure_channel(server.address))
        vllm, own = vllm_pb2_grpc.VllmEngineStub(channel), inference_pb2_grpc.InferenceServiceStub(channel)

        assert [cached_over_grpc(a), cached_over_http(web_of_b), cached_over_vllm("c")] == [0, 0, 0]
        assert [cached_over_vllm("a"), cached_over_grpc(b), cached_over_vllm("c")] == [32, 32, 32]
        assert [cached_in_a_batch("a"), cached_in_a_batch("d")] == [32, 0]
        vllm.FlushCache(vllm_pb2.FlushCacheRequest(), metadata=bearer("c"))
        assert [cached_over_vllm("a"), cached_over_vllm("c")] == [32, 0]

        assert_ids_are_apart(a, b)
        stream = a.stream(PROMPT, ENDLESS, request_id="mine", cache_salt=SLOW)
        next(stream)
        vllm.Abort(vllm_pb2.AbortRequest(request_ids=["mine"]), metadata=bearer("b"))
        assert web_of_b.post("/v1/completions", json={"prompt": "a", "max_tokens": 1, "request_id": "mine"}).is_success
        assert a.stats().running == 1
        vllm.Abort(vllm_pb2.AbortRequest(request_ids=["mine"]), metadata=bearer("a"))
        assert list(stream)[-1].finish_reason == "abort"


@pytest.mark.slow
def test_each_client_certificate_is_one_tenant_on_both_ports(tiny_llama, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca"))
    for name in "server", "a", "b":
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / name)

    def connect(name):
        context, own = ssl.create_default_context(cafile=ca), str(tmp_path / name)
        context.load_cert_chain(own)
        client = Client(server.address, tls_ca=ca, tls_cert=own, tls_key=own)
        return stack.enter_context(client), stack.enter_context(httpx2.Client(verify=context, trust_env=False))

    flags = "--tls-cert", tmp_path / "server", "--tls-key", tmp_path / "server", "--tls-client-ca", ca
    with scripted_server(tiny_llama, *flags, "--page-size", "16") as server, ExitStack() as stack:
        (a, web_of_a), (b, web_of_b), url = connect("a"), connect("b"), f"https://{server.http_address}/v1/completions"
        assert [cached_over_grpc(a), cached_over_http(web_of_b, url)] == [0, 0]
        assert [cached_over_http(web_of_a, url), cached_over_grpc(b)] == [32, 32]
        assert_ids_are_apart(a, b)
        assert web_of_a.post(url, json={"prompt": "a"}, headers={"origin": "https://page.test"}).status_code == 403


@pytest.fixture(scope="module")
def shared(tiny_llama, tmp_path_factory):
    """A server for two tenants, of which the first is an admin. One request fills it, and one more its queue."""
    folder = tmp_path_factory.mktemp("allowed")
    tiny.write_model(folder / "new")
    flags = "--api-key", "a,b", "--admin-tenant", "a", "--page-size", 16, "--max-num-seqs", 1, "--max-waiting", 1
    updates = "--lora-modules", f"sql={write_adapter(folder / 'sql')}", "--allow-weight-updates", folder
    with scripted_server(tiny_llama, *flags, *updates) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_an_embedding_finds_only_its_own_tenants_pages_on_every_protocol(shared):
    def over_http(key, ids):
        reply = web.post("/v1/embeddings", json={"input": ids}, headers=bearer(key))
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def over_grpc(key, ids):
        request = inference_pb2.EmbedRequest(inputs=[{"tokens": {"ids": ids}}])
        return own.Embed(request, metadata=bearer(key)).embeddings[0].usage.cached_tokens

    with grpc.insecure_channel(shared.address) as channel, http(shared) as web:
        vllm, own = vllm_pb2_grpc.VllmEngineStub(channel), inference_pb2_grpc.InferenceServiceStub(channel)
        first, second, third = ([start, *PROMPT] for start in (5, 6, 7))
        assert [over_http("a", first), over_grpc("a", first), over_grpc("b", first)] == [0, 32, 0]
        assert [over_grpc("a", second), over_http("b", second), over_http("a", second)] == [0, 0, 32]
        vllm.Embed(vllm_pb2.EmbedRequest(tokenized={"input_ids": third}), metadata=bearer("a"))
        assert [over_http("b", third), over_http("a", third)] == [0, 32]


@pytest.mark.slow
def test_only_an_admin_changes_the_weights_or_the_adapters(shared):
    changes = (
        lambda client: client.load_adapter("more", "sql"),
        lambda client: client.unload_adapter("sql"),
        lambda client: client.update_weights("new"),
    )
    with Client(shared.address, api_key="a") as admin, Client(shared.address, api_key="b") as other:
        for change in changes:
            with pytest.raises(Error, match="--admin-tenant") as caught:
                change(other)
            assert caught.value.code == "PERMISSION_DENIED"
        with http(shared) as web:
            for path, body in ("load", {"lora_path": "sql"}), ("unload", {}):
                url, body = f"/v1/{path}_lora_adapter", body | {"lora_name": "web"}
                assert [web.post(url, json=body, headers=bearer(key)).status_code for key in "ba"] == [403, 200]
        assert (list(other.info().adapters), other.info().weights_version) == (["sql"], 0)
        for change in changes:
            change(admin)
        assert (list(other.info().adapters), other.info().weights_version) == (["more"], 1)


@pytest.mark.parametrize(
    ("options", "caller", "code"),
    [
        ({}, "", "UNAVAILABLE"),  # which only says that this server has no engine
        ({"api_key": ("a",)}, key_name("a"), "UNAVAILABLE"),
        ({"api_key": ("a", "b")}, key_name("a"), "PERMISSION_DENIED"),
        ({"tls_client_ca": "file"}, certificate_name(b""), "PERMISSION_DENIED"),
        ({"api_key": ("a", "b"), "admin_tenant": ("*",)}, key_name("b"), "UNAVAILABLE"),
    ],
)
def test_by_default_only_a_servers_one_tenant_is_an_admin(options, caller, code):
    async def change():
        ServerState(Options(allow_weight_updates="folder", **options)).engine_to_change(caller)

    with pytest.raises(Error) as caught:
        asyncio.run(change())
    assert caught.value.code == code


@pytest.mark.slow
def test_a_tenant_that_fills_the_queue_does_not_stop_another_from_tokenizing(shared):
    chat = [{"role": role, "content": "a"} for role in ["user", "assistant"] * 10 + ["user"]]
    bodies = {
        "/tokenize": {"messages": chat},
        "/v1/messages/count_tokens": {"messages": chat},
        "/v1/responses/input_tokens": {"input": chat, "truncation": "auto"},
    }
    with Client(shared.address, api_key="a") as a, Client(shared.address, api_key="b") as b, http(shared) as web:
        flood = a.stream(PROMPT, SamplingParams(max_tokens=80, ignore_eos=True, n=16), cache_salt=SLOW)
        next(flood)
        for url, body in bodies.items():
            assert [web.post(url, json=body, headers=bearer(key)).status_code for key in "ab"] == [429, 200], url
        assert b.tokenize(chat)
        flood.close()
        eventually(lambda: (stats := a.stats()).running == stats.waiting == 0)


def test_no_salt_reaches_the_pages_of_another_tenant():
    specs = [RequestSpec(0, [1], 2, salt=salt, tenant=tenant * 64) for tenant in ("", "a", "b") for salt in ("", "a")]
    specs.append(RequestSpec(0, [1], 2, salt="a" * 64))
    assert len({spec.cache_scope for spec in specs}) == len(specs)


@pytest.mark.parametrize(
    ("options", "host", "origin", "on_loopback", "refusal"),
    [
        ({}, "localhost:8000", None, True, None),
        ({}, "LOCALHOST.:9000", None, True, None),  # the far end of an ssh tunnel may have any port
        ({}, "127.0.0.1:8000", "http://127.0.0.1:8000", True, None),
        ({}, "[::1]:8000", "http://[::1]:8000", True, None),
        ({}, "host.docker.internal:8000", None, True, None),
        ({}, "workstation:8000", None, True, None),
        ({}, "", None, True, None),
        ({}, "page.test:8000", None, True, "--allowed-hosts"),
        ({}, "localhost.page.test", None, True, "--allowed-hosts"),
        ({}, "127.0.0.1.page.test", None, True, "--allowed-hosts"),
        ({}, "[page.test", None, True, "--allowed-hosts"),
        ({}, "localhost:8000", "http://page.test", True, "--allowed-origins"),
        ({}, "localhost:8000", "http://localhost:3000", True, "--allowed-origins"),
        ({}, "localhost:8000", "null", True, "--allowed-origins"),
        ({}, "workstation", "http://workstation", True, "--allowed-origins"),
        ({}, "llm.corp.test:8000", None, False, None),
        ({}, "page.test:8000", "http://page.test:8000", False, "--allowed-origins"),
        ({"api_key": ("k",)}, "proxy.test", None, True, None),
        ({"tls_cert": "file"}, "llm.test", None, True, None),
        ({"allowed_hosts": ("https://Proxy.test:8443/",)}, "proxy.test", "https://proxy.test", True, None),
        ({"allowed_hosts": ("proxy.test",)}, "127.0.0.1:8000", "https://proxy.test", True, None),
        ({"allowed_hosts": ("proxy.test",)}, "page.test", None, True, "--allowed-hosts"),
        ({"allowed_hosts": ("localhost",)}, "localhost:8000", "http://localhost:3000", True, "--allowed-origins"),
        ({"allowed_hosts": ("*",)}, "proxy.test", None, True, None),
        ({"allowed_hosts": ("*",)}, "proxy.test", "http://page.test", True, "--allowed-origins"),
        ({"allowed_origins": ("https://app.test:443",)}, "localhost", "https://app.test", True, None),
        ({"allowed_origins": ("https://app.test",)}, "localhost", "http://app.test", True, "--allowed-origins"),
        ({"allowed_origins": ("*",)}, "localhost", "null", True, None),
    ],
)
def test_which_hosts_and_origins_are_refused(options, host, origin, on_loopback, refusal):
    policy = BrowserPolicy(Options(**options))
    if refusal:
        with pytest.raises(Error, match=refusal):
            policy.check(host, origin, on_loopback=on_loopback)
    else:
        assert policy.check(host, origin, on_loopback=on_loopback) is None


@pytest.mark.parametrize(("name", "value"), [("allowed_origins", "localhost:3000"), ("allowed_hosts", "*.corp.test")])
def test_a_pattern_that_could_never_match_is_refused(name, value):
    with pytest.raises(InvalidArgument, match=name.replace("_", "-")):
        BrowserPolicy(Options(**{name: (value,)}))


@pytest.mark.slow
def test_a_page_gets_403_and_each_stray_request_is_logged_and_counted(tiny_llama):
    body = b'{"prompt": "a", "max_tokens": 1}'
    with scripted_server(tiny_llama) as server, http(server) as web:
        for headers in {"host": "page.test"}, {"origin": "http://page.test", "content-type": "text/plain"}:
            replies = [web.post("/v1/completions", content=body, headers=headers)]
            replies += [web.get(path, headers=headers) for path in ("/", "/metrics", "/v1/models")]
            assert {(reply.status_code, reply.json()["error"]["code"]) for reply in replies} == {
                (403, "permission_denied")
            }
        assert metric(server, "jaxserve_prompt_tokens_total") == 0
        assert metric(server, "jaxserve_requests_total", code="PERMISSION_DENIED") == 8
        assert web.post("/v1/completions", content=body).is_success

        assert [web.post("/v1/embed%0Adings").status_code, web.post("/health").status_code] == [404, 404]
        assert web.get("/v1/completions").status_code == 405
        with grpc.insecure_channel(server.address) as channel:
            probe = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"  # grpcurl's, which is not counted
            for method in probe, "/other.Service/Call":
                assert channel.unary_stream(method)(b"").code() == grpc.StatusCode.UNIMPLEMENTED
        assert metric(server, "jaxserve_requests_total", protocol="openai", code="NOT_FOUND") == 2
        assert metric(server, "jaxserve_requests_total", code="UNIMPLEMENTED") == 2
        eventually(lambda: "/other.Service/Call" in server.log)
        assert "there is no route /v1/embed dings" in server.log


@pytest.mark.slow
def test_a_valid_key_passes_from_any_host_and_origin(tiny_llama):
    with scripted_server(tiny_llama, "--api-key", "k") as server, http(server, headers={"host": "proxy.test"}) as web:
        assert web.get("/health").is_success
        page = {"origin": "https://app.test"}
        assert web.get("/v1/models", headers=page).status_code == 403
        assert web.get("/v1/models", headers=page | {"authorization": "Bearer k"}).is_success
