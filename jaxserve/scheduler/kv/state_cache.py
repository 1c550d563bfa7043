"""Snapshots of recurrent state. A page of KV serves any prefix that ends with it, but a state serves only one length.

So a prefix hit needs a snapshot: a copy of the state, made when a row ended just there. Snapshots are a cache, and
nothing ever waits for one. A model with no state has no buffers here, and misses nothing.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxserve.core.plan import Copy, Result, Row
from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.kv.page_pool import PagePool
from jaxserve.scheduler.request import Demand, Lease


class StateSnapshot(NamedTuple):
    """A snapshot whose buffer is held from the plan of its row until the commit."""

    row: int
    buffer: int
    key: bytes
    requested: bool  # whether it is one of the lease's `snapshot_at`


class StateCache:
    def __init__(self, shapes: Shapes) -> None:
        self.cache = PagePool(shapes.state_snapshots)
        self.host = PagePool(shapes.host_states)
        self.copies: list[Copy] = []  # for the next step, which makes them in this order before any row runs
        self._shapes = shapes

    def allow(self, key: bytes) -> bool:
        """Returns whether a request can start after the page with this key."""
        return not self._shapes.recurrent or key in self.cache

    def restore(self, slot: int, key: bytes) -> None:
        if (buffer := self.cache.take_cached(key)) is not None:
            self.copies.append(Copy(slot, buffer, out=False))
            self.cache.release([buffer])

    def swap_out(self, slot: int) -> int | None:
        if not self.host.available:
            return None
        (buffer,) = self.host.take(1)
        self.copies.append(Copy(slot, self._shapes.state_snapshots + buffer, out=True))
        return buffer

    def swap_in(self, slot: int, buffer: int) -> None:
        self.copies.append(Copy(slot, self._shapes.state_snapshots + buffer, out=False))

    def follow(self, rows: Mapping[Lease, Row]) -> list[StateSnapshot]:
        """Copies the states that these rows leave at the end of a prompt's page. Call it once their plan is made."""
        size = self._shapes.page_size
        snapshots = []
        for number, (lease, row) in enumerate(rows.items() if self._shapes.state_snapshots else ()):
            end = row.start + row.count
            if not (lease.snapshot_at and row.count and end <= lease.snapshot_at[-1] and end % size == 0):
                continue
            if (key := lease.request.keys[end // size - 1]) not in self.cache and self.cache.available:
                snapshots.append(StateSnapshot(number, self.cache.take(1)[0], key, end in lease.snapshot_at))
                self.copies.append(Copy(row.slot, snapshots[-1].buffer, out=True))
        return snapshots

    def confirm(self, snapshots: Sequence[StateSnapshot], results: Sequence[Result]) -> None:
        for row, buffer, key, requested in snapshots:
            if results[row].finite:
                self.cache.publish(buffer, key)
            self.cache.release([buffer])
            if not requested and buffer in self.cache.cached:  # evicted first, or one long prompt would flush the rest
                self.cache.cached.move_to_end(buffer, last=False)


def align_chunk(demand: Demand, count: int, page_size: int) -> int:
    """Shortens a prompt's chunk to end at its next snapshot or, if the budget has cut it anyway, at a page's end."""
    lease, cursor, want = demand
    end = cursor + count
    page_end = end - end % page_size if count < want else end
    edge = next((position for position in lease.snapshot_at if cursor < position <= end), page_end)
    return edge - cursor if edge > cursor else count
