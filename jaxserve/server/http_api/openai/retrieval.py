"""Serves `/v1/embeddings`, and `/v1/rerank` in the form that vLLM, Jina and Cohere share."""

import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from jaxserve.core.outputs import PooledChunk
from jaxserve.core.params import SamplingParams
from jaxserve.core.pooling import EmbeddingInput, EmbeddingParams, PoolingInput, RerankParams, list_inputs
from jaxserve.processing import sizes
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.memory_budget import current_account
from jaxserve.server.http_api.call import Call, CommonFields, open_call
from jaxserve.server.http_api.fields import UnreadFields, take
from jaxserve.server.http_api.openai import protocol, tiktoken_ids
from jaxserve.server.http_api.openai.connection import OpenAIConnection
from jaxserve.server.state import ServerState
from jaxserve.text.tokenizer import DEFAULT_ENCODING
from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument

AMBIGUOUS_IDS = (
    "these token ids may be this model's, or tiktoken's, which LangChain sends whatever the model is. If they are this "
    "model's, set add_special_tokens to false. Give LangChain check_embedding_ctx_length=False, so that it sends text"
)
WRITTEN_BYTES = {"float": 24, "base64": 6}  # of one of a vector's numbers
UNREAD = UnreadFields(
    protocol.IGNORED,
    {
        "stream": (False,),
        "truncation_side": ("right",),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    },
)


class Embeddings(Struct):
    input: str | Annotated[list[Any], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"


class Document(Struct, forbid_unknown_fields=True):
    text: str


class Rerank(Struct):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=limits.POOLED_INPUTS)]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 is all
    return_documents: bool = True


async def embed(server_state: ServerState, connection: OpenAIConnection) -> None:
    async with open_call(server_state, connection, CommonFields, alias=tiktoken_ids.OPENAI_MODEL) as call:
        body = take(call.given, Embeddings)
        params = take(call.given, EmbeddingParams)
        UNREAD.refuse(call.given)
        pooler = call.engine.model.pooler
        inputs = pooler.embedding_inputs(await _read_inputs(call, body, params), params)

        def render(chunk: PooledChunk) -> msgspec.Raw:
            vector = pooler.embedding(chunk.pooled, params).astype("<f4")
            written = vector.tolist() if body.encoding_format == "float" else b64encode(vector.tobytes()).decode()
            return msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": chunk.index, "embedding": written}))

        size = WRITTEN_BYTES[body.encoding_format] * (params.dimensions or pooler.width)
        data, provenance = await _run(call, inputs, render, size)
        head = {"id": f"embd-{connection.request_id}", "object": "list", "created": int(time.time())}
        await connection.reply(head | provenance | {"data": data, "usage": _usage(call)})


async def _read_inputs(call: Call[CommonFields], body: Embeddings, params: EmbeddingParams) -> Sequence[EmbeddingInput]:
    """Token ids do not show which tokenizer made them, so only the request's other fields decide that."""
    is_batch = isinstance(body.input, list) and not isinstance(body.input[0], int)
    if is_batch and len(body.input) > limits.POOLED_INPUTS:
        raise InvalidArgument(f"input has {len(body.input)} entries; the limit is {limits.POOLED_INPUTS}")
    inputs = list_inputs(body.input)
    if params.add_special_tokens is False or all(isinstance(one, str) for one in inputs):
        return inputs
    if call.used_alias:
        return await tiktoken_ids.to_texts(call.engine, inputs)
    if is_batch and call.fields.model:  # as in every request of LangChain's
        raise InvalidArgument(AMBIGUOUS_IDS)
    return inputs


async def rerank(server_state: ServerState, connection: OpenAIConnection) -> None:
    async with open_call(server_state, connection, CommonFields) as call:
        body = take(call.given, Rerank)
        params = take(call.given, RerankParams)
        UNREAD.refuse(call.given)
        texts = [document if isinstance(document, str) else document.text for document in body.documents]
        pooler = call.engine.model.pooler
        pooled, provenance = await _run(
            call, pooler.rerank_inputs(body.query, texts, params), lambda chunk: chunk.pooled, 0
        )
        size = sizes.POOLED_COPIES * sum(map(len, pooled))
        scores = await call.engine.run_in_thread(size, partial(pooler.scores, pooled, params))
        best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
        results: list[dict[str, Any]] = [{"index": index, "relevance_score": scores[index]} for index in best]
        if body.return_documents:
            current_account().reserve(2 * sum(len(texts[index].encode()) for index in best))
            results = [result | {"document": {"text": texts[result["index"]]}} for result in results]
        head = {"id": f"rerank-{connection.request_id}"}
        await connection.reply(head | provenance | {"results": results, "usage": _usage(call)})


async def _run[T](
    call: Call[Any], inputs: Sequence[PoolingInput], convert: Callable[[PooledChunk], T], written_bytes: int
) -> tuple[list[T], dict[str, Any]]:
    """Returns each input's converted vector, in order, and the fields that say what made them."""

    async def reserve(request: ProcessedRequest) -> None:
        current_account().reserve(2 * written_bytes)  # it is held twice while it is joined

    async with call.generate(inputs, SamplingParams(), DEFAULT_ENCODING, reserve) as stream:
        made = await stream.collect_pooled(lambda chunk: (convert(chunk), chunk.weights_version))
    versions = [version for _, version in made]
    by_input = {"input_versions": versions} if len(set(versions)) > 1 else {}
    return [converted for converted, _ in made], call.provenance() | by_input


def _usage(call: Call[Any]) -> dict[str, Any]:
    tokens = call.record.prompt_tokens
    details = {"cached_tokens": call.record.cached_tokens}
    return {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": details}
