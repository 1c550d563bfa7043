"""Refuses a new request that would be late, so that under overload the device works only for those that are in time.

A request's times are forecast twice from the measured rates: on an empty engine, and behind what is there now. The
difference is the delay, which gets a margin for the errors of recent forecasts. An idle engine refuses nothing.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from jaxserve.config.options import Options
from jaxserve.core.messages import EngineOutput
from jaxserve.core.shapes import Shapes
from jaxserve.core.step_stats import Step
from jaxserve.scheduler.kv.manager import KVCacheManager
from jaxserve.scheduler.queue import WaitingQueue
from jaxserve.scheduler.rates import StepCosts, StepRates
from jaxserve.scheduler.request import Lease, Request
from jaxserve.scheduler.tenant_queue import Backlog

FIRST_MARGIN, MOST_MARGIN = 1.2, 3.0
ERRORS_KEPT = 64
TELLING_DELAY = 0.2  # of a request's time to spare; the error of a smaller forecast would be mostly noise
LEAST_RETRY, MOST_RETRY = 0.1, 60.0  # seconds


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
        return self.loaded.seconds(tokens) - self.alone.seconds(tokens)


class Limit(NamedTuple):
    """A request's need to have so many tokens in so many seconds."""

    forecast: Forecast
    tokens: int
    seconds: float

    @property
    def delay(self) -> float:
        return self.forecast.delay(self.tokens)

    @property
    def spare(self) -> float:
        return self.seconds - self.forecast.alone.seconds(self.tokens)


class Rivals(NamedTuple):
    """The running requests that a new one could not preempt."""

    ends: list[float]  # the tokens that each has yet to make, fewest first
    prompt_tokens: int
    other_pages: int  # that it could take from the rest


class Margin:
    """Learns by how much real delays exceed their forecasts, for one kind of limit."""

    def __init__(self) -> None:
        self.factor = FIRST_MARGIN
        self.watched: dict[int, tuple[Request, Forecast]] = {}  # by id
        self._errors = deque([FIRST_MARGIN], maxlen=ERRORS_KEPT)

    def lateness(self, limit: Limit) -> float:
        return self.factor * limit.delay - limit.spare

    def watch(self, request: Request, limit: Limit) -> None:
        if limit.delay > TELLING_DELAY * limit.spare:
            self.watched[request.spec.id] = request, limit.forecast

    def observe(self, id: int, now: float) -> None:
        if id not in self.watched:
            return
        request, forecast = self.watched.pop(id)
        tokens = len(request.tokens) - len(request.spec.prompt)
        error = (now - request.arrival - forecast.alone.seconds(tokens)) / max(forecast.delay(tokens), 1e-9)
        if tokens or error > 1:  # one that left before its first token shows only that the wait was at least so long
            self._errors.append(error)
            self.factor = min(max(sorted(self._errors)[len(self._errors) * 19 // 20], 1), MOST_MARGIN)


class Deadlines:
    def __init__(
        self,
        shapes: Shapes,
        options: Options,
        waiting: WaitingQueue,
        running: list[Lease],
        kv_cache: KVCacheManager,
        rates: StepRates,
    ) -> None:
        self._enabled = options.batching == "continuous"
        self._shapes = shapes
        self._waiting = waiting
        self._running = running
        self._kv_cache = kv_cache
        self._lengths = waiting.lengths
        self._rates = rates
        self._first_token = Margin()
        self._last_token = Margin()
        self._rivals: dict[tuple[int, int], Rivals] = {}  # by priority and the number of leases, until a step ends

    def retry_seconds(self, request: Request) -> float:
        """Returns 0 if a new request can be in time, and otherwise how much too late it would be."""
        limits = self._limits(request)
        if (lateness := max((margin.lateness(limit) for margin, limit in limits), default=0)) > 0:
            return min(max(lateness, LEAST_RETRY), MOST_RETRY)
        for margin, limit in limits:
            margin.watch(request, limit)
        return 0

    def rules_out(self, request: Request) -> bool:
        """Says whether a request would be late even if another server computed its prompt in no time."""
        request.expected_prompt = 1
        return any(margin.lateness(limit) > 0 for margin, limit in self._limits(request))

    def _limits(self, request: Request) -> list[tuple[Margin, Limit]]:
        spec = request.spec
        busy = self._running or self._waiting
        if not (self._enabled and spec.has_deadline and busy and (costs := self._rates.costs())):
            return []
        forecast = self._forecast(request, costs)
        limits = []
        if spec.first_token_by is not None and forecast.queues:  # or no retry could do better
            limits.append((self._first_token, Limit(forecast, 1, spec.first_token_by - request.arrival)))
        if spec.last_token_by is not None:
            limit = Limit(forecast, self._lengths.at_least(request), spec.last_token_by - request.arrival)
            # The length is a guess from others' outputs. It is not held against a request that waits for nobody, nor
            # against one whose caller must expect less, since even an idle engine could not make so much in time.
            if not forecast.queues or limit.spare < 0:
                limit = limit._replace(tokens=request.least_output)
            limits.append((self._last_token, limit))
        return limits

    def observe(self, step: Step, outputs: Sequence[EngineOutput]) -> None:
        self._rivals.clear()
        for output in outputs if self._first_token.watched else ():
            self._first_token.observe(output.id, step.end)

    def note_end(self, request: Request, now: float) -> None:
        self._first_token.observe(request.spec.id, now)
        self._last_token.observe(request.spec.id, now)
        self._rivals.clear()
        if not (self._running or self._waiting):
            self._rates.prompt_tokens_a_step = 0

    def _forecast(self, request: Request, costs: StepCosts) -> Forecast:
        prompt_tokens = request.expected_prompt
        rates = self._rates
        budget = self._shapes.max_num_batched_tokens
        rivals = self._rivals_at(self._waiting.priority_in_force(request))
        ahead = self._waiting.ahead_of(request)
        batch, steps_for_room = self._wait_for_room(rivals, ahead, prompt_tokens)
        prompts_ahead = rivals.prompt_tokens + ahead.prompt_tokens
        own_steps = math.ceil(prompt_tokens / budget)
        steps = max(steps_for_room, prompts_ahead / budget) + own_steps + 1  # and the one that is in flight
        first_token = steps * costs.of_decodes(batch) + (prompts_ahead + prompt_tokens) * costs.prompt_token
        step = costs.of_decodes(batch) + rates.prompt_tokens_a_step * costs.prompt_token
        first_alone = own_steps * costs.fixed + prompt_tokens * costs.prompt_token
        return Forecast(
            alone=Pace(first_alone, costs.of_decodes(1) / rates.tokens_a_decode),
            loaded=Pace(first_token, step / rates.tokens_a_decode),
            queues=steps_for_room > 0 or prompts_ahead > 0,
        )

    def _wait_for_room(self, rivals: Rivals, ahead: Backlog, prompt_tokens: int) -> tuple[int, float]:
        """Returns the batch that a request would run in, and the steps until there are a slot and pages for it."""
        shapes = self._shapes
        newcomers = math.ceil(ahead.requests) + 1
        pages_each = shapes.most_pages(math.ceil((ahead.prompt_tokens + prompt_tokens) / newcomers))
        room = min(shapes.slots - len(rivals.ends), (self._kv_cache.pool.available + rivals.other_pages) // pages_each)
        if newcomers <= room:
            return len(rivals.ends) + newcomers, 0
        output = ahead.output_tokens / ahead.requests if ahead.requests else 0
        ends = sorted(rivals.ends + [output] * room) or [output]
        rounds, index = divmod(newcomers - room - 1, len(ends))
        return len(ends), (ends[index] + rounds * output) / self._rates.tokens_a_decode

    def _rivals_at(self, priority: int) -> Rivals:
        if (key := (priority, len(self._running))) not in self._rivals:
            leases = [lease for lease in self._running if lease.rank[0] <= priority]
            # Nobody knows which output will stop first, so their ends are spread evenly round the usual length.
            gap = 2 * self._lengths.usual / (len(leases) + 1)
            ends = [
                min(lease.request.most_output, gap * number if lease.request.spec.stop_ids else math.inf)
                for number, lease in enumerate(leases, 1)
            ]
            prompt_tokens = sum([len(lease.request.tokens) - lease.computed - 1 for lease in leases])
            other_pages = sum([self._shapes.most_pages(lease.reach) for lease in self._running[len(leases) :]])
            self._rivals[key] = Rivals(sorted(ends), prompt_tokens, other_pages)
        return self._rivals[key]
