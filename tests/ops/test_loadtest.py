"""`scripts/loadtest` against a real front. ghz is a stand-in, which sends the same payloads with grpcurl."""

import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import trustme

from scripts.ghz.__main__ import main
from tests.programs import program
from tests.scripted import script
from tests.server.helpers import eventually, scripted_server

pytestmark = [pytest.mark.slow, pytest.mark.rotating]

ROOT = Path(__file__).parents[2]
KEY = "a-s3cret-key"


@pytest.fixture(scope="module")
def server(roomy_model):
    with scripted_server(roomy_model, "--served-model-name", "tiny") as server:
        yield server


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    for name, identity in ("server", "127.0.0.1"), ("client", "client.example"):
        issued = authority.issue_cert(identity)
        issued.cert_chain_pems[0].write_to_path(folder / name)
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


@pytest.fixture(scope="module")
def locked_server(roomy_model, pems):
    tls = "--tls-cert", pems / "server", "--tls-key", pems / "server.key", "--tls-client-ca", pems / "ca"
    with scripted_server(roomy_model, "--api-key", KEY, *tls) as server:
        yield server


@pytest.fixture(autouse=True)
def ghz(tmp_path, monkeypatch):
    """Puts the stand-in on the path. Call it to put a shell script in its place."""

    def install(body):
        (tmp_path / "ghz").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "ghz").chmod(0o755)

    install(f'exec {shlex.join([sys.executable, "-I", str(Path(__file__).parent / "ghz_stand_in.py")])} "$@"')
    monkeypatch.setenv("GRPCURL", program("grpcurl"))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.chdir(tmp_path)
    return install


def aim(server):
    return ["--server", server.address, "--http-port", server.http_address.rpartition(":")[2]]


def mutual_tls(pems):
    return [f"--tls-ca={pems}/ca", f"--tls-cert={pems}/client", f"--tls-key={pems}/client.key"]


def load(server, *arguments):
    status = main([*arguments, *aim(server), "--json", "result.json"])
    return status, json.loads(Path("result.json").read_text())


def scripted_config(name, **actions):
    """A copy of a ready config, in which the salt also tells the scripted engine what to do."""
    config = json.loads((ROOT / f"scripts/ghz/{name}.json").read_text())
    data = config.get("data") or json.loads((ROOT / config.pop("data-file")).read_text())
    config["data"] = [payload | {"cache_salt": script(id=payload["cache_salt"], **actions)} for payload in data]
    Path("own.json").write_text(json.dumps(config))
    return "own.json"


def complaint(capfd, *arguments, status=2):
    assert main(arguments) == status
    lines = [line for line in capfd.readouterr().err.splitlines() if not line.startswith("Loading ")]
    assert 1 <= len(lines) <= 2 and lines[0].startswith("jaxserve: error: ")
    return "\n".join(lines)


def test_steady_load_sends_every_payload_twice_and_none_hits_the_prefix_cache(server):
    payloads = json.loads((ROOT / "scripts/ghz/payloads.json").read_text())
    command = [ROOT / "scripts/loadtest", *aim(server), "--duration=2", f"--rate={len(payloads)}", "--json=result.json"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    result = json.loads(Path("result.json").read_text())
    figures = result["server"]["all"]
    assert result["statuses"] == {"OK": result["calls"]} and result["calls"] > len(payloads)
    sent = (2 * payloads)[: result["calls"]]
    tokens = sum(payload["sampling"]["max_tokens"] for payload in sent)
    assert figures["output_tokens_per_s"] * result["seconds"] == pytest.approx(tokens)
    assert figures["cached_percent"] == 0 and 0 < figures["ttft_mean_ms"] < result["latency_ms"]["p99"]
    assert result["model"] == "tiny" and f"{figures['ttft_p99_ms']:.1f}" in printed and printed.endswith("\nPASSED\n")


def test_one_fixed_payload_shows_as_cached(server):
    config = json.loads((ROOT / "scripts/ghz/steady.json").read_text())
    del config["data-file"]
    Path("own.json").write_text(json.dumps(config | {"data": [{"prompt": "a" * 99, "sampling": {"max_tokens": 1}}]}))
    status, result = load(server, "own.json", "--duration=1", "--rate=4")
    assert status == 0 and result["server"]["all"]["cached_percent"] > 20


def test_ramp_has_a_row_for_each_stage(server):
    status, result = load(server, "ramp", "--duration=2", "--concurrency=3")
    assert status == 0 and list(result["server"]) == ["concurrency 1", "concurrency 2", "concurrency 3", "all"]
    assert result["server"]["concurrency 3"]["output_tokens_per_s"] > 0


def test_cancelled_calls_pass_and_stop_costing_tokens(server):
    status, result = load(server, scripted_config("cancel", delay=0.01), "--duration=1", "--concurrency=2")
    assert status == 0 and result["statuses"] == {"Canceled": result["calls"]} and result["latency_ms"]
    assert 4 <= result["server"]["all"]["output_tokens_per_s"] * result["seconds"] / result["calls"] < 100  # of 700


def test_failed_calls_fail_the_run_though_ghz_exits_0(server, capfd):
    status, result = load(server, scripted_config("steady", nan=1), "--duration=1", "--rate=2")
    assert status == 1 and result["statuses"] == {"Internal": result["calls"]}
    assert "calls failed\n" in (printed := capfd.readouterr().out) and "code = Internal" in printed


def test_key_and_mutual_tls_reach_both_ports_and_the_key_is_kept_nowhere(locked_server, pems, monkeypatch, capfd):
    monkeypatch.setenv("JAXSERVE_API_KEY", f"{KEY},another")
    status, result = load(locked_server, "--duration=1", "--rate=2", *mutual_tls(pems))
    assert status == 0 and result["server"]["all"]["ttft_mean_ms"] > 0
    assert KEY not in str((result, capfd.readouterr()))


def test_ending_the_script_ends_ghz_and_removes_the_private_file_with_the_key(server, ghz, monkeypatch):
    monkeypatch.setenv("JAXSERVE_API_KEY", KEY)
    ghz('echo "$$ $*" >seen.part && mv seen.part seen && exec sleep 60')
    with subprocess.Popen([ROOT / "scripts/loadtest", *aim(server)]) as process:
        eventually(Path("seen").exists)
        pid, arguments = Path("seen").read_text().strip().split(maxsplit=1)
        config = Path(arguments.removeprefix("--config="))
        assert KEY not in arguments and KEY in config.read_text() and config.parent.stat().st_mode & 0o077 == 0
        process.terminate()
    assert process.returncode == 130 and not config.exists() and not psutil.pid_exists(int(pid))


def test_a_wrong_key_or_certificate_is_named_before_any_load(locked_server, pems, monkeypatch, capfd):
    there, tls = aim(locked_server), mutual_tls(pems)
    assert "needs a key" in complaint(capfd, *there, *tls)
    monkeypatch.setenv("JAXSERVE_API_KEY", "wrong")
    assert "refuses the key" in complaint(capfd, *there, *tls)
    assert "the --tls options" in complaint(capfd, *there)
    untrusted = subprocess.run([ROOT / "scripts/loadtest", *there, "--tls"], capture_output=True, text=True)
    assert untrusted.returncode == 2 and untrusted.stderr.count("\n") == 2 and "CERTIFICATE" in untrusted.stderr
    assert "cannot read absent" in complaint(capfd, *there, "--tls-ca=absent")
    assert "no PEM certificate" in complaint(capfd, *there, f"--tls-ca={pems}/client.key")
    assert "its unencrypted key" in complaint(capfd, *there, *tls, f"--tls-key={pems}/server.key")


def test_a_wrong_address_is_named(server, capfd):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        assert "start the server" in complaint(capfd, *aim(server), f"--server=127.0.0.1:{port}")
        assert "check --http-port" in complaint(capfd, *aim(server), f"--http-port={port}")
    assert "check --http-port" in complaint(capfd, *aim(server), "--http-port", server.address.rpartition(":")[2])
    assert "start the server" in complaint(capfd, *aim(server), "--server", server.http_address)


def test_a_ghz_that_is_missing_or_fails_is_named(server, ghz, monkeypatch, capfd):
    ghz("echo 'call required' >&2; exit 1")
    assert "ghz ended with status 1: call required" in complaint(capfd, *aim(server), status=1)
    ghz("true")
    assert "no report" in complaint(capfd, *aim(server), status=1)
    monkeypatch.setenv("PATH", "absent")
    assert "ghz is not on PATH" in complaint(capfd, *aim(server))


def test_a_server_that_dies_during_the_run_fails_it(locked_server, pems, ghz, monkeypatch):
    """The last test of this server."""
    monkeypatch.setenv("JAXSERVE_API_KEY", KEY)
    ghz(f"kill -9 {locked_server.process.pid}\n{Path('ghz').read_text().splitlines()[1]}")
    monkeypatch.setenv("GRPCURL", "false")  # the real one would wait for the server
    status, result = load(locked_server, "ramp", "--duration=1", "--concurrency=2", *mutual_tls(pems))
    assert status == 1 and result["server"] == {}
    assert "calls failed" in result["failures"][0] and "/metrics" in result["failures"][1]
