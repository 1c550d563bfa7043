"""`jaxserve.v1.InferenceService`, and the gRPC server that carries it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from msgspec import to_builtins
from msgspec.structs import asdict

from jaxserve.core import limits
from jaxserve.core.defaults import options_in_force
from jaxserve.core.errors import Error, QueueFull
from jaxserve.core.version import VERSION
from jaxserve.front.readiness import SERVICE, Readiness
from jaxserve.rpc import convert
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1 import inference_pb2_grpc

type Context = grpc.aio.ServicerContext[Any, Any]

# gRPC ignores a misspelt name, so each of these has a test of its effect.
OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server binds the same port without an error
    "grpc.max_receive_message_length": limits.MESSAGE_BYTES,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 5000,  # half the promised 10 s, for jitter
    # Past these, gRPC cancels part of a burst. The waiting queue is our limit, and it refuses with a reason.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 100_000,
}


def _rpc[R](handler: Callable[[Any, Any, Context], Awaitable[R]]) -> Callable[[Any, Any, Context], Awaitable[R]]:
    """Turn our errors into statuses."""

    @wraps(handler)
    async def guarded(self: Any, request: Any, context: Context) -> R:
        try:
            return await handler(self, request, context)
        except Error as error:
            trailers = [(convert.PUSHBACK, f"{error.retry_seconds * 1000:.0f}")] if isinstance(error, QueueFull) else []
            await context.abort(grpc.StatusCode[error.code], str(error), tuple(trailers))

    return guarded


class InferenceService:
    def __init__(self, readiness: Readiness) -> None:
        self._readiness = readiness

    @_rpc
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        # This writes and does not yield: gRPC never closes a cancelled generator, which would leave its request live.
        engine = self._readiness.engine
        async with engine.generate(
            convert.prompt_from_proto(request, engine.ready.shapes.context),
            convert.sampling_from_proto(request.sampling),
            request_id=request.request_id,
            priority=request.priority,
            cache_salt=request.cache_salt,
        ) as stream:
            untold = not request.request_id
            async for chunk in stream:
                if chunk.prompt_logprobs:  # which may be long enough to hold up every other stream
                    message = await asyncio.to_thread(convert.chunk_to_proto, chunk)
                else:
                    message = convert.chunk_to_proto(chunk)
                if untold:
                    message.request_id, untold = stream.request_id, False
                await context.write(message)

    @_rpc
    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        self._readiness.engine.calls.abort(request.request_id)
        return pb.AbortResponse()

    @_rpc
    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        engine = self._readiness.engine
        prompt = convert.prompt_from_proto(request, engine.ready.shapes.context)
        return pb.TokenizeResponse(ids=await engine.tokenize(prompt))

    @_rpc
    async def GetInfo(self, request: pb.GetInfoRequest, context: Context) -> pb.GetInfoResponse:
        engine = self._readiness.engine
        ready = engine.ready
        return pb.GetInfoResponse(
            model=engine.model.name,
            max_model_len=ready.shapes.context,
            vocab_size=engine.model.start.vocab_size,
            platform=ready.platform,
            attention=ready.attention,
            devices=ready.devices,
            version=VERSION,
            options=options_in_force(engine.model.start.options, ready.shapes, ready.dtype),
            weight_bytes=ready.weight_bytes,
            kv_bytes_per_token=ready.kv_bytes_per_token,
        )

    @_rpc
    async def GetStats(self, request: pb.GetStatsRequest, context: Context) -> pb.GetStatsResponse:
        return pb.GetStatsResponse(**asdict(self._readiness.engine.calls.stats()))

    @_rpc
    async def WatchSteps(self, request: pb.WatchStepsRequest, context: Context) -> None:
        with self._readiness.engine.watch_steps() as watch:
            await context.send_initial_metadata(())
            while True:
                await context.write(pb.WatchStepsResponse(steps=to_builtins(await watch.read())))


def make_server(readiness: Readiness) -> grpc.aio.Server:
    server = grpc.aio.server(options=list(OPTIONS.items()))
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(InferenceService(readiness), server)
    health_pb2_grpc.add_HealthServicer_to_server(readiness.health, server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return server
