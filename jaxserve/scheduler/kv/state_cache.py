"""Copies of recurrent state. A page of KV serves any prefix that ends with it, but a state serves only one length.

So a prefix hit needs a checkpoint: a copy of the state, made when a row ended just there. Checkpoints are a cache, and
nothing ever waits for one. A model with no state has no places here, and misses nothing.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxserve.core.plan import Copy, Result, Row
from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.kv.page_pool import PagePool
from jaxserve.scheduler.request import Demand, Lease


class Checkpoint(NamedTuple):
    """Held from the plan of its row until the commit."""

    row: int
    place: int
    key: bytes
    at_a_stop: bool


class States:
    def __init__(self, shapes: Shapes) -> None:
        self.cache, self.host = PagePool(shapes.checkpoints), PagePool(shapes.host_states)
        self.copies: list[Copy] = []  # for the next step, which makes them in this order before any row runs
        self._shapes = shapes

    def allow(self, key: bytes) -> bool:
        """Whether a request can start after the page with this key."""
        return not self._shapes.recurrent or key in self.cache

    def restore(self, slot: int, key: bytes) -> None:
        if (place := self.cache.take_cached(key)) is not None:
            self.copies.append(Copy(slot, place, out=False))
            self.cache.release([place])

    def swap_out(self, slot: int) -> int | None:
        if not self.host.available:
            return None
        (place,) = self.host.take(1)
        self.copies.append(Copy(slot, self._shapes.checkpoints + place, out=True))
        return place

    def swap_in(self, slot: int, place: int) -> None:
        self.copies.append(Copy(slot, self._shapes.checkpoints + place, out=False))

    def follow(self, rows: Mapping[Lease, Row]) -> list[Checkpoint]:
        """Copy the states that these rows leave at the end of a prompt's page. Call it once their plan is made."""
        size, checkpoints = self._shapes.page_size, []
        for number, (lease, row) in enumerate(rows.items() if self._shapes.checkpoints else ()):
            end = row.start + row.count
            if not (lease.stops and row.count and end <= lease.stops[-1] and end % size == 0):
                continue
            if (key := lease.request.keys[end // size - 1]) not in self.cache and self.cache.available:
                checkpoints.append(Checkpoint(number, self.cache.take(1)[0], key, end in lease.stops))
                self.copies.append(Copy(row.slot, checkpoints[-1].place, out=True))
        return checkpoints

    def confirm(self, checkpoints: Sequence[Checkpoint], results: Sequence[Result]) -> None:
        for row, place, key, at_a_stop in checkpoints:
            if results[row].finite:
                self.cache.publish(place, key)
            self.cache.release([place])
            if not at_a_stop and place in self.cache.cached:  # evicted first, or one long prompt would flush the rest
                self.cache.cached.move_to_end(place, last=False)


def cut(demand: Demand, count: int, page_size: int) -> int:
    """Shorten a prompt's chunk to its next stop, or if the budget has cut it anyway, to a page's end."""
    lease, cursor, want = demand
    end = cursor + count
    edges = [stop for stop in lease.stops if cursor < stop <= end] or [end - end % page_size if count < want else end]
    return edges[0] - cursor if edges[0] > cursor else count
