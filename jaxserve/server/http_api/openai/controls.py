"""Serves the routes that change the running server: its adapters, and whether it takes a trace."""

from jaxserve.server.http_api.openai import protocol
from jaxserve.server.http_api.openai.connection import OpenAIConnection
from jaxserve.server.http_api.openai.lookups import model_card
from jaxserve.server.state import ServerState
from jaxserve.utils.errors import InvalidArgument


async def load_adapter(server_state: ServerState, connection: OpenAIConnection) -> None:
    body = protocol.parse(await connection.read(), protocol.LoadAdapter)
    engine = server_state.engine_to_change(connection.tenant(server_state.keys))
    await engine.load_adapter(body.lora_name, body.lora_path, replacing=body.load_inplace)
    await connection.reply(model_card(server_state, body.lora_name))


async def unload_adapter(server_state: ServerState, connection: OpenAIConnection) -> None:
    body = protocol.parse(await connection.read(), protocol.UnloadAdapter)
    server_state.engine_to_change(connection.tenant(server_state.keys)).unload_adapter(body.lora_name)
    await connection.reply({"id": body.lora_name, "object": "model", "deleted": True})


async def set_profiling(on: bool, server_state: ServerState, connection: OpenAIConnection) -> None:
    engine = server_state.engine
    if not (folder := engine.model.start.options.profile_dir):
        raise InvalidArgument("profiling is off; start the server with --profile-dir")
    await engine.set_profiling(on)
    await connection.reply({"tracing": on, "folder": folder})
