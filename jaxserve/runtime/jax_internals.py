"""Every private JAX name that jaxserve uses, each for want of a public one.

A name is imported by the function that needs it, so a JAX release that moves it costs that one feature. Each function
then raises one of `CHANGED`.
"""

from contextlib import suppress
from importlib import import_module
from typing import Any

CHANGED = ImportError, AttributeError


def tpu_slice(timeout: int) -> tuple[str, int, int] | None:
    """Returns a slice's coordinator, its number of hosts and this one's index. Returns None for a lone host."""
    clusters = import_module("jax._src.clusters")
    for cluster in clusters.GkeTpuCluster, clusters.GceTpuCluster:
        if cluster.is_env_present():
            if len(cluster._get_worker_list_in_slice()) == 1:  # on GKE, without a word to the metadata server
                return None
            return cluster.get_coordinator_address(timeout, None), cluster.get_process_count(), cluster.get_process_id()
    return None


def exchange(name: str, text: str, index: int, count: int, timeout: int) -> list[str]:
    """Returns each host's text. It goes through the coordinator, and so needs no collective."""
    client = import_module("jax._src.distributed").global_state.client
    client.key_value_set(f"{name}/{index}", text, allow_overwrite=True)
    texts = [client.blocking_key_value_get(f"{name}/{host}", 1000 * timeout) for host in range(count)]
    # Host 0 holds the texts, so it must stay until all have read them. It may then stop before the others hear back.
    with suppress(RuntimeError):
        client.wait_at_barrier(name, 1000 * timeout)
    return texts


def is_tpu(pci_vendor: str, pci_device: str) -> bool:
    """Whether these PCI ids are a TPU's. Any public way to count the chips would take them."""
    hardware = import_module("jax._src.hardware_utils")
    return pci_vendor == hardware._GOOGLE_PCI_VENDOR_ID and pci_device in hardware._TPU_PCI_DEVICE_IDS


def set_cache_store(store: object) -> None:
    """Has JAX's compile cache read and write through `store`, which has `get`, `put` and `_path`."""
    cache: Any = import_module("jax._src.compilation_cache")
    if not hasattr(cache, "_cache"):  # setting it would go unnoticed, and JAX would load files unchecked
        raise AttributeError("JAX's compile cache has no `_cache`")
    cache._cache = store
