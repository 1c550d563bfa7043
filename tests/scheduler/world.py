"""The real loop and scheduler over a fake device, with every invariant checked at every step.

The device stores (salt, position, token) in each KV cell, and makes its next token from the cells that it reads through
its own page table. A wrong page, slot or cursor therefore shows as a wrong cell.
"""

import zlib
from collections import Counter, defaultdict

from jaxserve.core.messages import Cancel, Ready, RequestSpec, Sampling
from jaxserve.core.options import Options
from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import Result
from jaxserve.core.shapes import Shapes, bucket_for
from jaxserve.engine.loop import Engine
from jaxserve.scheduler.scheduler import Scheduler

VOCAB = 7
NAN = "nan"


def next_token(tokens, seed):
    return zlib.crc32(bytes([seed, *tokens])) % VOCAB


def run_alone(spec):
    tokens = list(spec.prompt)
    while len(tokens) < spec.limit:
        tokens.append(next_token(tokens, spec.sampling.seed))
        if tokens[-1] in spec.stop_ids:
            break
    return tokens[len(spec.prompt) :]


class Slot:
    def __init__(self, bind, page_size):
        self.spec, self.tokens = bind.spec, list(bind.tokens)
        self.table = dict(enumerate(bind.cached_pages))
        self.cursor = len(bind.cached_pages) * page_size


class Device:
    compilations_after_warmup = 0

    def __init__(self, shapes, published):
        self.shapes, self.published = shapes, published
        self.slots, self.cells = {}, {}
        self.poison_next = False
        self.poisoned = set()

    def forward(self, plan):
        tokens = sum(row.count for row in plan.rows)
        assert bucket_for(tokens, self.shapes.token_buckets) <= self.shapes.budget
        assert bucket_for(len(plan.rows), self.shapes.row_buckets) <= self.shapes.slots
        assert len({row.slot for row in plan.rows}) == len(plan.rows)
        assert sum(len(row.pages) for row in plan.rows) <= tokens
        for bind in plan.binds:
            assert 0 <= bind.slot < self.shapes.slots
            self.slots[bind.slot] = Slot(bind, self.shapes.page_size)
        for row in plan.rows:
            self.write(row, self.slots[row.slot])

    def write(self, row, slot):
        assert slot.spec is row.spec
        assert 0 < row.count <= len(slot.tokens) - slot.cursor, "a row ran past its slot's tokens"
        slot.table.update(enumerate(row.pages, row.first_page))
        for position in range(slot.cursor, slot.cursor + row.count):
            page, offset = self.place(slot, position)
            assert page not in self.published, "a published page was written"
            self.cells[page, offset] = NAN if self.poison_next else (slot.spec.salt, position, slot.tokens[position])
        if self.poison_next:
            self.poisoned.add(slot.spec.id)
        self.poison_next = False
        slot.cursor += row.count
        assert row.samples == (slot.cursor == len(slot.tokens))

    def place(self, slot, position):
        index, offset = divmod(position, self.shapes.page_size)
        assert index in slot.table, "no page covers a position"
        return slot.table[index], offset

    def sample(self, plan):
        results = [self.read(row, self.slots[row.slot]) for row in plan.rows]
        return lambda: results

    def read(self, row, slot):
        cells = [self.cells.get(self.place(slot, position)) for position in range(slot.cursor)]
        for position, cell in enumerate(cells):
            assert cell in (NAN, (slot.spec.salt, position, slot.tokens[position])), "a cell holds the wrong token"
        finite = NAN not in cells
        token = next_token([cell[2] for cell in cells], slot.spec.sampling.seed) if finite else 0
        made = [token] if row.samples else []
        slot.tokens += made
        assert len(slot.tokens) <= slot.spec.limit
        positions = [slot.cursor - row.count + index + 1 for index in row.scored]
        return Result(slot.cursor, made, [], [Logprob(slot.tokens[at], at) for at in positions], finite)


class World:
    def __init__(self, scheduler=Scheduler, *, overlap=True, chunked=True, caching=True, **sizes):
        sizes = {"slots": 4, "budget": 16, "page_size": 4, "pages": 32} | sizes
        context = sizes["pages"] * sizes["page_size"]
        if not chunked:
            sizes["budget"] = max(sizes["budget"], context + sizes["slots"] - 2)
        self.shapes = Shapes(context=context, **sizes)
        self.scheduler = scheduler(self.shapes, chunked_prefill=chunked, prefix_caching=caching)
        self.device = Device(self.shapes, self.scheduler.pool.key_of)
        self.engine = Engine(self.device, Ready(self.shapes, "cpu", "xla", 1), Options(async_scheduling=overlap))
        self.engine.scheduler = self.scheduler
        self.specs, self.plans, self.endings = [], [], {}
        self.outputs, self.cached_tokens = defaultdict(list), {}
        self._plan, self.scheduler.plan = self.scheduler.plan, self.checked_plan

    def submit(self, prompt, max_tokens, *, seed=0, stop_ids=(), priority=0, salt="", scored=False):
        sampling = Sampling(seed=seed, prompt_logprobs=0 if scored else None)
        limit = len(prompt) + max_tokens
        spec = RequestSpec(len(self.specs), list(prompt), limit, sampling, frozenset(stop_ids), priority, salt)
        self.engine.handle(spec)
        self.specs.append(spec)
        return spec.id

    def cancel(self, id):
        self.endings.setdefault(id, "cancelled")
        self.engine.handle(Cancel(id))
        self.check_resources()

    def step(self, count=1):
        for _ in range(count):
            for event in self.engine.step().events:
                self.check_event(event, self.specs[event.id])
            self.check_resources()

    def drain(self):
        # In the worst case every token of every request is recomputed alone, a token a step.
        for _ in range(sum(spec.limit**2 for spec in self.specs) + 2):
            if self.scheduler.idle:
                break
            self.step()
        assert self.scheduler.idle, "the requests did not finish"
        assert len(self.endings) == len(self.specs)
        assert self.scheduler.pool.available == self.shapes.pages
        assert len(self.scheduler.free_slots) == self.shapes.slots

    def check_event(self, event, spec):
        assert spec.id not in self.endings, "an event came after the end"
        if event.ending:
            self.endings[spec.id] = event.ending
        if event.ending == "non_finite":
            assert spec.id in self.device.poisoned, "another request's NaN reached this one"
            return
        scored = spec.sampling.prompt_logprobs is not None and not self.outputs[spec.id]
        wanted = [Logprob(token, at) for at, token in enumerate(spec.prompt)][1:] if scored else []
        assert event.prompt_logprobs == wanted
        self.cached_tokens[spec.id] = event.cached_tokens
        output, alone = self.outputs[spec.id], run_alone(spec)
        output += event.tokens
        assert output == alone[: len(output)], "the output differs from that of the request run alone"
        assert event.ending == (None if output != alone else "stop" if alone[-1] in spec.stop_ids else "length")

    def check_resources(self):
        scheduler, pool = self.scheduler, self.scheduler.pool
        holders = Counter(page for lease in scheduler.running for page in lease.pages)
        assert pool.references == [holders[page] for page in range(self.shapes.pages)]
        assert sorted([*pool.free, *pool.cached, *holders]) == list(range(self.shapes.pages))
        assert not set(pool.free) & set(pool.key_of) and set(pool.cached) <= set(pool.key_of)
        slots = [*scheduler.free_slots, *(lease.slot for lease in scheduler.running)]
        assert sorted(slots) == list(range(self.shapes.slots))
        live = [*scheduler.waiting, *(lease.request for lease in scheduler.running)]
        assert sorted(request.spec.id for request in live) == sorted(scheduler.requests)
        assert scheduler.requests.keys() == set(range(len(self.specs))) - self.endings.keys()
        for lease in scheduler.running:
            cursor = self.device.slots[lease.slot].cursor
            assert lease.computed <= cursor <= len(lease.pages) * self.shapes.page_size

    def checked_plan(self):
        before = list(self.scheduler.running)
        cursors = {lease: self.device.slots[lease.slot].cursor for lease in before}
        full = [lease for lease in before if cursors[lease] == len(lease.pages) * self.shapes.page_size]
        plan = self._plan()
        self.plans.append(plan)
        after = self.scheduler.running
        for victim in (lease.request for lease in before if not lease.open):
            assert all(lease.request.rank < victim.rank for lease in after), "a victim outranks one that stays"
            for_growth = any(lease.request.rank <= victim.rank for lease in full)
            assert for_growth or any(bind.spec.priority < victim.spec.priority for bind in plan.binds)
        if after and cursors.get(after[0], 0) < after[0].request.spec.limit - 1:
            assert plan.rows[0].slot == after[0].slot, "the best-ranked request did not advance"
        assert after or not self.scheduler.waiting, "requests wait for an empty device"
        assert plan.rows or not plan.binds
        return plan
