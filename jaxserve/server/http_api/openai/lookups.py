"""Serves the routes that only look something up: the names of the model and its adapters, and its tokenizer."""

import sys
import time
from functools import partial
from typing import Any

from jaxserve.processing import sizes
from jaxserve.processing.memory_budget import current_account
from jaxserve.processing.served_model import ServedModel
from jaxserve.server.http_api.call import check_model
from jaxserve.server.http_api.openai import protocol
from jaxserve.server.http_api.openai.connection import OpenAIConnection
from jaxserve.server.state import ServerState
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils import limits
from jaxserve.utils.checks import Range
from jaxserve.utils.errors import InvalidArgument

STARTED = int(time.time())


async def list_models(server_state: ServerState, connection: OpenAIConnection) -> None:
    model = server_state.engine.model
    cards = [model_card(server_state, name) for name in (model.name, *model.adapters.names)]
    await connection.reply({"object": "list", "data": cards})


async def get_model(server_state: ServerState, connection: OpenAIConnection) -> None:
    check_model(name := connection.request.path_params["name"], server_state.engine.model)
    await connection.reply(model_card(server_state, name))


def model_card(server_state: ServerState, name: str) -> dict[str, Any]:
    model = server_state.engine.model
    card = {"id": model.name, "object": "model", "created": STARTED, "owned_by": "jaxserve"}
    card |= {"root": model.start.options.model, "max_model_len": server_state.engine.ready.shapes.context}
    if adapter := model.adapters.names.get(name):
        card |= {"id": name, "root": adapter.path, "parent": model.name}
    return card


async def tokenize(server_state: ServerState, connection: OpenAIConnection) -> None:
    body = protocol.parse(await connection.read(), protocol.Tokenize)
    engine = server_state.engine
    tokenizer = _tokenizer(engine.model, body.model)
    if (body.prompt is None) != bool(body.messages):
        raise InvalidArgument("give either prompt or messages")
    encoding = body.encoding()._replace(room=limits.TOKENIZED)
    prompt = body.chat() if body.prompt is None else body.prompt
    ids = await engine.tokenize(prompt, connection.tenant(server_state.keys), encoding)
    current_account().reserve(size := sizes.NAMED_TOKEN * len(ids))
    names = await engine.run_in_thread(size, partial(tokenizer.names, ids)) if body.return_token_strs else None
    context = engine.ready.shapes.context
    await connection.reply({"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": names})


async def detokenize(server_state: ServerState, connection: OpenAIConnection) -> None:
    body = protocol.parse(await connection.read(), protocol.Detokenize)
    tokenizer = _tokenizer(server_state.engine.model, body.model)
    if len(body.tokens) > (most := max(server_state.engine.ready.shapes.context, limits.TOKENIZED)):
        raise InvalidArgument(f"tokens has {len(body.tokens)} entries; the limit is {most}")
    for extreme in min(body.tokens, default=0), max(body.tokens, default=0):
        Range(int, 0, tokenizer.vocab_size - 1).check("each of tokens", extreme)
    decode = partial(tokenizer.decode, body.tokens, False)
    text = await server_state.engine.run_in_thread(sizes.NAMED_TOKEN * len(body.tokens), decode)
    current_account().reserve(2 * sys.getsizeof(text))
    await connection.reply({"prompt": text})


async def tokenizer_info(server_state: ServerState, connection: OpenAIConnection) -> None:
    await connection.reply(_tokenizer(server_state.engine.model).describe())


def _tokenizer(model: ServedModel, asked: str = "") -> Tokenizer:
    check_model(asked, model)
    if model.tokenizer is None:
        raise InvalidArgument("this model has no tokenizer; start the server with --tokenizer")
    return model.tokenizer
