"""Says whether the queue's head can start now. The scheduler acts on the answers.

A head that lacks an adapter slot, or whose prefix another request is computing, stands aside, and those behind it go
on. A head that lacks a slot or pages, or that is held back for paused conversations, waits, and so does everyone else.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from jaxserve.config.options import Options
from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.adapter_slots import AdapterSlots
from jaxserve.scheduler.kv.manager import KVCacheManager
from jaxserve.scheduler.queue import Head, WaitingQueue
from jaxserve.scheduler.rates import StepRates
from jaxserve.scheduler.request import Demand, Lease, Request
from jaxserve.scheduler.shared_prefixes import SharedPrefixes

MOST_HELD = 3  # times the request's own prefill time


class Admission:
    def __init__(
        self,
        shapes: Shapes,
        options: Options,
        waiting: WaitingQueue,
        running: list[Lease],
        kv_cache: KVCacheManager,
        rates: StepRates,
    ) -> None:
        self.adapters = AdapterSlots(shapes)
        self._prefixes = SharedPrefixes(kv_cache, shapes, enabled=options.batching == "continuous" and kv_cache.caching)
        self._shapes = shapes
        self._waiting = waiting
        self._running = running
        self._kv_cache = kv_cache
        self._rates = rates

    def begin_plan(self, now: float) -> None:
        self._waiting.refresh(now)
        self._prefixes.refresh()
        self.adapters.begin_plan()

    def start(self, lease: Lease) -> int | None:
        """Takes an admitted request out of the queue, and returns the slot of its adapter."""
        self._waiting.start(lease)
        self._prefixes.add(lease)
        return self.adapters.take(lease.request)

    def stop(self, lease: Lease, cursor: int) -> None:
        """Takes in that a lease has closed, with so many tokens computed."""
        self._waiting.stop(lease, cursor)
        self.adapters.give_back(lease.request)

    def next_head(self, walked: Sequence[Demand]) -> Head | None:
        """Returns the queue's head if it might get a slot. It ranks behind the leases that this plan has walked."""
        if not (self._may_get_a_slot() and (head := self._waiting.head())):
            return None
        return head._replace(rank=max(head.rank, walked[-1][0].rank)) if walked else head

    def _may_get_a_slot(self) -> bool:
        free_slots = self._shapes.slots - len(self._running)
        if self._waiting.aside:  # each request that stands aside keeps a free slot
            return free_slots > len(self._waiting.aside)
        return free_slots > 0 or self._waiting.may_preempt(self._running[-1])

    def outranked(self, head: Head) -> Iterator[Lease]:
        """Yields the leases that the head may preempt, from the far end."""

        def gives_way(lease: Lease) -> bool:
            return lease.rank[0] > head.rank[0] and lease.request.spec.priority > head.request.spec.priority

        return takewhile(gives_way, reversed(self._running))

    def lacks_adapter(self, head: Head) -> bool:
        return self.adapters.defers(head.request, self.outranked(head))

    def awaits_prefix(self, head: Head) -> bool:
        return self._prefixes.awaited_by(head.request, head.rank)

    def must_wait(self, head: Head, lacking_pages: int, now: float) -> bool:
        """Says whether the head is held back, or would lack pages even if it preempted all that it may."""
        pool = self._kv_cache.pool
        outranked = list(self.outranked(head))
        if lacking_pages > pool.available:
            return all(lacking_pages > pages for pages in pool.available_after(lease.pages for lease in outranked))
        if outranked or not self._running:  # the device never idles for a holdback, nor works for a lower priority
            return False
        return self.holds_back(head.request, lacking_pages, now)

    def holds_back(self, request: Request, lacking_pages: int, now: float) -> bool:
        """Says whether a cold request should wait a moment, before it evicts conversations that are due back.

        In a small pool, a queue of cold requests otherwise takes each conversation's pages as soon as its turn ends,
        and no request is ever warm. The wait is never at another tenant's expense.
        """
        pool = self._kv_cache.pool
        cold = request.expected_hit < request.expected_prompt and not request.started
        evicts_claims = lacking_pages > pool.available - len(pool.spared)
        if not (cold and evicts_claims and self._waiting.is_one_tenants_backlog and (costs := self._rates.costs())):
            return False
        seconds = MOST_HELD * costs.of_prompt(request.expected_prompt, self._shapes.max_num_batched_tokens)
        if self._waiting.retention.conversations.returns_within(seconds) < 1:
            return False
        request.held_until = min(request.held_until, now + seconds)
        return now < request.held_until
