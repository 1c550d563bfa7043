"""What is done on the VM, over ssh. A user's text travels only inside the bundle, on standard input."""

import re
import shlex
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from jaxserve.utils.errors import Error, InvalidArgument, brief
from scripts.deploy import say
from scripts.deploy.bundle import Bundle
from scripts.deploy.machines import Machine, pauses
from scripts.deploy.settings import LOOPBACK, Settings

BOOT_SECONDS = 600
_HOME = '"$DESTDIR"/opt/jaxserve'  # DESTDIR is for tests; sudo clears it
_CURRENT = f"{_HOME}/current"
_MISTAKE = 2
BROKEN = 3, 255  # after a lost connection, gcloud may send the command again, with nothing left on its input


class Remote:
    """One host. With no index it is the only one, or the first of a slice."""

    def __init__(self, machine: Machine, index: int | None = None) -> None:
        self._machine, self.index = machine, index
        self._name = machine.name if index is None else f"host {index} of {machine.name}"

    def wait_for_ssh(self) -> None:
        """Comes before any input is sent: gcloud tries a new key with an ssh of its own, which could use that up."""
        deadline = time.monotonic() + BOOT_SECONDS
        for attempt, pause in enumerate(pauses()):
            if (result := self._ssh("--command=true", capture_output=True)).returncode == 0:
                return
            if attempt == 0:
                say(f"waiting for ssh, which so far says: {_last_words(result)}")
            if time.monotonic() > deadline:
                raise Error(f"{self._name} is rented, and ssh does not reach it: {_last_words(result)}")
            time.sleep(pause)

    def mount_disk(self) -> None:
        script = Path(__file__).with_name("mount-disk.sh").read_bytes()
        self._ask("mount the disk", 'script=$(cat) && [ -n "$script" ] && bash -c "$script"', script)

    def read_settings(self) -> Settings | None:
        """None if nothing was deployed, and in a dry run."""
        path = f"{_CURRENT}/settings/settings.json"
        answer = self._ask("read its settings", f"echo; if [ -e {path} ]; then cat {path}; else echo null; fi")
        try:  # a login script may print lines before ours
            return msgspec.json.decode((answer.splitlines() or [b"null"])[-1], type=Settings | None)
        except msgspec.DecodeError:
            raise InvalidArgument("the VM's settings cannot be read; deploy with --reset and every option") from None

    def install(self, bundle: Bundle) -> None:
        if status := self.run_in_bundle(bundle, "install.sh").returncode:
            raise install_failure(self._machine, status)

    def run_in_bundle(self, bundle: Bundle, command: str, **streams: Any) -> subprocess.CompletedProcess[bytes]:
        unpack = """folder=$(mktemp -d) && trap 'rm -rf "$folder"' EXIT && mkdir "$folder/release" && """
        unpack += 'cd "$folder/release" && { tar -xzmf - || exit 3; }'
        return self._as_root(f"{unpack} && bash source/scripts/deploy/{command}", bundle.archive, **streams)

    def run_in_release(self, name: str, command: str, **streams: Any) -> subprocess.CompletedProcess[bytes]:
        return self._as_root(f"cd {_HOME}/releases/{name} && bash source/scripts/deploy/{command}", **streams)

    def proven_release(self) -> str | None:
        """The name of the last one that came up."""
        answer = self._ask("find its last release", f'echo "Proven=$(readlink {_HOME}/proven)"')
        found = re.search(rb"^Proven=.*/([0-9a-f]+)$", answer, re.MULTILINE)
        return found[1].decode() if found else None

    def status(self, settings: Settings) -> dict[str, str]:
        options = settings.options
        url = f"http{'s' * bool(options.tls_cert)}://{LOOPBACK}:{options.http_port}/health"
        script = [
            f'echo "Version=$(cat {_CURRENT}/version)"',
            'echo "Address=$(hostname -I)"',
            "systemctl show jaxserve --property=ActiveState,SubState,NRestarts",
            f'echo "Health=$(curl --silent --insecure --noproxy "*" --max-time 5 {url})"',
        ]
        lines = self._ask("read its status", "; ".join(script)).decode(errors="replace").splitlines()
        return dict(line.split("=", 1) for line in lines if "=" in line)

    def logs(self, lines: int, follow: bool) -> None:
        command = f"journalctl --unit=jaxserve --output=cat --no-pager --lines={lines}" + " --follow" * follow
        if self._as_root(command).returncode:
            raise Error("could not read the log, for the reason above")

    def tunnel(self, ports: Mapping[int, int]) -> None:
        forwards = [word for here, there in ports.items() for word in ("-L", f"{LOOPBACK}:{here}:{LOOPBACK}:{there}")]
        if self._ssh("--", "-N", "-T", "-oExitOnForwardFailure=yes", "-oServerAliveInterval=30", *forwards).returncode:
            raise Error("the tunnel closed; see `scripts/tpu-vm status`")

    def _ask(self, purpose: str, script: str, input: bytes = b"") -> bytes:
        result = self._as_root(script, input, capture_output=True)
        if result.returncode:
            raise Error(f"could not reach {self._name} and {purpose}: {_last_words(result)}")
        return result.stdout

    def _as_root(self, script: str, input: bytes = b"", **streams: Any) -> subprocess.CompletedProcess[bytes]:
        return self._ssh("--command=" + shlex.join(["sudo", "bash", "-c", script]), input=input, **streams)

    def _ssh(self, *words: str, **streams: Any) -> subprocess.CompletedProcess[bytes]:
        machine = self._machine
        where = [f"--zone={machine.gcloud.zone}"] + [f"--worker={self.index}"] * (self.index is not None)
        return machine.gcloud.run(machine.SSH, [machine.ssh_name, *where, *words], **streams)


def install_failure(machine: Machine, status: int) -> Error:
    if status in BROKEN:
        return Error("the connection broke. An install that had begun goes on; see `status`, or run this again")
    kind = InvalidArgument if status == _MISTAKE else Error
    return kind(f"the deploy failed, for the reason above. {machine.name} is still rented")


def _last_words(result: subprocess.CompletedProcess[bytes]) -> str:
    return brief(" ".join(result.stderr.decode(errors="replace").strip().splitlines()[-2:]))
