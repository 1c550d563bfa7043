"""Serves `/v1/messages` and `/v1/messages/count_tokens`."""

from functools import partial
from typing import Any

from jaxserve.engine_client.client import EngineClient
from jaxserve.server.http_api.anthropic import protocol
from jaxserve.server.http_api.anthropic.connection import AnthropicConnection
from jaxserve.server.http_api.anthropic.writer import MessageWriter
from jaxserve.server.http_api.call import CallFields, check_model, open_call
from jaxserve.server.http_api.conversation import ChatRequest, count_tokens, work_on_history
from jaxserve.server.http_api.fields import take
from jaxserve.server.state import ServerState


async def create(server_state: ServerState, connection: AnthropicConnection) -> None:
    async with open_call(server_state, connection, CallFields) as call:
        body, request = await _read(call.engine, call.given)
        await MessageWriter(connection, call, request, body).answer()


async def count_input_tokens(server_state: ServerState, connection: AnthropicConnection) -> None:
    given = await connection.read()
    engine = server_state.engine
    check_model(take(given, CallFields).model, engine.model)
    _, request = await _read(engine, given)
    await connection.reply({"input_tokens": await count_tokens(engine, connection.tenant(server_state.keys), request)})


async def _read(engine: EngineClient, given: dict[str, Any]) -> tuple[protocol.Create, ChatRequest]:
    return await work_on_history(engine, given.get("messages"), partial(protocol.read, given))
