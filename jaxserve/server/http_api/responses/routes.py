"""Serves `/v1/responses`, and the routes of stored responses."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from jaxserve.core.params import SamplingParams
from jaxserve.engine_client.client import EngineClient
from jaxserve.processing import sizes
from jaxserve.processing.memory_budget import current_account
from jaxserve.server.http_api.call import CallFields, check_model, open_call
from jaxserve.server.http_api.conversation import ChatRequest, convert, count_tokens
from jaxserve.server.http_api.fields import take
from jaxserve.server.http_api.responses import items, protocol
from jaxserve.server.http_api.responses.connection import ResponsesConnection
from jaxserve.server.http_api.responses.writer import ResponseWriter
from jaxserve.server.response_store import ResponseStore, StoredItem, StoredResponse
from jaxserve.server.state import ServerState
from jaxserve.utils import limits
from jaxserve.utils.errors import ContextLengthExceeded, Error, InvalidArgument, brief

ANSWER_SHARES = 4  # truncation leaves the context over this for the answer, unless `max_output_tokens` is less


async def create(server_state: ServerState, connection: ResponsesConnection) -> None:
    store = server_state.responses
    async with open_call(server_state, connection, CallFields) as call:
        tenant = call.record.tenant
        body, params = await convert(call.engine, call.given.get("input"), partial(protocol.read, call.given))
        inputs = _gather_inputs(store, tenant, body)
        request = await _make_request(call.engine, body, params, inputs)

        def save(id: str, response: bytes, outputs: list[StoredItem]) -> bool:
            return store.save(tenant, id, response, inputs, outputs)

        await ResponseWriter(connection, call, request, body, save).answer()


async def count_input_tokens(server_state: ServerState, connection: ResponsesConnection) -> None:
    given = await connection.read()
    engine = server_state.engine
    check_model(take(given, CallFields).model, engine.model)
    body, params = await convert(engine, given.get("input"), partial(protocol.read, given))
    inputs = _gather_inputs(server_state.responses, connection.tenant(server_state.keys), body)
    count = await count_tokens(engine, await _make_request(engine, body, params, inputs))
    await connection.reply({"object": "response.input_tokens", "input_tokens": count})


async def retrieve(server_state: ServerState, connection: ResponsesConnection) -> None:
    body = _find(server_state, connection).body
    if connection.request.query_params.get("stream", "false").lower() != "false":
        raise InvalidArgument("a stored response cannot be streamed again; leave out stream")
    with current_account().holding(len(body)):  # the store may let go of it while a slow client reads
        await connection.reply(body)


async def delete(server_state: ServerState, connection: ResponsesConnection) -> None:
    id = connection.request.path_params["id"]
    server_state.responses.delete(connection.tenant(server_state.keys), id)
    await connection.reply({"id": id, "object": "response", "deleted": True})


async def list_input_items(server_state: ServerState, connection: ResponsesConnection) -> None:
    try:
        page = msgspec.convert(dict(connection.request.query_params), protocol.Page, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"the query is wrong: {brief(error)}") from None
    listed, has_more = _turn_page(_find(server_state, connection), page)
    _reserve_decoded(listed)
    reply = {
        "object": "list",
        "data": list(map(items.to_listed, listed)),
        "first_id": listed[0].id if listed else "",
        "last_id": listed[-1].id if listed else "",
        "has_more": has_more,
    }
    await connection.reply(reply)


def _find(server_state: ServerState, connection: ResponsesConnection) -> StoredResponse:
    return server_state.responses.get(connection.tenant(server_state.keys), connection.request.path_params["id"])


def _turn_page(response: StoredResponse, page: protocol.Page) -> tuple[list[StoredItem], bool]:
    """Returns a page of the response's inputs, and whether more follow."""
    inputs = response.items()[: response.inputs]
    if page.order == "desc":
        inputs.reverse()
    # Of several items with one id the last counts, or a client would turn pages for ever.
    starts = {"": 0} | {item.id: index + 1 for index, item in enumerate(inputs)}
    if page.after not in starts:
        raise Error(f"the response has no input item {brief(page.after, 80)!r}", "NOT_FOUND")
    start = starts[page.after]
    return inputs[start : start + page.limit], start + page.limit < len(inputs)


def _gather_inputs(store: ResponseStore, tenant: str, body: protocol.Create) -> list[StoredItem]:
    """Returns the whole conversation. A short body can name a long one, so that has a body's limits too."""
    inputs = store.get(tenant, body.previous_response_id).items() if body.previous_response_id else []
    for item in [items.MessageItem("user", body.input)] if isinstance(body.input, str) else body.input:
        if isinstance(item, items.ItemReference):
            inputs.append(store.get_item(tenant, item.id))
        else:
            inputs.append(items.to_stored(item))
    if len(inputs) > limits.HTTP_MESSAGES or sum(len(item.data) for item in inputs) > limits.MESSAGE_BYTES:
        most = f"{limits.HTTP_MESSAGES} items or {limits.MESSAGE_BYTES} bytes"
        raise InvalidArgument(f"with the stored items that it names, the input has over {most}")
    _reserve_decoded(inputs)
    return inputs


def _reserve_decoded(stored: Sequence[StoredItem]) -> None:
    """Reserves room for these items, both as they are and decoded."""
    joined = b",".join(item.data for item in stored)
    current_account().reserve(len(joined) + sizes.of_json(joined, joined.count(b","), joined.count(b'{"')))


async def _make_request(
    engine: EngineClient, body: protocol.Create, params: SamplingParams, inputs: list[StoredItem]
) -> ChatRequest:
    decoded = (items.ITEM_DECODER.decode(item.data) for item in inputs)
    messages = await convert(engine, inputs, partial(items.to_messages, body.instructions, decoded))
    if not messages:
        raise InvalidArgument("the input is empty; give input, instructions or previous_response_id")
    if body.truncation == "auto":
        messages = await _truncate(engine, body, params, messages)
    fields = body.chat_fields(messages)
    return ChatRequest(await convert(engine, messages, fields.chat), fields.encoding(), params)


async def _truncate(
    engine: EngineClient, body: protocol.Create, params: SamplingParams, messages: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Drops the fewest old turns that leave room to answer. Instructions, the last question and the last turn stay."""
    context = engine.ready.shapes.context
    room = context - max(min(params.max_tokens or context, context // ANSWER_SHARES), 1)
    starts = [index for index, message in enumerate(messages) if message["role"] in ("user", "assistant")]
    if not starts:
        return messages
    questions = [index for index in starts if messages[index]["role"] == "user"]
    instructions = [index for index, message in enumerate(messages) if message["role"] in ("system", "developer")]
    always = {*range(starts[0]), *instructions, *questions[-1:]}

    def kept(dropped: int) -> list[dict[str, Any]]:
        return [message for index, message in enumerate(messages) if index >= starts[dropped] or index in always]

    async def fits(dropped: int) -> bool:
        try:
            chat = await convert(engine, messages, body.chat_fields(kept(dropped)).chat)
            return len(await engine.tokenize(chat)) <= room
        except ContextLengthExceeded:
            return False

    low = 0
    high = len(starts) - 1
    middle = 0  # most inputs fit whole, so that is tried first
    while low < high:
        if await fits(middle):
            high = middle
        else:
            low = middle + 1
        middle = (low + high) // 2
    return kept(low)
