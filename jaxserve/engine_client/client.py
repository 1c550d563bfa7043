"""The engines as the protocols see them: as one, which outlives any of their processes."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from jaxserve.core.messages import EngineOutputs, Ready, Stats
from jaxserve.core.params import Prompt, SamplingParams
from jaxserve.engine_client.fingerprints import ModelFingerprint
from jaxserve.engine_client.kv_transfer import KVTransferClient
from jaxserve.engine_client.lanes import Lanes
from jaxserve.engine_client.prefill_servers import PrefillServers
from jaxserve.engine_client.recovery import CANARY, fingerprint
from jaxserve.engine_client.router import Replica, Router
from jaxserve.engine_client.step_watch import StepWatch
from jaxserve.engine_client.stream import OutputStream
from jaxserve.engine_client.tokenizing import Tokenizing, is_short
from jaxserve.engine_client.weight_update import WeightUpdater
from jaxserve.processing import sizes
from jaxserve.processing.input_processor import InputProcessor, ProcessedRequest
from jaxserve.processing.memory_budget import budget_bytes, current_account
from jaxserve.processing.output_processor import Observer, OutputProcessor, work_of
from jaxserve.processing.served_model import ServedModel
from jaxserve.text.tokenizer import USUAL, Encoding
from jaxserve.utils import limits
from jaxserve.utils.errors import Error, QueueFull

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
BARRED_SECONDS = 3600
KILLER = (
    "the engine died three times at one place in this request, the last time running it alone; do not send it again"
)


class EngineClient:
    def __init__(
        self, model: ServedModel, ready: Ready, observe: Callable[[EngineOutputs], None], servers: PrefillServers
    ) -> None:
        self.model, self.ready, self._observe = model, ready, observe
        self.router = Router(count := model.start.options.data_parallel_size, ready.shapes)
        self.handoffs = KVTransferClient(self.router, servers, ready.shapes, model.start.spec.longest_sharing_prompt)
        self.slots = count * ready.shapes.slots
        self._fingerprint = ModelFingerprint(model)
        self.updates = WeightUpdater(model, self.router, lambda: self.busy)
        share = budget_bytes(model.start.options) // limits.REQUEST_SHARES
        self._calls = OutputProcessor(self.handoffs.send, model.tokenizer, self.slots, most_unread=share)
        self._input_processor = InputProcessor(model, ready.shapes)
        self.lanes = Lanes()
        self._tokenizing = Tokenizing(self._input_processor, model, ready.shapes, self.lanes)
        self._preparing = 0
        self._watches: set[StepWatch] = set()
        self._barred: dict[bytes, float] = {}  # the fingerprints of culprits, and until when they are refused
        self._closed: str | None = None

    # For the protocols

    @property
    def fingerprint(self) -> str:
        return self._fingerprint.of(self.ready.identity)

    async def tokenize(self, prompt: Prompt, encoding: Encoding = USUAL) -> list[int]:
        """A long prompt leaves the event loop, and counts as waiting meanwhile."""
        if is_short(prompt):
            return self._input_processor.encode(prompt, encoding)
        with self.waiting():
            return await self._tokenizing.encode(prompt, encoding)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count a request as in the queue, before it is open."""
        self._check_room()
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    async def accept(
        self, prompt: Prompt, params: SamplingParams, priority: int, cache_salt: str, encoding: Encoding, tenant: str
    ) -> ProcessedRequest:
        self._check_room()
        job = self._input_processor.accept(await self.tokenize(prompt, encoding), params, priority, cache_salt, prompt)
        job = job._replace(spec=replace(job.spec, tenant=tenant))
        if job.trial:
            with self.waiting(), job.trial() as verdict:
                job = job.with_verdict(await asyncio.wrap_future(verdict))
        current_account().reserve(sizes.of_job(job))
        if self._barred and self._barred.get(fingerprint(job.spec), 0) > time.monotonic():
            raise Error(KILLER)
        return job

    @contextmanager
    def open(self, jobs: Sequence[ProcessedRequest], request_id: str, observe: Observer) -> Iterator[OutputStream]:
        self._check_room()  # others may have come since they were accepted
        stream = OutputStream(jobs, current_account())
        with ExitStack() as calls:
            calls.callback(stream.close)
            work = 0
            for job in jobs:
                call = self._calls.open(job, request_id, stream.wake, observe, earlier_work=work)
                work += work_of(job, job.samples)
                calls.callback(self._calls.close, call)
                stream.add(call)
            yield stream

    def abort(self, tenant: str, request_id: str) -> None:
        self._calls.abort(tenant, request_id)

    def stats(self) -> Stats:
        """The engines' last, but for `waiting`, which also counts what they have not seen yet."""
        stats = self.router.stats()
        return replace(stats, waiting=max(self._calls.unfinished - stats.running, 0) + self._preparing)

    @contextmanager
    def watch_steps(self) -> Iterator[StepWatch]:
        self._check_open()
        self._watches.add(watch := StepWatch())
        try:
            yield watch
        finally:
            self._watches.remove(watch)

    def _check_open(self) -> None:
        if self._closed:
            raise Error(self._closed, "UNAVAILABLE")

    def _check_room(self) -> None:
        self._check_open()
        limit = self.model.start.options.max_waiting
        if not self._calls.has_room(limit - self._preparing - self.updates.held):
            message = f"the waiting queue is full (--max-waiting {limit}); try again shortly"
            raise QueueFull(message, retry_seconds=RETRY_SECONDS)

    # For the supervisor

    @property
    def busy(self) -> bool:
        return self.router.busy or self.handoffs.busy

    def deliver(self, replica: Replica, report: EngineOutputs) -> None:
        self._observe(report)
        if report.identity is not None:
            self.ready = replace(self.ready, identity=report.identity)
        self.handoffs.receive(report.events)
        self._calls.deliver(self.router.receive(replica, report))
        if report.step and replica.index == 0:  # the steps of several would make no timeline
            for watch in self._watches:
                watch.add(report.step)

    def detach(self, replica: Replica) -> bool:
        """Its engine is lost, and its streams move or wait. True if a request is to blame, which then fails."""
        verdict = self.router.detach(replica)
        self._calls.deliver(EngineOutputs([], self.router.stats()))
        if verdict is None:
            return False
        key, ids = verdict
        now = time.monotonic()
        self._barred = {other: until for other, until in self._barred.items() if until > now} | {
            key: now + BARRED_SECONDS
        }
        names = {self._calls.fail(id, Error(KILLER)) for id in ids} - {None}
        if key != fingerprint(CANARY):
            logger.error("A request keeps killing the engine", extra={"fields": {"request_ids": list(names)}})
        return True

    def close(self, reason: str) -> None:
        """End every stream, and refuse new ones."""
        self._closed = reason
        self._tokenizing.close()
        for replica in self.router.replicas:
            replica.control_calls.detach()
            replica.transfer_buffers.detach()
        self._calls.fail_all(Error(reason, "UNAVAILABLE"))
        for watch in self._watches:
            watch.fail(Error(reason, "UNAVAILABLE"))
