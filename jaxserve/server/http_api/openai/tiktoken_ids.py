"""Turns the token ids of OpenAI's embedding models back into text. LangChain's `OpenAIEmbeddings` sends those."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from jaxserve.core.pooling import EmbeddingInput
from jaxserve.engine_client.client import EngineClient
from jaxserve.processing import sizes
from jaxserve.utils.errors import InvalidArgument, brief

logger = logging.getLogger(__name__)

OPENAI_MODEL = "text-embedding-ada-002"  # which LangChain asks for if it is given no name
ENCODING = "cl100k_base"
LOAD_SECONDS = 20
NOT_LOADED = (
    f"token ids for {OPENAI_MODEL} are tiktoken's, and the server could not load {ENCODING} to read them; send text, "
    "as LangChain does with check_embedding_ctx_length=False, or set TIKTOKEN_CACHE_DIR for the server"
)


async def to_texts(engine: EngineClient, inputs: Sequence[EmbeddingInput]) -> list[str]:
    loading = _start_loading()
    await asyncio.wait([asyncio.wrap_future(loading)], timeout=LOAD_SECONDS)
    if not loading.done():
        raise InvalidArgument(NOT_LOADED)
    if loading.result() is None:
        _start_loading.cache_clear()  # the next call tries again
        raise InvalidArgument(NOT_LOADED)
    size = sizes.NAMED_TOKEN * sum(map(len, inputs))
    return await engine.run_in_thread(size, partial(_decode, loading.result(), inputs))


@cache
def _start_loading() -> Future[Any]:
    """The future gives the vocabulary, or None. tiktoken may download it, with no time limit, so a daemon loads it."""
    future: Future[Any] = Future()

    def load() -> None:
        try:
            import tiktoken

            future.set_result(tiktoken.get_encoding(ENCODING))
        except Exception as error:  # the network's errors have no common base
            logger.warning("Cannot load tiktoken's %s: %s", ENCODING, brief(error))
            future.set_result(None)

    threading.Thread(target=load, daemon=True).start()
    return future


def _decode(encoding: Any, inputs: Sequence[EmbeddingInput]) -> list[str]:
    try:
        return [one if isinstance(one, str) else encoding.decode(one) for one in inputs]
    except (KeyError, OverflowError, TypeError):
        raise InvalidArgument(f"for {OPENAI_MODEL}, input must be text or ids of {ENCODING}") from None
