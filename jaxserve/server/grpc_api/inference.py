"""Serves jaxserve's own API: `InferenceService`, and the `HandoffService` that only a prefill server has."""

import asyncio
from functools import partial

from msgspec import to_builtins
from msgspec.structs import asdict

from jaxserve.core.defaults import options_in_force
from jaxserve.core.outputs import PooledChunk
from jaxserve.core.params import SamplingParams
from jaxserve.processing import sizes
from jaxserve.rpc import convert
from jaxserve.server.grpc_api.service import Context, Service, rpc, write
from jaxserve.server.http_api import in_memory
from jaxserve.utils import limits
from jaxserve.utils.errors import Error
from jaxserve.utils.version import VERSION
from jaxserve.v1 import handoff_pb2
from jaxserve.v1 import inference_pb2 as pb


class InferenceService(Service):
    @rpc
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        with self.server_state.tracker.track("grpc", self.tenant(context), request.request_id) as record:
            engine = self.server_state.engine
            async with engine.generate(
                [convert.prompt_from_proto(request, engine.ready.shapes.context)],
                convert.sampling_from_proto(request.sampling),
                record,
                priority=request.priority,
                cache_salt=request.cache_salt,
                adapter=request.adapter,
            ) as stream:
                is_first = True
                async for chunk in stream:
                    if chunk.prompt_logprobs:  # which may be long enough to hold up every other stream
                        size = sizes.RENDERED_LOGPROB * sizes.count_logprobs(chunk.prompt_logprobs)
                        message = await engine.run_in_thread(size, partial(convert.chunk_to_proto, chunk))
                    else:
                        message = convert.chunk_to_proto(chunk)
                    if is_first:
                        message.request_id = "" if request.request_id else record.request_id
                        message.prompt_token_ids.extend(stream.prompts[0] if request.return_prompt_token_ids else ())
                        is_first = False
                    await write(context, message)

    @rpc
    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        with self.server_state.tracker.track("grpc", self.tenant(context), request.request_id) as record:
            engine = self.server_state.engine
            pooler = engine.model.pooler
            params = convert.embedding_params_from_proto(request.params)
            inputs = convert.embedding_inputs_from_proto(request, engine.ready.shapes.context)

            def to_proto(chunk: PooledChunk) -> pb.Embedding:
                usage = convert.chunk_to_proto(chunk).usage
                values = pooler.embedding(chunk.pooled, params).tolist()
                return pb.Embedding(values=values, usage=usage, weights_version=chunk.weights_version)

            async with engine.generate(
                pooler.embedding_inputs(inputs, params),
                SamplingParams(),
                record,
                priority=request.priority,
                cache_salt=request.cache_salt,
                adapter=request.adapter,
            ) as stream:
                embeddings = await stream.collect_pooled(to_proto)
            return pb.EmbedResponse(embeddings=embeddings, weights_version=record.weights_version)

    @rpc
    async def Complete(self, request: pb.CompleteRequest, context: Context) -> pb.CompleteResponse:
        reply = await in_memory.post(self.server_state, self.tenant(context), request.url, request.body)
        return pb.CompleteResponse(body=reply.body, fingerprint=reply.fingerprint)

    @rpc
    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        self.server_state.started_engine.abort(self.tenant(context), request.request_id)
        return pb.AbortResponse()

    @rpc
    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        engine = self.server_state.engine
        prompt = convert.prompt_from_proto(request, engine.ready.shapes.context)
        return pb.TokenizeResponse(ids=await engine.tokenize(prompt, self.tenant(context)))

    @rpc
    async def GetInfo(self, request: pb.GetInfoRequest, context: Context) -> pb.GetInfoResponse:
        engine = self.server_state.engine
        ready = engine.ready
        return pb.GetInfoResponse(
            model=engine.model.name,
            max_model_len=ready.shapes.context,
            vocab_size=engine.model.start.vocab_size,
            platform=ready.platform,
            attention=ready.attention,
            kernels=ready.kernels,
            devices=ready.devices * engine.replicas,
            version=VERSION,
            options=options_in_force(engine.model.start.options, ready.shapes, ready.dtype),
            weight_bytes=ready.weight_bytes,
            kv_bytes_per_token=ready.kv_bytes_per_token,
            fingerprint=engine.fingerprint,
            adapters=engine.adapter_fingerprints(),
            weights_version=engine.weights_version,
        )

    @rpc
    async def GetStats(self, request: pb.GetStatsRequest, context: Context) -> pb.GetStatsResponse:
        return pb.GetStatsResponse(**asdict(self.server_state.started_engine.stats()))

    @rpc
    async def UpdateWeights(self, request: pb.UpdateWeightsRequest, context: Context) -> pb.UpdateWeightsResponse:
        given = request.version if request.HasField("version") else None
        engine = self.server_state.engine_to_change(self.tenant(context))
        version = await engine.update_weights(request.path, pause=request.pause, version=given)
        return pb.UpdateWeightsResponse(weights_version=version)

    @rpc
    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.LoadAdapterResponse:
        engine = self.server_state.engine_to_change(self.tenant(context))
        await engine.load_adapter(request.name, request.path, replacing=request.replace)
        return pb.LoadAdapterResponse()

    @rpc
    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        self.server_state.engine_to_change(self.tenant(context)).unload_adapter(request.name)
        return pb.UnloadAdapterResponse()

    @rpc
    async def WatchSteps(self, request: pb.WatchStepsRequest, context: Context) -> None:
        with self.server_state.engine.watch_steps() as watch:
            await context.send_initial_metadata(())
            while True:
                await write(context, pb.WatchStepsResponse(steps=to_builtins(await watch.read())))


class HandoffService(Service):
    @rpc
    async def Prefill(self, request: handoff_pb2.PrefillRequest, context: Context) -> None:
        with self.server_state.tracker.track("handoff", request.tenant[: limits.LABEL_CHARACTERS]) as record:
            engine = self.server_state.engine
            seconds = engine.model.start.options.handoff_seconds
            if len(request.token_ids) > (most := engine.ready.shapes.context):
                message = f"the prompt is longer than this prefill server's context of {most} tokens"
                raise Error(message, "RESOURCE_EXHAUSTED")
            ids = list(request.token_ids)
            kv = engine.prefill(
                ids, record, request.priority, request.cache_salt, request.first_page, request.identity, request.adapter
            )
            try:
                async with asyncio.timeout(seconds), kv as chunks:
                    async for data in chunks:
                        await write(context, handoff_pb2.PrefillResponse(piece=data))
            except TimeoutError:
                raise Error(f"the handoff outlasted --handoff-seconds {seconds:g}", "DEADLINE_EXCEEDED") from None
