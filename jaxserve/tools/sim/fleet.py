"""Modelled engines, each with a clock of its own, and the routing and KV transfers between them.

The engines and the choice among them are the production code. `KVTransferClient` is not used, since it waits on gRPC
and the real clock, so `Fleet.step` passes the engines' messages on in virtual time.
"""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from jaxserve.config.options import Options
from jaxserve.core.messages import (
    Cancel,
    Command,
    Delivery,
    EngineOutputs,
    KVChunk,
    Ready,
    Release,
    RequestSpec,
    Reserve,
    Reserved,
)
from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import Plan, Result, Row, SwapBuffer
from jaxserve.core.shapes import Shapes
from jaxserve.engine.loop import Engine
from jaxserve.engine_client.affinity import Affinity
from jaxserve.tools.sim.calibration import NO_DELAYS, Delays
from jaxserve.tools.sim.roofline import Cost

# Results share their lists, since a long run has millions of rows and nobody changes a result.
_NO_LOGPROBS: list[Logprob] = []


@cache
def _zeros(count: int) -> list[int]:
    return [0] * count


class VirtualDevice:
    """An `Executor` that only moves a clock. Every token is 0, and a draft is right with the chance `acceptance`."""

    compilations_after_warmup = 0

    def __init__(self, cost: Cost, acceptance: float) -> None:
        self.now = 0.0  # the host's time; its own work takes none
        self._cost = cost
        self._acceptance = acceptance
        self._random = random.Random(0)
        self._free_at = 0.0
        self._drafts: dict[int, list[int]] = {}  # by slot
        self._cursors: dict[int, int] = {}

    def forward(self, plan: Plan) -> None:
        self._free_at = max(self._free_at, self.now) + self._cost.seconds(plan.work)
        self._cursors |= {bind.slot: bind.cursor for bind in plan.binds}

    def sample(self, plan: Plan, activations: None, masks: object = None) -> Callable[[], list[Result]]:
        end, results = self._free_at, list(map(self._result, plan.rows))

        def wait() -> list[Result]:
            self.now = max(self.now, end)
            return results

        return wait

    def identity(self) -> dict[str, str]:
        return {}

    def copy(self, plan: Plan) -> None:
        pass

    def read(self, buffer: SwapBuffer) -> bytes:
        return b""

    def write(self, buffer: SwapBuffer, data: bytes) -> bool:
        return True

    def _result(self, row: Row) -> Result:
        accepted = [*self._drafts[row.slot][: row.drafts], 1].index(1) if row.drafts else 0
        cursor = self._cursors[row.slot] = self._cursors[row.slot] + row.count + accepted
        drafts: Sequence[int] = ()
        if row.lookahead:
            drafts = [int(self._random.random() >= self._acceptance) for _ in range(row.lookahead)]
            self._drafts[row.slot] = drafts
        return Result(cursor, _zeros(row.samples + accepted), _NO_LOGPROBS, _NO_LOGPROBS, True, drafts)


@dataclass(frozen=True)
class Modelled:
    """Some engines to simulate, all alike."""

    label: str
    options: Options
    shapes: Shapes
    cost: Cost
    page_bytes: float = 0
    acceptance: float = 0  # of a draft, if all before it were accepted
    prefills: int = 0  # engines, besides those of `data_parallel_size`, which then decode
    link_gb: float = 1  # a second, into or out of an engine
    delays: Delays = NO_DELAYS


class Node:
    def __init__(self, subject: Modelled) -> None:
        self.device = device = VirtualDevice(subject.cost, subject.acceptance)
        ready = Ready(subject.shapes, "modelled", "modelled", 1)
        self.engine = Engine(device, ready, subject.options, lambda: device.now)
        self.load = 0
        self.link_free_at = 0.0
        self._inbox: list[tuple[float, int, Command | Delivery]] = []
        self._order = itertools.count()

    def post(self, at: float, *commands: Command | Delivery) -> None:
        for command in commands:
            heapq.heappush(self._inbox, (at, next(self._order), command))

    @property
    def due(self) -> float:
        return max(self.device.now, min(self.engine.scheduler.due, self._inbox[0][0] if self._inbox else math.inf))

    def step(self) -> EngineOutputs:
        self.device.now = self.due
        while self._inbox and self._inbox[0][0] <= self.device.now:
            self.engine.handle(heapq.heappop(self._inbox)[2])
        return self.engine.step()


class Fleet:
    def __init__(self, subject: Modelled) -> None:
        self.decodes = [Node(subject) for _ in range(subject.options.data_parallel_size)]
        self.prefills = [Node(subject) for _ in range(subject.prefills)]
        self.nodes = self.decodes + self.prefills
        self._subject = subject
        self._affinity = Affinity[Node](subject.shapes)
        self._transfers: dict[int, tuple[RequestSpec, Node, list[KVChunk]]] = {}  # by id
        self._homes: dict[int, tuple[Node, float]] = {}  # each live request's engine, and when it gets there
        self.no_room = 0

    def submit(self, spec: RequestSpec, at: float) -> None:
        node = self._choose(spec, self.decodes)
        self._homes[spec.id] = node, at
        if self.prefills:
            self._transfers[spec.id + 1] = replace(spec, transfer=spec.id + 1), node, []
        node.post(at, Reserve(spec.id + 1, spec) if self.prefills else spec)

    def cancel(self, id: int, at: float) -> None:
        """Ends a request. One that is being handed off ends when it reaches its engine."""
        if id in self._homes:
            node, arrival = self._homes.pop(id)
            node.load -= 1
            node.post(max(at, arrival), Cancel(id))

    def _choose(self, spec: RequestSpec, nodes: list[Node]) -> Node:
        node = self._affinity.choose(spec, {one: one.load for one in nodes}) if nodes[1:] else nodes[0]
        node.load += 1
        return node

    def step(self, node: Node) -> EngineOutputs:
        outputs = node.step()
        for output in outputs.outputs:
            if output.ending and (node in self.prefills or self._homes.pop(output.id, None)):
                node.load -= 1
        for message in outputs.transfer_messages:
            spec, decode, chunks = self._transfers[message.transfer]
            if isinstance(message, KVChunk):
                chunks.append(message)
            elif isinstance(message, Release) or not message.chunks:
                self.no_room += isinstance(message, Reserved) and message.no_room
                self._deliver(node, message.transfer)
            elif node is decode:
                spec = spec.accepted()
                self._transfers[message.transfer] = spec, decode, chunks
                self._choose(spec, self.prefills).post(
                    node.device.now, Reserve(message.transfer, spec, message.first_page)
                )
            else:
                node.post(node.device.now, replace(spec, prompt=spec.prompt[:-1], max_total_tokens=len(spec.prompt)))
        return outputs

    def _deliver(self, source: Node, transfer: int) -> None:
        spec, decode, chunks = self._transfers.pop(transfer)
        at = source.device.now
        if chunks:
            seconds = len(chunks) * self._subject.page_bytes / (self._subject.link_gb * 1e9)
            at = source.link_free_at = decode.link_free_at = max(at, source.link_free_at, decode.link_free_at) + seconds
        decode.post(at, *chunks, spec)
        if spec.id in self._homes:
            self._homes[spec.id] = decode, at
        else:
            decode.post(at, Cancel(spec.id))
        source.post(at, Release(transfer))
