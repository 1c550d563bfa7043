"""The routes that generate nothing: the model's name, and its tokenizer."""

import sys
import time
from functools import partial
from typing import Any

from jaxserve.processing import sizes
from jaxserve.processing.memory_budget import current_account
from jaxserve.processing.served_model import Model
from jaxserve.server.http_api.connection import Exchange
from jaxserve.server.http_api.openai import protocol
from jaxserve.server.state import Gate
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils import limits
from jaxserve.utils.checks import Range
from jaxserve.utils.errors import Error, InvalidArgument, brief

STARTED = int(time.time())


def check_model(body: protocol.Body, model: Model) -> None:
    if body.model not in ("", model.name):
        message = f"this server has the model {model.name!r}, not {brief(body.model, 80)!r}"
        raise Error(f"{message}; ask for that one, or start it with --served-model-name", "NOT_FOUND")


async def list_models(gate: Gate, exchange: Exchange) -> None:
    await exchange.reply({"object": "list", "data": [_card(gate)]})


async def get_model(gate: Gate, exchange: Exchange) -> None:
    check_model(protocol.Body(model=exchange.request.path_params["name"]), gate.engine.model)
    await exchange.reply(_card(gate))


def _card(gate: Gate) -> dict[str, Any]:
    model = gate.engine.model
    card = {"id": model.name, "object": "model", "created": STARTED, "owned_by": "jaxserve"}
    return card | {"root": model.start.options.model, "max_model_len": gate.engine.ready.shapes.context}


async def tokenize(gate: Gate, exchange: Exchange) -> None:
    body = protocol.parse(await exchange.read(), protocol.Tokenize)
    engine = gate.engine
    tokenizer = _tokenizer(engine.model, body)
    if (body.prompt is None) != bool(body.messages):
        raise InvalidArgument("give either prompt or messages")
    encoding = body.encoding()._replace(room=limits.TOKENIZED)
    ids = await engine.tokenize(body.chat() if body.prompt is None else body.prompt, encoding)
    current_account().reserve(size := sizes.NAMED_TOKEN * len(ids))
    names = await engine.lanes.in_thread(size, partial(tokenizer.names, ids)) if body.return_token_strs else None
    context = engine.ready.shapes.context
    reply = {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": names}
    await exchange.reply(reply)


async def detokenize(gate: Gate, exchange: Exchange) -> None:
    body = protocol.parse(await exchange.read(), protocol.Detokenize)
    tokenizer = _tokenizer(gate.engine.model, body)
    if len(body.tokens) > (most := max(gate.engine.ready.shapes.context, limits.TOKENIZED)):
        raise InvalidArgument(f"tokens has {len(body.tokens)} entries; the limit is {most}")
    for extreme in min(body.tokens, default=0), max(body.tokens, default=0):
        Range(int, 0, tokenizer.vocab_size - 1).check("each of tokens", extreme)
    decode = partial(tokenizer.decode, body.tokens, False)
    text = await gate.engine.lanes.in_thread(sizes.NAMED_TOKEN * len(body.tokens), decode)
    current_account().reserve(2 * sys.getsizeof(text))
    await exchange.reply({"prompt": text})


async def tokenizer_info(gate: Gate, exchange: Exchange) -> None:
    await exchange.reply(_tokenizer(gate.engine.model, protocol.Body()).describe())


def _tokenizer(model: Model, body: protocol.Body) -> Tokenizer:
    check_model(body, model)
    if model.tokenizer is None:
        raise InvalidArgument("this model has no tokenizer; start the server with --tokenizer")
    return model.tokenizer
