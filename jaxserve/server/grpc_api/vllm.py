"""Serves `vllm.grpc.engine.VllmEngine`, for vLLM's gRPC clients and routers."""

import asyncio
import hashlib
import json
import time
import uuid
from datetime import UTC, datetime
from functools import partial
from itertools import batched, islice
from typing import Any

from jaxserve.compat import vllm_pb2 as pb
from jaxserve.core.outputs import Chunk
from jaxserve.core.params import Prompt, SamplingParams, tokens_to_keep
from jaxserve.core.pooling import EmbeddingParams, PoolingInput
from jaxserve.engine_client.stream import OutputStream
from jaxserve.processing import sizes
from jaxserve.processing.generation_config import DEFAULTED
from jaxserve.processing.memory_budget import current_account
from jaxserve.server.grpc_api import model_files, vllm_convert
from jaxserve.server.grpc_api.refusals import refuse_unsupported
from jaxserve.server.grpc_api.service import Context, Service, add_version_trailer, rpc, write
from jaxserve.server.metrics import CounterReader
from jaxserve.server.state import ServerState
from jaxserve.text.tokenizer import Encoding
from jaxserve.utils import limits
from jaxserve.utils.errors import Error, InvalidArgument
from jaxserve.utils.files import read_json_object
from jaxserve.utils.version import VERSION

ZIP_CHUNK_BYTES = 2**16  # of the tokenizer's zip in one message
RATE_SECONDS = 1  # the shortest time over which GetLoads measures a rate


def _lacking(name: str, feature: str) -> Any:
    @rpc
    async def refuse(self: object, request: pb.Unread, context: Context) -> None:
        raise Error(f"{name} is not supported, since jaxserve has no {feature}", "UNIMPLEMENTED")

    return refuse


class VllmEngine(Service):
    def __init__(self, server_state: ServerState) -> None:
        super().__init__(server_state)
        self._began = time.monotonic()
        self._counters = CounterReader(
            server_state.metrics, "generated_tokens", "prompt_tokens", "cached_prompt_tokens"
        )
        self._throughput = self._hit_rate = 0.0
        self._salts: dict[str, str] = {}  # by tenant. A flush changes one, which puts its cached pages out of reach
        self._unstarted: dict[OutputStream, int] = {}  # the prompt's length, for calls with no token yet; oldest first
        self._zip = b""
        self._zipping = asyncio.Lock()

    @rpc
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        with self.server_state.tracker.track("vllm", self.tenant(context), request.request_id) as record:
            engine = self.server_state.engine
            params = vllm_convert.sampling_of(request)
            prompt, encoding = _prompt(request, params, engine.ready.shapes.context)
            salt = self._salts.get(record.tenant, "")
            async with engine.generate([prompt], params, record, cache_salt=salt, encoding=encoding) as stream:
                replies = vllm_convert.Replies(params, len(stream.prompts[0]), request.stream)
                chunk: Chunk | None = await self._first_chunk(stream)
                if chunk and chunk.prompt_logprobs:  # which may be long enough to hold up every other stream
                    size = sizes.RENDERED_LOGPROB * sizes.count_logprobs(chunk.prompt_logprobs)
                    convert = partial(replies.set_prompt_logprobs, chunk.prompt_logprobs)
                    await engine.run_in_thread(size, convert)
                while chunk:
                    message = replies.add(chunk)  # which also keeps it for the sample's last message
                    entries = len(chunk.token_ids) + sizes.count_logprobs(chunk.logprobs)
                    current_account().add(sizes.PROTO_LOGPROB * entries)
                    if not request.stream:
                        await asyncio.sleep(0)  # there is no write to let others run
                    if request.stream and chunk.token_ids:
                        await write(context, message)
                    if request.stream and chunk.finish_reason:
                        await write(context, replies.complete(chunk.index))
                    chunk = await anext(stream, None)
            add_version_trailer(context, record)
            if not request.stream:
                for index in range(params.n or 1):
                    await write(context, replies.complete(index))

    async def _first_chunk(self, stream: OutputStream) -> Chunk:
        self._unstarted[stream] = len(stream.prompts[0])
        try:
            return await anext(stream)
        finally:
            del self._unstarted[stream]

    @rpc
    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        with self.server_state.tracker.track("vllm", self.tenant(context), request.request_id) as record:
            engine = self.server_state.engine
            ids = PoolingInput(list(request.tokenized.input_ids[: engine.ready.shapes.context + 1]))
            salt = self._salts.get(record.tenant, "")
            async with engine.generate([ids], SamplingParams(), record, cache_salt=salt) as stream:
                (pooled,) = await stream.collect_pooled(lambda chunk: chunk.pooled)
            add_version_trailer(context, record)
            vector = engine.model.pooler.embedding(pooled, EmbeddingParams()).tolist()
            return pb.EmbedResponse(embedding=vector, prompt_tokens=record.prompt_tokens, embedding_dim=len(vector))

    @rpc
    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        engine = self.server_state.started_engine
        tenant = self.tenant(context)
        for batch in batched(request.request_ids, 1000):
            for request_id in batch:
                engine.abort(tenant, request_id)
            await asyncio.sleep(0)
        return pb.AbortResponse()

    @rpc
    async def HealthCheck(self, request: pb.HealthCheckRequest, context: Context) -> pb.HealthCheckResponse:
        try:
            name = self.server_state.healthy_engine.model.name
        except Error as error:
            return pb.HealthCheckResponse(healthy=False, message=str(error))
        return pb.HealthCheckResponse(healthy=True, message=f"serving {name}")

    @rpc
    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        engine = self.server_state.started_engine
        model = engine.model
        options = model.start.options
        length = engine.ready.shapes.context
        config = await asyncio.to_thread(read_json_object, model.folder / "config.json")
        defaults = {name: value for name in DEFAULTED if (value := getattr(model.defaults, name)) is not None}
        return pb.GetModelInfoResponse(
            model_path=options.model,
            tokenizer_path=options.tokenizer or options.model,
            served_model_name=model.name,
            is_generation=not (model.pooler.is_for_retrieval or (engine.ready.spec or model.start.spec).headless),
            max_context_length=length,
            max_req_input_len=length,
            vocab_size=model.start.vocab_size,
            model_type=model.start.spec.family,
            architectures=config.get("architectures"),
            eos_token_ids=sorted(model.end_ids),
            bos_token_id=config.get("bos_token_id"),
            pad_token_id=config.get("pad_token_id"),
            default_sampling_params_json=json.dumps(defaults) if defaults else "",
        )

    @rpc
    async def GetServerInfo(self, request: pb.GetServerInfoRequest, context: Context) -> pb.GetServerInfoResponse:
        engine = self.server_state.started_engine
        ready = engine.ready
        stats = engine.stats()
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=stats.running + stats.waiting,
            uptime_seconds=time.monotonic() - self._began,
            data_parallel_size=1,
            max_num_seqs=engine.slots,
            block_size=ready.shapes.page_size,
            attention_backend=ready.attention,
            kv_cache_dtype="auto",
            model_dtype=f"torch.{ready.dtype}",
        )

    @rpc
    async def GetLoads(self, request: pb.GetLoadsRequest, context: Context) -> pb.GetLoadsResponse:
        refuse_unsupported(request, {"dp_rank": vllm_convert.ONE_RANK})
        engine = self.server_state.started_engine
        shapes = engine.ready.shapes
        stats = engine.stats()
        if time.monotonic() - self._counters.read_at >= RATE_SECONDS:
            seconds, (generated, prompt, cached) = self._counters.read()
            self._throughput = generated / seconds
            self._hit_rate = cached / prompt if prompt else self._hit_rate
        queued = sum(islice(reversed(self._unstarted.values()), stats.waiting))
        load = pb.SchedulerLoad(
            num_running_reqs=stats.running,
            num_waiting_reqs=stats.waiting,
            num_total_reqs=stats.running + stats.waiting,
            max_running_requests=engine.slots,
            num_used_tokens=stats.pages_used * shapes.page_size,
            max_total_num_tokens=stats.pages_total * shapes.page_size,
            token_usage=stats.pages_used / stats.pages_total,
            utilization=stats.pages_used / stats.pages_total,
            gen_throughput=self._throughput,
            cache_hit_rate=self._hit_rate,
            num_waiting_uncached_tokens=min(round(queued * (1 - self._hit_rate)), limits.INT32),
        )
        return pb.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(), version=VERSION, dp_rank_count=1, loads=[load]
        )

    @rpc
    async def GetTokenizer(self, request: pb.GetTokenizerRequest, context: Context) -> None:
        model = self.server_state.started_engine.model
        if (tokenizer := model.tokenizer) is None:
            raise Error("this model has no tokenizer; start the server with --tokenizer", "FAILED_PRECONDITION")
        async with self._zipping:
            self._zip = self._zip or await asyncio.to_thread(
                lambda: model_files.zip_tokenizer(tokenizer.folder, model.folder, tokenizer.changed_files())
            )
        digest = hashlib.sha256()
        for start in range(0, len(self._zip), ZIP_CHUNK_BYTES):
            digest.update(data := self._zip[start : start + ZIP_CHUNK_BYTES])
            last = start + ZIP_CHUNK_BYTES >= len(self._zip)
            await write(context, pb.GetTokenizerChunk(data=data, sha256=digest.hexdigest() if last else ""))

    @rpc
    async def FlushCache(self, request: pb.FlushCacheRequest, context: Context) -> pb.FlushCacheResponse:
        self._salts[self.tenant(context)] = uuid.uuid4().hex
        return pb.FlushCacheResponse(success=True, message="later requests to this service start from an empty cache")

    StartProfile = _lacking("StartProfile", "profiler to start")
    StopProfile = _lacking("StopProfile", "profiler to stop")
    SubscribeKvEvents = _lacking("SubscribeKvEvents", "KV cache events")


def _prompt(request: pb.GenerateRequest, params: SamplingParams, context: int) -> tuple[Prompt, Encoding]:
    given = request.sampling_params
    truncate = given.truncate_prompt_tokens if given.HasField("truncate_prompt_tokens") else None
    encoding = Encoding(keep=tokens_to_keep(truncate, params, context))
    match request.WhichOneof("input"):
        case "tokenized":  # cut, so that refusing a huge one takes no time
            return list(request.tokenized.input_ids[-context - 1 :]), encoding
        case "text":
            return request.text, encoding
    raise InvalidArgument("the request has no prompt; set one of tokenized, text")
