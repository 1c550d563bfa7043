"""Batching policies: when a request may start, how a step's tokens are shared, and when a slot is given back."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import islice
from operator import add
from typing import Protocol

from jaxserve.config.options import Options
from jaxserve.core.defaults import batch_delay_ms
from jaxserve.core.shapes import Shapes
from jaxserve.core.step_stats import Copied, Step
from jaxserve.scheduler.kv.state_cache import align_chunk
from jaxserve.scheduler.pacer import Pacer
from jaxserve.scheduler.queue import WaitingQueue
from jaxserve.scheduler.request import Demand, Lease, Request

# Finding a prompt's pages in the cache and binding them costs the host time, even if no token is left to compute.
ADMITTED_PAGES = 2048  # beyond those that a step can fill, after which it admits nobody more
PROMPT_FLOOR = 4  # prompts keep a quarter of the budget however many decodes there are


class Policy(Protocol):
    def due(self, waiting: WaitingQueue) -> float:
        """Returns the time at which an empty device should start on this queue."""

    def gather(self, waiting: WaitingQueue) -> None:
        """Chooses the next batch from the queue, once it is due."""

    def reach(self, request: Request, backlog: int) -> int:
        """Returns how many tokens to find pages for, or 0 to wait. `backlog` prompt tokens rank ahead."""

    def page_room(self, demands: Sequence[Demand], copied: Copied) -> float:
        """Returns how many more pages this step may bring from the host."""

    def share(self, demands: Sequence[Demand], copied: Copied) -> tuple[list[int], list[int]]:
        """Returns the tokens that each lease advances by, and the padding that it computes besides."""

    def leaving(self, finished: Lease, running: Sequence[Lease]) -> list[Lease]:
        """Returns the leases that close now that this one's request has ended."""

    def observe(self, step: Step) -> None: ...


def make_policy(shapes: Shapes, options: Options) -> Policy:
    return ContinuousBatching(shapes, options) if options.batching == "continuous" else StaticBatching(shapes, options)


class ContinuousBatching:
    """Requests join and leave at every step."""

    def __init__(self, shapes: Shapes, options: Options) -> None:
        self._shapes = shapes
        self._chunked = options.chunked_prefill
        target = options.target_tpot_ms
        self._pacer = Pacer(shapes, target / 1000) if target and self._chunked else None
        self._most_admitted = ADMITTED_PAGES + shapes.pages_for(shapes.max_num_batched_tokens)
        self._admitted_pages = 0  # in the step that is being planned

    def due(self, waiting: WaitingQueue) -> float:
        return -math.inf

    def gather(self, waiting: WaitingQueue) -> None:
        pass

    def reach(self, request: Request, backlog: int) -> int:
        # A request that could get no tokens in this step would hold pages for nothing.
        if backlog >= self._shapes.max_num_batched_tokens or self._admitted_pages >= self._most_admitted:
            return 0
        self._admitted_pages += len(request.tokens) // self._shapes.page_size
        return self._shapes.with_drafts(len(request.tokens), request.spec.max_total_tokens)

    def page_room(self, demands: Sequence[Demand], copied: Copied) -> float:
        return self._pacer.page_room(demands, copied) if self._pacer else math.inf

    def share(self, demands: Sequence[Demand], copied: Copied) -> tuple[list[int], list[int]]:
        self._admitted_pages = 0
        budget, page_size = self._shapes.max_num_batched_tokens, self._shapes.page_size
        room = self._pacer.prompt_room(demands, copied) if self._pacer else budget
        wants = [want for _, _, want in demands]
        shares = zip(demands, share_budget(wants, budget, room, chunked=self._chunked), strict=True)
        counts = [align_chunk(demand, count, page_size) if demand[0].snapshot_at else count for demand, count in shares]
        return counts, [0] * len(wants)

    def leaving(self, finished: Lease, running: Sequence[Lease]) -> list[Lease]:
        return [finished]

    def observe(self, step: Step) -> None:
        if self._pacer:
            self._pacer.observe(step)


class StaticBatching:
    """Static and dynamic batching. A batch starts together, moves in lockstep and ends together.

    It has pages for its whole life from the start, so nobody is preempted.
    """

    def __init__(self, shapes: Shapes, options: Options) -> None:
        self._shapes = shapes
        self._delay = batch_delay_ms(options) / 1000
        self._width = 0  # the batch's longest prompt
        self._padding: dict[Request, int] = {}  # what each of the batch has yet to compute, to be as long as that

    def due(self, waiting: WaitingQueue) -> float:
        size = self._batch_size(waiting)
        full = size == self._shapes.rows or size < len(waiting)
        return -math.inf if full else min(request.arrival for request in waiting) + self._delay

    def gather(self, waiting: WaitingQueue) -> None:
        batch = list(islice(waiting, self._batch_size(waiting)))
        self._width = max(len(request.tokens) for request in batch)
        self._padding = {request: self._width - len(request.tokens) for request in batch}

    def _batch_size(self, waiting: WaitingQueue) -> int:
        front = []
        adapters = {""}
        for request in islice(waiting, self._shapes.rows):
            adapters.add(request.spec.adapter)
            if len(adapters) > 1 + self._shapes.adapter_slots:
                break
            front.append(request)

        def pages(size: int) -> int:
            width = max(len(request.tokens) for request in front[:size])
            return sum(self._shapes.most_pages(max(request.spec.max_total_tokens, width)) for request in front[:size])

        return bisect_right(range(1, len(front) + 1), self._shapes.pages, key=pages)

    def reach(self, request: Request, backlog: int) -> int:
        return max(request.spec.max_total_tokens, self._width) if request in self._padding else 0

    def page_room(self, demands: Sequence[Demand], copied: Copied) -> float:
        return math.inf

    def share(self, demands: Sequence[Demand], copied: Copied) -> tuple[list[int], list[int]]:
        wants = [want for _, _, want in demands]
        owed = [self._padding[lease.request] if want else 0 for lease, _, want in demands]
        # A row whose answer has ended is computed all the same, for as long as another goes on.
        ended = [int(want == 0) for want in wants] if any(wants) else [0] * len(wants)
        if sum(wants) + sum(owed) + sum(ended) <= self._shapes.max_num_batched_tokens:
            counts, paid = wants, owed
        else:
            counts, paid = _all_but_last_tokens(wants, owed, self._shapes.max_num_batched_tokens)
            ended = [0] * len(wants)
        for (lease, _, _), padding in zip(demands, paid, strict=True):
            self._padding[lease.request] -= padding
        return counts, list(map(add, paid, ended))

    def leaving(self, finished: Lease, running: Sequence[Lease]) -> list[Lease]:
        return list(running) if all(lease.request.finished for lease in running) else []

    def observe(self, step: Step) -> None:
        pass


def _all_but_last_tokens(wants: list[int], owed: list[int], budget: int) -> tuple[list[int], list[int]]:
    """Shares a step among prompts and their padding. Each keeps its last token back, so that all sample in one step."""
    counts, paddings = [], []
    for want, padding in zip(wants, owed, strict=True):
        counts.append(min(max(want - 1, 0), budget))
        paddings.append(min(padding, budget - counts[-1]))
        budget -= counts[-1] + paddings[-1]
    return counts, paddings


def share_budget(wants: Sequence[int], budget: int, prompt_room: int, *, chunked: bool) -> list[int]:
    """Returns how many tokens each request gets, given how many it wants, best rank first.

    Decodes go first, so that a long prompt does not stall streams. Prompts get at most `prompt_room` between them,
    which is at least 1. The best-ranked request always advances.
    """
    decodes = [index for index, want in enumerate(wants) if want == 1]
    prompts = [index for index, want in enumerate(wants) if want > 1]
    floor = max(min(budget // PROMPT_FLOOR, prompt_room), int(prompts[:1] == [0]))
    ahead, behind = decodes[: budget - floor], decodes[budget - floor :]
    grants = [0] * len(wants)
    for index in ahead:
        grants[index] = 1
    budget -= len(ahead)
    for index in prompts:
        if chunked or wants[index] <= budget:
            grants[index] = min(wants[index], budget, prompt_room)
            budget -= grants[index]
            prompt_room -= grants[index]
    for index in behind[:budget]:
        grants[index] = 1
    return grants
