"""Two servers behind the real Traefik."""

import asyncio
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import yaml

from jaxserve import Client, SamplingParams
from jaxserve.config.options import Options
from jaxserve.core.outputs import collect
from jaxserve.server.main import serve
from jaxserve.utils.errors import InvalidArgument
from scripts.deploy.bundle import ROOT
from tests.deploy.proxy import MACHINES, grpc_stream, http_stream, load, outcome, traefik
from tests.ports import free_ports
from tests.programs import program
from tests.scripted import script
from tests.server.helpers import eventually, http, scripted_server


@pytest.fixture
def fleet(request, tmp_path, tiny_llama):
    if sys.platform != "linux":
        pytest.skip("only Linux has more loopback addresses than one")
    program("traefik")
    port, http_port = free_ports(2)
    flags = "--port", port, "--http-port", http_port, "--drain-delay-seconds", request.param

    def start(*own):
        return stack.push(scripted_server(tiny_llama, *flags, *own))

    with ExitStack() as stack, traefik(tmp_path, port, http_port) as proxy:
        servers = {host: start("--host", host) for host in MACHINES.values()}
        with http(proxy) as web:
            eventually(lambda: outcome(http_stream, web) == "whole", 120)
        with Client(proxy.address) as client:
            eventually(lambda: outcome(grpc_stream, client) == "whole")
        yield SimpleNamespace(servers=servers, start=start, proxy=proxy, port=port)


def await_traffic(server):
    eventually(lambda: all(f'protocol="{name}" code="OK"' in server.log for name in ("grpc", "openai")), 120)


def restart_each_under_load(fleet):
    with load(fleet.proxy) as outcomes:
        for server in fleet.servers.values():
            await_traffic(server)
        for host, old in fleet.servers.items():
            with Client(f"{host}:{fleet.port}") as client:  # a drain lasts only while some stream does
                stream = client.stream("a", SamplingParams(max_tokens=50), cache_salt=script(delay=0.02))
                first = next(stream)
                old.process.terminate()
                assert len(collect([first, *stream]).token_ids) == 50
            old.process.wait(60)
            assert "Stopping" in old.log and "ERROR" not in old.log
            fleet.servers[host] = fleet.start("--host", host)
            await_traffic(fleet.servers[host])
    print(dict(outcomes))
    return set(outcomes)


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize("fleet", [2], indirect=True)
def test_a_rolling_restart_fails_no_request(fleet):
    assert restart_each_under_load(fleet) == {(call, "whole") for call in ("grpc_stream", "http_stream", "tokenize")}

    with Client(fleet.proxy.address) as client, http(fleet.proxy) as web:
        # A server that is killed has had no time to fail a check.
        victim = next(iter(fleet.servers.values())).process
        victim.kill()
        victim.wait(60)
        assert {outcome(*call) for call in [(grpc_stream, client), (http_stream, web)] * 4} == {"whole"}

        # Tokens come while their streams are still running.
        slow = script(delay=0.1)
        stream = client.stream("a", SamplingParams(max_tokens=120), cache_salt=slow)
        body = {"prompt": "a", "max_tokens": 120, "cache_salt": slow, "stream": True}
        with web.stream("POST", "/v1/completions", json=body) as reply:
            lines = reply.iter_lines()
            assert next(stream).token_ids and next(lines).startswith("data: {")
            assert client.stats().running == 2


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("fleet", [0], indirect=True)
def test_without_the_delay_a_rolling_restart_fails_requests(fleet):
    assert restart_each_under_load(fleet) & {("grpc_stream", "UNAVAILABLE"), ("http_stream", "503")}


def test_a_delay_that_would_use_up_the_drain_is_refused(tmp_path):
    with pytest.raises(InvalidArgument, match="must be the smaller"):
        asyncio.run(serve(Options(model=str(tmp_path), port=0, http_port=0, drain_delay_seconds=25)))


def test_traefik_reports_to_nobody():
    config = yaml.safe_load((ROOT / "scripts/traefik/traefik.yml").read_text())
    assert config["global"] == {"checkNewVersion": False, "sendAnonymousUsage": False}
