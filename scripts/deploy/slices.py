"""A slice of several hosts: what it cannot do, and a deploy that keeps them all on one release.

Hosts wait for one another when they start, and would join up whatever their releases. So none decides anything for
itself. Each step of `slice-step.sh` runs on all at once, and the next begins when all have ended:

    prepare, stop, start, await, keep       and if one fails to come up: stop, start the last release, await
"""

import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Any

from jaxserve.config.options import flag
from jaxserve.utils.errors import Error, InvalidArgument
from scripts.deploy import say
from scripts.deploy.bundle import Bundle
from scripts.deploy.machines import Machine
from scripts.deploy.model import Needs
from scripts.deploy.remote import BROKEN, Remote, install_failure
from scripts.deploy.settings import Settings

# Where hosts meet, on every interface and with no key: JAX's coordinator, and a port that Linux chooses.
MEETING_PORTS = 8476, 8482, *range(32768, 61000)
ROOM_GB = 70  # for weights, on a boot disk of 100
NO_DISK = "is for a single host's disk; a slice has none, since only one VM can write to a disk"
_RUNS_ALREADY = 10


def check_slice(settings: Settings, needs: Needs) -> None:
    if given := settings.values.keys() & {"coordinator", "num_hosts", "host_index"}:
        raise InvalidArgument(f"leave out {flag(min(given))}; the hosts of a slice find one another")
    if "data_parallel_size" in settings.values:
        raise InvalidArgument("--data-parallel-size works on one host; rent several VMs, and put a proxy in front")
    if needs.download_gb > ROOM_GB and not settings.options.download_dir:
        raise InvalidArgument(
            f"each host would download {needs.download_gb} GiB, and has room for {ROOM_GB}; "
            "copy the model to a bucket, and give --model gs://BUCKET/FOLDER"
        )


def hosts_of(machine: Machine) -> list[Remote]:
    count = machine.tpu.hosts
    return [Remote(machine, index) for index in range(count)] if count > 1 else [Remote(machine)]


def on_every_host[T](machine: Machine, job: Callable[[Remote], T]) -> list[T]:
    hosts = hosts_of(machine)
    with ThreadPoolExecutor(1 if machine.gcloud.dry_run else len(hosts)) as threads:
        return list(threads.map(job, hosts))


class Rollout:
    def __init__(self, machine: Machine, bundle: Bundle) -> None:
        self._machine, self._bundle = machine, bundle

    def run(self) -> None:
        if self._prepare():
            say("nothing has changed, so the server runs on")
        else:
            self._on_all("stop")
            if not self._come_up(self._bundle.name):
                self._roll_back()
                raise install_failure(self._machine, 1)
        self._on_all("keep")

    def _prepare(self) -> bool:
        """Whether every host is up on this release already."""

        def prepare(host: Remote) -> int:
            result = host.run_in_bundle(self._bundle, "slice-step.sh prepare", **_streams(host))
            if result.returncode not in (0, _RUNS_ALREADY):
                _show_failure(host, result)
            return result.returncode

        statuses = set(on_every_host(self._machine, prepare))
        if failed := statuses - {0, _RUNS_ALREADY}:
            raise install_failure(self._machine, min(failed))
        return statuses == {_RUNS_ALREADY}

    def _come_up(self, release: str) -> bool:
        """If it fails, every host is left stopped."""
        if not self._try_on_all(f"start {release}"):
            self._on_all("stop")
            return False
        failure = Lock()

        def wait(host: Remote) -> int:
            result = self._step(host, "await")
            # The others would wait an hour for the first that fails. Stopping them ends their waits.
            if result.returncode not in (0, *BROKEN) and failure.acquire(blocking=False):
                _show_failure(host, result)
                self._on_all("stop")
            return result.returncode

        statuses = on_every_host(self._machine, wait)
        if any(statuses) and not failure.locked():
            raise install_failure(self._machine, max(statuses))
        return not failure.locked()

    def _roll_back(self) -> None:
        proven = Remote(self._machine, 0).proven_release()
        if proven is None:
            self._on_all("disable")
            say("the server did not start, and is stopped; its options are kept for the next deploy to mend")
            return
        if proven != self._bundle.name:
            say("the new server did not start; going back to the last one")
            if self._come_up(proven):
                say("the last release is serving again")
                return
        self._on_all(f"start {proven}")
        say("the last release that served does not start now; systemd goes on trying")

    def _on_all(self, step: str) -> None:
        if not self._try_on_all(step):
            raise Error(f"the deploy broke off, and {self._machine.name} may not be serving; run this again")

    def _try_on_all(self, step: str) -> bool:
        def run(host: Remote) -> bool:
            if (result := self._step(host, step)).returncode:
                _show_failure(host, result)
            return result.returncode == 0

        return all(on_every_host(self._machine, run))

    def _step(self, host: Remote, step: str) -> subprocess.CompletedProcess[bytes]:
        return host.run_in_release(self._bundle.name, f"slice-step.sh {step}", **_streams(host))


def _streams(host: Remote) -> dict[str, Any]:
    """Host 0 is shown as it goes, and another only if it fails."""
    return {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if host.index else {}


def _show_failure(host: Remote, result: subprocess.CompletedProcess[bytes]) -> None:
    lines = (result.stdout or b"").decode(errors="replace").splitlines()[-20:]
    say("\n    ".join([f"host {host.index} failed", *lines]))
