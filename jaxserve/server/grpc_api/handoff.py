"""Serves `jaxserve.v1.HandoffService`, which only a prefill server has."""

import asyncio

from jaxserve.server.grpc_api.service import Context, Service, rpc, write
from jaxserve.utils.errors import Error
from jaxserve.v1 import handoff_pb2 as pb


class HandoffService(Service):
    @rpc
    async def Prefill(self, request: pb.PrefillRequest, context: Context) -> None:
        # The decode server has put its caller's tenant into the salt.
        with self.server_state.tracker.track("handoff", tenant="") as record:
            engine = self.server_state.engine
            seconds = engine.model.start.options.handoff_seconds
            if len(request.token_ids) > (most := engine.ready.shapes.context):
                message = f"the prompt is longer than this prefill server's context of {most} tokens"
                raise Error(message, "RESOURCE_EXHAUSTED")
            ids = list(request.token_ids)
            kv = engine.prefill(ids, record, request.priority, request.cache_salt, request.first_page, request.identity)
            try:
                async with asyncio.timeout(seconds), kv as chunks:
                    async for data in chunks:
                        await write(context, pb.PrefillResponse(piece=data))
            except TimeoutError:
                raise Error(f"the handoff outlasted --handoff-seconds {seconds:g}", "DEADLINE_EXCEEDED") from None
