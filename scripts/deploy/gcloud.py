"""Runs `gcloud` for one project and zone. A dry run prints each command and never starts gcloud."""

import json
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from typing import Any

from jaxserve.utils.errors import Error, InvalidArgument, brief

_PLACEHOLDERS = {"core": {"project": "PROJECT"}, "compute": {"zone": "ZONE"}}


class Gcloud:
    def __init__(self, project: str | None, zone: str | None, dry_run: bool) -> None:
        if not dry_run and shutil.which("gcloud") is None:
            raise InvalidArgument("gcloud is not installed; see https://cloud.google.com/sdk/docs/install")
        self.dry_run, self.project = dry_run, project or ""
        config = _PLACEHOLDERS if dry_run or (project and zone) else self.look("config list")
        self.project = self.project or config.get("core", {}).get("project", "")
        self.zone = zone or config.get("compute", {}).get("zone")
        if not self.project:
            raise InvalidArgument("give --project, or run `gcloud config set project PROJECT`")
        if not self.zone:
            raise InvalidArgument("give --zone, or run `gcloud config set compute/zone ZONE`")
        if not re.fullmatch(r"ZONE|[a-z]+-[a-z]+\d+-[a-z0-9]+", self.zone):
            raise InvalidArgument(f"{self.zone!r} is not a zone; a zone's name is like us-east5-b")

    def look(self, command: str, *words: str) -> Any:
        """Finds nothing in a dry run."""
        result = self.run(command, [*words, "--format=json"], capture_output=True)
        if result.returncode:
            cause = result.stderr.decode(errors="replace").rpartition("ERROR: ")[2]
            code = "SERVICE_DISABLED" if "SERVICE_DISABLED" in cause else "INVALID_ARGUMENT"
            raise InvalidArgument(f"`gcloud {command}` failed: {brief(cause, 400)}", code)
        return {} if self.dry_run else json.loads(result.stdout)

    def find(self, command: str, where: str, name: str) -> dict[str, Any] | None:
        """Lists, since a failure of `describe` does not tell "there is none" from "could not ask"."""
        return next((entry for entry in self.look(command, where) if entry["name"].split("/")[-1] == name), None)

    def change(self, command: str, *words: str, remedy: str = "") -> None:
        if self.run(command, words, stdout=subprocess.DEVNULL).returncode:
            raise Error(f"`gcloud {command}` failed, for the reason above" + (remedy and f". {remedy}"))

    def run(
        self, command: str, words: Sequence[str], input: bytes = b"", **streams: Any
    ) -> subprocess.CompletedProcess[bytes]:
        project = [f"--project={self.project}"] if self.project else []
        line = ["gcloud", *command.split(), *project, "--quiet", *words]
        if self.dry_run:
            print(shlex.join(line) + (f"  # with {len(input):,} bytes on standard input" if input else ""), flush=True)
            return subprocess.CompletedProcess(line, 0, b"", b"")
        return subprocess.run(line, input=input, **streams)
