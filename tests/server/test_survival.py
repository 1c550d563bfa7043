"""Losing the engine."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import grpc
import psutil
import pydantic
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from jaxserve import Client, Error, SamplingParams
from jaxserve.core.outputs import collect
from scripts.bench.chaos import run_chaos
from scripts.bench.chaos_setups import SETUPS
from scripts.bench.server import Server
from tests import quick_engine, tiny
from tests.forked import ForkedServer
from tests.scripted import script, usual_token
from tests.server.helpers import eventually, gone, health, http, metric, scripted_server, sdk

pytestmark = pytest.mark.slow

RESTARTS = "jaxserve_engine_restarts_total"


def usual(count):
    return list(map(usual_token, range(count)))


def check_constraints_over_http(server):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        fed: bool

    with sdk(server) as api:
        ask = {"model": "", "messages": [{"role": "user", "content": "Hi"}]}
        assert isinstance(api.chat.completions.parse(**ask, response_format=Pet).choices[0].message.parsed, Pet)
        chosen = api.chat.completions.create(**ask, extra_body={"structured_outputs": {"choice": ['"é"', "a|b"]}})
        assert chosen.choices[0].message.content in ('"é"', "a|b")


@pytest.mark.thorough
def test_seeded_stream_of_a_real_engine_ends_as_it_would_have(tiny_llama):
    values = {"seed": 3, "n": 16, "max_tokens": 100, "min_tokens": 60, "stop": "a", "logprobs": 1, "prompt_logprobs": 0}
    params = SamplingParams(**values, top_p=0.9, frequency_penalty=0.5, repetition_penalty=1.2)
    with Server(tiny_llama, *tiny.flags(tiny.OPTIONS)) as server, Client(server.address) as client:
        stream = client.stream("Hello", params)
        chunks = [next(stream) for _ in range(20)]
        bound = client.stream("Hello", formed := SamplingParams(seed=1, regex="([a-c]{3}-){30}"), priority=-1)
        begun = [next(bound) for _ in range(2)]
        (engine := server.engine).suspend()
        assert client.stats().waiting
        engine.kill()
        resumed, (undisturbed,) = collect([*chunks, *stream]), client.generate("Hello", params)
        assert metric(server, RESTARTS) == 1 and client.stats().compilations_after_warmup == 0
        text = collect([*begun, *bound]).text
        assert re.fullmatch(formed.regex, text) and text == client.generate("Hello", formed)[0].text
        check_constraints_over_http(server)
    assert len(resumed.prompt_logprobs) == 5
    for got, expected in zip(resumed.samples, undisturbed.samples, strict=True):
        for name in "token_ids", "text", "finish_reason", "matched_stop", "usage":
            assert getattr(got, name) == getattr(expected, name)
        assert [one.logprob for one in got.logprobs] == pytest.approx(
            [one.logprob for one in expected.logprobs], abs=1e-3
        )


def test_killed_or_hung_engine_flips_health_and_its_streams_go_on(tiny_llama):
    with scripted_server(tiny_llama, "--watchdog-seconds", 3) as server, Client(server.address) as client:
        with grpc.insecure_channel(server.address) as channel, http(server) as web:
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            states = (health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status) for reply in watch)
            assert next(states) == "SERVING"
            for blow in signal.SIGKILL, signal.SIGSTOP:
                stream = client.stream("a", SamplingParams(max_tokens=30), cache_salt=script(delay=0.03))
                chunks, engine, steps = [next(stream)], server.engine, client.stats().steps
                engine.send_signal(blow)
                assert next(states) == "NOT_SERVING" and web.get("/live").status_code == 200
                assert collect([*chunks, *stream]).token_ids == usual(30)
                assert next(states) == "SERVING" and gone(engine) and client.stats().steps > steps
        assert metric(server, RESTARTS) == 2
        assert "signal 9" in server.log and "no step in 3 s" in server.log


def test_requests_that_keep_killing_the_engine_fail_alone_and_are_refused_if_sent_again(tiny_llama):
    def outcome(actions):
        chunks = []
        try:
            chunks += client.stream("a", SamplingParams(max_tokens=50), cache_salt=script(delay=0.01, **actions))
        except Error as error:
            return error.code, "died three times" in str(error)
        return collect(chunks).token_ids

    blamed = "INTERNAL", True
    with (
        scripted_server(tiny_llama, "--max-restarts", 3) as server,
        Client(server.address) as client,
        ThreadPoolExecutor(4) as threads,
    ):
        server.engine.suspend()  # so that all are in before the first crash
        outcomes = threads.map(outcome, [{}, {"crash": 10}, {"crash": 0}, {}])
        eventually(lambda: client.stats().waiting == 4)
        server.engine.resume()
        assert list(outcomes) == [usual(50), blamed, blamed, usual(50)]
        for place in 1, 2:  # with nothing between them to show that the engine is sound
            assert outcome({"crash": place}) == blamed
            eventually(lambda: health(server) == ("SERVING", 200))
        restarts = metric(server, RESTARTS)
        assert outcome({"crash": 10}) == blamed and metric(server, RESTARTS) == restarts
        assert server.log.count("A request keeps killing the engine") == 4


def test_restart_loop_ends_the_server_and_its_streams_with_the_cause(tiny_llama):
    with scripted_server(tiny_llama, "--max-restarts", 2) as server, Client(server.address) as client:
        stream, front, killed = client.stream("a", cache_salt=script(delay=0.2)), psutil.Process(server.process.pid), []
        next(stream)
        for _ in range(3):  # the later ones while they start
            killed.extend(eventually(lambda: [child for child in front.children() if child not in killed]))
            killed[-1].kill()
        with pytest.raises(Error, match=r"lost its engine 3 times in a row .*signal 9") as caught:
            list(stream)
        assert caught.value.code == "UNAVAILABLE" and server.process.wait(30) == 1
        assert "--max-restarts 2" in server.log.splitlines()[-1] and "Traceback" not in server.log


@pytest.mark.thorough
def test_watchdog_leaves_an_idle_server_alone_but_not_a_stall_whose_caller_has_left(tiny_llama):
    flags = "--watchdog-seconds", 2, "--max-restarts", 0
    with scripted_server(tiny_llama, *flags) as server, Client(server.address, timeout=1) as client:
        client.generate("a", SamplingParams(max_tokens=2))
        with pytest.raises(psutil.TimeoutExpired):
            server.engine.wait(4)
        with pytest.raises(Error):
            client.generate("a", cache_salt=script(hang=0))
        assert server.process.wait(30) == 1 and "no step in 2 s" in server.log.splitlines()[-1]


@pytest.mark.parametrize("stopped", [False, True])
def test_engine_ends_with_a_killed_front_even_in_mid_step(tiny_llama, stopped):
    with scripted_server(tiny_llama) as server, Client(server.address) as client:
        engine, stream = server.engine, client.stream("a", cache_salt=script(hang=1))
        next(stream)
        if stopped:
            engine.suspend()
        server.process.kill()
        eventually(lambda: gone(engine))


@pytest.mark.rotating(one_in=len(SETUPS))
@pytest.mark.parametrize("name", SETUPS)
def test_short_chaos(name):
    def start(*arguments, env):
        return ForkedServer(*arguments, **quick_engine.server_settings(env, one_bucket=name != "llama"))

    found = run_chaos(SETUPS[name], requests=200, kills=1, seed=0, start=start)
    assert found.faults == [] and found.survivors
    assert found.endings.keys() >= {"OK", "CANCELLED", "DEADLINE_EXCEEDED", "INVALID_ARGUMENT"}
