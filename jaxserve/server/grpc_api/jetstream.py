"""Serves `jetstream_proto.Orchestrator`, for JetStream's clients."""

from functools import cache
from itertools import takewhile

from jaxserve.compat import jetstream_pb2 as pb
from jaxserve.core.params import Prompt, SamplingParams
from jaxserve.engine_client.client import EngineClient
from jaxserve.server.grpc_api.refusals import refuse_unsupported
from jaxserve.server.grpc_api.service import Context, Service, add_version_trailer, rpc, write
from jaxserve.text.tokenizer import Encoding, Tokenizer
from jaxserve.utils import limits
from jaxserve.utils.checks import Range
from jaxserve.utils.errors import InvalidArgument

_LACKING = {"session_cache": "stored sessions"}


class Orchestrator(Service):
    @rpc
    async def Decode(self, request: pb.DecodeRequest, context: Context) -> None:
        with self.server_state.tracker.track("jetstream", self.tenant(context)) as record:
            engine = self.server_state.engine
            with_text = request.HasField("text_content")
            refuse_unsupported(request, _LACKING)
            params = _sampling(request, engine.model.start.options.generation_config)
            prompt = _prompt(request, engine)
            encoding = Encoding(add_special_tokens=not request.has_bos)
            async with engine.generate(
                [prompt], params, record, priority=request.priority, adapter=request.lora_adapter_id, encoding=encoding
            ) as stream:
                async for chunk in stream:
                    reply = pb.DecodeResponse()
                    samples = [reply.stream_content.samples.add() for _ in range(params.n or 1)]
                    samples[chunk.index].token_ids.extend(chunk.token_ids)
                    samples[chunk.index].text = chunk.text if with_text else ""
                    await write(context, reply)
            add_version_trailer(context, record)

    @rpc
    async def HealthCheck(self, request: pb.HealthCheckRequest, context: Context) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(is_live=self.server_state.serving)


def _sampling(request: pb.DecodeRequest, generation_config: str) -> SamplingParams:
    """Returns greedy sampling, as in MaxText, unless the operator has named a config. A request has no say in it."""
    samples = Range(int, 0, limits.SAMPLES).check("num_samples", request.num_samples) or 1
    if generation_config in ("auto", "vllm", "none"):
        return SamplingParams(max_tokens=request.max_tokens or None, n=samples, temperature=0, repetition_penalty=1)
    return SamplingParams(max_tokens=request.max_tokens or None, n=samples)


def _prompt(request: pb.DecodeRequest, engine: EngineClient) -> Prompt:
    match request.WhichOneof("content"):
        case "text_content":
            return request.text_content.text
        case "token_content":  # cut, so that refusing a huge one takes no time
            ids = list(request.token_content.token_ids[: engine.ready.shapes.context + 1])
            return ids if request.has_bos or not ids else [*_start_ids(engine.model.tokenizer), *ids]
    raise InvalidArgument("the request has no prompt; set one of text_content, token_content")


@cache
def _start_ids(tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Returns what the tokenizer puts before any text: BOS, or nothing for a model that was trained without one."""
    if tokenizer is None:
        return ()
    pairs = zip(tokenizer.encode("", 1) or (), tokenizer.encode("a", 1) or (), strict=False)
    return tuple(id for id, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
