"""The disk that holds the install, the weights and the compile cache. It outlives a preempted VM."""

from jaxserve.utils.errors import InvalidArgument
from scripts.deploy.gcloud import Gcloud
from scripts.deploy.machines import LABELS, Tpu, is_ours


class Disk:
    """`gb` is 0 if there is none. A disk that someone else gave this name is never formatted or deleted."""

    def __init__(self, gcloud: Gcloud, machine: str) -> None:
        self._gcloud, self.name = gcloud, f"{machine}-data"
        self._found = gcloud.find("compute disks list", f"--zones={gcloud.zone}", self.name)
        self.gb = int(self._found["sizeGb"]) if self._found and is_ours(self._found) else 0

    def check(self, tpu: Tpu) -> None:
        if tpu.hosts > 1:
            if self.gb:
                raise InvalidArgument(
                    f"a slice's hosts cannot share the disk {self.name}; `delete` it or choose another name"
                )
            return
        if self._found and not self.gb:
            raise InvalidArgument(f"there is a disk {self.name} that this script did not make; choose another name")
        if self._found and not self._found["type"].endswith(f"/{tpu.disk_type}"):
            raise InvalidArgument(f"a {tpu.chip} cannot use the disk {self.name}; `delete` it or choose another name")

    def create(self, tpu: Tpu, gb: int) -> None:
        self._change("create", f"--size={gb}GB", f"--type={tpu.disk_type}", LABELS)
        self.gb = gb

    def resize(self, gb: int) -> None:
        self._change("resize", f"--size={gb}GB")

    def delete(self) -> None:
        self._change("delete")

    def _change(self, verb: str, *flags: str) -> None:
        self._gcloud.change(f"compute disks {verb}", self.name, f"--zone={self._gcloud.zone}", *flags)
