"""Copies pages between the pool and host memory. The copies queue behind the device's other work, like a step."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from jaxserve.core.plan import Copy
from jaxserve.models.sharding import total_bytes
from jaxserve.runtime.programs import COPY_TILES, Key, Programs
from jaxserve.runtime.step import Pools

STAGING_BYTES = 2**30  # over all devices


def staging_pages(page: jax.ShapeDtypeStruct) -> int:
    """How many pages may be on their way at once. Each has a second copy on the device meanwhile."""
    return max(STAGING_BYTES // total_bytes(page), 2 * max(COPY_TILES))


class HostPages:
    def __init__(self, programs: Programs, compiled: Mapping[Key, Compiled]) -> None:
        self._compiled, self._tiles = compiled, programs.copy_tiles
        self._on_device = programs.page.sharding
        self._on_host = self._on_device.with_memory_kind("pinned_host")
        self._staging = staging_pages(programs.page)
        self._places: dict[int, jax.Array] = {}
        self._moving: deque[Any] = deque()  # one a page; it is ready once that page has arrived

    def copy(self, pools: Pools, copies: Sequence[Copy]) -> Pools:
        for to_host, alike in groupby(copies, attrgetter("to_host")):
            left = list(alike)
            while left:
                size = next(size for size in self._tiles if size <= len(left))
                tile, left = left[:size], left[size:]
                self._make_room(size)
                pools = self._export(pools, tile) if to_host else self._import(pools, tile)
        return pools

    def warm_up(self, pools: Pools) -> Pools:
        for size in self._tiles:
            pools = self.copy(pools, [Copy(0, 0, to_host=True)] * size + [Copy(0, 0, to_host=False)] * size)
        return pools

    def _make_room(self, pages: int) -> None:
        """Only a burst larger than the staging space waits here."""
        while self._moving and (len(self._moving) + pages > self._staging or self._moving[0].is_ready()):
            self._moving.popleft().block_until_ready()

    def _export(self, pools: Pools, tile: Sequence[Copy]) -> Pools:
        contents = self._compiled[Key("export", len(tile))](pools, _pages(tile))
        stored = jax.device_put(contents, self._on_host)
        self._places.update(zip((copy.place for copy in tile), stored, strict=True))
        self._moving += stored
        return pools

    def _import(self, pools: Pools, tile: Sequence[Copy]) -> Pools:
        contents = jax.device_put([self._places[copy.place] for copy in tile], self._on_device)
        pools, done = self._compiled[Key("import", len(tile))](pools, _pages(tile), contents)
        self._moving += [done] * len(tile)
        return pools


def _pages(tile: Sequence[Copy]) -> np.ndarray:
    return np.array([copy.page for copy in tile], np.int32)
