"""Forecasts when a new request's tokens would come, both on an empty engine and behind the work that is there now."""

import math
from typing import NamedTuple

from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.kv.manager import KVCacheManager
from jaxserve.scheduler.queue import WaitingQueue
from jaxserve.scheduler.rates import StepRates
from jaxserve.scheduler.request import Lease, Request
from jaxserve.scheduler.tenant_queue import Backlog


class Pace(NamedTuple):
    first_token: float  # seconds
    next_token: float

    def seconds(self, tokens: int) -> float:
        return self.first_token + self.next_token * max(tokens - 1, 0)


class Forecast(NamedTuple):
    alone: Pace
    loaded: Pace
    queues: bool  # whether other requests hold up its first token

    def delay(self, tokens: int) -> float:
        """Returns the seconds that other requests add to the time of so many tokens."""
        return self.loaded.seconds(tokens) - self.alone.seconds(tokens)


class Rivals(NamedTuple):
    """Describes the running requests that a new one could not preempt."""

    ends: list[float]  # the tokens that each has yet to make, fewest first
    prompt_tokens: int  # that they have yet to compute
    other_pages: int  # that the new one could take from the rest


class Forecaster:
    def __init__(
        self, shapes: Shapes, waiting: WaitingQueue, running: list[Lease], kv_cache: KVCacheManager, rates: StepRates
    ) -> None:
        self._shapes = shapes
        self._waiting = waiting
        self._running = running
        self._kv_cache = kv_cache
        self._rates = rates
        self._rivals: dict[tuple[int, int], Rivals] = {}  # by priority and the number of leases, so a burst counts once

    def refresh(self) -> None:
        """Takes in that a step or a request has ended."""
        self._rivals.clear()
        if self._idle:
            self._rates.prompt_tokens_a_step = 0

    def forecast(self, request: Request) -> Forecast | None:
        """Returns None if nothing else is here, or if too few steps have been measured."""
        if self._idle or not (costs := self._rates.costs()):
            return None
        rates = self._rates
        budget = self._shapes.max_num_batched_tokens
        prompt_tokens = request.expected_prompt
        rivals = self._rivals_at(self._waiting.priority_in_force(request))
        ahead = self._waiting.ahead_of(request)
        batch, steps_for_room = self._wait_for_room(rivals, ahead, prompt_tokens)
        prompts_ahead = rivals.prompt_tokens + ahead.prompt_tokens
        steps_ahead = max(steps_for_room, prompts_ahead / budget) + 1  # and the one that is in flight
        steps = steps_ahead + math.ceil(prompt_tokens / budget)
        first_token = steps * costs.of_decodes(batch) + (prompts_ahead + prompt_tokens) * costs.prompt_token
        step = costs.of_decodes(batch) + rates.prompt_tokens_a_step * costs.prompt_token
        return Forecast(
            alone=Pace(costs.of_prompt(prompt_tokens, budget), costs.of_decodes(1) / rates.tokens_a_decode),
            loaded=Pace(first_token, step / rates.tokens_a_decode),
            queues=steps_for_room > 0 or prompts_ahead > 0,
        )

    @property
    def _idle(self) -> bool:
        return not (self._running or self._waiting)

    def _wait_for_room(self, rivals: Rivals, ahead: Backlog, prompt_tokens: int) -> tuple[int, float]:
        """Returns the batch that a request would run in, and the steps until there are a slot and pages for it."""
        shapes = self._shapes
        newcomers = math.ceil(ahead.requests) + 1
        pages_each = shapes.most_pages(math.ceil((ahead.prompt_tokens + prompt_tokens) / newcomers))
        room = min(shapes.slots - len(rivals.ends), (self._kv_cache.pool.available + rivals.other_pages) // pages_each)
        if newcomers <= room:
            return len(rivals.ends) + newcomers, 0
        # The slots come free in the order of their ends, and from then on each serves one mean output after another.
        output = ahead.output_tokens / ahead.requests if ahead.requests else 0
        ends = sorted(rivals.ends + [output] * room) or [output]
        rounds, index = divmod(newcomers - room - 1, len(ends))
        return len(ends), (ends[index] + rounds * output) / self._rates.tokens_a_decode

    def _rivals_at(self, priority: int) -> Rivals:
        if (key := (priority, len(self._running))) not in self._rivals:
            leases = [lease for lease in self._running if lease.rank[0] <= priority]
            # Nobody knows which output will stop first, so their ends are spread evenly round the usual length.
            gap = 2 * self._waiting.lengths.usual / (len(leases) + 1)
            ends = [
                min(lease.request.most_output, gap * number if lease.request.spec.stop_ids else math.inf)
                for number, lease in enumerate(leases, 1)
            ]
            prompt_tokens = sum([len(lease.request.tokens) - lease.computed - 1 for lease in leases])
            other_pages = sum([self._shapes.most_pages(lease.reach) for lease in self._running[len(leases) :]])
            self._rivals[key] = Rivals(sorted(ends), prompt_tokens, other_pages)
        return self._rivals[key]
