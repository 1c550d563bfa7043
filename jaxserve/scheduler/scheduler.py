"""`plan` chooses a step and `commit` accounts for it. One more plan may be made in between."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from jaxserve.config.options import Options
from jaxserve.core.messages import EngineOutput, RequestSpec, Stats
from jaxserve.core.plan import Bind, Plan, Result, Row
from jaxserve.core.shapes import Shapes
from jaxserve.core.step_stats import Step, Work
from jaxserve.scheduler import record
from jaxserve.scheduler.drafts import Drafts
from jaxserve.scheduler.kv.manager import KVCacheManager
from jaxserve.scheduler.kv.state_cache import Checkpoint
from jaxserve.scheduler.kv.transfers import KVTransfers
from jaxserve.scheduler.policy import make_policy
from jaxserve.scheduler.request import Demand, Lease, Request

_request_rank = attrgetter("rank")
_lease_rank = attrgetter("request.rank")
_NONE = range(0)


class Flight(NamedTuple):
    """A plan that is not yet committed."""

    rows: dict[Lease, Row]
    work: Work
    victims: list[int]  # their slots
    planned_at: float
    checkpoints: list[Checkpoint]


class Scheduler:
    def __init__(self, shapes: Shapes, options: Options) -> None:
        self.shapes = shapes
        self.memory = KVCacheManager(shapes, prefix_caching=options.prefix_caching)
        self.transfers = KVTransfers(self.memory, shapes)
        self.free_slots = list(reversed(range(shapes.slots)))
        self.requests: dict[int, Request] = {}  # the unfinished ones
        self.waiting: list[Request] = []  # best rank first
        self.running: list[Lease] = []  # likewise; a policy may keep a finished request's here
        self._policy = make_policy(shapes, options)
        self._drafts = Drafts(shapes, paced=options.target_tpot_ms is not None)
        self._in_flight: deque[Flight] = deque()  # oldest first
        self._victim_slots: list[int] = []  # since the last step that had rows
        self._last_end = -math.inf
        self._steps = self._preemptions = self._pages_swapped_in = 0

    @property
    def idle(self) -> bool:
        return not (self.requests or self._in_flight or self.transfers.filled)

    @property
    def due(self) -> float:
        """The time from which there is work to do, if no request comes or goes."""
        if self.running or self._in_flight or self.transfers.filled:
            return -math.inf
        return self._policy.due(self.waiting) if self.waiting else math.inf

    @property
    def least_urgent(self) -> float:
        """The highest priority number of any request."""
        last = *self.waiting[-1:], *(lease.request for lease in self.running[-1:])
        return max((request.spec.priority for request in last), default=-math.inf)

    def stats(self) -> Stats:
        pool, host = self.memory.pool, self.memory.host.pool
        return Stats(
            running=len(self.requests) - len(self.waiting),
            waiting=len(self.waiting),
            pages_total=self.shapes.pages,
            pages_used=self.shapes.pages - pool.available,
            pages_cached=len(pool.cached),
            pages_on_host=self.shapes.host_pages - len(host.free),
            steps=self._steps,
            preemptions=self._preemptions,
            pages_swapped_in=self._pages_swapped_in,
        )

    def submit(self, spec: RequestSpec, now: float) -> None:
        # The context never exceeds the pool, so whatever passes here can finish once it ranks first.
        if not (spec.prompt and len(spec.prompt) + len(spec.output) < spec.max_total_tokens <= self.shapes.context):
            raise ValueError(f"request {spec.id} does not fit the context")
        request = self.requests[spec.id] = Request(spec, self.shapes.page_size, now)
        self.transfers.unpack(request)
        insort(self.waiting, request, key=_request_rank)

    def finish(self, id: int) -> None:
        """End a request for any reason, a cancel included. An id that has already ended is ignored."""
        if (request := self.requests.pop(id, None)) is None:
            return
        request.finished = True
        if request.lease:
            for lease in self._policy.leaving(request.lease, self.running):
                self._close(lease)
        else:
            self.memory.drop_snapshot(request)
            del self.waiting[bisect_left(self.waiting, request.rank, key=_request_rank)]

    def forget_prefixes(self) -> None:
        """The KV that the pool holds is no longer that of the weights."""
        assert self.idle and not self.transfers.held
        self.memory.clear()

    # Planning

    def plan(self, now: float) -> Plan:
        """Settle who is on the device, then share the step's tokens among them. No decision is undone."""
        if self.waiting and not self.running and self._policy.due(self.waiting) <= now:
            self._policy.gather(self.waiting)
        binds, demands = self._settle_residency(now)
        copied = self.memory.host.copied
        counts, paddings = self._policy.share(demands, copied)
        tried, aheads, drafting = self._drafts.share(demands, counts, paddings)
        rows = {
            demand[0]: self._row(demand, count, padding, drafts, ahead)
            for demand, count, padding, drafts, ahead in zip(demands, counts, paddings, tried, aheads, strict=True)
            if count or padding
        }
        if not rows:
            return Plan()  # copies can wait, since no page is written before the next step
        plan = self.take_copies()
        victims, self._victim_slots = self._victim_slots, []
        work = record.measure(rows.values(), copied, self.shapes, sum(tried))
        work = replace(work, drafting=drafting, lookahead=max(aheads))
        checkpoints = self.memory.states.follow(rows)  # after `take_copies`, since these copies follow the rows
        self._in_flight.append(Flight(rows, work, victims, now, checkpoints))
        return replace(plan, binds=binds, rows=list(rows.values()), work=work)

    def take_copies(self) -> Plan:
        """Those that are due before any more rows run."""
        copies, self.memory.host.copies = self.memory.host.copies, []
        state_copies, self.memory.states.copies = self.memory.states.copies, []
        return Plan(copies=copies, state_copies=state_copies)

    def _settle_residency(self, now: float) -> tuple[list[Bind], list[Demand]]:
        """Walk running and waiting requests together, best rank first. Victims come from the far end only."""
        binds: list[Bind] = []
        settled: list[Demand] = []
        victims: set[Request] = set()
        running, waiting = self.running, self.waiting
        backlog, admitting = 0, True
        while True:
            lease = running[len(settled)] if len(settled) < len(running) else None
            if admitting and waiting and (lease is None or waiting[0].rank < lease.request.rank):
                # Nobody overtakes the head of the queue. It stays there if it was just evicted, since its last row may
                # be in flight.
                reach = 0 if waiting[0] in victims else self._policy.reach(waiting[0], backlog)
                bind = self._admit(waiting[0], reach, victims, now) if reach else None
                admitting = bind is not None
                binds += [bind] if bind else []
            elif lease is None:
                return binds, settled
            else:
                _, cursor, want = demand = self._demand(lease)
                if self._cover(lease, cursor + want, victims):
                    settled.append(demand)
                    backlog += want if want > 1 else 0

    def _demand(self, lease: Lease) -> Demand:
        """A lease wants the tokens that lack KV, counting one that the plan in flight is making, but never its last."""
        request, cursor = lease.request, lease.computed
        if self._in_flight and (row := self._in_flight[-1].rows.get(lease)):
            cursor += row.count + row.drafts
        if request.finished or cursor == request.spec.max_total_tokens - 1:
            return lease, cursor, 0
        return lease, cursor, want if (want := len(request.tokens) - cursor) > 0 else 1

    def _cover(self, lease: Lease, tokens: int, victims: set[Request]) -> bool:
        """Give a lease pages for so many tokens, and drafts after them. False if it had to give way itself."""
        if tokens + 2 * self.shapes.drafts <= lease.covered:
            return True
        lease.reach = max(lease.reach, self.shapes.with_drafts(tokens, lease.request.spec.max_total_tokens))
        lacking = sum(self.memory.lacking(lease))
        while lease.open and lacking > self.memory.pool.available:
            victims.add(self._preempt_last())
        if lease.open:
            self.memory.grow(lease)
        return lease.open

    def _admit(self, request: Request, reach: int, victims: set[Request], now: float) -> Bind | None:
        outranked = list(
            takewhile(lambda lease: lease.request.spec.priority > request.spec.priority, reversed(self.running))
        )
        if not self.free_slots and not outranked:
            return None
        # The hit is held before pages are counted, or its own pages would count as available.
        pool, hit = self.memory.pool, self.memory.take_hit(request)
        lacking = sum(map(len, self.shapes.spans(hit.cursor, reach))) - len(hit.pages)
        fits, after_evictions = lacking <= pool.available, pool.available_after(lease.pages for lease in outranked)
        possible = fits or any(lacking <= available for available in after_evictions)
        if not possible or (fits and self.free_slots and self.memory.prefetch(request, hit, self._page_room)):
            self.memory.let_go(hit)
            return None
        while not self.free_slots or lacking > pool.available:
            victims.add(self._preempt_last())

        lease = request.lease = self.memory.open(request, self.free_slots.pop(), hit, reach)
        if request.cached_tokens is None:
            request.cached_tokens, request.admitted_at = min(lease.computed, request.most_cached), now
        del self.waiting[0]
        insort(self.running, lease, key=_lease_rank)
        filled = [table[: lease.listed] for table in lease.tables]
        return Bind(lease.slot, request.spec, tuple(request.tokens), lease.computed, filled)

    def _page_room(self) -> float:
        return self._policy.page_room([self._demand(lease) for lease in self.running], self.memory.host.copied)

    def _preempt_last(self) -> Request:
        """Send the worst-ranked running request back to the queue. It keeps its tokens, and what KV the host takes."""
        lease, cursor, _ = self._demand(self.running[-1])
        self.memory.take_snapshot(lease, cursor)
        self._close(lease)
        insort(self.waiting, lease.request, key=_request_rank)
        self._victim_slots.append(lease.slot)
        self._preemptions += 1
        return lease.request

    def _close(self, lease: Lease) -> None:
        # Device work has one order, so the slot and pages can be handed out at once, even with a row in flight.
        del self.running[bisect_left(self.running, lease.request.rank, key=_lease_rank)]
        self.memory.pool.release(lease.pages)
        self.free_slots.append(lease.slot)
        lease.request.lease = None

    def _row(self, demand: Demand, count: int, padding: int, drafts: int, ahead: int) -> Row:
        lease, start, want = demand
        spec = lease.request.spec
        lease.drafted = ahead  # for the next plan, which may try them
        end = (start + count + max(padding, drafts + ahead) - 1) // self.shapes.page_size + 1
        pages = lease.list_pages(end) if end > lease.listed else ()
        scored = _NONE if spec.sampling.prompt_logprobs is None else lease.request.unscored_within(start, count)
        return Row(lease.slot, spec, start, count, padding, count == want > 0, pages, scored, drafts, ahead)

    # Accounting

    def commit(self, results: Sequence[Result], now: float) -> tuple[list[EngineOutput], Step]:
        """Take in the results of the oldest plan in flight."""
        flight = self._in_flight.popleft()
        step = self._record(flight, results, now)
        self.memory.states.confirm(flight.checkpoints, results)
        events = []
        for lease, result in zip(flight.rows, results, strict=True):
            if event := self._commit_row(lease, result):
                events.append(event)
                if event.ending:
                    self.transfers.fill(lease, sound=result.finite)
                    self.finish(event.id)
        return events, step

    def _commit_row(self, lease: Lease, result: Result) -> EngineOutput | None:
        request, before = lease.request, lease.computed
        lease.computed = result.cursor
        if request.finished:
            return None
        if not result.finite:
            lease.computed = min(result.cursor, len(request.tokens))  # later pages have no keys
            self.memory.distrust(lease)
            return EngineOutput(request.spec.id, [], [], [], 0, "non_finite")
        request.prompt_logprobs += result.prompt_logprobs
        prompt_logprobs = request.prompt_logprobs if len(request.tokens) == len(request.spec.prompt) else []
        request.tokens += result.tokens
        # A closed lease's pages may be someone else's by now, but what it computed for the request still counts.
        if before // self.shapes.page_size < result.cursor // self.shapes.page_size and lease.open:
            self.memory.advance(lease)
        if lease.drafts and result.tokens:
            self._drafts.observe(lease, result.tokens)
        lease.drafts = result.drafts
        if not result.tokens:
            return None
        cached, admitted = request.cached_tokens or 0, request.admitted_at
        return EngineOutput(
            request.spec.id, result.tokens, result.logprobs, prompt_logprobs, cached, request.ending, admitted
        )

    def _record(self, flight: Flight, results: Sequence[Result], now: float) -> Step:
        step = Step(
            end=now,
            seconds=now - max(self._last_end, flight.planned_at),
            work=flight.work,
            padding=sum([row.padding for row in flight.rows.values()]),
            slots=record.activities(flight.rows, self.shapes.slots),
            victims=flight.victims,
            waiting=len(self.waiting),
            pages_used=self.shapes.pages - self.memory.pool.available,
            accepted=sum(len(result.tokens[1:]) for result in results) if flight.work.drafts else 0,
        )
        self._last_end = now
        self._steps += 1
        self._pages_swapped_in += flight.work.pages_in
        self._policy.observe(step)
        return step
