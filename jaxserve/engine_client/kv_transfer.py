"""Hands KV between servers. A decode server fetches a prompt's KV from a prefill server before its engine sees it.

Whatever goes wrong, the request is submitted all the same, and the engine computes what has not arrived.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import grpc
from msgspec.structs import replace

from jaxserve.config.options import Options
from jaxserve.core.messages import Cancel, Command, EngineOutput, RequestSpec, Reserved, Start
from jaxserve.core.shapes import Shapes
from jaxserve.engine_client.affinity import Affinity
from jaxserve.engine_client.kv_buffers import TransferBuffer
from jaxserve.engine_client.router import Router
from jaxserve.rpc.connection import Connection
from jaxserve.utils.errors import Error, brief
from jaxserve.v1 import handoff_pb2 as pb
from jaxserve.v1.handoff_pb2_grpc import HandoffServiceStub

logger = logging.getLogger(__name__)

OUTCOMES = "done", "unneeded", "no_room", "refused", "failed"
REST_SECONDS = 5  # for which a server that has failed is not asked
CHANNEL = (
    ("grpc.lb_policy_name", "round_robin"),  # over a name's addresses
    ("grpc.max_reconnect_backoff_ms", 1000 * REST_SECONDS),
)
Code = grpc.StatusCode
REFUSALS = Code.FAILED_PRECONDITION, Code.UNAUTHENTICATED, Code.UNIMPLEMENTED  # which only an operator can mend
FAULTS = Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, *REFUSALS


@dataclass(eq=False)
class PrefillServer:
    connection: Connection
    stub: HandoffServiceStub
    calls: int = 0
    rests_until: float = 0
    quiet_until: float = 0  # before which no more of its failures are logged


def connect_prefill_servers(options: Options) -> list[PrefillServer]:
    # Over TLS, this server shows its own certificate if it has one.
    own = (options.tls_cert, options.tls_key) if options.prefill_tls_ca else ()
    servers = []
    for address in dict.fromkeys(options.prefill_server):
        connection = Connection(address, options.handoff_key[0], False, options.prefill_tls_ca, *own)
        servers.append(PrefillServer(connection, HandoffServiceStub(connection.open(grpc.aio, CHANNEL))))
    return servers


async def _fetch(
    server: PrefillServer, request: pb.PrefillRequest, seconds: float, buffer: TransferBuffer, chunks: int
) -> bool:
    call = server.stub.Prefill(request, timeout=seconds, metadata=server.connection.metadata)
    server.calls += 1
    try:
        for number in range(chunks):
            if (reply := await call.read()) is grpc.aio.EOF:
                return False
            buffer.write(number, reply.piece)
        return await call.read() is grpc.aio.EOF
    finally:
        server.calls -= 1
        call.cancel()


def _log(server: PrefillServer, error: grpc.aio.AioRpcError) -> None:
    if server.quiet_until <= time.monotonic():
        server.quiet_until = time.monotonic() + REST_SECONDS
        remedies = {Code.UNIMPLEMENTED: "start it with --role prefill", Code.UNAUTHENTICATED: "check --handoff-key"}
        fields = {"server": server.connection.address, "code": error.code().name}
        fields["cause"] = remedies.get(error.code()) or brief(error.details())
        level = logging.ERROR if error.code() in REFUSALS else logging.WARNING
        logger.log(level, "A prefill server gave no KV", extra={"fields": fields})


class KVTransferClient:
    def __init__(self, router: Router, servers: Sequence[PrefillServer], start: Start, shapes: Shapes) -> None:
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self._router = router
        self._servers = servers
        self._affinity = Affinity[PrefillServer](shapes)
        self._shortest = shapes.ridge_tokens
        # A prefill server gets all of a prompt but its last token, which gives the same KV only up to this length.
        self._longest = start.spec.longest_sharing_prompt
        self._seconds = start.options.handoff_seconds
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by request, until its first output

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def send(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self._end(command.id)
        elif self._servers:
            needs_only_kv = command.sampling.prompt_logprobs is None and not command.pooling
            if self._shortest < len(command.prompt) <= self._longest and needs_only_kv:
                self._tasks[command.id] = asyncio.create_task(self._fetch_and_submit(command))
                return
            self.outcomes["unneeded"] += 1
        self._router.send(command)

    def receive(self, outputs: Iterable[EngineOutput]) -> None:
        for output in outputs if self._tasks else ():
            self._end(output.id)

    def _end(self, id: int) -> None:
        if task := self._tasks.pop(id, None):
            task.cancel()

    async def _fetch_and_submit(self, spec: RequestSpec) -> None:
        with ExitStack() as held:
            outcome = "failed"
            try:
                buffer = held.enter_context(self._router.choose(spec).transfer_buffers.reserve(spec))
                spec = replace(spec, transfer=buffer.id)
                outcome = await self._fill(buffer, spec)
            except Error:  # the engine was lost
                pass
            except Exception:
                logger.exception("A handoff failed")
            self.outcomes[outcome] += 1
            # The engine declines to reserve for a request that would be late, and then refuses it.
            self._router.send(spec if outcome == "unneeded" else spec.accepted())
            await asyncio.Future()  # the engine takes the buffer only once a grammar has compiled

    async def _fill(self, buffer: TransferBuffer, spec: RequestSpec) -> str:
        """Asks one server after another for the KV, until the time is up, and returns one of `OUTCOMES`."""
        deadline = time.monotonic() + self._seconds
        try:
            wanted = await asyncio.wait_for(buffer.read(Reserved), self._seconds)
        except TimeoutError:
            return "no_room"
        if not wanted.chunks:
            return "no_room" if wanted.no_room else "unneeded"
        request = pb.PrefillRequest(
            token_ids=spec.prompt,
            cache_salt=spec.cache_scope,
            priority=spec.priority,
            tenant=spec.tenant,
            adapter=spec.adapter,
            first_page=wanted.first_page,
            identity=wanted.identity,
        )
        untried = list(self._servers)
        outcome = "failed"
        while (now := time.monotonic()) < deadline and (untried := [one for one in untried if one.rests_until <= now]):
            untried.remove(server := self._affinity.choose(spec, {one: one.calls for one in untried}))
            try:
                return "done" if await _fetch(server, request, deadline - now, buffer, wanted.chunks) else "failed"
            except grpc.aio.AioRpcError as error:
                outcome = "refused" if error.code() in REFUSALS else "failed"
                _log(server, error)
                if error.code() in FAULTS:
                    server.rests_until = time.monotonic() + REST_SECONDS
                elif error.code() != Code.RESOURCE_EXHAUSTED:  # the prompt may be the cause, so no other server gets it
                    break
        return outcome


def check_reserved(reserved: Reserved, decode_identity: Mapping[str, str]) -> None:
    """Raises unless this prefill server has room for the KV, and the decode server can use it."""
    for name, value in reserved.identity.items():
        if decode_identity.get(name) != value:
            found = f"the prefill server has {value}, and the decode server {brief(decode_identity.get(name), 40)}"
            raise Error(f"the servers differ in {name}: {found}", "FAILED_PRECONDITION")
    if not reserved.chunks:
        raise Error("the prompt's KV does not fit this prefill server's --swap-space", "RESOURCE_EXHAUSTED")
