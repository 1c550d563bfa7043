"""The invariants of who is let in, in what order, and whose pages are evicted. `World` checks them throughout."""

from collections import Counter, defaultdict
from itertools import permutations

AMPLE_SECONDS = 1000  # no queue in a `World` is nearly so long


def watch(owner, name, before):
    """Has `before` see the arguments of each call of a method."""
    method = getattr(owner, name)

    def watched(*arguments):
        before(*arguments)
        return method(*arguments)

    setattr(owner, name, watched)


class QueueRules:
    def __init__(self, world):
        self.world, self.scheduler = world, world.scheduler
        self.served = set()  # tenants that have had a slot, or have stood aside for a shared prefix
        self.passed_newcomer = Counter()  # admissions, by newcomer, priority and the tenant admitted
        self.lead = defaultdict(float)  # of one tenant over another at a priority, since both have been waiting
        self.passed_by, self.held_since = Counter(), {}
        self.passed_for_adapter = {}  # for each request that lacks an adapter slot, who has passed it, by adapter
        self.timed_steps = 0
        if not world.atomic:
            admission = self.scheduler._admission
            self._holds, admission.holds_back = admission.holds_back, self.checked_holds
            watch(self.scheduler.waiting, "start", self.check_admission)
            watch(self.scheduler.waiting, "set_aside", self.note_aside)
            self._give_way, world.pool.give_way = world.pool.give_way, self.checked_give_way

    def checked_holds(self, request, lacking, now):
        if held := self._holds(request, lacking, now):
            assert {one.spec.tenant for one in self.scheduler.waiting} == {request.spec.tenant}, (
                "held at another's cost"
            )
            most = 0.006 * len(request.tokens)  # a step takes a millisecond
            assert now - self.held_since.setdefault(request, now) <= most, "a request was held beyond its bound"
        return held

    def note_aside(self, request):
        self.served.add(request.spec.tenant)
        self.lead.clear()

    def check_admission(self, lease):
        request, waiting = lease.request, list(self.scheduler.waiting)
        priority, tenant = request.spec.shared_priority, request.spec.tenant
        assert all(one.spec.shared_priority >= priority for one in waiting), "a more urgent request was passed"
        peers = [one for one in waiting if one.spec.shared_priority == priority]
        self.served.add(tenant)
        for newcomer in {one.spec.tenant for one in peers} - self.served:
            self.passed_newcomer[newcomer, priority, tenant] += 1
            assert self.passed_newcomer[newcomer, priority, tenant] == 1, "a newcomer waited behind a queue"
        first = min((one for one in peers if one.spec.tenant == tenant), key=lambda one: one.spec.rank)
        if first is not request:
            assert request.expected_hit > first.expected_hit, "a request was passed by one that is no warmer"
            assert request.spec.priority == first.spec.priority and not first.started
            self.passed_by[first] += request.expected_tokens
            assert self.passed_by[first] <= first.expected_tokens, "a request was passed beyond its bound"
        self.check_prefix_is_computed_once(lease)
        self.check_an_adapter_slot_drains(request)

    def check_an_adapter_slot_drains(self, admitted):
        """While requests only pass one that waits for an adapter slot, some slot lets in no more than its share."""
        shapes, running = self.world.shapes, {lease.request.spec.adapter for lease in self.scheduler.running} - {""}
        lacking = [one for one in self.scheduler.waiting.aside if one.spec.adapter not in {"", *running}]
        if len(running) < shapes.adapter_slots:
            lacking = []
        self.passed_for_adapter = {one: self.passed_for_adapter.get(one, Counter()) for one in lacking}
        for passed in self.passed_for_adapter.values():
            passed[admitted.spec.adapter] += 1
            least = min(passed[adapter] for adapter in running)
            assert least <= shapes.slots // shapes.adapter_slots, "an adapter's request starves"

    def check_prefix_is_computed_once(self, lease):
        shapes, request = self.world.shapes, lease.request
        end = (lease.computed // shapes.page_size + 1) * shapes.page_size
        plain = self.scheduler.kv_cache.caching and shapes.windows == (None,) and not shapes.recurrent
        for other in self.scheduler.running if plain and not lease.resumed and not request.spec.transfer else ():
            same = other.request.spec.cache_scope == request.spec.cache_scope
            same &= other.request.spec.adapter == request.spec.adapter
            keyed = end + shapes.draft_head
            same &= end <= request.reusable and other.request.spec.prompt[:keyed] == request.tokens[:keyed]
            about_to = other.rank <= lease.rank and end - shapes.page_size <= other.computed < end
            assert not (same and about_to and other.request.reusable >= end - 1), "a shared prefix is computed twice"

    def check_preemption(self, victim, binds):
        def may_preempt(spec):
            own = spec.tenant == victim.tenant and spec.priority < victim.priority
            return own or max(spec.priority, -9 if spec.privileged else 0) < victim.priority

        assert any(may_preempt(bind.spec) for bind in binds), "a request preempted with no right to"

    def check_shares(self, plan):
        """Two tenants that both wait differ only by the requests that were running at either end of that time."""
        weights = {(one.spec.shared_priority, one.spec.tenant): one.spec.weight for one in self.scheduler.waiting}
        for key in [key for key in self.passed_newcomer if (key[1], key[0]) not in weights]:
            del self.passed_newcomer[key]
        tokens = Counter()
        for row in plan.rows:
            tokens[row.spec.shared_priority, row.spec.tenant] += row.count / row.spec.weight
        pairs = [
            (one, other) for one, other in permutations(weights, 2) if one[0] == other[0] and not self.world.atomic
        ]
        self.lead = defaultdict(float, {pair: self.lead[pair] + tokens[pair[0]] - tokens[pair[1]] for pair in pairs})
        for (one, other), lead in self.lead.items():
            most = (3 * self.world.shapes.slots + 1) * max(spec.max_total_tokens for spec in self.world.specs)
            assert lead <= most / weights[one] + most / weights[other], "a tenant got more than its share"

    def check_verdict(self, spec, was_idle):
        """Returns whether the request that was just submitted has been refused."""
        seconds = [time - self.world.now for time in (spec.first_token_by, spec.last_token_by) if time is not None]
        if refused := spec.id not in self.scheduler.requests:
            assert not was_idle, "an idle engine refused a request"
            assert min(seconds, default=AMPLE_SECONDS) < AMPLE_SECONDS / 2, "a request with ample time was refused"
        elif spec.last_token_by is not None and not (was_idle or self.world.atomic) and self.timed_steps >= 8:
            assert spec.last_token_by > self.world.now, "a request with no time left was accepted"
        return refused

    def check_cached_prefix_is_kept(self, spec):
        request, size = self.scheduler.requests[spec.id], self.world.shapes.page_size
        if self.world.shapes.windows == (None,) and not (self.world.shapes.recurrent or self.world.atomic):
            for key in self.scheduler.kv_cache.keys_at(request, request.reusable // size * size):
                if key not in self.world.pool:
                    break
                assert key in self.world.pool.claims, "the cached prefix of a waiting request is not kept"

    def conversation_claims(self):
        conversations = self.scheduler.waiting.retention.conversations
        return conversations._first.claims | conversations._later.claims | conversations._shared.claims

    def checked_give_way(self):
        assert not self.world.pool.cached, "a claim gave way before a page that nobody wants"
        waiting, paused = len(self.scheduler.waiting.retention._claims), len(self.conversation_claims())
        self._give_way()
        kept = len(self.scheduler.waiting.retention._claims) == waiting
        assert kept or not paused, "a waiting request lost its pages before a conversation that may not return"

    def check_claims(self):
        pool, retention = self.world.pool, self.scheduler.waiting.retention
        assert retention._claims.keys() <= set(self.scheduler.waiting), "a claim outlived its request"
        lists = [*retention._claims.values(), *self.conversation_claims().values()]
        assert pool.claims == Counter(key for keys in lists for key in keys)
        assert all(pool.key_of[page] in pool.claims for page in pool.spared)
        assert not any(pool.key_of[page] in pool.claims for page in pool.cached), "a claimed page may be evicted first"

    def check_no_conversation_is_overdue(self, now):
        conversations = self.scheduler.waiting.retention.conversations
        for key in self.conversation_claims():
            age = now - conversations._turns[key].ended_at
            assert age <= 2 * max(conversations._pauses), "a conversation that is over keeps its pages"
