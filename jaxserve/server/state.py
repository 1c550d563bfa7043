"""The way in to the engine, for every protocol: who may enter, whether the server takes work, and who is inside."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from grpc_health.v1 import health, health_pb2

from jaxserve.config.options import Options
from jaxserve.engine_client.client import EngineClient
from jaxserve.processing.memory_budget import MemoryBudget, budget_bytes
from jaxserve.server.metrics import Metrics
from jaxserve.server.request_tracker import RequestTracker
from jaxserve.server.security import Keys
from jaxserve.utils.errors import Error


class ServerState:
    def __init__(self, options: Options) -> None:
        self.health = health.aio.HealthServicer()
        self.services = [""]  # the names that `health` answers for
        self.keys = Keys(options.api_key)
        self.budget = MemoryBudget(budget_bytes(options))
        self.metrics = Metrics()
        self.metrics.held.set_function(lambda: self.budget.total)
        self.handoff_keys = Keys(options.handoff_key) if options.role == "prefill" else None
        self._options = options
        self._engine: EngineClient | None = None
        self._reason: str | None = "the server is warming up"
        self.stopping = False
        self._holds = 0

    @property
    def serving(self) -> bool:
        """What health checks are told. A drain takes calls for a while after this turns false."""
        return self._reason is None and not self.stopping

    @property
    def engine(self) -> EngineClient:
        """For new work. Raises unless the server takes it."""
        if self._reason:
            raise Error(self._reason, "UNAVAILABLE")
        return self.started_engine

    @property
    def healthy_engine(self) -> EngineClient:
        """For health checks. Raises as soon as a drain begins."""
        if not self.serving:
            raise Error(self._reason or "the server is stopping", "UNAVAILABLE")
        return self.started_engine

    @property
    def started_engine(self) -> EngineClient:
        """For calls about open requests, which outlast a restart and a drain. Raises only during the first start."""
        if self._engine is None:
            raise Error(str(self._reason), "UNAVAILABLE")
        return self._engine

    def check_key(self, authorization: str, keys: Keys | None = None) -> None:
        if not (keys or self.keys).accept(authorization):
            self.metrics.unauthenticated.inc()
            raise Error("the API key is missing or wrong; send `authorization: Bearer KEY`", "UNAUTHENTICATED")

    @contextmanager
    def tracker(self, protocol: str, tenant: str, request_id: str = "") -> Iterator[RequestTracker]:
        """Goes round the whole of a call that generates, so that it is counted and logged and a drain waits for it."""
        tracker = RequestTracker(protocol, tenant, request_id, lambda: self.engine, self.metrics, self._options)
        with self.hold(), tracker:
            yield tracker

    def record_refusal(self, protocol: str, error: Error) -> None:
        """Counts and logs a call that reached no handler."""
        with suppress(Error), self.tracker(protocol, tenant=""):
            raise error

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Keeps a drain waiting."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    async def open(self, engine: EngineClient) -> None:
        self._engine = self.metrics.engine = engine
        if not self.stopping:
            await self._announce(None)

    async def refuse(self, reason: str) -> None:
        """Until `open`. Open streams are left alone."""
        if not self.stopping:
            await self._announce(reason)

    async def drain(self) -> None:
        """Flip health, give proxies time to notice, refuse for good, and return when the open calls have ended."""
        self.stopping = True
        if self._reason is None and self._options.drain_delay_seconds:
            await self._announce(None)
            await asyncio.sleep(self._options.drain_delay_seconds)
        await self._announce("the server is stopping")
        while self._holds:
            await asyncio.sleep(0.05)

    async def close(self, reason: str) -> None:
        """Refuse for good, and end the open calls. Health flips first."""
        self.stopping = True
        await self._announce(reason)
        if self._engine:
            self._engine.close(reason)

    async def _announce(self, reason: str | None) -> None:
        self._reason = reason
        self.metrics.ready.set(self.serving)
        status = health_pb2.HealthCheckResponse
        for name in self.services:
            await self.health.set(name, status.SERVING if self.serving else status.NOT_SERVING)
