"""A handoff is a swap that resumes on another engine. On both, it waits in a parcel: places in the swap space.

A parcel has the pages and the state of all but a prompt's last token. The decode engine computes that one, and so does
all the sampling. Places are reserved first, in order of rank, which bounds the memory of all handoffs together.
"""

from bisect import insort
from collections import deque
from dataclasses import dataclass, field

from jaxserve.core.messages import Reserve, Reserved
from jaxserve.core.plan import Copy, Place
from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.kv.manager import KVCacheManager
from jaxserve.scheduler.request import Entry, Lease, Request, Snapshot


@dataclass(slots=True)
class KVTransfer:
    computed: int  # tokens
    first_page: int
    outbound: bool
    pages: dict[Entry, int]
    states: list[int]  # one or none
    pieces: list[Place]  # the pages, then the state
    arrived: set[int] = field(default_factory=set)


class KVTransfers:
    def __init__(self, memory: KVCacheManager, shapes: Shapes) -> None:
        self.held: dict[int, KVTransfer] = {}
        self.filled: deque[tuple[int, list[Place]]] = deque()  # outbound ones, with no pieces if the prompt failed
        self._memory, self._shapes = memory, shapes
        self._queue: list[tuple[Reserve, Request]] = []
        self._answers: list[Reserved] = []

    def reserve(self, command: Reserve) -> None:
        asked = command, Request(command.spec, self._shapes.page_size, 0)
        if not self._answer(*asked, may_take=False, must_answer=False):
            insort(self._queue, asked, key=lambda one: (one[0].spec.priority, one[0].transfer))

    def answers(self, least_urgent: float) -> list[Reserved]:
        """One that outranks a request here does not wait for room, which that request may hold for long."""
        while self._queue:
            command, request = self._queue[0]
            urgent = command.first_page is None and command.spec.priority < least_urgent
            if not self._answer(command, request, may_take=True, must_answer=urgent):
                break
            del self._queue[0]
        answers, self._answers = self._answers, []
        return answers

    def _answer(self, command: Reserve, request: Request, *, may_take: bool, must_answer: bool) -> bool:
        """False if it has to wait for room."""
        shapes, memory, tokens = self._shapes, self._memory, len(request.tokens) - 1
        first, outbound = command.first_page or 0, command.first_page is not None
        if not outbound:
            first = memory.longest_start(request)[0] // shapes.page_size
        entries = [entry for entry in memory.entries(tokens, tokens) if entry[1] >= first]
        pages, states = memory.host.pool, memory.states.host
        # A few tokens ride along in a step for nothing.
        pointless = not outbound and tokens - first * shapes.page_size < shapes.ridge_tokens
        fits = len(entries) <= pages.available and shapes.recurrent <= states.available
        never = len(entries) > shapes.host_pages or shapes.recurrent > shapes.host_states
        if pointless or never or (must_answer and not fits):
            self._answers.append(Reserved(command.transfer, first, 0, no_room=not pointless))
            return True
        if not (may_take and fits):
            return False
        places, state = pages.take(len(entries)), states.take(shapes.recurrent)
        pieces = [Place(False, page) for page in places] + [Place(True, shapes.checkpoints + one) for one in state]
        by_entry = dict(zip(entries, places, strict=True))
        self.held[command.transfer] = KVTransfer(tokens, first, outbound, by_entry, state, pieces)
        self._answers.append(Reserved(command.transfer, first, len(pieces)))
        return True

    def release(self, id: int) -> None:
        """Safe to repeat."""
        self._queue = [asked for asked in self._queue if asked[0].transfer != id]
        self.filled = deque(one for one in self.filled if one[0] != id)
        if transfer := self.held.pop(id, None):
            self._memory.host.pool.release(list(transfer.pages.values()))
            self._memory.states.host.release(transfer.states)

    def unpack(self, request: Request) -> None:
        """A new request takes whatever has arrived for it, as a victim would have left it."""
        if (transfer := self.held.get(id := request.spec.transfer)) is None or transfer.outbound:
            return
        pages, states = self._memory.host.pool, self._memory.states.host
        arrived = [item for number, item in enumerate(transfer.pages.items()) if number in transfer.arrived]
        state = states.hold(transfer.states[0]) if len(transfer.pages) in transfer.arrived else None
        request.snapshot = Snapshot(transfer, {entry: pages.hold(place) for entry, place in arrived}, state)
        request.most_cached = transfer.first_page * self._shapes.page_size
        self.release(id)

    def fill(self, lease: Lease, sound: bool) -> None:
        """Its request has just ended. If it was preempted in that very step, its pages are gone."""
        if (transfer := self.held.get(id := lease.request.spec.transfer)) is None:
            return
        whole = sound and lease.open and lease.computed == transfer.computed
        if whole:
            pages = [Copy(lease.tables[table][index], place, True) for (table, index), place in transfer.pages.items()]
            self._memory.host.copies += pages
            self._memory.states.copies += [
                Copy(lease.slot, one.number, True) for one in transfer.pieces if one.is_state
            ]
        self.filled.append((id, list(transfer.pieces) if whole else []))
