"""The real loop and scheduler over a fake device, with every invariant checked at every step.

The device stores (tenant, salt, adapter, table, tokens so far) in each KV cell, and checks every cell that a row reads
through its own page tables. A wrong page, slot or cursor therefore shows as a wrong cell. A slot's recurrent state is
the list of all the cells that it has folded in. With a draft head, each page of the first table also has the token that
follows each of its positions.
"""

import pickle
import zlib
from collections import Counter, defaultdict

from msgspec.structs import replace

from jaxserve.config.options import Options
from jaxserve.core.messages import Cancel, Ready, RequestSpec, Sampling
from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import NO_PAGE, Result
from jaxserve.core.shapes import Shapes, bucket_for
from jaxserve.engine.loop import Engine
from jaxserve.scheduler.scheduler import Scheduler
from tests.scheduler.draft_rules import DraftRules
from tests.scheduler.queue_rules import QueueRules

VOCAB = 7
NAN = "nan"
WEIGHTS = {"heavy": 3}
PRIVILEGED = "trusted"
FORCING = 100  # a seed of this plus a token always gives that token


def next_token(tokens, seed):
    return seed - FORCING if FORCING <= seed < FORCING + VOCAB else zlib.crc32(bytes([seed, *tokens])) % VOCAB


def run_alone(spec):
    tokens = list(spec.prompt)
    while len(tokens) < spec.max_total_tokens:
        tokens.append(next_token(tokens, spec.sampling.seed))
        if tokens[-1] in spec.stop_ids:
            break
    return tokens[len(spec.prompt) :]


class Slot:
    def __init__(self, bind):
        self.spec, self.tokens, self.adapter_slot = bind.spec, list(bind.tokens), bind.adapter_slot
        self.tables, self.cursor = [dict(enumerate(pages)) for pages in bind.pages], bind.cursor
        self.drafts, self.unsure = [], 0  # the second: drafts that its last row tried in vain


class Device:
    compilations_after_warmup = 0

    def __init__(self, shapes, published):
        self.shapes, self.published = shapes, published
        self.slots, self.cells, self.host, self.states, self.saved_states = {}, {}, {}, {}, {}
        self.reached, self.recomputed = Counter(), 0  # the furthest cursor of each request, and tokens done again
        self.adapters = {None: ""}  # by adapter slot
        self.poison_next = False
        self.poisoned, self.accepted = set(), 0
        self.errs = lambda spec, position: (position + spec.id) % 5 == 0  # whether a draft is wrong

    def forward(self, plan):
        tokens = sum(row.size for row in plan.rows)
        assert (plan.work.tokens, plan.work.rows) == (tokens, len(plan.rows))
        assert bucket_for(tokens, self.shapes.token_buckets) <= self.shapes.max_num_batched_tokens
        sampled = len(plan.rows) + sum(row.drafts for row in plan.rows)
        assert sampled <= plan.work.row_bucket <= self.shapes.max_sampled_tokens
        assert len({row.slot for row in plan.rows}) == len(plan.rows)
        assert sum(len(row.pages) for row in plan.rows) <= tokens * (1 + self.shapes.pages_for(self.shapes.drafts))
        self.copy(plan)
        for bind in plan.binds:
            assert 0 <= bind.slot < self.shapes.slots
            self.slots[bind.slot] = Slot(bind)
            if bind.adapter_slot is not None:
                assert 0 <= bind.adapter_slot < self.shapes.adapter_slots
                self.adapters[bind.adapter_slot] = bind.spec.adapter
        for row in plan.rows:
            self.write_row(row, self.slots[row.slot])

    def copy(self, plan):
        for copy in plan.copies:
            assert 0 <= copy.buffer < self.shapes.host_pages
            cells = [(copy.page, offset) for offset in range((1 + self.shapes.draft_head) * self.shapes.page_size)]
            if copy.out:
                self.host[copy.buffer] = list(map(self.cells.get, cells))
            else:
                self.cells.update(zip(cells, self.host.get(copy.buffer, cells), strict=True))
        for copy in plan.state_copies:
            assert 0 <= copy.buffer < self.shapes.state_snapshots + self.shapes.host_states
            if copy.out:
                self.saved_states[copy.buffer] = self.states[copy.page]
            else:
                self.states[copy.page] = self.saved_states[copy.buffer]

    def identity(self):
        return {}

    def read(self, place):
        return pickle.dumps((self.host, self.saved_states)[place.is_state][place.number])

    def write(self, place, data):
        (self.host, self.saved_states)[place.is_state][place.number] = pickle.loads(data)
        return True

    def write_row(self, row, slot):
        assert slot.spec is row.spec
        assert self.adapters[slot.adapter_slot] == row.spec.adapter, "a row ran with another's adapter"
        assert row.count + row.padding and row.start - slot.cursor in (0, slot.unsure)
        assert row.drafts <= len(slot.drafts) and (row.samples or not row.drafts + row.lookahead)
        assert row.count <= len(slot.tokens) - slot.cursor, "a row ran past its slot's tokens"
        assert slot.cursor + row.size <= self.shapes.context
        end = slot.cursor + row.count
        for table, entries in enumerate(slot.tables):
            assert not entries.keys() & {index for index, *_ in row.pages}, "the device was told an entry twice"
            entries.update((index, pages[table]) for index, *pages in row.pages)
            for position in range(slot.cursor, end + row.padding):
                page, offset = self.place(slot, table, position)
                assert page not in self.published, "a published page was written"
                cell = self.cell(slot, table, position) if position < end else "padding"
                self.cells[page, offset] = NAN if self.poison_next else cell
        self.scribble(slot, range(end, end + row.drafts))
        if self.shapes.recurrent:
            new = [NAN if self.poison_next else self.cell(slot, None, at) for at in range(slot.cursor, end)]
            self.states[row.slot] = (self.states.get(row.slot, []) if slot.cursor else []) + new
        if self.poison_next:
            self.poisoned.add(slot.spec.id)
        self.poison_next = False
        self.recomputed += max(min(end, self.reached[slot.spec.id]) - slot.cursor, 0)
        self.reached[slot.spec.id] = max(end, self.reached[slot.spec.id])
        slot.cursor = end
        assert row.samples == (row.count > 0 and slot.cursor == len(slot.tokens))

    def scribble(self, slot, positions):
        """As drafts and a draft model do."""
        for table in range(len(slot.tables)):
            for page, offset in (self.place(slot, table, position) for position in positions):
                assert page not in self.published, "a published page was written"
                self.cells[page, offset] = "draft"

    def place(self, slot, table, position):
        index, offset = divmod(position, self.shapes.page_size)
        assert slot.tables[table].get(index, NO_PAGE) != NO_PAGE, "no page covers a position"
        return slot.tables[table][index], offset

    def cell(self, slot, table, position):
        """As in a model, it depends on every token before it."""
        return slot.spec.tenant, slot.spec.salt, slot.spec.adapter, table, slot.tokens[: position + 1]

    def sample(self, plan, activations, masks=None):
        results = [self.read_row(row, self.slots[row.slot]) for row in plan.rows]
        return lambda: results

    def read_row(self, row, slot):
        cells = {
            (table, position): self.cells.get(self.place(slot, table, position))
            for table, window in enumerate(self.shapes.windows)
            for position in range(max(slot.cursor - row.count - window + 1, 0) if window else 0, slot.cursor)
        }
        if self.shapes.recurrent:
            assert len(self.states[row.slot]) == slot.cursor, "the state is not that of the cursor"
            cells |= {(None, position): cell for position, cell in enumerate(self.states[row.slot])}
        for where, cell in cells.items():
            assert cell in (NAN, self.cell(slot, *where)), "a cell holds the wrong token"
        finite = NAN not in cells.values()
        token = next_token(slot.tokens[: slot.cursor], slot.spec.sampling.seed) if finite else 0
        made = [token] if row.samples else []
        slot.tokens += made
        positions = [slot.cursor - row.count + index + 1 for index in row.scored]
        for draft in slot.drafts[: row.drafts]:
            if draft != made[-1] or draft in slot.spec.stop_ids or not finite:
                break
            self.accept(row, slot)
            made.append(next_token(slot.tokens, slot.spec.sampling.seed))
            slot.tokens.append(made[-1])
        assert len(slot.tokens) <= slot.spec.max_total_tokens
        if self.shapes.draft_head and finite and row.count:
            self.follow(slot, slot.cursor - row.count - len(made[1:]))
        slot.unsure, slot.drafts = row.drafts - len(made[1:]), self.draft(slot, row.lookahead)
        return Result(slot.cursor, made, [], [Logprob(slot.tokens[at], at) for at in positions], finite, slot.drafts)

    def follow(self, slot, start):
        window = self.shapes.windows[0]
        for position in range(max(start - window + 1, 0) if window else 0, slot.cursor):
            page, offset = self.place(slot, 0, position)
            where, following = (page, self.shapes.page_size + offset), slot.tokens[position + 1]
            if position >= start:
                self.cells[where] = following
            assert self.cells.get(where) == following, "a draft head's KV is that of another next token"

    def accept(self, row, slot):
        for table in range(len(slot.tables)):
            where = self.place(slot, table, slot.cursor)
            assert self.cells[where] == "draft"
            self.cells[where] = self.cell(slot, table, slot.cursor)
        if self.shapes.recurrent:
            self.states[row.slot] = [*self.states[row.slot], self.cell(slot, None, slot.cursor)]
        slot.cursor, self.accepted = slot.cursor + 1, self.accepted + 1

    def draft(self, slot, count):
        self.scribble(slot, range(slot.cursor, slot.cursor + count))
        tokens = list(slot.tokens)
        for _ in range(count):
            tokens.append((next_token(tokens, slot.spec.sampling.seed) + self.errs(slot.spec, len(tokens))) % VOCAB)
        return tokens[len(slot.tokens) :]


def check_pool(pool, holdings):
    holders, size = Counter(page for pages in holdings for page in pages), len(pool.references)
    assert pool.references == [holders[page] for page in range(size)]
    assert sorted([*pool.free, *pool.cached, *pool.spared, *holders]) == list(range(size))
    assert not set(pool.free) & set(pool.key_of) and set(pool.cached) <= set(pool.key_of)


class World:
    """A step takes a millisecond on its clock."""

    def __init__(self, scheduler=Scheduler, *, overlap=True, chunked=True, caching=True, policy=None, **sizes):
        sizes = {"slots": 4, "max_num_batched_tokens": 16, "page_size": 4, "pages": 32} | sizes
        context = sizes["pages"] * sizes["page_size"] * 4
        while True:
            budget = (
                sizes["max_num_batched_tokens"]
                if chunked
                else max(sizes["max_num_batched_tokens"], context + sizes["slots"] - 2)
            )
            self.shapes = Shapes(context=context, **sizes | {"max_num_batched_tokens": budget})
            if self.shapes.most_pages(context) <= self.shapes.pages:
                break
            context -= 1
        options = Options(async_scheduling=overlap, chunked_prefill=chunked, prefix_caching=caching, **policy or {})
        self.scheduler, self.atomic = scheduler(self.shapes, options), options.batching != "continuous"
        self.pool, self.host = self.scheduler.kv_cache.pool, self.scheduler.kv_cache.host.pool
        self.device, self.now = Device(self.shapes, self.pool.key_of), 0.0
        self.engine = Engine(
            self.device,
            Ready(self.shapes, "cpu", "xla", 1),
            options,
            lambda: self.now,
            scheduler=self.scheduler,
        )
        self.specs, self.plans, self.transfer_messages, self.endings = [], [], [], {}
        self.outputs, self.cached_tokens = defaultdict(list), {}
        self.rules, self.unreported_refusals = QueueRules(self), set()
        self.draft_rules = DraftRules(self)
        self._plan, self.scheduler.plan = self.scheduler.plan, self.checked_plan

    def submit(
        self,
        prompt,
        max_tokens,
        *,
        seed=0,
        stop_ids=(),
        priority=0,
        salt="",
        scored=False,
        transfer=0,
        tenant="",
        ttft=None,
        timeout=None,
        adapter="",
    ):
        sampling = Sampling(seed=seed, prompt_logprobs=0 if scored else None)
        limit = len(prompt) + max_tokens
        spec = RequestSpec(
            len(self.specs), list(prompt), limit, sampling, frozenset(stop_ids), priority, salt, [], transfer
        )
        first, last = (None if seconds is None else self.now + seconds for seconds in (ttft, timeout))
        standing = {"tenant": tenant, "weight": WEIGHTS.get(tenant, 1), "privileged": tenant == PRIVILEGED}
        spec, was_idle = (
            replace(spec, first_token_by=first, last_token_by=last, adapter=adapter, **standing),
            not self.scheduler.requests,
        )
        self.engine.handle(spec)
        self.specs.append(spec)
        if self.rules.check_verdict(spec, was_idle):
            self.endings[spec.id] = "refused"
            self.unreported_refusals.add(spec.id)
        elif not transfer:
            self.rules.check_cached_prefix_is_kept(spec)
        return spec.id

    def cancel(self, id):
        self.endings.setdefault(id, "cancelled")
        self.engine.handle(Cancel(id))
        self.check_resources()

    def step(self, count=1):
        for _ in range(count):
            self.transfer_messages += (report := self.engine.step()).transfer_messages
            for event in report.outputs:
                self.check_event(event, self.specs[event.id])
            assert not self.unreported_refusals, "a refusal was not reported at once"
            self.rules.timed_steps += bool(report.step and report.step.seconds)
            self.check_resources()
            self.now += 0.001

    def drain(self):
        # In the worst case every token of every request is recomputed alone, a token a step.
        for _ in range(sum(spec.max_total_tokens**2 for spec in self.specs) + 2):
            if self.scheduler.idle:
                break
            self.now += self.engine.pause
            self.step()
        assert self.scheduler.idle, "the requests did not finish"
        assert len(self.endings) == len(self.specs)
        assert (self.pool.available, self.host.available) == (self.shapes.pages, self.shapes.host_pages)
        states = self.scheduler.kv_cache.states
        assert (states.cache.available, states.host.available) == (self.shapes.state_snapshots, self.shapes.host_states)
        assert len(self.scheduler.free_slots) == self.shapes.slots

    def check_event(self, event, spec):
        if event.ending == "refused":
            assert spec.id in self.unreported_refusals, "a request was refused after it had been accepted"
            assert event.retry_seconds > 0
            self.unreported_refusals.remove(spec.id)
            return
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
        scheduler = self.scheduler
        self.rules.check_claims()
        check_pool(self.pool, [lease.pages for lease in scheduler.running])
        swapped = [request.swapped for request in scheduler.waiting if request.swapped]
        transfers, states = (
            scheduler.transfers.held.values(),
            [[one.state] for one in swapped if one.state is not None],
        )
        check_pool(self.host, [one.host_pages.values() for one in swapped] + [one.pages.values() for one in transfers])
        check_pool(scheduler.kv_cache.states.host, states + [one.states for one in transfers])
        slots = [*scheduler.free_slots, *(lease.slot for lease in scheduler.running)]
        assert sorted(slots) == list(range(self.shapes.slots))
        live = [*scheduler.waiting, *(lease.request for lease in scheduler.running if not lease.request.finished)]
        assert self.atomic or len(live) == len(scheduler.waiting) + len(scheduler.running)
        assert sorted(request.spec.id for request in live) == sorted(scheduler.requests)
        assert scheduler.requests.keys() == set(range(len(self.specs))) - self.endings.keys()
        for lease in scheduler.running:
            cursor = self.device.slots[lease.slot].cursor
            assert lease.computed <= cursor <= min(map(len, lease.tables)) * self.shapes.page_size
            assert len(lease.pages) <= self.shapes.most_pages(lease.reach)

    def checked_plan(self, now):
        due = self.scheduler.due <= now and not self.scheduler.transfers.filled
        before = list(self.scheduler.running)
        slots = {lease: self.device.slots[lease.slot] for lease in before}
        cursors = {lease: slot.cursor + slot.unsure for lease, slot in slots.items()}
        full = [lease for lease in before if cursors[lease] + 2 * self.shapes.drafts >= lease.covered]
        plan = self._plan(now)
        self.plans.append(plan)
        self.draft_rules.check_cost(plan)
        self.rules.check_shares(plan)
        self.rules.check_no_conversation_is_overdue(now)
        after = self.scheduler.running
        for victim in (lease for lease in before if not lease.open):
            for lease in (lease for lease in after if lease.rank > victim.rank):
                due = (
                    lease.request.spec.tenant != victim.request.spec.tenant or lease.request.rank < victim.request.rank
                )
                assert lease not in before and due, "a victim outranks one that stays"
            if not any(lease.rank <= victim.rank for lease in full):  # which may have needed its pages to grow
                self.rules.check_preemption(victim.request.spec, plan.binds)
        if self.atomic:
            assert all(lease.open for lease in before) and not (before and plan.binds), "a batch changed"
            if any(row.samples for row in plan.rows):
                assert len(plan.rows) == len(after) and all(row.samples or not row.count for row in plan.rows)
        elif after and cursors.get(after[0], 0) < after[0].request.spec.max_total_tokens - 1:
            assert plan.rows[0].slot == after[0].slot, "the best-ranked request did not advance"
        if self.atomic and not after:
            assert not (due and self.scheduler.waiting and not self.scheduler._in_flight), "a batch is overdue"
        else:
            assert after or not self.scheduler.waiting, "requests wait for an empty device"
        assert plan.rows or not plan.binds
        return plan
