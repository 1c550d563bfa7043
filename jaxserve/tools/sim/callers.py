"""Plays the part of the clients in a simulation, and of what the front process adds to their requests."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from jaxserve.core.messages import EngineOutput, RequestSpec
from jaxserve.processing.tenants import Tenants
from jaxserve.tools.bench.run import Timing
from jaxserve.tools.bench.workload import Workload
from jaxserve.tools.sim.fleet import Fleet, Modelled
from jaxserve.utils.errors import InvalidArgument

VOCAB_SIZE = 256  # of random prompts; Python shares the objects of such small numbers


class Call(NamedTuple):
    due: float
    item: int
    turn: int
    prompt: list[int]
    output_len: int


class Callers:
    def __init__(self, fleet: Fleet, subject: Modelled, workload: Workload, rate: float) -> None:
        options = subject.options
        self.timings: list[Timing] = []  # by request id
        self._fleet = fleet
        self._workload = workload
        self._delays = subject.delays
        self._free_at = 0.0  # when the client can send again
        self._tenants = Tenants(options)
        if self._tenants.named - {str(item.tenant) for item in workload.items}:
            raise InvalidArgument("--tenant-weight and --priority-tenant take numbers of the load's tenants, from 1")
        self._target_ttft = options.target_ttft_ms and options.target_ttft_ms / 1000
        self._timeout = workload.settings.timeout or math.inf
        self._arrivals = deque(enumerate(workload.arrivals(rate)))
        self._permits = [0.0] * workload.most_open  # a heap of the times since which they are free
        self._later_turns: list[Call] = []  # a heap
        self._open: dict[int, Call] = {}  # by request id
        self._expiries: deque[tuple[float, int]] = deque()  # of open requests and some that have ended

    @property
    def due(self) -> float:
        """The time of the next thing that a caller does, unless an answer comes first."""
        return min(self._next_expiry(), self._next_turn(), self._next_arrival())

    def act(self) -> None:
        now = self.due
        if now == self._next_expiry():
            self._fleet.cancel(id := self._expiries.popleft()[1], now)
            self._end(id, now, "DEADLINE_EXCEEDED")
        elif now == self._next_turn():
            self._send(heapq.heappop(self._later_turns))
        else:
            heapq.heappop(self._permits)
            index, _ = self._arrivals.popleft()
            prompt = self._workload.prompt(index, VOCAB_SIZE)
            self._send(Call(now, index, 0, prompt, self._workload.items[index].output_len))

    def receive(self, outputs: Sequence[EngineOutput], now: float) -> None:
        for output in outputs:
            timing = self.timings[output.id]
            if now > timing.sent + self._timeout:
                continue
            if output.ending == "refused":
                self._end(output.id, now, "RESOURCE_EXHAUSTED")
                continue
            timing.chunks.append(now)
            timing.output_tokens += len(output.tokens)
            if output.ending:
                timing.cached_tokens = output.cached_tokens
                self._end(output.id, now, None)

    def _next_expiry(self) -> float:
        while self._expiries and self._expiries[0][1] not in self._open:
            self._expiries.popleft()
        return self._expiries[0][0] if self._expiries else math.inf

    def _next_turn(self) -> float:
        return self._later_turns[0].due if self._later_turns else math.inf

    def _next_arrival(self) -> float:
        return max(self._arrivals[0][1], self._permits[0]) if self._arrivals and self._permits else math.inf

    def _send(self, call: Call) -> None:
        item = self._workload.items[call.item]
        tenant = str(item.tenant)
        sent = max(call.due, self._free_at)
        self._free_at = sent + self._delays.sending
        spec = RequestSpec(
            id=len(self.timings),
            prompt=call.prompt,
            max_total_tokens=len(call.prompt) + call.output_len,
            priority=item.priority,
            tenant=tenant,
            weight=self._tenants.weight(tenant),
            privileged=self._tenants.privileged(tenant),
            first_token_by=self._target_ttft and sent + self._target_ttft,
            last_token_by=sent + self._timeout if math.isfinite(self._timeout) else None,
        )
        if spec.last_token_by is not None:
            self._expiries.append((spec.last_token_by, spec.id))
        self._open[spec.id] = call
        self.timings.append(Timing(call.due, sent, len(call.prompt), tenant=item.tenant))
        self._fleet.submit(spec, sent + self._delays.transit)

    def _end(self, id: int, now: float, error: str | None) -> None:
        call = self._open.pop(id)
        later = self._workload.items[call.item].later
        self.timings[id].error = error
        if error is None and call.turn < len(later):
            turn = later[call.turn]
            prompt = call.prompt + [0] * call.output_len + self._workload.added(call.item, call.turn, VOCAB_SIZE)
            heapq.heappush(self._later_turns, Call(now + turn.pause, call.item, call.turn + 1, prompt, turn.output_len))
        else:  # however quick a client is, the next step is planned before its next request arrives
            heapq.heappush(self._permits, math.nextafter(now, math.inf))
