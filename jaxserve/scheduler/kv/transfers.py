"""A KV transfer is a swap that resumes on another engine. On both engines, it waits in the swap space.

A transfer has the pages and the state of all but a prompt's last token. The decode engine computes that one, and so
does all the sampling. Host pages are reserved first, which bounds the memory of all transfers. They go by
priority, and within it to each tenant in turn.
"""

from bisect import insort
from collections import deque
from dataclasses import dataclass, field

from jaxserve.core.messages import Reserve, Reserved
from jaxserve.core.plan import Copy, SwapBuffer
from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.kv.manager import KVCacheManager
from jaxserve.scheduler.request import Lease, Request, SwappedKV, TableEntry


@dataclass(slots=True)
class KVTransfer:
    computed: int  # tokens
    first_page: int
    outbound: bool
    pages: dict[TableEntry, int]
    states: list[int]  # one or none
    chunks: list[SwapBuffer]  # the pages, then the state
    arrived: set[int] = field(default_factory=set)


def _shared_priority(asked: tuple[Reserve, Request]) -> int:
    return asked[0].spec.shared_priority


class KVTransfers:
    def __init__(self, kv_cache: KVCacheManager, shapes: Shapes) -> None:
        self.held: dict[int, KVTransfer] = {}
        self.filled: deque[tuple[int, list[SwapBuffer]]] = deque()  # outbound ones, with no chunks if the prompt failed
        self._kv_cache = kv_cache
        self._shapes = shapes
        self._queues: dict[str, list[tuple[Reserve, Request]]] = {}  # by tenant, the longest unserved first
        self._answers: list[Reserved] = []

    @property
    def pending(self) -> bool:
        """Whether any reservation or chunk has yet to be reported."""
        return bool(self._queues or self._answers or self.filled)

    def reserve(self, command: Reserve) -> None:
        asked = command, Request(command.spec, self._shapes, 0)
        if not self._answer(*asked, may_take=False, must_answer=False):
            queue = self._queues.setdefault(command.spec.tenant, [])
            insort(queue, asked, key=lambda one: (one[0].spec.priority, one[0].transfer))

    def decline(self, command: Reserve) -> None:
        self._answers.append(Reserved(command.transfer, 0, 0))

    def answers(self, least_urgent: float) -> list[Reserved]:
        """Returns new reservations. One that outranks a request here does not wait for room, which may be held long."""
        while self._queues:
            command, request = min((queue[0] for queue in self._queues.values()), key=_shared_priority)
            urgent = command.first_page is None and command.spec.priority < least_urgent
            if not self._answer(command, request, may_take=True, must_answer=urgent):
                break
            if rest := self._queues.pop(command.spec.tenant)[1:]:
                self._queues[command.spec.tenant] = rest
        answers, self._answers = self._answers, []
        return answers

    def _answer(self, command: Reserve, request: Request, *, may_take: bool, must_answer: bool) -> bool:
        """Reserves host pages or declines to. Returns False if the transfer has to wait for room."""
        shapes = self._shapes
        kv_cache = self._kv_cache
        tokens = len(request.tokens) - 1
        first = command.first_page or 0
        outbound = command.first_page is not None
        if not outbound:
            first = kv_cache.longest_start(request)[0] // shapes.page_size
        entries = [entry for entry in kv_cache.entries(tokens, tokens) if entry[1] >= first]
        pages, states = kv_cache.host.pool, kv_cache.states.host
        # A few tokens ride along in a step for nothing.
        pointless = not outbound and tokens - first * shapes.page_size < shapes.ridge_tokens
        fits = len(entries) <= pages.available and shapes.recurrent <= states.available
        never = len(entries) > shapes.host_pages or shapes.recurrent > shapes.host_states
        if pointless or never or (must_answer and not fits):
            self._answers.append(Reserved(command.transfer, first, 0, no_room=not pointless))
            return True
        if not (may_take and fits):
            return False
        host_pages = pages.take(len(entries))
        state = states.take(shapes.recurrent)
        chunks = [SwapBuffer(False, page) for page in host_pages]
        chunks += [SwapBuffer(True, shapes.state_snapshots + one) for one in state]
        by_entry = dict(zip(entries, host_pages, strict=True))
        self.held[command.transfer] = KVTransfer(tokens, first, outbound, by_entry, state, chunks)
        self._answers.append(Reserved(command.transfer, first, len(chunks)))
        return True

    def release(self, id: int) -> None:
        """Ends a transfer and frees its host pages. It is safe to repeat."""
        left = {tenant: [one for one in queue if one[0].transfer != id] for tenant, queue in self._queues.items()}
        self._queues = {tenant: queue for tenant, queue in left.items() if queue}
        self.filled = deque(one for one in self.filled if one[0] != id)
        if transfer := self.held.pop(id, None):
            self._kv_cache.host.pool.release(list(transfer.pages.values()))
            self._kv_cache.states.host.release(transfer.states)

    def unpack(self, request: Request) -> None:
        """Gives a new request whatever KV has arrived for it, as if it had been swapped out."""
        if (transfer := self.held.get(id := request.spec.transfer)) is None or transfer.outbound:
            return
        pages, states = self._kv_cache.host.pool, self._kv_cache.states.host
        arrived = [item for number, item in enumerate(transfer.pages.items()) if number in transfer.arrived]
        state = states.hold(transfer.states[0]) if len(transfer.pages) in transfer.arrived else None
        request.swapped = SwappedKV(transfer, {entry: pages.hold(host_page) for entry, host_page in arrived}, state)
        request.most_cached = transfer.first_page * self._shapes.page_size
        self.release(id)

    def fill(self, lease: Lease, finite: bool) -> None:
        """Copies out the KV of a request that has just ended. If it was preempted in that step, its pages are gone."""
        if (transfer := self.held.get(id := lease.request.spec.transfer)) is None:
            return
        whole = finite and lease.open and lease.computed == transfer.computed
        if whole:
            for (table, index), host_page in transfer.pages.items():
                self._kv_cache.host.copies.append(Copy(lease.tables[table][index], host_page, out=True))
            for buffer in transfer.states:
                self._kv_cache.states.copies.append(Copy(lease.slot, self._shapes.state_snapshots + buffer, out=True))
        self.filled.append((id, list(transfer.chunks) if whole else []))
