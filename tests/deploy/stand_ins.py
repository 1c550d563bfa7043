"""Stand-ins for gcloud and for the VM's systemd, run as `stand_ins.py FOLDER PROGRAM ARGUMENT...`.

FOLDER/cloud.json is the project, and FOLDER/vm the VM's root; a slice's other hosts are FOLDER/vm-1 and so on. An ssh
command really runs, with DESTDIR set to that root and with a PATH of stand-ins and harmless tools alone. Only the
standard library is imported, and its slower parts late, for a quick start.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

FOLDER = Path(sys.argv[1])
VM = Path(os.environ.get("DESTDIR", FOLDER / "vm"))
ACCOUNT = "1-compute@developer.gserviceaccount.com"

# The flags that each command takes, of those in Google's reference. A command or flag that is not here fails.
FLAGS = {
    "config list": "",
    "compute project-info describe": "",
    "compute firewall-rules list": "",
    "compute disks list": "zones",
    "compute disks create": "zone size type labels",
    "compute disks resize": "zone size",
    "compute disks delete": "zone",
    "compute instances list": "zones",
    "compute instances create": "zone machine-type image-project image-family maintenance-policy boot-disk-size disk "
    "labels provisioning-model instance-termination-action network subnet service-account scopes",
    "compute instances start": "zone",
    "compute instances delete": "zone",
    "compute ssh": "zone command",
    "compute tpus queued-resources list": "zone",
    "compute tpus queued-resources create": "zone node-id accelerator-type runtime-version data-disk labels spot "
    "network subnetwork service-account scopes",
    "compute tpus queued-resources delete": "zone force",
    "compute tpus tpu-vm ssh": "zone command worker",
    "storage buckets add-iam-policy-binding": "member role condition",
    "storage cat": "",
}
NEXT_STATE = {"WAITING_FOR_RESOURCES": "ACTIVE"}


def gcloud(*words):
    with open(FOLDER / "calls", "a") as calls:
        print(json.dumps(words), file=calls)
    ours = words[: words.index("--")] if "--" in words else words
    command = next(command for command in FLAGS if " ".join(ours).startswith(command + " "))
    rest = ours[len(command.split()) :]
    flags = dict(word[2:].partition("=")[::2] for word in rest if word.startswith("--"))
    assert set(flags) <= {"project", "quiet", "format", *FLAGS[command].split()}, flags
    name = next((word for word in rest if not word.startswith("--")), None)

    cloud = json.loads((FOLDER / "cloud.json").read_text())
    if command in cloud["failures"]:
        sys.exit(f"ERROR: (gcloud.{command.replace(' ', '.')}) {cloud['failures'][command]}")
    *_, kind, verb = command.split()
    if verb == "cat":  # FOLDER/buckets has a folder for each
        path = FOLDER / "buckets" / name.removeprefix("gs://")
        if not path.is_file():
            sys.exit(f"ERROR: (gcloud.storage.cat) There is no {name}")
        sys.stdout.buffer.write(path.read_bytes())
        return 0
    if verb == "ssh":
        assert name in cloud["instances" if kind == "compute" else "queued-resources"]
        return (
            ssh(flags["command"], int(flags.get("worker", 0)))
            if "command" in flags
            else forward(words[len(ours) + 1 :])
        )
    answer = act(cloud, kind, verb, name, flags)
    print(json.dumps(answer))
    for request in cloud["queued-resources"].values() if (kind, verb) == ("queued-resources", "list") else ():
        request["state"]["state"] = NEXT_STATE.get(request["state"]["state"], request["state"]["state"])
    (FOLDER / "cloud.json").write_text(json.dumps(cloud))
    return 0


def act(cloud, kind, verb, name, flags):
    match kind, verb:
        case "config", _:
            return cloud["config"]
        case "project-info", _:
            return {"defaultServiceAccount": ACCOUNT}
        case _, "list":
            return list(cloud[kind].values())
        case _, "create":
            assert name not in cloud[kind]
            cloud[kind][name] = make(cloud, kind, name, flags)
        case "disks", "resize":
            cloud[kind][name]["sizeGb"] = flags["size"].removesuffix("GB")
        case "disks", "delete":
            assert not cloud["instances"] and not cloud["queued-resources"], "the disk is in use"
            del cloud[kind][name]
        case "instances", "start":
            cloud[kind][name]["status"] = "RUNNING"
        case _, "delete":
            del cloud[kind][name]
    return None


def make(cloud, kind, name, flags):
    def pairs(flag):
        return dict(pair.split("=") for pair in flags[flag].split(","))

    labels = pairs("labels")
    if kind == "disks":
        return {"name": name, "labels": labels, "sizeGb": flags["size"][:-2], "type": f"diskTypes/{flags['type']}"}
    if kind == "instances":
        assert pairs("disk")["name"] in cloud["disks"]
        scope = "devstorage.read_write" if "storage-rw" in flags.get("scopes", "") else "devstorage.read_only"
        return {
            "name": name,
            "labels": labels,
            "status": "RUNNING",
            "machineType": f"machineTypes/{flags['machine-type']}",
            "scheduling": {"provisioningModel": flags.get("provisioning-model", "STANDARD")},
            "networkInterfaces": [{"network": f"networks/{flags['network']}"}],
            "serviceAccounts": [{"email": flags.get("service-account", ACCOUNT), "scopes": [f"auth/{scope}"]}],
        }
    if int(flags["accelerator-type"].split("-")[1]) > 8:
        assert "data-disk" not in flags, "only one VM can write to a disk"
    else:
        assert pairs("data-disk")["source"].split("/")[-1] in cloud["disks"]
    node = {"acceleratorType": flags["accelerator-type"], "labels": labels}
    return {
        "name": f"projects/{flags['project']}/locations/{flags['zone']}/queuedResources/{name}",
        "state": {"state": "WAITING_FOR_RESOURCES"},
        "tpu": {"nodeSpec": [{"nodeId": flags["node-id"], "node": node}]},
    } | ({"spot": {}} if "spot" in flags else {})


def vm_environment(root=VM):
    return json.loads((FOLDER / "vm-environment.json").read_text()) | {"DESTDIR": str(root)}


def ssh(command, worker):
    root = FOLDER / (f"vm-{worker}" if worker else "vm")
    if (root / "unreachable").exists():
        print("ssh: Connection timed out", file=sys.stderr)
        return 255
    print("Welcome to the VM", flush=True)
    os.chdir(root)
    return os.execvpe("bash", ["bash", "-c", command], vm_environment(root))


def forward(words):
    import socket
    import threading

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept(listener, port):
        while True:
            near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for ends in (near, far), (far, near):
                threading.Thread(target=pump, args=ends, daemon=True).start()

    for host, here, _, there in (words[index + 1].split(":") for index, word in enumerate(words) if word == "-L"):
        assert host == "127.0.0.1"
        threading.Thread(target=accept, args=(socket.create_server((host, int(here))), int(there)), daemon=True).start()
    print("forwarding", flush=True)
    with suppress(KeyboardInterrupt):
        signal.pause()


UNIT, RUN, JOURNAL = VM / "etc/systemd/system/jaxserve.service", VM / "run/jaxserve", VM / "journal"
ENABLED = UNIT.with_name("enabled")


def unit_values(key):
    lines = UNIT.read_text().replace("/opt/", f"{VM}/opt/").replace("/sys/", f"{VM}/sys/").splitlines()
    return [line.partition("=")[2] for line in lines if line.startswith(f"{key}=")]


def main_process():
    """Its id, which is also the id of the invocation, and whether it runs."""
    pid = RUN.read_text() if RUN.exists() else ""
    try:
        return pid, bool(pid) and Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return pid, False


def systemctl(verb, *words):
    pid, running = main_process()
    if verb == "show":
        known = {"InvocationID": pid, "NRestarts": 0, "ActiveState": "active" if running else "inactive"}
        known["SubState"] = "running" if running else "dead"
        for name in words[-1].removeprefix("--property=").split(","):
            print(known[name] if "--value" in words else f"{name}={known[name]}")
    elif verb == "enable":
        assert unit_values("WantedBy") == ["multi-user.target"]
        ENABLED.touch()
    elif verb == "start" or (verb == "default" and ENABLED.exists()):  # `default` is what a boot does
        assert not running
        start()
    elif verb in ("stop", "disable"):
        if verb == "disable":
            ENABLED.unlink(missing_ok=True)
        if running:
            os.kill(int(pid), signal.SIGTERM)
        while main_process()[1]:
            time.sleep(0.02)
        RUN.unlink(missing_ok=True)
    else:
        assert verb in ("daemon-reload", "default")


def start():
    import shlex
    import subprocess

    # The machine's variables come last, so that JAX stays on the CPU whatever the unit says.
    env = dict(value.split("=", 1) for value in unit_values("Environment")) | vm_environment()
    for line in unit_values("ExecStartPre"):
        command = line.lstrip("-+")
        assert "+" in line.removesuffix(command), "the unit's user may not write to /sys"
        subprocess.run(shlex.split(command), env=env, check=True)
    with open(JOURNAL / "new", "w") as log:
        process = subprocess.Popen(
            shlex.split(*unit_values("ExecStart")),
            cwd=unit_values("WorkingDirectory")[0],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    (JOURNAL / "new").rename(JOURNAL / str(process.pid))
    RUN.write_text(str(process.pid))


def journalctl(*words):
    flags = dict(word.partition("=")[::2] for word in words)
    if "--unit" in flags:
        logs = sorted(JOURNAL.iterdir(), key=lambda path: path.stat().st_mtime)
        print(*"".join(path.read_text() for path in logs).splitlines()[-int(flags["--lines"]) :], sep="\n")
    elif run := flags.get("_SYSTEMD_INVOCATION_ID"):
        print((JOURNAL / run).read_text(), end="")


def uv(*words):
    """Builds and unpacks the project's real wheel. Its dependencies are those of the tests, so nothing is fetched."""
    import shutil
    import subprocess

    python, libraries = json.loads((FOLDER / "python.json").read_text())
    if "--help" in words:
        print("--group")
    elif words[0] == "venv":
        subprocess.run([python, "-m", "venv", "--without-pip", words[-1]], check=True)
        next(Path(words[-1]).glob("lib/*/site-packages")).joinpath("tests.pth").write_text(libraries)
    elif words[-1] == ".[tpu]":
        venv = Path(words[words.index("--python") + 1]).parent.parent
        subprocess.run([python, "-m", "hatchling", "build", "-t", "wheel", "-d", venv], check=True)
        shutil.unpack_archive(next(venv.glob("*.whl")), next(venv.glob("lib/*/site-packages")), "zip")
        (venv / "bin/jaxserve").write_text(f'#!/bin/sh\nexec {venv}/bin/python -P -m jaxserve "$@"\n')
        (venv / "bin/jaxserve").chmod(0o755)


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[2]](*sys.argv[3:]))
