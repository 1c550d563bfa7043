"""`plan` chooses a step and `commit` accounts for it. One more plan may be made in between."""

import math
from bisect import insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from jaxserve.config.options import Options
from jaxserve.core.messages import EngineOutput, RequestSpec, Reserve, Stats
from jaxserve.core.plan import Bind, Plan, Result, Row
from jaxserve.core.shapes import Shapes
from jaxserve.core.step_stats import Step
from jaxserve.scheduler.admission import Admission
from jaxserve.scheduler.deadlines import Deadlines
from jaxserve.scheduler.drafts import DraftPlanner
from jaxserve.scheduler.forecast import Forecaster
from jaxserve.scheduler.in_flight import PlanInFlight, activities, measure
from jaxserve.scheduler.kv.manager import KVCacheManager, PrefixHit
from jaxserve.scheduler.kv.transfers import KVTransfers
from jaxserve.scheduler.policy import make_policy
from jaxserve.scheduler.queue import Head, WaitingQueue
from jaxserve.scheduler.rates import StepRates
from jaxserve.scheduler.request import Demand, Lease, Request

_rank = attrgetter("rank")
_NO_TOKENS = range(0)


@dataclass(slots=True)
class Walk:
    """What a plan has decided so far, on its way through the requests in order of rank."""

    binds: list[Bind] = field(default_factory=list)
    demands: list[Demand] = field(default_factory=list)  # one for each running lease that it has passed
    victims: set[Request] = field(default_factory=set)
    backlog: int = 0  # the prompt tokens that those leases want


class Scheduler:
    def __init__(self, shapes: Shapes, options: Options) -> None:
        self.shapes = shapes
        self.kv_cache = KVCacheManager(shapes, prefix_caching=options.prefix_caching)
        self.transfers = KVTransfers(self.kv_cache, shapes)
        self.free_slots = list(reversed(range(shapes.slots)))
        self.requests: dict[int, Request] = {}  # the unfinished ones
        self.waiting = WaitingQueue(shapes, options, self.kv_cache)
        self.running: list[Lease] = []  # best rank first; a policy may keep a finished request's here
        self._rates = StepRates()
        forecaster = Forecaster(shapes, self.waiting, self.running, self.kv_cache, self._rates)
        self._deadlines = Deadlines(forecaster, self.waiting.lengths, enabled=options.batching == "continuous")
        self._admission = Admission(shapes, options, self.waiting, self.running, self.kv_cache, self._rates)
        self._policy = make_policy(shapes, options)
        self._drafts = DraftPlanner(shapes, paced=options.target_tpot_ms is not None)
        self._in_flight: deque[PlanInFlight] = deque()  # oldest first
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
        return max(self.waiting.least_urgent, self.running[-1].rank[0] if self.running else -math.inf)

    def stats(self) -> Stats:
        pool = self.kv_cache.pool
        return Stats(
            running=len(self.requests) - len(self.waiting),
            waiting=len(self.waiting),
            pages_total=self.shapes.pages,
            pages_used=self.shapes.pages - pool.available,
            pages_cached=len(pool.cached) + len(pool.spared),
            pages_on_host=self.shapes.host_pages - len(self.kv_cache.host.pool.free),
            steps=self._steps,
            preemptions=self._preemptions,
            pages_swapped_in=self._pages_swapped_in,
            adapters_paged_in=self._admission.adapters.loads,
        )

    def submit(self, spec: RequestSpec, now: float) -> float:
        """Queues a request and returns 0. If it would be late, it is refused, and this returns when to retry."""
        # The context never exceeds the pool, so whatever passes here can finish once it ranks first.
        if not (spec.prompt and len(spec.prompt) + len(spec.output) < spec.max_total_tokens <= self.shapes.context):
            raise ValueError(f"request {spec.id} does not fit the context")
        request = Request(spec, self.shapes, now)
        self.transfers.unpack(request)
        self.waiting.appraise(request)
        if retry_seconds := self._deadlines.retry_seconds(request):
            self.kv_cache.drop_swapped(request)
            return retry_seconds
        self.requests[spec.id] = request
        self.waiting.add(request)
        return 0

    def reserve(self, command: Reserve, now: float) -> None:
        """Sets swap space aside for a handoff. A request that would be late gets none, so that no prefill is wasted."""
        if command.spec.has_deadline and self._deadlines.rules_out(Request(command.spec, self.shapes, now)):
            self.transfers.decline(command)
        else:
            self.transfers.reserve(command)

    def finish(self, id: int) -> None:
        """Ends a request for any reason, a cancel included. An id that has already ended is ignored."""
        if (request := self.requests.pop(id, None)) is None:
            return
        request.finished = True
        self.waiting.note_end(request, self._last_end)
        if request.lease:
            for lease in self._policy.leaving(request.lease, self.running):
                self._close(lease)
        else:
            self.kv_cache.drop_swapped(request)
            self.waiting.remove(request)
        self._deadlines.note_end(request, self._last_end)

    def forget_kv(self) -> None:
        """Gives up all KV, as new weights require. Every request goes back to the queue with its tokens."""
        assert not (self._in_flight or self.transfers.held)
        for request in list(self.waiting):
            self.waiting.remove(request)
        for lease in list(self.running):
            self._close(lease)
        self.kv_cache.clear()
        self.waiting.retention.clear()
        for request in self.requests.values():
            request.forget_kv()
            self.waiting.put_back(request)

    # Planning

    def plan(self, now: float) -> Plan:
        """Decides who is on the device, then shares the step's tokens among them. No decision is undone."""
        self._admission.begin_plan(now)
        if self.waiting and not self.running and self._policy.due(self.waiting) <= now:
            self._policy.gather(self.waiting)
        binds, demands = self._admit_and_preempt(now)
        copied = self.kv_cache.host.copied
        counts, paddings = self._policy.share(demands, copied)
        tried, lookaheads, drafting = self._drafts.share(demands, counts, paddings)
        rows = {
            demand[0]: self._row(demand, count, padding, drafts, ahead)
            for demand, count, padding, drafts, ahead in zip(demands, counts, paddings, tried, lookaheads, strict=True)
            if count or padding
        }
        if not rows:
            return Plan()  # copies can wait, since no page is written before the next step
        plan = self.take_copies()
        victims, self._victim_slots = self._victim_slots, []
        work = measure(rows.values(), copied, self.shapes, sum(tried))
        work = replace(work, drafting=drafting, lookahead=max(lookaheads))
        snapshots = self.kv_cache.states.follow(rows)  # after `take_copies`, since these copies follow the rows
        self._in_flight.append(PlanInFlight(rows, work, victims, now, snapshots))
        return replace(plan, binds=binds, rows=list(rows.values()), work=work)

    def take_copies(self) -> Plan:
        """Returns a plan of the copies that are due before any more rows run."""
        copies, self.kv_cache.host.copies = self.kv_cache.host.copies, []
        state_copies, self.kv_cache.states.copies = self.kv_cache.states.copies, []
        return Plan(copies=copies, state_copies=state_copies)

    def _admit_and_preempt(self, now: float) -> tuple[list[Bind], list[Demand]]:
        """Walks the running requests and the queue's head together, by rank. Victims come from the far end only."""
        walk = Walk()
        running = self.running
        demands = walk.demands
        head = self._admission.next_head(demands)
        while True:
            lease = running[len(demands)] if len(demands) < len(running) else None
            if head and (lease is None or head.rank < lease.rank):
                head = self._admission.next_head(demands) if self._take_head(head, walk, now) else None
            elif lease is None:
                self.waiting.restore()
                return walk.binds, demands
            else:
                _, cursor, want = demand = self._demand(lease)
                if self._cover(lease, cursor + want, walk.victims):
                    demands.append(demand)
                    walk.backlog += want if want > 1 else 0

    def _take_head(self, head: Head, walk: Walk, now: float) -> bool:
        """Admits the head or sets it aside. Returns False if it has to wait, and then nobody overtakes it."""
        if head.request in walk.victims:
            return False  # its last row may be in flight
        if walk.victims and head != self._admission.next_head(walk.demands):
            return False  # a victim has taken its place
        if self._admission.lacks_adapter(head):
            self.waiting.set_aside(head.request)
            return True
        if not (reach := self._policy.reach(head.request, walk.backlog)):
            return False
        if self._admission.awaits_prefix(head):
            self.waiting.set_aside(head.request)
            return True
        if hit := self._make_room(head, reach, walk.victims, now):
            walk.binds.append(self._open(head, hit, reach, now))
        return hit is not None

    def _demand(self, lease: Lease) -> Demand:
        """A lease wants the tokens that lack KV, counting one that the plan in flight is making, but never its last."""
        request = lease.request
        cursor = lease.computed
        if self._in_flight and (row := self._in_flight[-1].rows.get(lease)):
            cursor += row.count + row.drafts
        if request.finished or cursor == request.spec.max_total_tokens - 1:
            return lease, cursor, 0
        return lease, cursor, want if (want := len(request.tokens) - cursor) > 0 else 1

    def _cover(self, lease: Lease, tokens: int, victims: set[Request]) -> bool:
        """Gives a lease pages for so many tokens and their drafts. Returns False if it was preempted itself."""
        if tokens + 2 * self.shapes.drafts <= lease.covered:
            return True
        lease.reach = max(lease.reach, self.shapes.with_drafts(tokens, lease.request.spec.max_total_tokens))
        lacking = sum(self.kv_cache.lacking(lease))
        while lease.open and lacking > self.kv_cache.pool.available:
            victims.add(self._preempt_last())
        if lease.open:
            self.kv_cache.grow(lease)
        return lease.open

    def _make_room(self, head: Head, reach: int, victims: set[Request], now: float) -> PrefixHit | None:
        """Preempts until the head fits, and returns its prefix hit. If the head has to wait, nobody is preempted."""
        if not (self.free_slots or any(self._admission.outranked(head))):
            return None
        # The hit is held before pages are counted, or its own pages would count as available.
        hit = self.kv_cache.hold_hit(head.request)
        lacking = sum(map(len, self.shapes.spans(hit.cursor, reach))) - len(hit.pages)

        def fits() -> bool:
            return bool(self.free_slots) and lacking <= self.kv_cache.pool.available

        waits = self._admission.must_wait(head, lacking, now)
        if waits or (fits() and self.kv_cache.prefetch(head.request, hit, self._page_room)):
            self.kv_cache.release_hit(hit)
            return None
        while not (fits() and self._admission.adapters.has_room(head.request)):
            victims.add(self._preempt_last())
        return hit

    def _open(self, head: Head, hit: PrefixHit, reach: int, now: float) -> Bind:
        request = head.request
        lease = self.kv_cache.open(request, head.rank, self.free_slots.pop(), hit, reach)
        request.start(lease, now)
        adapter_slot = self._admission.start(lease)
        insort(self.running, lease, key=_rank)
        filled = [table[: lease.listed] for table in lease.tables]
        return Bind(lease.slot, request.spec, tuple(request.tokens), lease.computed, filled, adapter_slot)

    def _page_room(self) -> float:
        return self._policy.page_room([self._demand(lease) for lease in self.running], self.kv_cache.host.copied)

    def _preempt_last(self) -> Request:
        """Sends the worst-ranked running request back to the queue. It keeps its tokens, and what KV the host takes."""
        lease, cursor, _ = self._demand(self.running[-1])
        self.kv_cache.swap_out(lease, cursor)
        self._close(lease)
        self.waiting.put_back(lease.request)
        self._victim_slots.append(lease.slot)
        self._preemptions += 1
        return lease.request

    def _close(self, lease: Lease) -> None:
        # Device work has one order, so the slot and pages can be handed out at once, even with a row in flight.
        self.running.remove(lease)
        self._admission.stop(lease, self._demand(lease)[1])
        self.kv_cache.pool.release(lease.pages)
        self.free_slots.append(lease.slot)
        lease.request.lease = None

    def _row(self, demand: Demand, count: int, padding: int, drafts: int, lookahead: int) -> Row:
        lease, start, want = demand
        spec = lease.request.spec
        lease.drafted = lookahead  # for the next plan, which may try them
        end = (start + count + max(padding, drafts + lookahead) - 1) // self.shapes.page_size + 1
        pages = lease.list_pages(end) if end > lease.listed else ()
        scored = lease.request.unscored_within(start, count) if start < len(spec.prompt) else _NO_TOKENS
        return Row(lease.slot, spec, start, count, padding, count == want > 0, pages, scored, drafts, lookahead)

    # Accounting

    def commit(self, results: Sequence[Result], now: float) -> tuple[list[EngineOutput], Step]:
        """Takes in the results of the oldest plan in flight."""
        flight = self._in_flight.popleft()
        step = self._record(flight, results, now)
        self.kv_cache.states.confirm(flight.snapshots, results)
        outputs = []
        for lease, result in zip(flight.rows, results, strict=True):
            if output := self._commit_row(lease, result):
                outputs.append(output)
                if output.ending:
                    self.transfers.fill(lease, finite=result.finite)
                    self.finish(output.id)
        self._deadlines.note_outputs(outputs, now)
        return outputs, step

    def _commit_row(self, lease: Lease, result: Result) -> EngineOutput | None:
        request = lease.request
        before = lease.computed
        lease.computed = result.cursor
        if request.finished:
            return None
        if not result.finite:
            lease.computed = min(result.cursor, len(request.tokens))  # later pages have no keys
            self.kv_cache.invalidate(lease)
            return EngineOutput(request.spec.id, ending="non_finite")
        output = request.take(result)
        # A closed lease's pages may be someone else's by now, but what it computed for the request still counts.
        if before // self.shapes.page_size < result.cursor // self.shapes.page_size and lease.open:
            self.kv_cache.advance(lease)
        if lease.drafts and result.tokens:
            self._drafts.observe(lease, result.tokens)
        lease.drafts = result.drafts
        return output

    def _record(self, flight: PlanInFlight, results: Sequence[Result], now: float) -> Step:
        step = Step(
            end=now,
            seconds=now - max(self._last_end, flight.planned_at),
            work=flight.work,
            padding=sum([row.padding for row in flight.rows.values()]),
            slots=activities(flight.rows, self.shapes.slots),
            victims=flight.victims,
            waiting=len(self.waiting),
            pages_used=self.shapes.pages - self.kv_cache.pool.available,
            accepted=sum(len(result.tokens[1:]) for result in results) if flight.work.drafts else 0,
        )
        self._last_end = now
        self._steps += 1
        self._pages_swapped_in += flight.work.pages_in
        self._policy.observe(step)
        self._drafts.settle(step)
        self._rates.observe(step)
        return step
