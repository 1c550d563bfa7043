"""Shares the devices' few adapter slots among the adapters of many requests.

A request whose adapter finds every slot in use stands aside, and those behind it go on. So that a slot does come free,
each such adapter closes one, the least recently used first. A closed slot lets in only its share of a batch from
behind, and then drains.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.request import Lease, Request


@dataclass(slots=True)
class _Resident:
    slot: int
    leases: int = 0
    passed: int = 0  # requests that came in from behind one that stood aside, since the last that passed nobody


class AdapterSlots:
    def __init__(self, shapes: Shapes) -> None:
        self.loads = 0
        self._size = shapes.adapter_slots
        self._share = shapes.slots // max(shapes.adapter_slots, 1)
        self._residents: dict[str, _Resident] = {}  # by digest, least recently used first
        self._wanted: set[str] = set()  # the adapters that have found no slot in this plan

    def begin_plan(self) -> None:
        self._wanted.clear()

    def defers(self, request: Request, outranked: Iterable[Lease]) -> bool:
        """Says whether the queue's head must stand aside, even if it preempted all the leases that it may."""
        adapter = request.spec.adapter
        if adapter in self._residents:
            closed = islice(self._residents, len(self._wanted))
            return adapter in closed and self._residents[adapter].passed >= self._share
        if self.has_room(request, outranked):
            return False
        self._wanted.add(adapter)
        return True

    def has_room(self, request: Request, leaving: Iterable[Lease] = ()) -> bool:
        adapter = request.spec.adapter
        if not adapter or adapter in self._residents or len(self._residents) < self._size:
            return True
        freed = Counter(lease.request.spec.adapter for lease in leaving)
        return any(resident.leases == freed[other] for other, resident in self._residents.items())

    def take(self, request: Request) -> int | None:
        """Returns the slot of an admitted request's adapter, which may displace one that no lease uses."""
        if not (adapter := request.spec.adapter):
            return None
        if adapter not in self._residents:
            self._residents[adapter] = _Resident(self._free_slot())
            self.loads += 1
        elif self._wanted:  # it keeps its place in the order, so the same slots stay closed from plan to plan
            self._residents[adapter].passed += 1
        else:
            self._residents[adapter] = self._residents.pop(adapter)
            self._residents[adapter].passed = 0
        resident = self._residents[adapter]
        resident.leases += 1
        return resident.slot

    def give_back(self, request: Request) -> None:
        if request.spec.adapter:
            self._residents[request.spec.adapter].leases -= 1

    def _free_slot(self) -> int:
        if len(self._residents) < self._size:
            return len(self._residents)
        unused = next(adapter for adapter, resident in self._residents.items() if not resident.leases)
        return self._residents.pop(unused).slot
