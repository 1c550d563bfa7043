"""Starting and stopping."""

import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import psutil
import pytest

from jaxserve import Client, Error, SamplingParams
from jaxserve.core.outputs import collect
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub
from scripts.bench.server import SERVE, Server
from tests import tiny
from tests.scripted import script, usual_token
from tests.server.helpers import eventually, gone, health, http, raw_post, scripted_server

pytestmark = pytest.mark.slow


def test_real_server_from_warming_up_to_sigterm(tiny_llama):
    with ExitStack() as stack:
        server = Server(tiny_llama, *tiny.flags(tiny.OPTIONS), "--tensor-parallel-size", 2)
        stack.push(server)
        server.wait_for("Starting")
        engine = eventually(lambda: psutil.Process(server.process.pid).children())[0]
        engine.suspend()
        client = stack.enter_context(Client(server.address))
        assert health(server) == ("NOT_SERVING", 503)
        with pytest.raises(Error, match="warming up") as caught:
            client.generate("a")
        assert caught.value.code == "UNAVAILABLE"
        engine.resume()
        server.wait_for("SERVING")
        assert health(server) == ("SERVING", 200)
        assert client.info().devices == 2
        assert all(stage in server.log for stage in ("Loading weights", "Compiling", "with xla attention"))

        def tokens(**values):
            return client.generate("a", SamplingParams(max_tokens=20, ignore_eos=True, **values))[0].token_ids

        assert tokens(temperature=0) == tokens(top_k=1)  # 0 is not read as unset
        assert tokens(seed=0) == tokens(seed=0) != tokens(seed=1)
        assert tokens() != tokens()

        if sys.platform == "linux":
            front, engine_files = ({area.path for area in p.memory_maps()} for p in (engine.parent(), engine))
            assert any("/jaxlib/" in path for path in engine_files) and not any("/jaxlib/" in path for path in front)
        server.process.terminate()
        assert server.process.wait(30) == 0 and gone(engine) and "Traceback" not in server.log


def test_sigterm_flips_health_refuses_new_calls_and_finishes_open_ones_through_a_restart(tiny_llama):
    slow = script(delay=0.02)
    with (
        scripted_server(tiny_llama) as server,
        Client(server.address) as client,
        http(server) as web,
        ThreadPoolExecutor(1) as threads,
    ):
        whole = threads.submit(web.post, "/v1/completions", json={"prompt": "a", "max_tokens": 70, "cache_salt": slow})
        eventually(lambda: client.stats().running)
        stream = client.stream("a", SamplingParams(max_tokens=50), cache_salt=slow)
        chunks = [next(stream) for _ in range(3)]
        server.engine.suspend()
        server.process.terminate()
        eventually(lambda: health(server) == ("NOT_SERVING", 503))
        with pytest.raises(Error, match="stopping") as caught:
            client.generate("a")
        assert (caught.value.code, web.post("/v1/completions", json={"prompt": "a"}).status_code) == (
            "UNAVAILABLE",
            503,
        )
        server.engine.kill()
        assert collect([*chunks, *stream]).token_ids == list(map(usual_token, range(50)))
        assert whole.result().json()["usage"]["completion_tokens"] == 70
        assert server.process.wait(20) == 0 and "Traceback" not in server.log
        assert server.log.count("SERVING") == 1


@pytest.mark.parametrize(("number", "seconds"), [(signal.SIGINT, 600), (signal.SIGTERM, 0.5)])
def test_ctrl_c_or_the_end_of_a_drain_ends_open_streams_with_a_reason(tiny_llama, number, seconds):
    slow = script(delay=0.2)
    with (
        scripted_server(tiny_llama, "--drain-seconds", seconds) as server,
        Client(server.address) as client,
        http(server) as web,
        web.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True, "cache_salt": slow}) as reply,
        raw_post(server, b"{", 100) as half_sent,
    ):
        stream = client.stream("a", cache_salt=slow)
        next(stream)
        server.process.send_signal(number)
        with pytest.raises(Error, match="stopping"):
            list(stream)
        assert b'"message":"the server is stopping"' in reply.read()
        assert half_sent.recv(12) == b"HTTP/1.1 503"
        assert server.process.wait(30) == 0 and "ERROR" not in server.log


def test_a_delayed_drain_flips_health_and_still_takes_calls(tiny_llama):
    with (
        scripted_server(tiny_llama, "--drain-seconds", 600, "--drain-delay-seconds", 500) as server,
        Client(server.address) as client,
    ):
        server.process.terminate()
        eventually(lambda: health(server) == ("NOT_SERVING", 503))
        assert len(client.generate("a", SamplingParams(max_tokens=3))[0].token_ids) == 3
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_busy_port_is_refused_at_once(tiny_llama):
    with scripted_server(tiny_llama) as server:
        for flag, other, address in (
            ("--port", "--http-port", server.address),
            ("--http-port", "--port", server.http_address),
        ):
            command = [*SERVE, tiny_llama, other, "0", flag, address.rpartition(":")[2]]
            second = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert second.returncode == 2 and second.stderr.count("\n") == 1
            assert "in use" in second.stderr and f"change {flag}" in second.stderr


def test_mistake_that_only_the_engine_can_see_is_still_a_usage_error(tiny_llama):
    command = [*SERVE, tiny_llama, "--port", "0", "--http-port", "0", "--tensor-parallel-size", "3"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "use one of 1, 2, 4, 8" in result.stderr.splitlines()[-1]


@pytest.mark.thorough
def test_in_a_silent_minute_pings_every_10_seconds_survive_and_a_mute_client_is_pinged(tiny_llama):
    pings = {"keepalive_time_ms": 10_000, "keepalive_permit_without_calls": 1, "http2.max_pings_without_data": 0}
    options = [(f"grpc.{name}", value) for name, value in (pings | {"use_local_subchannel_pool": 1}).items()]
    with (
        scripted_server(tiny_llama) as server,
        grpc.insecure_channel(server.address, options) as busy,
        grpc.insecure_channel(server.address, options) as idle,
        socket.create_connection(server.address.split(":"), timeout=30) as mute,
    ):
        settings, acknowledged = b"\0\0\0\4\0\0\0\0\0", b"\0\0\0\4\1\0\0\0\0"
        mute.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings + acknowledged)
        grpc.channel_ready_future(idle).result(30)
        dropped = threading.Event()
        idle.subscribe(lambda state: state == grpc.ChannelConnectivity.READY or dropped.set())
        request = pb.GenerateRequest(prompt="a", sampling={"max_tokens": 1}, cache_salt=script(delay=60))
        (message,) = InferenceServiceStub(busy).Generate(request)
        assert message.finish_reason == pb.FINISH_REASON_LENGTH and not dropped.is_set()
        frames = mute.makefile("rb")
        while (header := frames.read(9))[3] != 6:  # until a PING
            frames.read(int.from_bytes(header[:3]))
