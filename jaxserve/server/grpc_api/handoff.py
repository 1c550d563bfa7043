"""`jaxserve.v1.HandoffService`, which only a prefill server has."""

import asyncio
from collections.abc import Mapping

from msgspec.structs import replace

from jaxserve.core.messages import KVChunk, Reserved
from jaxserve.core.params import SamplingParams
from jaxserve.server.grpc_api.statuses import Context, rpc, write
from jaxserve.server.request_tracker import RequestTracker
from jaxserve.server.state import ServerState
from jaxserve.utils.errors import Error, brief
from jaxserve.v1 import handoff_pb2 as pb

ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0, repetition_penalty=1)  # which is thrown away


class HandoffService:
    def __init__(self, server_state: ServerState) -> None:
        self._server_state = server_state

    @rpc
    async def Prefill(self, request: pb.PrefillRequest, context: Context) -> None:
        # The decode server has put its caller's tenant into the salt.
        with self._server_state.tracker("handoff", tenant="") as tracker:
            seconds = tracker.engine.model.start.options.handoff_seconds
            try:
                async with asyncio.timeout(seconds):
                    await _prefill(tracker, request, context)
            except TimeoutError:
                raise Error(f"the handoff outlasted --handoff-seconds {seconds:g}", "DEADLINE_EXCEEDED") from None


async def _prefill(tracker: RequestTracker, request: pb.PrefillRequest, context: Context) -> None:
    engine = tracker.engine
    if len(request.token_ids) > (most := engine.ready.shapes.context):
        raise Error(f"the prompt is longer than this prefill server's context of {most} tokens", "RESOURCE_EXHAUSTED")
    ids = list(request.token_ids)
    (job,) = await tracker.accept([ids[:-1]], ONE_TOKEN, request.priority, request.cache_salt)
    with engine.router.choose(job.spec).transfer_buffers.reserve(
        replace(job.spec, prompt=ids), request.first_page
    ) as transfer:
        with engine.waiting():
            reserved = await transfer.read(Reserved)
        _check_identity(request.identity, reserved.identity)
        if not reserved.pieces:
            raise Error("the prompt's KV does not fit this prefill server's --swap-space", "RESOURCE_EXHAUSTED")
        with tracker.open([job._replace(spec=replace(job.spec, transfer=transfer.id))]):
            for _ in range(reserved.pieces):
                await write(context, pb.PrefillResponse(piece=(await transfer.read(KVChunk)).data))


def _check_identity(theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            found = f"the prefill server has {value}, and the decode server {brief(theirs.get(name), 40)}"
            raise Error(f"the servers differ in {name}: {found}", "FAILED_PRECONDITION")
