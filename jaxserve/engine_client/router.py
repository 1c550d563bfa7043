"""Deals requests to the engines of `--data-parallel-size`, and moves those of one that is lost."""

import asyncio
import logging
from collections.abc import Iterable

from msgspec.structs import astuple, replace

from jaxserve.core.messages import Cancel, Command, ControlCall, EngineOutputs, RequestSpec, Stats, Update
from jaxserve.core.shapes import Shapes
from jaxserve.engine_client.affinity import Affinity
from jaxserve.engine_client.connection import EngineProcess
from jaxserve.engine_client.control_calls import ControlCalls
from jaxserve.engine_client.kv_buffers import TransferBuffers
from jaxserve.engine_client.recovery import RequestJournal, Verdict
from jaxserve.utils.errors import Error

logger = logging.getLogger(__name__)

_TOTALS = "steps", "preemptions", "pages_swapped_in", "compilations_after_warmup"  # of `Stats`


class Replica:
    """One engine's place. It outlives the processes that fill it."""

    def __init__(self, index: int, shapes: Shapes, deaths: dict[bytes, int]) -> None:
        self.index = index
        self.process: EngineProcess | None = None
        self.journal, self.control_calls, self.transfer_buffers = (
            RequestJournal(shapes.slots, shapes.drafts, deaths),
            ControlCalls(),
            TransferBuffers(),
        )
        self.stats = Stats(pages_total=shapes.pages)
        self.earlier = Stats()  # has the totals of the engines that were lost

    @property
    def up(self) -> bool:
        return self.process is not None

    @property
    def owes_a_report(self) -> bool:
        return self.journal.busy or self.control_calls.open


class Router:
    def __init__(self, count: int, shapes: Shapes) -> None:
        deaths: dict[bytes, int] = {}  # shared, or a request could kill each engine in turn as if for the first time
        self.replicas = [Replica(index, shapes, deaths) for index in range(count)]
        self._affinity = Affinity[Replica](shapes)

    @property
    def busy(self) -> bool:
        return any(one.journal.busy or one.transfer_buffers.transfers for one in self.replicas)

    def stats(self) -> Stats:
        return _sum(stats for one in self.replicas for stats in (one.stats, one.earlier))

    def check_all_up(self) -> None:
        if not all(one.up for one in self.replicas):
            raise Error("an engine is restarting; try again when it is back", "UNAVAILABLE")

    async def ask(self, question: ControlCall) -> str:
        """Why the engines refused, or nothing. Those that fail an update which another has made are started again."""
        self.check_all_up()
        answers = await asyncio.gather(*[one.control_calls.ask(question) for one in self.replicas])
        if isinstance(question, Update) and "" in answers:
            for one, answer in zip(self.replicas, answers, strict=True):
                if answer and one.process:
                    logger.error("Replica %d could not load the weights that another has: %s", one.index, answer)
                    one.process.kill()
            return ""
        if None in answers:
            raise Error("an engine was lost before it had done that; the server's log has the cause", "UNAVAILABLE")
        return next(filter(None, answers), "")

    def choose(self, spec: RequestSpec) -> Replica:
        """A request waits for an engine only if none is open."""
        candidates = [one for one in self.replicas if one.journal.open] or self.replicas
        if len(self.replicas) == 1:
            return candidates[0]
        for one in candidates:
            if spec.transfer in one.transfer_buffers.transfers:
                return one
        return self._affinity.choose(
            spec, {one: one.journal.load + len(one.transfer_buffers.transfers) for one in candidates}
        )

    def send(self, command: Command) -> None:
        for one in self.replicas if isinstance(command, Cancel) else [self.choose(command)]:
            one.journal.send(command)

    def attach(self, replica: Replica, process: EngineProcess) -> None:
        replica.process = process
        for part in replica.journal, replica.control_calls, replica.transfer_buffers:
            part.attach(process.send)
        self._move_stranded()

    def receive(self, replica: Replica, report: EngineOutputs) -> EngineOutputs:
        """The report as the calls should see it, with the figures of all engines."""
        replica.stats, on_trial = report.stats, not replica.journal.open
        report = replica.journal.receive(report)
        replica.control_calls.receive(report.answers)
        replica.transfer_buffers.receive(report.transfer_messages)
        if on_trial:
            self._move_stranded()
        return replace(report, stats=self.stats())

    def detach(self, replica: Replica) -> Verdict | None:
        totals = Stats(**{name: getattr(replica.stats, name) for name in _TOTALS})
        replica.stats, replica.earlier = Stats(pages_total=replica.stats.pages_total), _sum([replica.earlier, totals])
        replica.process = None
        replica.control_calls.detach()
        replica.transfer_buffers.detach()
        self._affinity.forget(replica)
        verdict = replica.journal.detach()
        self._move_stranded()
        return verdict

    def _move_stranded(self) -> None:
        if any(one.journal.open for one in self.replicas):
            for entry in [entry for one in self.replicas if not one.journal.open for entry in one.journal.give_up()]:
                self.choose(entry.spec).journal.adopt(entry)


def _sum(parts: Iterable[Stats]) -> Stats:
    return Stats(*map(sum, zip(*map(astuple, parts), strict=True)))
