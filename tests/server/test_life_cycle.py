"""Starting, stopping, and losing the engine."""

import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from jaxserve import Client, Error, SamplingParams
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub
from scripts.bench.server import SERVE, Server
from tests import tiny
from tests.scripted import script
from tests.server.helpers import eventually, health, scripted_server

pytestmark = pytest.mark.slow


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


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


@pytest.mark.parametrize(
    ("fate", "cause"), [("crash", "scripted crash"), ("hang", "no step in 3 s"), ("killed", "signal 9")]
)
def test_lost_engine_flips_health_and_ends_the_streams_and_the_server(tiny_llama, fate, cause):
    with scripted_server(tiny_llama, "--watchdog-seconds", 3) as server, Client(server.address) as client:
        engine, channel = server.engine, grpc.insecure_channel(server.address)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(Error, match=f"lost its engine .*{cause}") as caught:
            for _ in client.stream("a", cache_salt=script(delay=0.05, **{fate: 3})):
                if fate == "killed" and not gone(engine):
                    engine.kill()
        assert caught.value.code == "UNAVAILABLE"
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        channel.close()
        assert server.process.wait(30) == 1 and gone(engine)
        assert cause in server.log.splitlines()[-1]


def test_watchdog_leaves_an_idle_server_alone_but_not_a_stall_whose_caller_has_left(tiny_llama):
    with scripted_server(tiny_llama, "--watchdog-seconds", 2) as server, Client(server.address, timeout=1) as client:
        client.generate("a", SamplingParams(max_tokens=2))
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(4)
        with pytest.raises(Error):
            client.generate("a", cache_salt=script(hang=0))
        assert server.process.wait(30) == 1


def test_engine_ends_with_a_killed_front_even_in_mid_step(tiny_llama):
    with scripted_server(tiny_llama) as server, Client(server.address) as client:
        engine, stream = server.engine, client.stream("a", cache_salt=script(hang=1))
        next(stream)
        server.process.kill()
        eventually(lambda: gone(engine))


def test_ctrl_c_ends_open_streams_with_a_reason(tiny_llama):
    with scripted_server(tiny_llama) as server, Client(server.address) as client:
        stream = client.stream("a", cache_salt=script(delay=0.2))
        next(stream)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(Error, match="stopping"):
            list(stream)
        assert server.process.wait(30) == 0 and "Traceback" not in server.log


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


def test_pings_every_10_seconds_survive_a_silent_minute_with_or_without_a_call(tiny_llama):
    pings = {"keepalive_time_ms": 10_000, "keepalive_permit_without_calls": 1, "http2.max_pings_without_data": 0}
    options = [(f"grpc.{name}", value) for name, value in (pings | {"use_local_subchannel_pool": 1}).items()]
    with (
        scripted_server(tiny_llama) as server,
        grpc.insecure_channel(server.address, options) as busy,
        grpc.insecure_channel(server.address, options) as idle,
    ):
        grpc.channel_ready_future(idle).result(30)
        dropped = threading.Event()
        idle.subscribe(lambda state: state == grpc.ChannelConnectivity.READY or dropped.set())
        request = pb.GenerateRequest(prompt="a", sampling={"max_tokens": 1}, cache_salt=script(delay=60))
        (message,) = InferenceServiceStub(busy).Generate(request)
        assert message.finish_reason == pb.FINISH_REASON_LENGTH and not dropped.is_set()
