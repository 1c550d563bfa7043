"""The real script and the real installer, from a clone to a server that streams."""

import signal
import socket
import stat
import time

import grpc
import psutil
import pytest
import yaml

from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub
from tests import tiny
from tests.deploy.hub import TOKEN
from tests.deploy.world import HUGE_PAGES
from tests.ports import free_ports
from tests.programs import program

pytestmark = [pytest.mark.slow, pytest.mark.rotating]

FEW_SHAPES = tiny.OPTIONS | {"max_num_seqs": 1, "max_num_batched_tokens": 1}  # the VM's compile cache starts empty
KEY = """k3y'"$(id)`\\#%n"""
NAME = """it's "$(mkdir oops)"; `mkdir oops`  %h \\n 模型 🙂"""


def stream(port, key=KEY):
    request = pb.GenerateRequest(prompt="abc", sampling={"max_tokens": 8, "temperature": 0, "ignore_eos": True})
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        stub, metadata = InferenceServiceStub(channel), [("authorization", f"Bearer {key}")]
        replies = stub.Generate(request, metadata=metadata, timeout=60)
        return [id for reply in replies for id in reply.token_ids]


def succeeds(result):
    assert result.returncode == 0, result.stdout
    assert TOKEN not in result.stdout and KEY not in result.stdout
    return result.stdout


def test_a_server_from_create_to_delete(world, hub):
    program("curl")
    world.clone()
    for name in ".env", "jaxserve/credentials.json":
        (world.checkout / name).write_text("not for the VM")
    with open(world.checkout / "jaxserve/__init__.py", "a") as file:
        file.write("# an uncommitted change\n")
    port, http_port, near_port, near_http_port = free_ports(4)
    flags = *tiny.flags(FEW_SHAPES), "--port", port, "--http-port", http_port, "--served-model-name", NAME
    create = "create", "demo", "--tpu", "v6e-4", "--model", "acme/gated", "--drain-seconds", 100, *flags

    # Two commands lead to a stream.
    output = succeeds(world.tpu_vm(*create, HF_TOKEN=TOKEN, JAXSERVE_API_KEY=KEY))
    assert "with uncommitted changes" in output and "jaxserve/credentials.json" in output
    with world.start_tpu_vm("tunnel", "demo", "--port", near_port, "--http-port", near_http_port) as tunnel:
        try:
            assert "forwarding\n" in tunnel.stdout
            tokens = stream(near_port)
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                stream(near_port, "wrong")
        finally:
            for process in [*psutil.Process(tunnel.pid).children(), tunnel]:
                process.send_signal(signal.SIGINT)
    assert len(tokens) == 8

    # What went where.
    source, settings = world.home / "current/source", world.home / "current/settings"
    assert (source / "jaxserve/__init__.py").read_text().endswith("# an uncommitted change\n")
    assert not (source / ".env").exists() and not (source / "jaxserve/credentials.json").exists()
    assert yaml.safe_load((settings / "options.yaml").read_text())["served_model_name"] == NAME
    assert not [path for path in [settings, *settings.iterdir()] if path.stat().st_mode & stat.S_IRWXO]
    assert not list((world.vm / "tmp").glob("*/release"))
    assert "TimeoutStopSec=115\n" in (world.vm / "etc/systemd/system/jaxserve.service").read_text()
    server = psutil.Process(int(main_process(world)))
    listening = {entry.laddr.ip for entry in server.net_connections() if entry.status == "LISTEN"}
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
    lines = [*world.calls(), *world.done_as_root(""), *server.cmdline(), (world.home / "install.log").read_text()]
    assert not [line for line in lines if TOKEN in line or "k3y" in line or ("oops" in line and "SERVING" not in line)]

    # A deploy with nothing new, and without the secrets, leaves it running. So does one that cannot be prepared.
    assert "nothing has changed" in succeeds(world.tpu_vm("deploy", "demo"))
    result = world.tpu_vm("deploy", "demo", "--model", "/no/such/folder")
    assert result.returncode == 2 and "there is no folder /no/such/folder" in result.stdout
    assert main_process(world) == str(server.pid)

    # A release that does not start gives way to the last one.
    compiled = set((world.home / "cache/jaxserve/compiled").iterdir())
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = world.tpu_vm("deploy", "demo", "--port", busy.getsockname()[1])
    assert result.returncode == 1 and "cannot listen on port" in result.stdout
    assert "the last release is serving again" in result.stdout and stream(port) == tokens

    # A reboot.
    world.systemctl("stop", "jaxserve")
    assert world.tpu_vm("status", "demo").returncode == 1
    (world.vm / HUGE_PAGES).write_text("madvise\n")
    world.systemctl("default")
    assert (world.vm / HUGE_PAGES).read_text() == "always\n"
    deadline = time.monotonic() + 120
    while "INFO SERVING" not in (world.vm / "journal" / main_process(world)).read_text():
        assert time.monotonic() < deadline and world.systemctl("show", "--value", "--property=ActiveState") == "active"
        time.sleep(0.3)
    assert stream(port) == tokens
    assert '"SERVING"' in succeeds(world.tpu_vm("status", "demo"))
    assert succeeds(world.tpu_vm("logs", "demo")).count("INFO SERVING") == 3
    assert hub.downloads.count("model.safetensors") == 1
    assert compiled and compiled == set((world.home / "cache/jaxserve/compiled").iterdir())
    assert len(world.done_as_root("mkfs")) == len(world.done_as_root("useradd")) == 1

    succeeds(world.tpu_vm("delete", "demo", "--yes"))
    assert world.changes() == ["disks create", "instances create", "instances delete", "disks delete"]


def test_a_first_deploy_that_fails_is_seen_through_though_the_laptop_has_gone(world):
    world.clone()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = "--model", "acme/open", "--port", busy.getsockname()[1], "--http-port", *free_ports(1)
        with world.start_tpu_vm("create", "demo", "--tpu", "v5e-4", *flags) as laptop:
            assert any("installing into" in line and "releases" in line for line in laptop.stdout)
            laptop.stdout.close()
    log = (world.home / "install.log").read_text()
    assert "cannot listen on port" in log and "the server did not start, and is stopped" in log
    world.systemctl("default")
    assert main_process(world) == ""
    assert "acme/open" in (world.home / "current/settings/options.yaml").read_text()


def main_process(world):
    return world.systemctl("show", "--value", "--property=InvocationID")
