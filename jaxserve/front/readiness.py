"""Whether the server can take work, as every protocol reports it."""

from grpc_health.v1 import health, health_pb2

from jaxserve.core.errors import Error
from jaxserve.front.engine_client import EngineClient
from jaxserve.v1 import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name


class Readiness:
    def __init__(self) -> None:
        self.health = health.aio.HealthServicer()
        self._state: EngineClient | str = "the server is starting"

    @property
    def engine(self) -> EngineClient:
        if isinstance(self._state, str):
            raise Error(self._state, "UNAVAILABLE")
        return self._state

    async def set(self, state: EngineClient | str) -> None:
        """Serve with this engine, or refuse for this reason. Health flips before any open stream ends."""
        before, self._state = self._state, state
        status = health_pb2.HealthCheckResponse
        for name in "", SERVICE:
            await self.health.set(name, status.NOT_SERVING if isinstance(state, str) else status.SERVING)
        if isinstance(before, EngineClient):
            before.close(str(state))
