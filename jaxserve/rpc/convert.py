"""Converts prompts, sampling values, chunks and steps to and from the messages of `jaxserve.v1`."""

import json
from dataclasses import asdict
from typing import Any, cast

import msgspec

from jaxserve.core.chat import Chat, Message
from jaxserve.core.outputs import Chunk, FinishReason, Logprob, ToolCall, Usage
from jaxserve.core.params import Prompt, SamplingParams, check_prompt
from jaxserve.core.pooling import EmbeddingInput, EmbeddingParams, read_params
from jaxserve.core.step_stats import Step
from jaxserve.utils import limits
from jaxserve.utils.errors import ContextLengthExceeded, InvalidArgument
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
    """Returns the `input` field of a request, as a keyword argument."""
    checked = check_prompt(prompt)
    if isinstance(checked, Chat):
        return {"chat": _chat_to_proto(checked)}
    return {"prompt": checked} if isinstance(checked, str) else {"tokens": {"ids": checked}}


def tokenize_request(prompt: Prompt) -> pb.TokenizeRequest:
    field = prompt_to_proto(prompt)
    if "tokens" in field:
        raise InvalidArgument("tokenize takes a string or a list of chat messages")
    return pb.TokenizeRequest(**field)


def prompt_from_proto(request: Any, most: int) -> Prompt:
    """Reads a request's prompt. Lists are cut one past `most` items, so that refusing a huge one takes no time."""
    match request.WhichOneof("input"):
        case "prompt":
            return str(request.prompt)
        case "tokens":
            return list(request.tokens.ids[: most + 1])
        case "chat":
            return _chat_from_proto(request.chat, most)
    names = [field.name for field in request.DESCRIPTOR.oneofs_by_name["input"].fields]
    raise InvalidArgument(f"the request has no prompt; set one of {', '.join(names)}")


def embedding_params_from_proto(message: pb.EmbeddingParams) -> EmbeddingParams:
    return read_params({field.name: value for field, value in message.ListFields()}, EmbeddingParams)


def embedding_inputs_from_proto(request: pb.EmbedRequest, most: int) -> list[EmbeddingInput]:
    """Lists are cut one past `most` items, which is enough to refuse or to truncate them."""
    if not 0 < len(request.inputs) <= limits.POOLED_INPUTS:
        raise InvalidArgument(f"inputs must have 1 to {limits.POOLED_INPUTS} entries, not {len(request.inputs)}")
    return [cast(EmbeddingInput, prompt_from_proto(one, most)) for one in request.inputs]


def sampling_from_proto(message: pb.SamplingParams) -> SamplingParams:
    """Reads only the fields that are present, so that 0 stays apart from unset."""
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
        weights_version=chunk.weights_version,
        token_versions=chunk.token_versions if chunk.leading_versions else None,
    )


def chunk_from_proto(message: pb.GenerateResponse) -> Chunk:
    last = message.HasField("usage")
    usage = message.usage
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
        weights_version=message.weights_version,
        leading_versions=tuple(message.token_versions),
        prompt_token_ids=tuple(message.prompt_token_ids),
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


def _chat_to_proto(chat: Chat) -> pb.Chat:
    return pb.Chat(
        messages=map(_message_to_proto, chat.messages),
        tools=[_tool_to_proto(tool["function"]) for tool in chat.tools],
        tool_choice=None if chat.tool_name else str(chat.tool_choice),
        tool_name=chat.tool_name or None,
        parallel_tool_calls=chat.parallel_tool_calls,
        chat_template_kwargs=_json_text(chat.chat_template_kwargs),
    )


def _tool_to_proto(tool: Message) -> pb.Tool:
    parameters = _json_text(tool.get("parameters"))
    strict = bool(tool.get("strict"))
    return pb.Tool(name=tool["name"], description=tool.get("description"), parameters=parameters, strict=strict)


def _json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if value else ""


def _message_to_proto(message: Message) -> pb.ChatMessage:
    calls = [
        pb.ToolCall(id=call["id"], name=call["function"]["name"], arguments=call["function"]["arguments"])
        for call in message.get("tool_calls", ())
    ]
    texts = {key: message.get(key) for key in ("role", "content", "name", "tool_call_id")}
    return pb.ChatMessage(**texts, tool_calls=calls, reasoning=message.get("reasoning_content"))


def _chat_from_proto(chat: pb.Chat, most: int) -> Chat:
    """Reads a chat. Whatever is too long for a context of `most` tokens is refused before it is read."""
    if len(chat.messages) > most or sum(len(message.tool_calls) for message in chat.messages) > most:
        raise ContextLengthExceeded.of(most, "the prompt is longer")
    tools = [
        {"function": {field.name: value for field, value in tool.ListFields()}}
        for tool in chat.tools[: limits.TOOLS + 1]
    ]
    return Chat(
        list(map(_message_from_proto, chat.messages)),
        tools=tools,
        tool_choice={"function": {"name": chat.tool_name}} if chat.tool_name else chat.tool_choice or "auto",
        parallel_tool_calls=chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        chat_template_kwargs=chat.chat_template_kwargs or {},  # type: ignore[arg-type]
    )


def _message_from_proto(message: pb.ChatMessage) -> dict[str, Any]:
    calls = [{"id": one.id, "function": {"name": one.name, "arguments": one.arguments}} for one in message.tool_calls]
    texts = {key: getattr(message, key) for key in ("role", "content", "name", "tool_call_id", "reasoning")}
    return texts | {"tool_calls": calls}
