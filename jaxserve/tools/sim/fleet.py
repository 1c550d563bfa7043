"""Modelled engines, each with a clock of its own, and the fronts' part between them: routing and handoffs."""

import heapq
import itertools
import math
from dataclasses import dataclass

from msgspec.structs import replace

from jaxserve.config.options import Options
from jaxserve.core.messages import (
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
from jaxserve.core.shapes import Shapes
from jaxserve.engine.loop import Engine
from jaxserve.engine_client.affinity import Affinity
from jaxserve.tools.sim.device import VirtualDevice
from jaxserve.tools.sim.roofline import Cost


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
        self._subject, self._affinity = subject, Affinity[Node](subject.shapes)
        self._handoffs: dict[int, tuple[RequestSpec, Node, list[KVChunk]]] = {}  # by parcel
        self.no_room = 0

    def submit(self, spec: RequestSpec, at: float) -> None:
        node = self._choose(spec, self.decodes)
        if self.prefills:
            self._handoffs[spec.id + 1] = replace(spec, transfer=spec.id + 1), node, []
        node.post(at, Reserve(spec.id + 1, spec) if self.prefills else spec)

    def _choose(self, spec: RequestSpec, nodes: list[Node]) -> Node:
        node = self._affinity.choose(spec, {one: one.load for one in nodes}) if nodes[1:] else nodes[0]
        node.load += 1
        return node

    def step(self, node: Node) -> EngineOutputs:
        report = node.step()
        node.load -= len([event for event in report.events if event.ending])
        for transfer_messages in report.transfer_messages:
            spec, decode, pieces = self._handoffs[transfer_messages.transfer]
            if isinstance(transfer_messages, KVChunk):
                pieces.append(transfer_messages)
            elif isinstance(transfer_messages, Release) or not transfer_messages.pieces:
                self.no_room += isinstance(transfer_messages, Reserved) and transfer_messages.no_room
                self._deliver(node, transfer_messages.transfer)
            elif node is decode:
                self._choose(spec, self.prefills).post(
                    node.device.now, Reserve(transfer_messages.transfer, spec, transfer_messages.first_page)
                )
            else:
                node.post(node.device.now, replace(spec, prompt=spec.prompt[:-1], max_total_tokens=len(spec.prompt)))
        return report

    def _deliver(self, source: Node, transfer: int) -> None:
        (spec, decode, pieces), at = self._handoffs.pop(transfer), source.device.now
        if pieces:
            seconds = len(pieces) * self._subject.page_bytes / (self._subject.link_gb * 1e9)
            at = source.link_free_at = decode.link_free_at = max(at, source.link_free_at, decode.link_free_at) + seconds
        decode.post(at, *pieces, spec)
        source.post(at, Release(transfer))
