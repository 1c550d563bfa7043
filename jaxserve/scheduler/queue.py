"""The waiting queue, which says who is next. Three rules decide, each among what the one before has left.

1. The most urgent priority goes first.
2. Within it, the tenant that has had least for its weight goes first (`fair_shares.py`).
3. Within the tenant, requests go by rank, but one with a cached prompt may pass (`tenant_queue.py`).
"""

import math
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from jaxserve.config.options import Options
from jaxserve.core.messages import Rank
from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.fair_shares import Charge, FairShares
from jaxserve.scheduler.kv.manager import KVCacheManager
from jaxserve.scheduler.kv.retention import Retention
from jaxserve.scheduler.rates import OutputLengths
from jaxserve.scheduler.request import Lease, Request
from jaxserve.scheduler.tenant_queue import Backlog


class Head(NamedTuple):
    """The next request, and the rank that it will have among the running ones."""

    request: Request
    rank: Rank


class WaitingQueue:
    def __init__(self, shapes: Shapes, options: Options, kv_cache: KVCacheManager) -> None:
        self.aside: list[Request] = []  # out of the order until `restore`, so that those behind them can start
        self.retention = Retention(kv_cache, shapes)
        self.lengths = OutputLengths()
        # The baselines pick whole batches from the front, with no regard for tenants or the cache.
        self._by_rank_alone = options.batching != "continuous"
        self._levels: dict[int, FairShares] = {}  # by shared priority. One that empties forgets its accounts
        self._priorities: list[int] = []  # their keys, in order
        self._charges: dict[Lease, Charge] = {}
        self._present = Counter[str]()  # each tenant's requests, waiting or running
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        """Yields the requests by priority, then by tenant, and then by rank."""
        for priority in self._priorities:
            for account in self._levels[priority].busy.values():
                yield from account.queue.requests

    @property
    def least_urgent(self) -> float:
        """The highest priority number in the queue."""
        accounts = self._levels[self._priorities[-1]].busy.values() if self._priorities else ()
        return max([account.queue.requests[-1].spec.priority for account in accounts], default=-math.inf)

    @property
    def is_one_tenants_backlog(self) -> bool:
        """Whether several requests wait, all of one tenant and one shared priority."""
        tenants = (account for level in self._levels.values() for account in level.busy)
        return self._length > 1 and not self._by_rank_alone and len(list(islice(tenants, 2))) == 1

    def may_preempt(self, lease: Lease) -> bool:
        """Says whether the head's priority in force is more urgent than a lease's. It is quicker than `head`."""
        first = next(iter(self), None)  # with one tenant it has the head's priority, and with more its shared one
        return first is not None and self.priority_in_force(first) < lease.rank[0]

    def head(self) -> Head | None:
        """Returns the next request. It takes the earliest rank of those that it passes, to stay ahead of them."""
        if not self._priorities:
            return None
        level = self._levels[self._priorities[0]]
        request = level.next_account().queue.head()
        earliest = min([account.queue.requests[0].rank[1:] for account in level.busy.values()])
        return Head(request, (self.priority_in_force(request), *earliest))

    def priority_in_force(self, request: Request) -> int:
        """Returns the priority by which a request preempts. A tenant's own counts in full while no other is here."""
        alone = len(self._present) <= (self._tenant(request) in self._present)
        return request.spec.priority if alone else request.spec.shared_priority

    def ahead_of(self, request: Request) -> Backlog:
        """Returns what would start before a request that has been through `appraise`, if no other came."""
        own = request.spec.shared_priority
        parts = [self._levels[priority].backlog() for priority in self._priorities if priority < own]
        if own in self._levels:
            parts.append(self._levels[own].ahead_of(request, self._tenant(request)))
        return Backlog.total(parts)

    def appraise(self, request: Request) -> None:
        """Estimates the tokens that a request will compute. It must not be in the queue."""
        request.expected_output = self.lengths.expected(request)
        request.expect_hit(0 if self._by_rank_alone else self.retention.look_up(request))

    def add(self, request: Request) -> None:
        """Queues a request that has been through `appraise`."""
        self._present[self._tenant(request)] += 1
        self.retention.keep_for(request)
        self._insert(request)

    def put_back(self, request: Request) -> None:
        self.appraise(request)
        self.add(request)

    def remove(self, request: Request) -> None:
        self.retention.let_go(request)
        self._delete(request)
        self._leave(request)

    def start(self, lease: Lease) -> None:
        """Takes out the head, which has been admitted, and charges its tenant."""
        request = lease.request
        self._charges[lease] = self._level(request).charge(lease, self._tenant(request), self.lengths.expected(request))
        self.retention.let_go(request)
        self._delete(request)

    def stop(self, lease: Lease, cursor: int) -> None:
        """Corrects the charge for a lease that has closed at `cursor`."""
        self._charges.pop(lease).settle(cursor)
        self._leave(lease.request)

    def note_end(self, request: Request, now: float) -> None:
        """Learns from a request that is ending, while it still has its lease."""
        self.lengths.observe(request)
        if request.lease:
            self.retention.note_end(request.lease, now)

    def set_aside(self, request: Request) -> None:
        self.aside.append(request)
        self._delete(request)

    def restore(self) -> None:
        if not self.aside:
            return
        for request in self.aside:
            self._insert(request)
        self.aside.clear()
        self._levels = {priority: self._levels[priority] for priority in self._priorities}

    def refresh(self, now: float) -> None:
        """Looks a few requests up in the cache again, since it has changed while they waited."""
        self.retention.conversations.expire(now)
        for request, hit in () if self._by_rank_alone else self.retention.changed_hits():
            self._level(request).busy[self._tenant(request)].queue.revise(request, hit)

    def _tenant(self, request: Request) -> str:
        return "" if self._by_rank_alone else request.spec.tenant

    def _priority(self, request: Request) -> int:
        return request.spec.priority if self._by_rank_alone else request.spec.shared_priority

    def _level(self, request: Request) -> FairShares:
        return self._levels[self._priority(request)]

    def _insert(self, request: Request) -> None:
        if (priority := self._priority(request)) not in self._levels:
            self._levels[priority] = FairShares()
        if not self._levels[priority].busy:
            insort(self._priorities, priority)
        self._levels[priority].add(request, self._tenant(request))
        self._length += 1

    def _delete(self, request: Request) -> None:
        level = self._level(request)
        level.remove(request, self._tenant(request))
        if not level.busy:
            self._priorities.remove(self._priority(request))
            if not self.aside:  # whose tenants must find their accounts again
                del self._levels[self._priority(request)]
        self._length -= 1

    def _leave(self, request: Request) -> None:
        tenant = self._tenant(request)
        self._present[tenant] -= 1
        if not self._present[tenant]:
            del self._present[tenant]
