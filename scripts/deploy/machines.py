"""The two ways of renting a TPU VM: as a Compute Engine instance, and through the Cloud TPU API's queue."""

import time
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxserve.utils.errors import Error, InvalidArgument
from scripts.deploy import say
from scripts.deploy.gcloud import Gcloud

OWNER = {"made-by": "jaxserve"}
LABELS = "--labels=made-by=jaxserve"
ALL_SCOPES = "https://www.googleapis.com/auth/cloud-platform"


class Tpu(NamedTuple):
    chip: str
    chips: int
    accelerator_type: str  # its name in the Cloud TPU API
    machine_type: str = ""  # its name in Compute Engine, if that rents it too
    disk_type: str = ""  # a slice has no data disk, since only one VM can write to a disk
    hosts: int = 1


TPUS = {
    **{f"v6e-{n}": Tpu("v6e", n, f"v6e-{n}", f"ct6e-standard-{n}t", "hyperdisk-balanced") for n in (1, 4, 8)},
    **{f"v5e-{n}": Tpu("v5e", n, f"v5litepod-{n}", disk_type="pd-balanced") for n in (1, 4, 8)},
    "v5p-8": Tpu("v5p", 4, "v5p-8", "ct5p-hightpu-4t", "pd-balanced"),  # v5p's names count cores
    **{f"v6e-{n}": Tpu("v6e", n, f"v6e-{n}", hosts=n // 4) for n in (16, 32, 64)},
    **{f"v5e-{n}": Tpu("v5e", n, f"v5litepod-{n}", hosts=n // 4) for n in (16, 32, 64)},
    **{f"v5p-{n}": Tpu("v5p", n // 2, f"v5p-{n}", hosts=n // 8) for n in (16, 32, 64, 128)},
}
RUNTIMES = {"v5e": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}


def find_tpu(name: str) -> Tpu:
    """By our name for it, or by Google's."""
    short = name.lower().replace("v5litepod", "v5e")
    by_machine_type = {tpu.machine_type: tpu for tpu in TPUS.values() if tpu.machine_type}
    if tpu := TPUS.get(short) or by_machine_type.get(short):
        return tpu
    raise InvalidArgument(f"{name} is not a TPU type that this script knows; use one of {', '.join(TPUS)}")


class Facts(NamedTuple):
    state: str
    type: str
    spot: bool = False
    ours: bool = True  # made by `create`, and so has its disk, unless it is a slice
    network: str = "default"
    tags: tuple[str, ...] = ()
    account: str | None = None
    scopes: tuple[str, ...] = ()


class Machine(ABC):
    """`facts` is None if nothing of this name is rented."""

    KIND: str
    READY: str
    SSH: str

    def __init__(self, gcloud: Gcloud, name: str) -> None:
        self.gcloud, self.name, self.ssh_name = gcloud, name, name
        self._zone = f"--zone={gcloud.zone}"
        self.facts = self._look()

    @property
    def ready(self) -> bool:
        return self.facts is not None and self.facts.state == self.READY

    @property
    def tpu(self) -> Tpu:
        assert self.facts
        return find_tpu(self.facts.type)

    def bring_up(self, tpu: Tpu, disk: str, wishes: Namespace) -> None:
        """From any state, so that `create` can be run again after an interruption or a preemption."""
        self._settle()
        if not self.ready:
            self._start(tpu, disk, wishes)
        if self.gcloud.dry_run:
            self.facts = self.facts or Facts(self.READY, self.type_of(tpu))
            return
        self.facts = self._look()
        self._settle()
        if not self.ready:
            state = self.facts.state if self.facts else "gone"
            raise Error(f"{self.name} is {state}; run this again, or `delete` it and try another zone")

    def _settle(self) -> None:
        told = None
        for pause in pauses():
            if self.facts is None or self._settled(self.facts.state) or self.gcloud.dry_run:
                return
            if self.facts.state != told:
                say(f"{self.name} is {(told := self.facts.state)}; waiting")
            time.sleep(pause)
            self.facts = self._look()

    @abstractmethod
    def type_of(self, tpu: Tpu) -> str:
        """The name by which this way of renting knows a TPU."""

    @abstractmethod
    def delete(self) -> None: ...

    @abstractmethod
    def _look(self) -> Facts | None: ...

    @abstractmethod
    def _settled(self, state: str) -> bool: ...

    @abstractmethod
    def _start(self, tpu: Tpu, disk: str, wishes: Namespace) -> None: ...


class Instance(Machine):
    KIND = "instance"
    READY = "RUNNING"
    SSH = "compute ssh"

    def type_of(self, tpu: Tpu) -> str:
        return tpu.machine_type

    def delete(self) -> None:
        self.gcloud.change("compute instances delete", self.name, self._zone)

    def _look(self) -> Facts | None:
        if not (found := self.gcloud.find("compute instances list", f"--zones={self.gcloud.zone}", self.name)):
            return None
        account = (found.get("serviceAccounts") or [{}])[0]
        return Facts(
            state=found["status"],
            type=found["machineType"].split("/")[-1],
            spot=found.get("scheduling", {}).get("provisioningModel") == "SPOT",
            ours=is_ours(found),
            network=found["networkInterfaces"][0]["network"],
            tags=tuple(found.get("tags", {}).get("items", ())),
            account=account.get("email"),
            scopes=tuple(account.get("scopes", ())),
        )

    def _settled(self, state: str) -> bool:
        return state in (self.READY, "TERMINATED", "STOPPED", "SUSPENDED")

    def _start(self, tpu: Tpu, disk: str, wishes: Namespace) -> None:
        if self.facts:
            self.gcloud.change("compute instances start", self.name, self._zone)
            return
        # Google does not start a preempted spot TPU again, so it is deleted. The disk is not.
        spot = "--provisioning-model=SPOT", "--instance-termination-action=DELETE"
        self.gcloud.change(
            "compute instances create",
            self.name,
            self._zone,
            f"--machine-type={tpu.machine_type}",
            "--image-project=ubuntu-os-accelerator-images",
            "--image-family=ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e",
            "--maintenance-policy=TERMINATE",
            "--boot-disk-size=50GB",
            f"--disk=name={disk},device-name=persistent-disk-1,mode=rw,auto-delete=no",
            LABELS,
            *(spot if wishes.spot else ()),
            *_given(network=wishes.network, subnet=wishes.subnet, service_account=wishes.service_account),
            *_given(scopes=wishes.bucket and "default,storage-rw"),
            remedy="If your quota is for the Cloud TPU API, or to wait in its queue for capacity, add --queued",
        )


class QueuedResource(Machine):
    KIND = "queued resource"
    READY = "ACTIVE"
    SSH = "compute tpus tpu-vm ssh"

    def type_of(self, tpu: Tpu) -> str:
        return tpu.accelerator_type

    def delete(self) -> None:
        self.gcloud.change("compute tpus queued-resources delete", self.name, self._zone, "--force")

    def _look(self) -> Facts | None:
        if not (found := self.gcloud.find("compute tpus queued-resources list", self._zone, self.name)):
            return None
        spec = found["tpu"]["nodeSpec"][0]
        if "nodeId" not in spec or len(found["tpu"]["nodeSpec"]) > 1:
            raise InvalidArgument(f"{self.name} has several slices, and a server runs on one")
        self.ssh_name, node = spec["nodeId"], spec["node"]
        account = node.get("serviceAccount", {})
        return Facts(
            state=found["state"]["state"],
            type=node.get("acceleratorType", "a custom topology"),
            spot="spot" in found,
            ours=is_ours(node),
            network=node.get("networkConfig", {}).get("network", "default"),
            tags=tuple(node.get("tags", ())),
            account=account.get("email"),
            scopes=tuple(account.get("scope") or [ALL_SCOPES]),
        )

    def _settled(self, state: str) -> bool:
        return state in (self.READY, "SUSPENDED", "FAILED")

    def _start(self, tpu: Tpu, disk: str, wishes: Namespace) -> None:
        if self.facts:  # a request that failed or was preempted never runs again, and still holds the name
            self.delete()
        source = f"projects/{self.gcloud.project}/zones/{self.gcloud.zone}/disks/{disk}"
        self.gcloud.change(
            "compute tpus queued-resources create",
            self.name,
            self._zone,
            f"--node-id={self.name}",
            f"--accelerator-type={tpu.accelerator_type}",
            f"--runtime-version={RUNTIMES[tpu.chip]}",
            *([f"--data-disk=source={source},mode=read-write"] if tpu.hosts == 1 else []),
            LABELS,
            *(["--spot"] if wishes.spot else []),
            *_given(network=wishes.network, subnetwork=wishes.subnet, service_account=wishes.service_account),
            *_given(scopes=wishes.bucket and ALL_SCOPES),
        )


def machine_for(gcloud: Gcloud, name: str, tpu: Tpu, queued: bool) -> Machine:
    return Instance(gcloud, name) if tpu.machine_type and not queued else QueuedResource(gcloud, name)


def find_machine(gcloud: Gcloud, name: str, supposed: str | None = None, queued: bool = False) -> Machine:
    """A dry run, which asks nothing, supposes a running machine of the given type, rented the given way."""
    if gcloud.dry_run:
        supposed = supposed or "v6e-4"
        machine = machine_for(gcloud, name, find_tpu(supposed), queued)
        say(f"supposing that {name} is a running {supposed} {machine.KIND}; --tpu and --queued change that")
        machine.facts = Facts(machine.READY, supposed)
        return machine
    instance = Instance(gcloud, name)
    try:
        return instance if instance.facts else QueuedResource(gcloud, name)
    except InvalidArgument as error:
        if error.code != "SERVICE_DISABLED":  # a project that rents only instances need not have the Cloud TPU API
            raise
        return instance


def is_ours(resource: dict[str, Any]) -> bool:
    return OWNER.items() <= resource.get("labels", {}).items()


def pauses() -> Iterator[float]:
    yield from (0.25, 1, 2, 5)
    while True:
        yield 10


def _given(**values: str | None) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]
