"""Puts arrays on the devices: on a CPU in transparent huge pages, since it reads the weights at every step.

Many Linux systems give huge pages only to memory that asks for them, which XLA's does not. In ordinary pages, reading
a weight misses the TLB every 4 KiB, and a decode takes about a fifth longer.
"""

import mmap
import threading
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

REGION_BYTES = 32 * 2**20  # Arrays share regions, since many are smaller than one huge page.
LEAST_BYTES = 2**18  # A smaller array gains nothing, and would keep a region alive after an update of the others.
ALIGNMENT = 64  # XLA uses a host array where it lies only if it is aligned to this many bytes.

_lock = threading.Lock()
_unused = np.empty(0, np.uint8)  # the rest of the last shared region


def put(values: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Copies the shards of this host's own devices, without talking to any other host."""
    on_cpu = sharding.mesh.devices.flat[0].platform == "cpu"

    def shard(index: Any) -> np.ndarray:
        return _in_huge_pages(values[index]) if on_cpu else np.ascontiguousarray(values[index])

    return jax.make_array_from_callback(values.shape, sharding, shard)


def _in_huge_pages(values: np.ndarray) -> np.ndarray:
    """Returns a contiguous array of the same values. A region is freed with the last array in it."""
    if values.nbytes < LEAST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.ascontiguousarray(values)
    copy = _allocate(values.nbytes).view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def _allocate(size: int) -> np.ndarray:
    global _unused
    if size > REGION_BYTES // 4:
        return _new_region(size)
    with _lock:
        region = _unused if size <= len(_unused) else _new_region(REGION_BYTES)
        _unused = region[size + -size % ALIGNMENT :]
    return region[:size]


def _new_region(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # from a kernel that was built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
