"""Deals requests to the engines of `--data-parallel-size`, and moves those of one that is lost."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Iterable, Mapping

from msgspec.structs import astuple, replace

from jaxserve.core.messages import Cancel, Command, ControlCall, EngineOutputs, RequestSpec, Stats, Update
from jaxserve.core.shapes import Shapes
from jaxserve.engine_client.affinity import Affinity
from jaxserve.engine_client.connection import EngineProcess
from jaxserve.engine_client.kv_buffers import TransferBuffers
from jaxserve.engine_client.recovery import Culprit, RequestJournal
from jaxserve.hub.adapters import LoadedAdapter
from jaxserve.processing.adapters import AdapterFeed
from jaxserve.utils.errors import Error

logger = logging.getLogger(__name__)

_TOTALS = "steps", "preemptions", "pages_swapped_in", "compilations_after_warmup", "adapters_paged_in"  # of `Stats`


class Replica:
    """Holds the front's state for one engine, which outlives the engine's processes."""

    def __init__(self, index: int, shapes: Shapes, deaths: dict[bytes, int]) -> None:
        self.index = index
        self.process: EngineProcess | None = None
        self.feed: AdapterFeed | None = None  # of that process
        self.journal = RequestJournal(shapes.slots, shapes.drafts, deaths)
        self.unanswered: deque[asyncio.Future[str | None]] = deque()  # control calls, oldest first
        self.transfer_buffers = TransferBuffers()
        self.stats = Stats(pages_total=shapes.pages)
        self.earlier = Stats()  # has the totals of the engines that were lost

    @property
    def up(self) -> bool:
        return self.process is not None

    @property
    def has_work(self) -> bool:
        return self.journal.busy or bool(self.unanswered)

    def control(self, message: ControlCall) -> Awaitable[str | None]:
        """Gives why the engine refused, "" if it did not, or None if it was lost first."""
        assert self.process
        self.unanswered.append(answer := asyncio.Future[str | None]())
        self.process.send(message)
        return asyncio.shield(answer)

    def abandon_waits(self) -> None:
        """Tells the control calls and the handoffs that the engine will not answer."""
        self.transfer_buffers.detach()
        while self.unanswered:
            self.unanswered.popleft().set_result(None)


class Router:
    def __init__(self, count: int, shapes: Shapes, adapters: Mapping[str, LoadedAdapter] | None = None) -> None:
        self._adapters = {} if adapters is None else adapters
        deaths: dict[bytes, int] = {}  # shared, or a request could kill each engine in turn as if for the first time
        self.replicas = [Replica(index, shapes, deaths) for index in range(count)]
        self._affinity = Affinity[Replica](shapes)

    @property
    def busy(self) -> bool:
        return self.transfers_kv or any(replica.journal.busy for replica in self.replicas)

    @property
    def transfers_kv(self) -> bool:
        return any(replica.transfer_buffers.by_id for replica in self.replicas)

    def stats(self) -> Stats:
        return _sum(stats for replica in self.replicas for stats in (replica.stats, replica.earlier))

    def check_all_up(self) -> None:
        if not all(replica.up for replica in self.replicas):
            raise Error("an engine is restarting; try again when it is back", "UNAVAILABLE")

    async def control(self, message: ControlCall) -> str:
        """Returns why the engines refused, or "". Any that fails an update which another has made is started again."""
        self.check_all_up()
        answers = await asyncio.gather(*[replica.control(message) for replica in self.replicas])
        if isinstance(message, Update) and "" in answers:
            for replica, answer in zip(self.replicas, answers, strict=True):
                if answer and replica.process:
                    logger.error("Replica %d could not load the weights that another has: %s", replica.index, answer)
                    replica.process.kill()
            return ""
        if None in answers:
            raise Error("an engine was lost before it had done that; the server's log has the cause", "UNAVAILABLE")
        return next(filter(None, answers), "")

    def choose(self, spec: RequestSpec) -> Replica:
        """Returns the replica for a request. It is one without an engine only if no engine accepts requests."""
        candidates = [replica for replica in self.replicas if replica.journal.accepting] or self.replicas
        if len(self.replicas) == 1:
            return candidates[0]
        for replica in candidates:
            if spec.transfer in replica.transfer_buffers.by_id:
                return replica
        loads = {replica: replica.journal.load + len(replica.transfer_buffers.by_id) for replica in candidates}
        return self._affinity.choose(spec, loads)

    def send(self, command: Command) -> None:
        for replica in self.replicas if isinstance(command, Cancel) else [self.choose(command)]:
            replica.journal.send(command)

    def drop_unused_adapters(self) -> None:
        """An engine in quarantine may run a sample whose call has ended, so it keeps its adapters until next time."""
        for replica in self.replicas:
            if replica.feed and replica.journal.accepting:
                replica.feed.drop_unused()

    def attach(self, replica: Replica, process: EngineProcess) -> None:
        replica.process = process
        replica.feed = AdapterFeed(process.send, self._adapters)
        replica.journal.attach(replica.feed.send)
        replica.transfer_buffers.attach(process.send)
        self._move_stranded()

    def receive(self, replica: Replica, outputs: EngineOutputs) -> EngineOutputs:
        """Returns one engine's outputs as the requests should see them, with the figures of all engines."""
        replica.stats = outputs.stats
        in_quarantine = not replica.journal.accepting
        outputs = replica.journal.receive(outputs)
        for answer in outputs.control_replies:
            if replica.unanswered:  # or the server is stopping, and has abandoned it
                replica.unanswered.popleft().set_result(answer)
        replica.transfer_buffers.receive(outputs.transfer_messages)
        if in_quarantine:
            self._move_stranded()
        return replace(outputs, stats=self.stats())

    def detach(self, replica: Replica) -> Culprit | None:
        totals = Stats(**{name: getattr(replica.stats, name) for name in _TOTALS})
        replica.earlier = _sum([replica.earlier, totals])
        replica.stats = Stats(pages_total=replica.stats.pages_total)
        replica.process = None
        replica.abandon_waits()
        self._affinity.forget(replica)
        culprit = replica.journal.detach()
        self._move_stranded()
        return culprit

    def _move_stranded(self) -> None:
        if any(replica.journal.accepting for replica in self.replicas):
            stopped = [replica.journal for replica in self.replicas if not replica.journal.accepting]
            for entry in [entry for journal in stopped for entry in journal.release_movable()]:
                self.choose(entry.spec).journal.adopt(entry)


def _sum(parts: Iterable[Stats]) -> Stats:
    return Stats(*map(sum, zip(*map(astuple, parts), strict=True)))
