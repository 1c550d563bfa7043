"""Slices of several hosts. The real steps run on each, round stand-ins for the packages and the server."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.deploy.world import HUGE_PAGES
from tests.ports import free_ports
from tests.programs import program

CREATE = "create demo --tpu v5p-16 --model acme/open"  # which has two hosts
UV = f"""#!/bin/sh
[ "$1" = venv ] || {{ echo --group; exit; }}
mkdir -p .venv/bin && cd .venv/bin
echo '[ ! -e "$DESTDIR/offline" ] || {{ echo "the download failed"; exit 1; }}' >python
printf '#!/bin/sh\\nexec "%s" -IS "%s"\\n' "{sys.executable}" "{Path(__file__).with_name("slice_host.py")}" >jaxserve
chmod +x python jaxserve
"""


@pytest.fixture
def run(world, run_here):
    world.add_host()
    world.clone(["pyproject.toml", "scripts/environment.sh", "scripts/deploy"])
    (world.folder / "bin/sleep").unlink()
    for name, text in ("uv", UV), ("sleep", f"#!/bin/sh\nexec {shutil.which('sleep')} 0.3\n"):
        (world.folder / "bin" / name).write_text(text)
        (world.folder / "bin" / name).chmod(0o755)
    return run_here


def servers(world):
    return [world.systemctl("show", "--value", "--property=InvocationID", host=host) for host in (0, 1)]


def options(world):
    return [(host / "opt/jaxserve/current/settings/options.yaml").read_text() for host in world.hosts]


@pytest.mark.slow
@pytest.mark.rotating
def test_a_slice_from_create_to_delete(world, run):
    program("curl")
    run(f"{CREATE} --http-port {free_ports(1)[0]}")
    first_options = options(world)
    assert [(host / HUGE_PAGES).read_text() for host in world.hosts] == ["always\n"] * 2
    assert "FOLLOWING" in run("logs demo --host-index 1")

    # One host that cannot start takes all back, though the other would have waited for it.
    (world.hosts[1] / "rejects").write_text("max_num_seqs: 7")
    output = run("deploy demo --max-num-seqs 7", status=1)
    assert "cannot start with these options" in output and "the last release is serving again" in output
    assert options(world) == first_options and not (world.folder / "mixed").exists()
    assert re.search(r'host 0 +active.*\nhost 1 +active.*\nhealth .*"SERVING"', run("status demo"))

    (world.hosts[1] / "unreachable").touch()
    assert "could not reach host 1 of demo" in run("status demo", status=1)
    assert "a slice has none" in run("delete demo --yes --keep-disk", status=2)
    run("delete demo --yes")
    assert world.changes() == ["queued-resources create", "queued-resources delete"] and not world.done_as_root("mkfs")


@pytest.mark.slow
@pytest.mark.thorough
def test_nothing_new_or_one_host_that_cannot_prepare_leaves_every_host_running(world, run):
    run(f"{CREATE} --http-port {free_ports(1)[0]}")
    first = servers(world)
    assert "nothing has changed" in run("deploy demo")
    (world.hosts[1] / "offline").touch()
    assert re.search(r"host 1 failed(\n    .*)*the download failed", run("deploy demo --max-num-seqs 7", status=1))
    (world.hosts[1] / "offline").unlink()
    assert servers(world) == first and all(first)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_first_deploy_that_fails_on_one_host_is_stopped_on_all(world, run):
    (world.hosts[0] / "rejects").write_text("acme/open")
    assert "did not start, and is stopped" in run(CREATE, status=1)
    for host in 0, 1:
        world.systemctl("default", host=host)
    assert servers(world) == ["", ""] and all("acme/open" in text for text in options(world))


@pytest.mark.parametrize(
    ("tpu", "runtime", "hosts"), [("v5litepod-16", "tpuv5-lite", 4), ("v6e-32", "tpuv6e", 8), ("v5p-32", "tpuv5", 4)]
)
def test_every_host_ends_a_step_before_any_begins_the_next(run, tpu, runtime, hosts):
    output = run(f"create demo --tpu {tpu} --model gs://weights/large --dry-run")
    assert f"--accelerator-type={tpu} --runtime-version=v2-alpha-{runtime} " in output and "disk=" not in output
    steps = "prepare", "stop", "start", "await", "keep"
    found = re.findall(r"--worker=(\d+) .*slice-step.sh (\w+)", output)
    assert found == [(str(host), step) for step in steps for host in range(hosts)]


def test_logs_of_a_host_that_is_not_there_are_refused(run):
    assert "the last host of demo is 3" in run("logs demo --host-index 4 --tpu v6e-16 --dry-run", status=2)


@pytest.mark.parametrize("ports", ["8000-9000", "40000"])
def test_a_slice_is_refused_where_the_internet_could_join_its_hosts(world, run, ports):
    rule = {"name": "wide", "network": "networks/default", "sourceRanges": ["0.0.0.0/0"]}
    with world.cloud() as cloud:
        cloud["firewall-rules"]["wide"] = rule | {"allowed": [{"IPProtocol": "tcp", "ports": [ports]}]}
    assert "may meet there, with no key" in run(CREATE, status=2) and world.changes() == []


def test_a_slice_cannot_take_the_name_of_a_kept_disk_or_of_a_vm(world, run):
    ours = {"labels": {"made-by": "jaxserve"}}
    with world.cloud() as cloud:
        cloud["disks"]["demo-data"] = ours | {"name": "demo-data", "sizeGb": "50"}
    assert "cannot share the disk demo-data" in run(CREATE, status=2)
    with world.cloud() as cloud:
        vm = {"status": "RUNNING", "machineType": "ct6e-standard-4t", "networkInterfaces": [{"network": "n"}]}
        cloud["instances"]["demo"] = ours | vm | {"name": "demo"}
    assert "already a ct6e-standard-4t" in run(CREATE, status=2) and world.changes() == []
