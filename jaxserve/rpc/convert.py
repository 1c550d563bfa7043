from dataclasses import asdict
from typing import Any

import msgspec

from jaxserve.core.chat import Chat
from jaxserve.core.outputs import Chunk, FinishReason, Logprob, ToolCall, Usage
from jaxserve.core.params import Prompt, SamplingParams, check_prompt
from jaxserve.core.step_stats import Step
from jaxserve.rpc.chats import chat_from_proto, chat_to_proto
from jaxserve.utils.errors import InvalidArgument
from jaxserve.v1 import inference_pb2 as pb

PUSHBACK = "grpc-retry-pushback-ms"

_REASON_TO_PROTO = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    FinishReason.STOP: pb.FINISH_REASON_STOP,
    FinishReason.LENGTH: pb.FINISH_REASON_LENGTH,
    FinishReason.ABORT: pb.FINISH_REASON_ABORT,
}
_REASON_FROM_PROTO = {number: reason for reason, number in _REASON_TO_PROTO.items()}


def prompt_to_proto(prompt: Prompt) -> dict[str, Any]:
    """The `input` field of a request, as a keyword."""
    checked = check_prompt(prompt)
    if isinstance(checked, Chat):
        return {"chat": chat_to_proto(checked)}
    return {"prompt": checked} if isinstance(checked, str) else {"tokens": {"ids": checked}}


def tokenize_request(prompt: Prompt) -> pb.TokenizeRequest:
    field = prompt_to_proto(prompt)
    if "tokens" in field:
        raise InvalidArgument("tokenize takes a string or a list of chat messages")
    return pb.TokenizeRequest(**field)


def prompt_from_proto(request: Any, most: int) -> Prompt:
    """Lists are cut one past `most` items, so that refusing a huge one takes no time."""
    match request.WhichOneof("input"):
        case "prompt":
            return str(request.prompt)
        case "tokens":
            return list(request.tokens.ids[: most + 1])
        case "chat":
            return chat_from_proto(request.chat, most)
    names = [field.name for field in request.DESCRIPTOR.oneofs_by_name["input"].fields]
    raise InvalidArgument(f"the request has no prompt; set one of {', '.join(names)}")


def sampling_to_proto(params: SamplingParams) -> pb.SamplingParams:
    return pb.SamplingParams(**vars(params))


def sampling_from_proto(message: pb.SamplingParams) -> SamplingParams:
    """Only fields that are present are listed, so 0 stays apart from unset."""
    return SamplingParams(**{field.name: value for field, value in message.ListFields()})


def chunk_to_proto(chunk: Chunk) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        index=chunk.index,
        text=chunk.text,
        token_ids=chunk.token_ids,
        logprobs=map(_logprob_to_proto, chunk.logprobs) if chunk.logprobs else None,
        prompt_logprobs=map(_logprob_to_proto, chunk.prompt_logprobs) if chunk.prompt_logprobs else None,
        finish_reason=_REASON_TO_PROTO[chunk.finish_reason],
        matched_stop=chunk.matched_stop,
        usage=asdict(chunk.usage) if chunk.usage else None,
        reasoning=chunk.reasoning,
        tool_calls=map(asdict, chunk.tool_calls) if chunk.tool_calls else None,
    )


def chunk_from_proto(message: pb.GenerateResponse) -> Chunk:
    last, usage = message.HasField("usage"), message.usage
    return Chunk(
        index=message.index,
        text=message.text,
        token_ids=list(message.token_ids),
        logprobs=list(map(_logprob_from_proto, message.logprobs)),
        prompt_logprobs=list(map(_logprob_from_proto, message.prompt_logprobs)),
        finish_reason=_REASON_FROM_PROTO[message.finish_reason],
        matched_stop=message.matched_stop or None,
        usage=Usage(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens) if last else None,
        reasoning=message.reasoning,
        tool_calls=[ToolCall(call.index, call.id, call.name, call.arguments) for call in message.tool_calls],
    )


def _logprob_to_proto(entry: Logprob) -> pb.Logprob:
    top = [pb.TopLogprob(token_id=other.token_id, logprob=other.logprob) for other in entry.top]
    return pb.Logprob(token_id=entry.token_id, logprob=entry.logprob, top=top)


def _logprob_from_proto(entry: pb.Logprob) -> Logprob:
    top = [Logprob(other.token_id, other.logprob) for other in entry.top]
    return Logprob(entry.token_id, entry.logprob if entry.HasField("logprob") else None, top)


def step_from_proto(step: pb.Step) -> Step:
    values = {name: getattr(step, name) for name in Step.__struct_fields__}
    return msgspec.convert(values | {"victims": list(step.victims)}, Step, from_attributes=True)
