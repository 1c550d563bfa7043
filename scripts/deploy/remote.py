"""What is done on the VM, over ssh. A user's text travels only inside the bundle, on standard input."""

import shlex
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from jaxserve.core.errors import Error, InvalidArgument, brief
from scripts.deploy import say
from scripts.deploy.machines import Machine, pauses
from scripts.deploy.settings import LOOPBACK, Settings

BOOT_SECONDS = 600
_CURRENT = '"$DESTDIR"/opt/jaxserve/current'  # DESTDIR is for tests; sudo clears it
_MISTAKE, _NO_CONNECTION = 2, 255


class Remote:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def wait_for_ssh(self) -> None:
        """Comes before any input is sent: gcloud tries a new key with an ssh of its own, which could use that up."""
        deadline = time.monotonic() + BOOT_SECONDS
        for attempt, pause in enumerate(pauses()):
            if (result := self._ssh("--command=true", capture_output=True)).returncode == 0:
                return
            if attempt == 0:
                say(f"waiting for ssh, which so far says: {_last_words(result)}")
            if time.monotonic() > deadline:
                raise Error(f"{self._machine.name} is rented, and ssh does not reach it: {_last_words(result)}")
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

    def install(self, bundle: bytes) -> None:
        unpack = """folder=$(mktemp -d) && trap 'rm -rf "$folder"' EXIT && mkdir "$folder/release" && """
        unpack += 'cd "$folder/release" && { tar -xzmf - || exit 3; } && bash source/scripts/deploy/install.sh'
        status = self._as_root(unpack, bundle).returncode
        # After a lost connection, gcloud may send the command again, with nothing left on its input.
        if status in (3, _NO_CONNECTION):
            raise Error("the connection broke. An install that had begun goes on; see `status`, or run this again")
        if status:
            kind = InvalidArgument if status == _MISTAKE else Error
            raise kind(f"the deploy failed, for the reason above. {self._machine.name} is still rented")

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
            raise Error(f"could not reach {self._machine.name} and {purpose}: {_last_words(result)}")
        return result.stdout

    def _as_root(self, script: str, input: bytes = b"", **streams: Any) -> subprocess.CompletedProcess[bytes]:
        return self._ssh("--command=" + shlex.join(["sudo", "bash", "-c", script]), input=input, **streams)

    def _ssh(self, *words: str, **streams: Any) -> subprocess.CompletedProcess[bytes]:
        machine = self._machine
        return machine.gcloud.run(machine.SSH, [machine.ssh_name, f"--zone={machine.gcloud.zone}", *words], **streams)


def _last_words(result: subprocess.CompletedProcess[bytes]) -> str:
    return brief(" ".join(result.stderr.decode(errors="replace").strip().splitlines()[-2:]))
