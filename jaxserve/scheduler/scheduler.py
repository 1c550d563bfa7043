"""Continuous batching: `plan` chooses a step and `commit` accounts for it. One more plan may be made in between."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from operator import attrgetter

from jaxserve.core.messages import Event, RequestSpec, Stats
from jaxserve.core.plan import Bind, Plan, Result, Row
from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.budget import share_budget
from jaxserve.scheduler.pages import PagePool
from jaxserve.scheduler.request import Lease, Request

_request_rank = attrgetter("rank")
_lease_rank = attrgetter("request.rank")


class Scheduler:
    def __init__(self, shapes: Shapes, *, chunked_prefill: bool = True, prefix_caching: bool = True) -> None:
        self.shapes = shapes
        self.pool = PagePool(shapes.pages)
        self.free_slots = list(reversed(range(shapes.slots)))
        self.requests: dict[int, Request] = {}  # the unfinished ones
        self.waiting: list[Request] = []  # best rank first
        self.running: list[Lease] = []  # likewise
        self._in_flight: deque[dict[Lease, Row]] = deque()  # plans not yet committed, oldest first
        self._chunked_prefill = chunked_prefill
        self._prefix_caching = prefix_caching
        self._steps = 0
        self._preemptions = 0

    @property
    def idle(self) -> bool:
        return not self.requests and not self._in_flight

    def stats(self) -> Stats:
        return Stats(
            running=len(self.running),
            waiting=len(self.waiting),
            pages_total=self.shapes.pages,
            pages_used=self.shapes.pages - self.pool.available,
            pages_cached=len(self.pool.cached),
            steps=self._steps,
            preemptions=self._preemptions,
        )

    def submit(self, spec: RequestSpec) -> None:
        # The context never exceeds the pool, so whatever passes here can finish once it ranks first.
        if not 0 < len(spec.prompt) < spec.limit <= self.shapes.context:
            raise ValueError(f"request {spec.id} does not fit the context")
        request = self.requests[spec.id] = Request(spec, self.shapes.page_size)
        insort(self.waiting, request, key=_request_rank)

    def finish(self, id: int) -> None:
        """End a request for any reason, a cancel included. An id that has already ended is ignored."""
        if (request := self.requests.pop(id, None)) is None:
            return
        if request.lease:
            self._close(request.lease)
        else:
            del self.waiting[bisect_left(self.waiting, request.rank, key=_request_rank)]

    # Planning

    def plan(self) -> Plan:
        """Settle who is on the device, then share the step's tokens among them. No decision is undone."""
        binds = self._settle_residency()
        wants = [self._want(lease) for lease in self.running]
        grants = share_budget(wants, self.shapes.budget, chunked=self._chunked_prefill)
        rows = {
            lease: self._row(lease, grant, samples=grant == want)
            for lease, want, grant in zip(self.running, wants, grants, strict=True)
            if grant
        }
        if rows:
            self._in_flight.append(rows)
        return Plan(binds, list(rows.values()))

    def _cursor(self, lease: Lease) -> int:
        """Where the device's cursor will stand after the plan in flight."""
        row = self._in_flight[-1].get(lease) if self._in_flight else None
        return lease.computed + (row.count if row else 0)

    def _want(self, lease: Lease) -> int:
        """The tokens that lack KV, counting one that the plan in flight is making. The last never needs any."""
        request, cursor = lease.request, self._cursor(lease)
        return min(max(len(request.tokens) - cursor, 1), request.spec.limit - 1 - cursor)

    def _pages_lacking(self, lease: Lease) -> int:
        return self.shapes.pages_for(self._cursor(lease) + self._want(lease)) - len(lease.pages)

    def _settle_residency(self) -> list[Bind]:
        """Walk running and waiting requests together, best rank first. Victims come from the far end only."""
        binds: list[Bind] = []
        victims: set[Request] = set()
        settled = backlog = 0
        admitting = True
        while True:
            lease = self.running[settled] if settled < len(self.running) else None
            if admitting and self.waiting and (lease is None or self.waiting[0].rank < lease.request.rank):
                # Nobody overtakes the head of the queue. It stays there if it could get no tokens in this step, since
                # it would hold pages for nothing, or if it was just evicted, since its last row may be in flight.
                head = self.waiting[0]
                bind = None if head in victims or backlog >= self.shapes.budget else self._admit(head, victims)
                admitting = bind is not None
                binds += [bind] if bind else []
            elif lease is None:
                return binds
            elif self._grow(lease, victims):
                settled += 1
                backlog += want if (want := self._want(lease)) > 1 else 0

    def _grow(self, lease: Lease, victims: set[Request]) -> bool:
        """Cover a lease's next tokens with pages. False if it had to give way itself."""
        if (lacking := self._pages_lacking(lease)) > 0:
            while lease.open and lacking > self.pool.available:
                victims.add(self._preempt_last())
            if lease.open:
                lease.pages += self.pool.take(lacking)
        return lease.open

    def _admit(self, request: Request, victims: set[Request]) -> Bind | None:
        outranked = list(
            takewhile(lambda lease: lease.request.spec.priority > request.spec.priority, reversed(self.running))
        )
        if not self.free_slots and not outranked:
            return None
        # The hit is held before pages are counted, or its own pages would count as available.
        reusable = request.reusable // self.shapes.page_size if self._prefix_caching else 0
        hit = self.pool.take_cached(request.keys[page] for page in range(reusable))
        lacking = self.shapes.pages_for(len(request.tokens)) - len(hit)
        after_evictions = self.pool.available_after(lease.pages for lease in outranked)
        if lacking > self.pool.available and not any(lacking <= available for available in after_evictions):
            self.pool.release(hit)
            return None
        while not self.free_slots or lacking > self.pool.available:
            victims.add(self._preempt_last())

        computed = len(hit) * self.shapes.page_size
        request.lease = Lease(request, self.free_slots.pop(), hit + self.pool.take(lacking), computed)
        if request.cached_tokens is None:
            request.cached_tokens = computed
        del self.waiting[0]
        insort(self.running, request.lease, key=_lease_rank)
        return Bind(request.lease.slot, request.spec, tuple(request.tokens), hit)

    def _preempt_last(self) -> Request:
        """Send the worst-ranked running request back to the queue. It keeps its tokens, and recomputes their KV."""
        request = self.running[-1].request
        self._close(self.running[-1])
        insort(self.waiting, request, key=_request_rank)
        self._preemptions += 1
        return request

    def _close(self, lease: Lease) -> None:
        # Device work has one order, so the slot and pages can be handed out at once, even with a row in flight.
        del self.running[bisect_left(self.running, lease.request.rank, key=_lease_rank)]
        self.pool.release(lease.pages)
        self.free_slots.append(lease.slot)
        lease.request.lease = None

    def _row(self, lease: Lease, count: int, *, samples: bool) -> Row:
        start, unscored = self._cursor(lease), lease.request.unscored
        first_page = start // self.shapes.page_size
        pages = lease.pages[first_page : self.shapes.pages_for(start + count)]
        scored = range(max(unscored.start - start, 0), min(unscored.stop - start, count))
        return Row(lease.slot, lease.request.spec, count, samples, first_page, pages, scored)

    # Accounting

    def commit(self, results: Sequence[Result]) -> list[Event]:
        """Take in the results of the oldest plan in flight."""
        self._steps += 1
        events = []
        for lease, result in zip(self._in_flight.popleft(), results, strict=True):
            if lease.request.spec.id in self.requests and (event := self._commit_row(lease, result)):
                events.append(event)
                if event.ending:
                    self.finish(event.id)
        return events

    def _commit_row(self, lease: Lease, result: Result) -> Event | None:
        request = lease.request
        if not result.finite:
            if lease.open:
                self.pool.forget(lease.pages)  # the bad values may have come from its prefix hit
            return Event(request.spec.id, [], [], [], 0, "non_finite")
        # A closed lease's pages may be someone else's by now, but what it computed for the request still counts.
        if lease.open:
            self._confirm(lease, result.cursor)
        request.prompt_logprobs += result.prompt_logprobs
        if not result.tokens:
            return None
        prompt_logprobs = request.prompt_logprobs if len(request.tokens) == len(request.spec.prompt) else []
        request.tokens += result.tokens
        cached_tokens = request.cached_tokens or 0
        return Event(request.spec.id, result.tokens, result.logprobs, prompt_logprobs, cached_tokens, request.ending)

    def _confirm(self, lease: Lease, cursor: int) -> None:
        """Move a lease's cursor on, and publish the pages that it has filled."""
        if self._prefix_caching:
            for index in range(lease.computed // self.shapes.page_size, cursor // self.shapes.page_size):
                self.pool.publish(lease.pages[index], lease.request.keys[index])
        lease.computed = cursor
