"""--profile-dir."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxserve import Client, Error, SamplingParams
from jaxserve.runtime import profiler
from tests import tiny
from tests.forked import ForkedServer
from tests.server.helpers import http, scripted_server

STAGES = {"plan", "dispatch layers", "dispatch sampling", "wait for results", "commit", "report", "take requests"}


def traced_names(folder):
    (file,) = folder.rglob("*.trace.json.gz")
    return {event.get("name") for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]}


@pytest.mark.slow
def test_trace_of_a_live_server_names_the_host_s_stages_and_a_lost_engine_answers_too(tiny_llama, tmp_path):
    with (
        ForkedServer(tiny_llama, *tiny.flags(tiny.OPTIONS), "--profile-dir", tmp_path / "new") as server,
        http(server) as web,
    ):
        assert [web.post(path).json()["tracing"] for path in ("/stop_profile", "/start_profile")] == [False, True]
        assert web.post("/start_profile").status_code == 200
        with Client(server.address) as client:
            client.generate("a", SamplingParams(max_tokens=4, ignore_eos=True))
        assert web.post("/stop_profile").status_code == 200
        assert traced_names(tmp_path) >= STAGES

        (engine := server.engine).suspend()
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(web.post, "/start_profile")
            with pytest.raises(TimeoutError):
                reply.result(0.5)
            engine.kill()
            assert reply.result().status_code == 503


@pytest.mark.slow
def test_without_the_option_the_routes_name_it(tiny_llama):
    with scripted_server(tiny_llama) as server, http(server) as web:
        reply = web.post("/start_profile")
    assert reply.status_code == 400 and "--profile-dir" in reply.text


@pytest.mark.slow
def test_forgotten_trace_ends_by_itself(tmp_path, monkeypatch):
    live = profiler.JaxProfiler(str(tmp_path))
    assert live.trace(True) == ""
    with live.stage("early"):
        monkeypatch.setattr(profiler, "LONGEST_SECONDS", 0)
    with live.stage("late"):
        assert traced_names(tmp_path) & {"early", "late"} == {"early"}


def test_folder_that_cannot_be_written_is_refused_at_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Error, match=r"--profile-dir .*file cannot be written to"):
        profiler.JaxProfiler(str(tmp_path / "file"))
