"""Copies pages or recurrent states out of the caches and back. The copies queue behind the device's other work."""

from collections import deque
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxserve.core.plan import Copy
from jaxserve.models.decoder import Cache
from jaxserve.models.sharding import shardings
from jaxserve.runtime.compile.programs import Program
from jaxserve.runtime.step.caches import CacheKind, Item
from pallas_kernels.huge_pages import put


class SwapStore:
    """Keeps what has been copied out of one kind of cache, in numbered buffers."""

    def __init__(self, kind: CacheKind, export_program: Program, import_program: Program) -> None:
        self._kind = kind
        self._export_program = export_program
        self._import_program = import_program
        self._staging = kind.staging
        self._on_device = shardings(kind.item)
        self._on_host = jax.tree.map(lambda sharding: sharding.with_memory_kind("pinned_host"), self._on_device)
        self._buffers: dict[int, Item] = {}
        self._moving: deque[Any] = deque()  # an array for each copy, which is ready once the copy has arrived

    def copy(self, caches: list[Cache], copies: Sequence[Copy]) -> None:
        """Makes the copies in order. `caches` is the whole model's list, and is changed in place."""
        own = self._kind.caches
        for out, alike in groupby(copies if self._kind.capacity else (), attrgetter("out")):
            left = list(alike)
            while left:
                size = next(size for size in self._kind.copy_sizes if size <= len(left))
                group, left = left[:size], left[size:]
                self._make_room(size)
                caches[own] = self._export(caches[own], group) if out else self._import(caches[own], group)

    def read(self, buffer: int) -> Item:
        """Returns NumPy arrays. It waits for the copy, and for the shards of any other host."""
        item = self._buffers[buffer]
        if jax.tree.leaves(item)[0].is_fully_addressable:
            return jax.tree.map(np.asarray, item)
        return process_allgather(jax.device_put(item, self._on_device), tiled=True)

    def write(self, buffer: int, item: Item) -> None:
        self._buffers[buffer] = jax.tree.map(put, item, self._on_host)

    def warm_up(self, caches: list[Cache]) -> None:
        for buffer in {0, max(self._kind.capacity - 1, 0)}:
            for size in self._kind.copy_sizes:
                self.copy(caches, [Copy(0, buffer, out=True)] * size + [Copy(0, buffer, out=False)] * size)
        if self._kind.capacity > self._kind.device_capacity:
            self.write(last := self._kind.capacity - 1, self.read(last))

    def clear(self) -> None:
        self._buffers.clear()
        self._moving.clear()

    def _make_room(self, count: int) -> None:
        """Waits for earlier copies, but only in a burst that is larger than the staging space."""
        while self._moving and (len(self._moving) + count > self._staging or self._moving[0].is_ready()):
            self._moving.popleft().block_until_ready()

    def _export(self, caches: list[Cache], group: Sequence[Copy]) -> list[Cache]:
        contents = self._export_program.compiled[len(group)](caches, _pages(group))
        homes = [self._on_device if copy.buffer < self._kind.device_capacity else self._on_host for copy in group]
        stored = jax.device_put(contents, homes)
        self._buffers.update(zip((copy.buffer for copy in group), stored, strict=True))
        self._moving += [jax.tree.leaves(item)[-1] for item in stored]
        return caches

    def _import(self, caches: list[Cache], group: Sequence[Copy]) -> list[Cache]:
        contents = jax.device_put([self._buffers[copy.buffer] for copy in group], [self._on_device] * len(group))
        caches, done = self._import_program.compiled[len(group)](caches, _pages(group), contents)
        self._moving += [done] * len(group)
        return caches


def _pages(group: Sequence[Copy]) -> np.ndarray:
    return np.array([copy.page for copy in group], np.int32)
