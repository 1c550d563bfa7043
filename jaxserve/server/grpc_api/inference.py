"""`jaxserve.v1.InferenceService`."""

from functools import partial

from msgspec import to_builtins
from msgspec.structs import asdict

from jaxserve.core.defaults import options_in_force
from jaxserve.processing import sizes
from jaxserve.rpc import convert
from jaxserve.server.grpc_api.statuses import Context, rpc, tenant_of, write
from jaxserve.server.http_api import in_memory
from jaxserve.server.state import ServerState
from jaxserve.utils.version import VERSION
from jaxserve.v1 import inference_pb2 as pb


class InferenceService:
    def __init__(self, server_state: ServerState) -> None:
        self._server_state = server_state

    @rpc
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        with self._server_state.tracker(
            "grpc", tenant_of(context, self._server_state.keys), request.request_id
        ) as tracker:
            async with tracker.generate(
                [convert.prompt_from_proto(request, tracker.engine.ready.shapes.context)],
                convert.sampling_from_proto(request.sampling),
                priority=request.priority,
                cache_salt=request.cache_salt,
            ) as stream:
                lanes = self._server_state.started_engine.lanes
                untold = not request.request_id
                async for chunk in stream:
                    if chunk.prompt_logprobs:  # which may be long enough to hold up every other stream
                        size = sizes.RENDERED_LOGPROB * sizes.count_logprobs(chunk.prompt_logprobs)
                        message = await lanes.in_thread(size, partial(convert.chunk_to_proto, chunk))
                    else:
                        message = convert.chunk_to_proto(chunk)
                    if untold:
                        message.request_id, untold = tracker.request_id, False
                    await write(context, message)

    @rpc
    async def Complete(self, request: pb.CompleteRequest, context: Context) -> pb.CompleteResponse:
        reply = await in_memory.post(
            self._server_state, tenant_of(context, self._server_state.keys), request.url, request.body
        )
        return pb.CompleteResponse(body=reply.body, fingerprint=reply.fingerprint)

    @rpc
    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        self._server_state.started_engine.abort(tenant_of(context, self._server_state.keys), request.request_id)
        return pb.AbortResponse()

    @rpc
    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        engine = self._server_state.engine
        prompt = convert.prompt_from_proto(request, engine.ready.shapes.context)
        return pb.TokenizeResponse(ids=await engine.tokenize(prompt))

    @rpc
    async def GetInfo(self, request: pb.GetInfoRequest, context: Context) -> pb.GetInfoResponse:
        engine = self._server_state.engine
        ready = engine.ready
        return pb.GetInfoResponse(
            model=engine.model.name,
            max_model_len=ready.shapes.context,
            vocab_size=engine.model.start.vocab_size,
            platform=ready.platform,
            attention=ready.attention,
            kernels=ready.kernels,
            devices=ready.devices * len(engine.router.replicas),
            version=VERSION,
            options=options_in_force(engine.model.start.options, ready.shapes, ready.dtype),
            weight_bytes=ready.weight_bytes,
            kv_bytes_per_token=ready.kv_bytes_per_token,
            fingerprint=engine.fingerprint,
        )

    @rpc
    async def GetStats(self, request: pb.GetStatsRequest, context: Context) -> pb.GetStatsResponse:
        return pb.GetStatsResponse(**asdict(self._server_state.started_engine.stats()))

    @rpc
    async def UpdateWeights(self, request: pb.UpdateWeightsRequest, context: Context) -> pb.UpdateWeightsResponse:
        await self._server_state.engine.updates.load(request.path)
        return pb.UpdateWeightsResponse()

    @rpc
    async def WatchSteps(self, request: pb.WatchStepsRequest, context: Context) -> None:
        with self._server_state.engine.watch_steps() as watch:
            await context.send_initial_metadata(())
            while True:
                await write(context, pb.WatchStepsResponse(steps=to_builtins(await watch.read())))
