"""Finds an engine's devices: the hosts of its slice, a replica's share of the chips, and what its processor can do."""

import json
import logging
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from glob import glob
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from jaxserve.config.cluster import Hosts, given_hosts, listen
from jaxserve.config.options import SERVE_ONLY, Options, flag
from jaxserve.config.parallel import divisors
from jaxserve.runtime import jax_internals
from jaxserve.utils.errors import Error, InvalidArgument, brief, error_for

logger = logging.getLogger(__name__)

MEETING_SECONDS = 3600  # another host may be downloading the model
HEARTBEAT_SECONDS = 15  # of silence from a host, after which JAX ends every process
GATHERED_BYTES = 2**14  # one size, so that one program serves
# Options that may differ between hosts, since they only say where a file is.
PATH_OPTIONS = (
    "model",
    "download_dir",
    "tokenizer",
    "chat_template",
    "speculative",
    "lora_modules",
    "tile_file",
    "compilation_cache_dir",
)
PCI_DEVICES = Path("/sys/bus/pci/devices")
TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}  # the shapes in which libtpu lends a process some of a host's chips
TPU_PORT = 8500  # of the first replica's libtpu
CPU_INFO = Path("/proc/cpuinfo")


def find_hosts(options: Options) -> Hosts | None:
    """Returns the hosts that the options name, or those of this TPU slice. Only a machine with TPUs looks for one."""
    alone = options.data_parallel_size > 1 or os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1"
    if options.num_hosts or alone or not _may_use_tpus():
        return given_hosts(options)
    remedy = "give --coordinator, --num-hosts and --host-index, or --num-hosts 1"
    try:
        found = jax_internals.tpu_slice(MEETING_SECONDS)
    except jax_internals.CHANGED as error:
        logger.warning("This JAX cannot be asked for a TPU slice's hosts; on a slice, %s (%s)", remedy, brief(error))
        return None
    except Exception as error:
        raise Error(f"JAX cannot tell which hosts this TPU slice has; {remedy} ({brief(error)})") from error
    return Hosts(*found) if found else None


def _may_use_tpus() -> bool:
    return "tpu" in (jax.config.jax_platforms or "tpu")


def join(hosts: Hosts) -> None:
    """Joins the hosts into one JAX."""
    port = int(hosts.coordinator.rpartition(":")[2])
    if hosts.index == 0:
        listen(hosts.bind_host, port, "--coordinator").close()  # JAX would crash, or share it with another server
    logger.info("Host %d of %d, waiting for the others at %s", hosts.index, hosts.count, hosts.coordinator)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    host = hosts.bind_host or "::"
    jax.distributed.initialize(
        hosts.coordinator,
        hosts.count,
        hosts.index,
        cluster_detection_method="deactivate",
        initialization_timeout=MEETING_SECONDS,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        coordinator_bind_address=f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
    )
    _check_jax_versions(hosts)


def _check_jax_versions(hosts: Hosts) -> None:
    """Raises if the hosts differ. `check_alike` cannot tell, since a collective between two versions may never end."""
    try:
        versions = jax_internals.exchange("jaxserve/jax", jax.__version__, hosts.index, hosts.count, MEETING_SECONDS)
    except jax_internals.CHANGED as error:
        logger.warning("The hosts' versions of JAX could not be compared: %s", brief(error))
        return
    if other := next((version for version in versions if version != versions[0]), None):
        raise InvalidArgument(f"the hosts differ in JAX's version: one has {versions[0]} and another {other}")


def gather(value: Any, mesh: Mesh | None = None) -> list[Any]:
    """Returns each host's value, sent as JSON. With a `mesh` that lies on one host, it returns just this one's."""
    if mesh is not None and not mesh.is_multi_process:
        return [value]
    padded = np.frombuffer(json.dumps(value).encode().ljust(GATHERED_BYTES), np.uint8)
    return [json.loads(theirs.tobytes()) for theirs in process_allgather(padded)]


@contextmanager
def together(mesh: Mesh) -> Iterator[None]:
    """If one host refuses within this, they all do, and with its reason."""
    try:
        yield
    except Error as error:
        gather([error.code, f"on {socket.gethostname()}, {brief(error, 1000)}"], mesh)
        raise
    for code, message in filter(None, gather(None, mesh)):
        raise error_for(code, message)


def check_alike(facts: Mapping[str, object], mesh: Mesh | None = None) -> None:
    """Raises if the hosts differ in a fact. With different programs they would hang, or give wrong numbers."""
    first, *others = gather({name: brief(value, 100) for name, value in facts.items()}, mesh)
    for theirs in others:
        for name, value in first.items():
            if theirs.get(name) != value:
                raise InvalidArgument(f"the hosts differ in {name}: one has {value} and another {theirs.get(name)}")


def shared_options(options: Options) -> dict[str, object]:
    own = [entry.name for entry in fields(options) if entry.metadata["group"] not in SERVE_ONLY]
    return {flag(name): getattr(options, name) for name in (*own, "role") if name not in PATH_OPTIONS}


def confine(replica: int, replicas: int) -> None:
    """Gives one engine of `--data-parallel-size` its own accelerators, before JAX takes them all."""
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


def processor_flags() -> list[str]:
    """Returns the processor's instruction sets, as Linux names them. The list is empty on other systems."""
    found = re.search(r"^(?:flags|Features)\s*:(.*)", CPU_INFO.read_text() if CPU_INFO.exists() else "", re.MULTILINE)
    return found[1].split() if found else []
