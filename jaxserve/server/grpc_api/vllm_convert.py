"""Converts vLLM's `Generate` messages to and from ours."""

from collections.abc import Sequence
from typing import Any

from jaxserve.compat import vllm_pb2 as pb
from jaxserve.core.outputs import Chunk, FinishReason, Logprob
from jaxserve.core.params import ANY_OBJECT, SamplingParams, one_of
from jaxserve.server.grpc_api.refusals import refuse_unsupported, unsupported
from jaxserve.utils import limits

ONE_RANK = "data parallelism"
_LACKING = {
    "data_parallel_rank": ONE_RANK,
    "kv_transfer_params": "KV connectors",
    **dict.fromkeys(("mm_inputs", "extra_mm_inputs", "media_refs"), "multimodal models"),
}
_ALIKE = "top_k", "min_p", "frequency_penalty", "presence_penalty", "min_tokens", "logit_bias", "stop", "stop_token_ids"
_SWITCHES = "ignore_eos", "skip_special_tokens"
_OPTIONAL = "max_tokens", "temperature", "logprobs", "prompt_logprobs"


def sampling_of(request: pb.GenerateRequest) -> SamplingParams:
    """Reads the sampling values. As in vLLM's gRPC server, one that is left out is neutral, not the model's default."""
    given = request.sampling_params
    refuse_unsupported(request, _LACKING)
    if request.kv_transfer_params_json not in ("", "{}"):
        raise unsupported("kv_transfer_params_json", "KV connectors")
    values = {name: getattr(given, name) for name in _ALIKE + _SWITCHES} | _constraint(given)
    values |= {name: getattr(given, name) or 1 for name in ("top_p", "repetition_penalty", "n")}
    values |= {"temperature": 1, "top_k": min(given.top_k, limits.INT32)}
    values |= {name: getattr(given, name) for name in _OPTIONAL if given.HasField(name)}
    if given.HasField("seed") and given.seed != -1:
        values["seed"] = given.seed % 2**64
    return SamplingParams(**values)


def _constraint(given: pb.SamplingParams) -> dict[str, Any]:
    match name := given.WhichOneof("constraint"):
        case "structural_tag":
            raise unsupported(name, "structural tags")
        case "json_object":
            return {"json_schema": ANY_OBJECT} if given.json_object else {}
        case "choice":
            return {"grammar": one_of(given.choice.choices)}
    return {name: getattr(given, name)} if name else {}


class Replies:
    """Builds one call's messages. A sample's last one grows by chunks, so a long answer is never converted at once."""

    def __init__(self, params: SamplingParams, prompt_tokens: int, stream: bool) -> None:
        self._params = params
        self._prompt_tokens = prompt_tokens
        self._stream = stream
        self._prompt_logprobs = b""  # serialized, which is smaller and quicker to copy
        self._wholes = {
            index: pb.GenerateResponse(complete=pb.GenerateComplete(index=index, prompt_tokens=prompt_tokens))
            for index in range(params.n or 1)
        }

    def set_prompt_logprobs(self, entries: Sequence[Logprob]) -> None:
        """Keeps the prompt's logprobs, which vLLM's clients expect with every sample. It is slow for a long prompt."""
        self._prompt_logprobs = pb.InputLogProbs(
            token_ids=[entry.token_id for entry in entries],
            token_logprobs=[pb.InputTokenLogProb(value=entry.logprob) for entry in entries],
            top_logprobs=list(map(_top, entries)) if self._params.prompt_logprobs else None,
        ).SerializeToString()

    def add(self, chunk: Chunk) -> pb.GenerateResponse:
        """Adds the chunk to its sample's last message, and returns the chunk's own message."""
        reply = pb.GenerateResponse()
        whole = self._wholes[chunk.index].complete
        new = reply.chunk
        new.index = chunk.index
        new.prompt_tokens = self._prompt_tokens
        new.completion_tokens = len(chunk.token_ids)
        new.token_ids.extend(chunk.token_ids)
        if self._stream and self._prompt_logprobs and not whole.output_ids:
            new.input_logprobs.MergeFromString(self._prompt_logprobs)
        if entries := chunk.logprobs:
            new.output_logprobs.token_ids.extend(chunk.token_ids)
            new.output_logprobs.token_logprobs.extend(entry.logprob or 0 for entry in entries)
            new.output_logprobs.top_logprobs.extend(map(_top, entries) if self._params.logprobs else ())
            whole.output_logprobs.MergeFrom(new.output_logprobs)
        whole.output_ids.extend(chunk.token_ids)
        if chunk.finish_reason and chunk.usage:
            whole.finish_reason = chunk.finish_reason
            whole.completion_tokens = chunk.usage.completion_tokens
            whole.cached_tokens = new.cached_tokens = chunk.usage.cached_tokens
        if chunk.matched_stop:
            whole.matched_stop_str = chunk.matched_stop
        elif chunk.finish_reason is FinishReason.STOP and whole.output_ids[-1] in (self._params.stop_token_ids or ()):
            whole.matched_token_id = whole.output_ids[-1]
        return reply

    def complete(self, index: int) -> pb.GenerateResponse:
        """Returns a sample's last message. The prompt's logprobs join only now, or `n` copies would exist at once."""
        reply = self._wholes.pop(index)
        if self._prompt_logprobs:
            reply.complete.input_logprobs.MergeFromString(self._prompt_logprobs)
        return reply


def _top(entry: Logprob) -> pb.TopLogProbs:
    ids, values = [other.token_id for other in entry.top], [other.logprob or 0 for other in entry.top]
    return pb.TopLogProbs(token_ids=ids, values=values)
