"""Holds what all protocols share: the keys, the memory budget, the metrics, and whether the server takes work."""

import asyncio

from grpc_health.v1 import health, health_pb2

from jaxserve.config.options import Options
from jaxserve.engine_client.client import EngineClient
from jaxserve.processing.memory_budget import MemoryBudget, budget_bytes
from jaxserve.processing.tenants import Tenants, without_keys
from jaxserve.server.metrics import Metrics
from jaxserve.server.request_tracker import RequestTracker
from jaxserve.server.response_store import ResponseStore
from jaxserve.server.security import Keys
from jaxserve.utils.errors import Error


class ServerState:
    def __init__(self, options: Options) -> None:
        self.health = health.aio.HealthServicer()
        self.services = [""]  # the names that `health` answers for
        self.keys = Keys(options.api_key)
        self._tenants = Tenants(without_keys(options))  # which refuses a mistaken setting before the engine starts
        self.budget = MemoryBudget(budget_bytes(options))
        self.metrics = Metrics()
        self.metrics.held.set_function(lambda: self.budget.total)
        self.responses = ResponseStore(round(options.response_store_memory * 2**30), options.response_store_seconds)
        self.metrics.stored.set_function(lambda: self.responses.size)
        self.tracker = RequestTracker(self.metrics, options.log_requests)
        self.handoff_keys = Keys(options.handoff_key) if options.role == "prefill" else None
        self._options = options
        self._engine: EngineClient | None = None
        self._reason: str | None = "the server is warming up"
        self.stopping = False

    @property
    def serving(self) -> bool:
        """Says what health checks are told. A drain takes calls for a while after this turns false."""
        return self._reason is None and not self.stopping

    @property
    def engine(self) -> EngineClient:
        """Returns the engine for new work, or raises if the server takes none."""
        if self._reason:
            raise Error(self._reason, "UNAVAILABLE")
        return self.started_engine

    @property
    def healthy_engine(self) -> EngineClient:
        """Returns the engine for a health check, or raises as soon as a drain begins."""
        if not self.serving:
            raise Error(self._reason or "the server is stopping", "UNAVAILABLE")
        return self.started_engine

    @property
    def started_engine(self) -> EngineClient:
        """Returns the engine even during a restart or a drain, which open requests outlast. Raises before the start."""
        if self._engine is None:
            raise Error(str(self._reason), "UNAVAILABLE")
        return self._engine

    def engine_to_change(self, tenant: str) -> EngineClient:
        """Returns the engine for a change of the weights or adapters, or raises if this tenant may not make one."""
        options = self._options
        is_only_tenant = len(set(options.api_key)) <= 1 and not options.tls_client_ca
        may_change = self._tenants.is_admin(tenant) if options.admin_tenant else is_only_tenant
        if options.allow_weight_updates and not may_change:
            message = "all tenants share the weights and adapters, so only one named in --admin-tenant may change them"
            raise Error(message, "PERMISSION_DENIED")
        return self.engine

    def check_key(self, key: str, how_to_send: str, keys: Keys | None = None) -> None:
        if not (keys or self.keys).accept(key):
            self.metrics.unauthenticated.inc()
            raise Error(f"the API key is missing or wrong; send `{how_to_send}`", "UNAUTHENTICATED")

    async def open(self, engine: EngineClient) -> None:
        self._engine = self.metrics.engine = engine
        if not self.stopping:
            await self._announce(None)

    async def refuse(self, reason: str) -> None:
        """Refuses new work until `open`. Open streams are left alone."""
        if not self.stopping:
            await self._announce(reason)

    async def drain(self) -> None:
        """Flips health, gives proxies time to notice, refuses for good, and returns when the open calls have ended."""
        self.stopping = True
        if self._reason is None and self._options.drain_delay_seconds:
            await self._announce(None)
            await asyncio.sleep(self._options.drain_delay_seconds)
        await self._announce("the server is stopping")
        while self.tracker.in_flight:
            await asyncio.sleep(0.05)

    async def close(self, reason: str) -> None:
        """Refuses for good, and ends the open calls. Health flips first."""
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
