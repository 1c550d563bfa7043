"""Serves `/v1/responses`, and the routes of stored responses."""

import msgspec

from jaxserve.processing.memory_budget import current_account
from jaxserve.server.http_api.call import CallFields, check_model, open_call
from jaxserve.server.http_api.conversation import count_tokens
from jaxserve.server.http_api.fields import take
from jaxserve.server.http_api.responses import items, protocol
from jaxserve.server.http_api.responses.connection import ResponsesConnection
from jaxserve.server.http_api.responses.inputs import read_input, reserve_decoded
from jaxserve.server.http_api.responses.writer import ResponseWriter
from jaxserve.server.response_store import StoredItem, StoredResponse
from jaxserve.server.state import ServerState
from jaxserve.utils.errors import Error, InvalidArgument, brief


async def create(server_state: ServerState, connection: ResponsesConnection) -> None:
    store = server_state.responses
    async with open_call(server_state, connection, CallFields) as call:
        tenant = call.record.tenant
        body, inputs, request = await read_input(call.engine, store, tenant, call.given)

        def save(id: str, response: bytes, outputs: list[StoredItem]) -> bool:
            return store.save(tenant, id, response, inputs, outputs)

        await ResponseWriter(connection, call, request, body, save).answer()


async def count_input_tokens(server_state: ServerState, connection: ResponsesConnection) -> None:
    given = await connection.read()
    engine = server_state.engine
    check_model(take(given, CallFields).model, engine.model)
    tenant = connection.tenant(server_state.keys)
    _, _, request = await read_input(engine, server_state.responses, tenant, given)
    count = await count_tokens(engine, tenant, request)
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
    reserve_decoded(listed)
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
