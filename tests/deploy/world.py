"""A laptop, a project and a VM in one folder. No program outside `TOOLS` is on their paths, so no real gcloud is."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

from scripts.deploy.bundle import ROOT, SHIPPED

TOOLS = (
    "bash cat chmod cksum cp curl dirname env find flock git grep gzip ln mkdir mktemp mv readlink rm sed sleep tar tee"
)
HUGE_PAGES = "sys/kernel/mm/transparent_hugepage/enabled"
# What needs root is recorded and not done.
PRETENDED = {
    "sudo": 'exec "$@"',
    "runuser": 'shift 3; exec "$@"',
    "getent": 'grep -q ^useradd "$DESTDIR/done"',
    "blkid": '[ -s "$2" ] || exit 2',
    "mkfs.ext4": 'echo ext4 >"$4"',
    "mountpoint": '[ -e "$DESTDIR/run/mounted" ]',
    "mount": 'grep -q " $1 " "$DESTDIR/etc/fstab" && : >"$DESTDIR/run/mounted"',
    "hostname": "echo 10.0.0.7 172.17.0.1",
    **dict.fromkeys(["useradd", "chown", "resize2fs", "sync"], ""),
}


class World:
    def __init__(self, folder, hub):
        _check_that_the_scripts_stay_in_destdir()
        self.folder, self.vm, self.checkout = folder, folder / "vm", folder / "my checkout"
        self.home = self.vm / "opt/jaxserve"
        self._write_programs()
        self.hosts = []
        self.add_host()
        (folder / "calls").touch()
        common = {"PATH": str(folder / "bin"), "HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": "1"}
        self.env = common | {"HOME": str(folder / "laptop")}
        self._vm_env = common | {name: value for name, value in os.environ.items() if name.startswith("TPU_")}
        self._vm_env |= {"DESTDIR": str(self.vm), "TMPDIR": str(self.vm / "tmp"), "JAX_PLATFORMS": "cpu"}
        self._vm_env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        (folder / "vm-environment.json").write_text(json.dumps(self._vm_env))
        (folder / "python.json").write_text(json.dumps([sys.executable, sysconfig.get_path("purelib")]))
        empty = {kind: {} for kind in ("instances", "queued-resources", "disks", "firewall-rules", "failures")}
        config = {"core": {"project": "acme"}, "compute": {"zone": "us-east5-b"}}
        (folder / "cloud.json").write_text(json.dumps(empty | {"config": config}))

    def add_host(self):
        root = self.folder / f"vm-{len(self.hosts)}" if self.hosts else self.vm
        for name in "dev/disk/by-id", "etc/systemd/system", "journal", "run", "tmp", Path(HUGE_PAGES).parent:
            (root / name).mkdir(parents=True)
        for name in "dev/accel0", "dev/disk/by-id/google-persistent-disk-1", "etc/fstab", "done", HUGE_PAGES:
            (root / name).touch()
        self.hosts.append(root)

    def _write_programs(self):
        programs = self.folder / "bin"
        programs.mkdir()
        for name in TOOLS.split():
            (programs / name).symlink_to(shutil.which(name) or "missing")
        bodies = {name: f'echo "{name} $*" >>"$DESTDIR/done"\n{body}' for name, body in PRETENDED.items()}
        stand_ins = f'exec "{sys.executable}" -IS "{Path(__file__).with_name("stand_ins.py")}" "{self.folder}"'
        bodies |= {name: f'{stand_ins} {name} "$@"' for name in ("gcloud", "systemctl", "journalctl", "uv")}
        for name, body in bodies.items():
            (programs / name).write_text(f"#!/bin/sh\n{body}\n")
            (programs / name).chmod(0o755)

    def clone(self, names=(*SHIPPED, "scripts/tpu-vm", "scripts/__init__.py", ".gitignore")):
        """A checkout of its own, which a test may litter."""
        for path in (path for name in names for path in ROOT.glob(name)):
            copy = self.checkout / path.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                shutil.copytree(path, copy, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(path, copy)
        script = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm first"
        subprocess.run(script, shell=True, cwd=self.checkout, env=self.env, check=True)

    def tpu_vm(self, *words, **variables):
        """Runs the clone's script. `stdout` has its standard error too."""
        with self.start_tpu_vm(*words, **variables) as process:
            output = process.communicate()[0]
        return subprocess.CompletedProcess(words, process.returncode, output)

    def start_tpu_vm(self, *words, **variables):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [self.checkout / "scripts/tpu-vm", *map(str, words)]
        return subprocess.Popen(
            command, env=self.env | variables, cwd=self.folder, text=True, process_group=0, **streams
        )

    def systemctl(self, *words, host=0):
        env = self._vm_env | {"DESTDIR": str(self.hosts[host])}
        return subprocess.check_output(["systemctl", *words], env=env, text=True).strip()

    @contextmanager
    def cloud(self):
        cloud = json.loads((self.folder / "cloud.json").read_text())
        yield cloud
        (self.folder / "cloud.json").write_text(json.dumps(cloud))

    def calls(self):
        return [" ".join(json.loads(line)) for line in (self.folder / "calls").read_text().splitlines()]

    def changes(self):
        """Such as "disks create"."""
        commands = [call.partition(" --")[0].split()[-2:] for call in self.calls()]
        return [" ".join(words) for words in commands if words[1] not in ("list", "describe", "ssh")]

    def done_as_root(self, program):
        return [line for line in (self.vm / "done").read_text().splitlines() if line.startswith(program)]


def _check_that_the_scripts_stay_in_destdir():
    for name in "host.sh", "install.sh", "slice-step.sh", "mount-disk.sh", "remote.py":
        text = (ROOT / "scripts/deploy" / name).read_text()
        before = re.findall(r"(.{0,12})/(?:etc|opt|var|run|home|root)/", text)
        assert (before or "/host.sh" in text) and all("DESTDIR" in words for words in before), (
            f"{name} could touch this machine"
        )
