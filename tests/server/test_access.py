"""Keys and TLS."""

import asyncio
import logging
import ssl
import subprocess
import sys

import grpc
import httpx2
import pytest
import trustme
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from jaxserve import AsyncClient, Client, Error, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.server.http_api.routes import API
from jaxserve.server.security import Keys, bearer_key, read_tls, warn_if_exposed
from jaxserve.v1 import inference_pb2 as pb
from tests.server.helpers import health, http, metric, scripted_server, sdk

ONE = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, ca = tmp_path_factory.mktemp("tls"), trustme.CA()
    blobs = {"ca": ca.cert_pem}
    for name, signer in ("server", ca), ("client", ca), ("stranger", trustme.CA()):
        issued = signer.issue_cert("127.0.0.1")
        blobs |= {name: issued.cert_chain_pems[0], f"{name}_key": issued.private_key_pem}
    for name, blob in blobs.items():
        (folder / name).write_bytes(blob.bytes().replace(b"\n", b"\r\n"))
    return {name: str(folder / name) for name in blobs}


def command(*words):
    return subprocess.run([sys.executable, "-m", "jaxserve", *words], capture_output=True, text=True, timeout=60)


def test_key_is_whole_and_its_scheme_has_any_case():
    keys = Keys(["one", "two"])
    assert all(keys.accept(bearer_key(header)) for header in ["Bearer one", "bearer  two "])
    wrong = ["", "one", "Bearer", "Bearer on", "Bearer ONE", "Basic one", "Bearer \udc80"]
    assert not any(keys.accept(bearer_key(header)) for header in wrong)


@pytest.mark.slow
def test_every_method_and_route_needs_a_key_but_probes_and_metrics(tiny_llama, monkeypatch):
    with scripted_server(tiny_llama, "--api-key", "sesame-1,sesame-2") as server, http(server) as web:
        assert health(server) == ("SERVING", 200)
        assert [web.get(path).status_code for path in ("/", "/live", "/version", "/openapi.json")] == [200] * 4
        methods = pb.DESCRIPTOR.services_by_name["InferenceService"].methods
        with grpc.insecure_channel(server.address) as channel:
            assert "jaxserve.v1.InferenceService" in ProtoReflectionDescriptorDatabase(channel).get_services()
            for headers in {}, {"authorization": "Bearer sesame"}:
                assert {web.request(route.method, route.path, headers=headers).status_code for route in API} == {401}
                for method in methods:
                    call = channel.unary_stream(f"/jaxserve.v1.InferenceService/{method.name}")
                    assert call(b"", metadata=list(headers.items())).code() == grpc.StatusCode.UNAUTHENTICATED
        assert metric(server, "jaxserve_unauthenticated_total") == 2 * (len(API) + len(methods))

        async def twin():
            async with AsyncClient(server.address, api_key="sesame-1") as client:
                return await client.generate("a", ONE)

        with Client(server.address, api_key="sesame-2") as client, sdk(server, "sesame-1") as api:
            assert client.generate("a", ONE) == asyncio.run(twin()) and api.models.list().data
            assert "sesame" not in str(client.info())
        refused = command("generate", "a", "--server", server.address)
        assert refused.returncode == 2 and "JAXSERVE_API_KEY" in refused.stderr
        monkeypatch.setenv("JAXSERVE_API_KEY", "sesame-1,sesame-2")
        assert command("generate", "a", "--server", server.address, "--max-tokens", "2").stdout.strip().endswith("FG")
        assert "sesame" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("mutual", [False, True])
def test_tls_on_both_ports(tiny_llama, pem, mutual):
    def admitted(who=None, trusting=True):
        own = {"tls_cert": pem[who], "tls_key": pem[f"{who}_key"]} if who else {}
        context = ssl.create_default_context(cafile=pem["ca" if trusting else "stranger"])
        if who:
            context.load_cert_chain(*own.values())
        with Client(server.address, api_key="k", tls_ca=pem["ca" if trusting else "stranger"], **own) as client:
            over_grpc = works(client.info)
        with httpx2.Client(verify=context, trust_env=False) as web:
            return over_grpc, works(lambda: web.get(f"https://{server.http_address}/health").raise_for_status())

    def works(call):
        try:
            return bool(call())
        except (Error, httpx2.TransportError, ssl.SSLError):
            return False

    flags = ["--api-key", "k", "--tls-cert", pem["server"], "--tls-key", pem["server_key"]]
    with scripted_server(tiny_llama, *flags, *["--tls-client-ca", pem["ca"]] * mutual) as server:
        assert admitted("client") == (True, True)
        assert admitted() == admitted("stranger") == (not mutual, not mutual)
        assert admitted("client", trusting=False) == (False, False)
        with Client(server.address, api_key="k") as client, http(server) as web:
            assert not works(client.info) and not works(lambda: web.get("/health"))
        if mutual:
            flags = "--api-key", "k", "--tls-ca", pem["ca"], "--tls-cert", pem["client"], "--tls-key", pem["client_key"]
            load = "--num-prompts", "2", "--input-len", "4", "--output-len", "2"
            assert (bench := command("bench", "--server", server.address, *flags, *load)).returncode == 0, bench.stderr
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["server", None, None], "needs both"),
        ([None, None, "ca"], "needs both"),
        (["server", "client_key", None], "not a PEM certificate and its private key"),
        (["server", "server_key", "client_key"], "holds no PEM certificate"),
        (["server", "absent", None], "cannot read absent"),
    ],
)
def test_wrong_tls_files_are_named(pem, files, cause):
    paths = dict(zip(["tls_cert", "tls_key", "tls_client_ca"], (pem.get(name, name) for name in files), strict=True))
    with pytest.raises(InvalidArgument, match=cause):
        read_tls(Options(**paths))


@pytest.mark.parametrize(
    ("address", "options", "warns"),
    [
        ("127.0.0.1", {}, False),
        ("::1", {}, False),
        ("0.0.0.0", {}, True),
        ("::", {"tls_cert": "a"}, True),
        ("0.0.0.0", {"api_key": ("k",)}, False),
        ("0.0.0.0", {"tls_client_ca": "a"}, False),
    ],
)
def test_warning_beyond_loopback_without_a_key(caplog, address, options, warns):
    with caplog.at_level(logging.WARNING):
        warn_if_exposed(Options(host=address, **options), address)
    assert ("Anyone who can reach" in caplog.text) == warns
