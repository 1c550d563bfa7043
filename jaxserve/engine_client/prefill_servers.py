"""A decode server's calls to its prefill servers."""

import logging
import time
from dataclasses import dataclass

import grpc

from jaxserve.config.options import Options
from jaxserve.core.messages import RequestSpec, Reserved
from jaxserve.engine_client.affinity import Affinity
from jaxserve.engine_client.kv_buffers import TransferBuffer
from jaxserve.rpc.connection import Connection
from jaxserve.utils.errors import brief
from jaxserve.v1 import handoff_pb2 as pb
from jaxserve.v1.handoff_pb2_grpc import HandoffServiceStub

logger = logging.getLogger(__name__)

REST_SECONDS = 5  # for which a server that has failed is not asked
CHANNEL = (
    ("grpc.lb_policy_name", "round_robin"),  # over a name's addresses
    ("grpc.max_reconnect_backoff_ms", 1000 * REST_SECONDS),
)
Code = grpc.StatusCode
REFUSALS = Code.FAILED_PRECONDITION, Code.UNAUTHENTICATED, Code.UNIMPLEMENTED  # which only an operator can mend
FAULTS = Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, *REFUSALS


@dataclass(eq=False)
class Server:
    connection: Connection
    stub: HandoffServiceStub
    calls: int = 0
    rests_until: float = 0
    quiet_until: float = 0  # in the log


class PrefillServers:
    def __init__(self, options: Options) -> None:
        """Over TLS, this server shows its own certificate if it has one."""
        self.seconds, self._servers = options.handoff_seconds, list[Server]()
        own = (options.tls_cert, options.tls_key) if options.prefill_tls_ca else ()
        for address in dict.fromkeys(options.prefill_server):
            connection = Connection(address, options.handoff_key[0], False, options.prefill_tls_ca, *own)
            self._servers.append(Server(connection, HandoffServiceStub(connection.open(grpc.aio, CHANNEL))))

    def __bool__(self) -> bool:
        return bool(self._servers)

    async def fill(
        self, transfer: TransferBuffer, spec: RequestSpec, wanted: Reserved, affinity: Affinity[Server], deadline: float
    ) -> str:
        """Ask one server after another, until the time is up. Returns the outcome."""
        request = pb.PrefillRequest(
            token_ids=spec.prompt,
            cache_salt=spec.cache_scope,
            priority=spec.priority,
            first_page=wanted.first_page,
            identity=wanted.identity,
        )
        untried, outcome = list(self._servers), "failed"
        while (now := time.monotonic()) < deadline and (untried := [one for one in untried if one.rests_until <= now]):
            untried.remove(server := affinity.choose(spec, {one: one.calls for one in untried}))
            try:
                return "done" if await _fetch(server, request, deadline - now, transfer, wanted.pieces) else "failed"
            except grpc.aio.AioRpcError as error:
                outcome = "refused" if error.code() in REFUSALS else "failed"
                _log(server, error)
                if error.code() in FAULTS:
                    server.rests_until = time.monotonic() + REST_SECONDS
                elif error.code() != Code.RESOURCE_EXHAUSTED:  # the prompt may be the cause, so no other server gets it
                    break
        return outcome


async def _fetch(
    server: Server, request: pb.PrefillRequest, seconds: float, transfer: TransferBuffer, pieces: int
) -> bool:
    call = server.stub.Prefill(request, timeout=seconds, metadata=server.connection.metadata)
    server.calls += 1
    try:
        for number in range(pieces):
            if (reply := await call.read()) is grpc.aio.EOF:
                return False
            transfer.write(number, reply.piece)
        return await call.read() is grpc.aio.EOF
    finally:
        server.calls -= 1
        call.cancel()


def _log(server: Server, error: grpc.aio.AioRpcError) -> None:
    if server.quiet_until <= time.monotonic():
        server.quiet_until = time.monotonic() + REST_SECONDS
        remedies = {Code.UNIMPLEMENTED: "start it with --role prefill", Code.UNAUTHENTICATED: "check --handoff-key"}
        fields = {"server": server.connection.address, "code": error.code().name}
        fields["cause"] = remedies.get(error.code()) or brief(error.details())
        level = logging.ERROR if error.code() in REFUSALS else logging.WARNING
        logger.log(level, "A prefill server gave no KV", extra={"fields": fields})
