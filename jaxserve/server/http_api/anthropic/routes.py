"""Serves `/v1/messages` and `/v1/messages/count_tokens`."""

from functools import partial

from jaxserve.server.http_api.anthropic import protocol
from jaxserve.server.http_api.anthropic.connection import AnthropicConnection
from jaxserve.server.http_api.anthropic.writer import MessageWriter
from jaxserve.server.http_api.call import CallFields, check_model, open_call
from jaxserve.server.http_api.conversation import convert, count_tokens
from jaxserve.server.http_api.fields import take
from jaxserve.server.state import ServerState


async def create(server_state: ServerState, connection: AnthropicConnection) -> None:
    async with open_call(server_state, connection, CallFields) as call:
        body, request = await convert(call.engine, call.given.get("messages"), partial(protocol.read, call.given))
        await MessageWriter(connection, call, request, body).answer()


async def count_input_tokens(server_state: ServerState, connection: AnthropicConnection) -> None:
    given = await connection.read()
    engine = server_state.engine
    check_model(take(given, CallFields).model, engine.model)
    _, request = await convert(engine, given.get("messages"), partial(protocol.read, given))
    await connection.reply({"input_tokens": await count_tokens(engine, request)})
