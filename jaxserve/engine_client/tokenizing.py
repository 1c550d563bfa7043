"""Tokenizes a prompt that is too long for the event loop: on a thread, or in a process that ends with its call."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from jaxserve.core.chat import Chat
from jaxserve.core.params import Prompt, prompt_size
from jaxserve.core.pooling import PoolingInput
from jaxserve.core.shapes import Shapes
from jaxserve.engine_client.lanes import Lanes
from jaxserve.engine_client.workers import Workers
from jaxserve.processing import sizes
from jaxserve.processing.adapters import AdapterRegistry
from jaxserve.processing.input_processor import InputProcessor
from jaxserve.processing.served_model import ServedModel
from jaxserve.text.tokenizer import Encoding
from jaxserve.utils.errors import Error

SHORT = 2048  # characters or ids; about a millisecond's work
LONG = 2**17  # characters; about a tenth of a second's work, which runs to its end even if its caller leaves
MESSAGE = 128  # a template takes as long for one message as the tokenizer does for so many characters


def is_short(prompt: Prompt) -> bool:
    return _cost(prompt) <= SHORT


class LongPromptEncoder:
    def __init__(self, input_processor: InputProcessor, model: ServedModel, shapes: Shapes, lanes: Lanes) -> None:
        self._input_processor = input_processor
        self._lanes = lanes
        self._worker_lanes = Lanes()
        # A worker gets a pickled copy of the model, and has no use for its adapters' weights.
        without_adapters = replace(model, adapters=AdapterRegistry(model.name, model.start))
        self._workers = Workers(partial(_load_encoder, without_adapters, shapes))

    async def encode(self, prompt: Prompt, encoding: Encoding) -> list[int]:
        cost = _cost(prompt)
        encode = partial(self._input_processor.encode, prompt, encoding)
        if not isinstance(prompt, str | Chat | PoolingInput):
            return await self._lanes.in_thread(sizes.TOKEN * cost, encode)
        if cost <= LONG:
            return await self._lanes.in_thread(sizes.TOKENIZED_CHARACTER * cost, encode)
        self._input_processor.refuse_hopeless(prompt, encoding)
        async with self._worker_lanes.turn(sizes.TOKENIZED_CHARACTER * cost):
            return await self._workers.run(prompt, encoding)

    def close(self) -> None:
        self._workers.close()


def _cost(prompt: Prompt) -> int:
    return prompt_size(prompt) + (MESSAGE * len(prompt.messages) if isinstance(prompt, Chat) else 0)


def _load_encoder(model: ServedModel, shapes: Shapes) -> Callable[[Prompt, Encoding], list[int]]:
    encode = InputProcessor(model, shapes).encode
    with suppress(Error):  # compiles the chat template, if there is one, for all workers
        encode([{"role": "user", "content": "Hello"}])
    return encode
