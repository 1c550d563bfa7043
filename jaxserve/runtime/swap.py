"""Copies pages or recurrent states out of the caches and back. The copies queue behind the device's other work."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.stages import Compiled

from jaxserve.core.plan import Copy
from jaxserve.models.decoder import Cache
from jaxserve.models.sharding import shardings
from jaxserve.runtime.compile.programs import Key
from jaxserve.runtime.step.caches import CacheKind, Item
from pallas_kernels.huge_pages import put


class Places:
    """What has been copied out of one kind of cache."""

    def __init__(self, kind: CacheKind, variant: int, compiled: Mapping[Key, Compiled]) -> None:
        self._kind, self._variant, self._compiled, self._staging = kind, variant, compiled, kind.staging
        self._on_device = shardings(kind.item)
        self._on_host = jax.tree.map(lambda sharding: sharding.with_memory_kind("pinned_host"), self._on_device)
        self._places: dict[int, Item] = {}
        self._moving: deque[Any] = deque()  # one a copy; it is ready once that has arrived

    def copy(self, caches: list[Cache], copies: Sequence[Copy]) -> None:
        """`caches` is the whole model's, and is changed in place."""
        own = self._kind.caches
        for out, alike in groupby(copies if self._kind.capacity else (), attrgetter("out")):
            left = list(alike)
            while left:
                size = next(size for size in self._kind.copy_sizes if size <= len(left))
                tile, left = left[:size], left[size:]
                self._make_room(size)
                caches[own] = self._export(caches[own], tile) if out else self._import(caches[own], tile)

    def read(self, place: int) -> Item:
        """As NumPy arrays. It waits for the copy, and for the shards of any other host."""
        item = self._places[place]
        if jax.tree.leaves(item)[0].is_fully_addressable:
            return jax.tree.map(np.asarray, item)
        return process_allgather(jax.device_put(item, self._on_device), tiled=True)

    def write(self, place: int, item: Item) -> None:
        self._places[place] = jax.tree.map(put, item, self._on_host)

    def warm_up(self, caches: list[Cache]) -> None:
        for place in {0, max(self._kind.capacity - 1, 0)}:
            for size in self._kind.copy_sizes:
                self.copy(caches, [Copy(0, place, out=True)] * size + [Copy(0, place, out=False)] * size)
        if self._kind.capacity > self._kind.device_capacity:
            self.write(last := self._kind.capacity - 1, self.read(last))

    def clear(self) -> None:
        self._places.clear()
        self._moving.clear()

    def _make_room(self, count: int) -> None:
        """Only a burst larger than the staging space waits here."""
        while self._moving and (len(self._moving) + count > self._staging or self._moving[0].is_ready()):
            self._moving.popleft().block_until_ready()

    def _export(self, caches: list[Cache], tile: Sequence[Copy]) -> list[Cache]:
        contents = self._compiled[Key("export", len(tile), self._variant)](caches, _pages(tile))
        homes = [self._on_device if copy.buffer < self._kind.device_capacity else self._on_host for copy in tile]
        stored = jax.device_put(contents, homes)
        self._places.update(zip((copy.buffer for copy in tile), stored, strict=True))
        self._moving += [jax.tree.leaves(item)[-1] for item in stored]
        return caches

    def _import(self, caches: list[Cache], tile: Sequence[Copy]) -> list[Cache]:
        contents = jax.device_put([self._places[copy.buffer] for copy in tile], [self._on_device] * len(tile))
        caches, done = self._compiled[Key("import", len(tile), self._variant)](caches, _pages(tile), contents)
        self._moving += [done] * len(tile)
        return caches


def _pages(tile: Sequence[Copy]) -> np.ndarray:
    return np.array([copy.page for copy in tile], np.int32)
