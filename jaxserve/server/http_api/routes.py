"""Lists the routes of each HTTP protocol. The application and `/openapi.json` are both made from this list."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from jaxserve.core.pooling import EmbeddingParams, RerankParams
from jaxserve.server.http_api import conversation
from jaxserve.server.http_api.anthropic import protocol as anthropic_protocol
from jaxserve.server.http_api.anthropic import routes as anthropic
from jaxserve.server.http_api.anthropic.connection import AnthropicConnection
from jaxserve.server.http_api.call import CallFields, CommonFields
from jaxserve.server.http_api.connection import Handler, HttpConnection
from jaxserve.server.http_api.openai import controls, generate, lookups, protocol, retrieval
from jaxserve.server.http_api.openai.connection import OpenAIConnection
from jaxserve.server.http_api.responses import protocol as responses_protocol
from jaxserve.server.http_api.responses import routes as responses
from jaxserve.server.http_api.responses.connection import ResponsesConnection


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    summary: str
    body: Sequence[type[Struct]] = ()  # whose fields together make the JSON body; of two with one name, the last holds
    query: type[Struct] | None = None


_COMPLETING = protocol.Generate, protocol.sampling_fields("Sampling"), protocol.Constraints
_ANSWERING = CallFields, *conversation.SAMPLING_FIELDS

# The routes that need the key, under the connection of the protocol that they belong to.
ROUTES: dict[type[HttpConnection], Sequence[Route]] = {
    OpenAIConnection: (
        Route(
            "POST",
            generate.TEXT_URL,
            partial(generate.complete, generate.TEXT_URL),
            "Continue a prompt",
            (*_COMPLETING, protocol.Completion),
        ),
        Route(
            "POST",
            generate.CHAT_URL,
            partial(generate.complete, generate.CHAT_URL),
            "Answer a chat",
            (*_COMPLETING, protocol.ChatCompletion),
        ),
        Route(
            "POST",
            "/v1/embeddings",
            retrieval.embed,
            "Embed texts or token ids",
            (CommonFields, retrieval.Embeddings, EmbeddingParams),
        ),
        Route(
            "POST",
            "/v1/rerank",
            retrieval.rerank,
            "Rank documents for a query",
            (CommonFields, retrieval.Rerank, RerankParams),
        ),
        Route("GET", "/v1/models", lookups.list_models, "List the models"),
        Route("GET", "/v1/models/{name:path}", lookups.get_model, "Describe a model"),
        Route("POST", "/v1/load_lora_adapter", controls.load_adapter, "Load an adapter", [protocol.LoadAdapter]),
        Route(
            "POST", "/v1/unload_lora_adapter", controls.unload_adapter, "Unload an adapter", [protocol.UnloadAdapter]
        ),
        Route("POST", "/tokenize", lookups.tokenize, "Turn a prompt or a chat into tokens", [protocol.Tokenize]),
        Route("POST", "/detokenize", lookups.detokenize, "Turn tokens into text", [protocol.Detokenize]),
        Route("GET", "/tokenizer_info", lookups.tokenizer_info, "Get the special tokens and the chat template"),
        Route("POST", "/start_profile", partial(controls.set_profiling, True), "Start a trace"),
        Route("POST", "/stop_profile", partial(controls.set_profiling, False), "End the trace"),
    ),
    ResponsesConnection: (
        Route("POST", "/v1/responses", responses.create, "Make a response", (*_ANSWERING, responses_protocol.Create)),
        Route(
            "POST",
            "/v1/responses/input_tokens",
            responses.count_input_tokens,
            "Count the tokens of a response's input",
            (protocol.Body, responses_protocol.Create),
        ),
        Route("GET", "/v1/responses/{id}", responses.retrieve, "Get a stored response"),
        Route("DELETE", "/v1/responses/{id}", responses.delete, "Delete a stored response"),
        Route(
            "GET",
            "/v1/responses/{id}/input_items",
            responses.list_input_items,
            "List the items that a stored response answered",
            query=responses_protocol.Page,
        ),
    ),
    AnthropicConnection: (
        Route("POST", "/v1/messages", anthropic.create, "Make a message", (*_ANSWERING, anthropic_protocol.Create)),
        Route(
            "POST",
            "/v1/messages/count_tokens",
            anthropic.count_input_tokens,
            "Count the tokens of a message's input",
            (protocol.Body, anthropic_protocol.Create),
        ),
    ),
}
API = [route for routes in ROUTES.values() for route in routes]
