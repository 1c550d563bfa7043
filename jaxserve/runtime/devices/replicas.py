"""Gives each engine of `--data-parallel-size` its own accelerators, before JAX takes them all."""

import os
from glob import glob
from pathlib import Path

import jax

from jaxserve.config.parallel import divisors
from jaxserve.runtime import jax_internals
from jaxserve.utils.errors import InvalidArgument

PCI_DEVICES = Path("/sys/bus/pci/devices")
TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}  # the shapes in which libtpu lends a process some of a host's chips
TPU_PORT = 8500  # of the first replica's libtpu


def confine(replica: int, replicas: int) -> None:
    if jax.config.jax_platforms == "cpu":
        return
    if chips := _count_tpu_chips():
        os.environ.update(tpu_variables(_named("TPU_VISIBLE_CHIPS", chips), replica, replicas))
    elif gpus := _named("CUDA_VISIBLE_DEVICES", len(glob("/dev/nvidia[0-9]*"))):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share(gpus, replica, replicas, "GPUs"))


def _count_tpu_chips() -> int:
    """Counts whole chips by PCI base address. A TPU7x chip is two functions, such as 0000:00:04.0 and .1."""
    addresses = set()
    for function in PCI_DEVICES.glob("*"):
        vendor, device = ((function / name).read_text().strip() for name in ("vendor", "device"))
        if jax_internals.is_tpu(vendor, device):
            addresses.add(function.name.rpartition(".")[0])
    return len(addresses)


def _named(variable: str, count: int) -> list[str]:
    listed = os.environ.get(variable)
    return list(map(str, range(count))) if listed is None else listed.replace(",", " ").split()


def share(names: list[str], replica: int, replicas: int, kind: str) -> list[str]:
    if len(names) % replicas:
        sizes = ", ".join(map(str, divisors(len(names))))
        raise InvalidArgument(f"--data-parallel-size {replicas} cannot share {len(names)} {kind}; use one of {sizes}")
    each = len(names) // replicas
    return names[replica * each : (replica + 1) * each]


def tpu_variables(chips: list[str], replica: int, replicas: int) -> dict[str, str]:
    own = share(chips, replica, replicas, "TPU chips")
    if len(own) not in TPU_BOUNDS:
        raise InvalidArgument(f"a replica can have 1, 2 or 4 TPU chips, not {len(own)}; change --data-parallel-size")
    return {
        "TPU_VISIBLE_CHIPS": ",".join(own),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": TPU_BOUNDS[len(own)],
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_PORT": str(TPU_PORT + replica),
        "TPU_PROCESS_ADDRESSES": f"localhost:{TPU_PORT + replica}",
        "CLOUD_TPU_TASK_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
