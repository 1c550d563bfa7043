"""Turns token ids back into text where a client made them with OpenAI's tokenizer, and not with the model's.

LangChain's `OpenAIEmbeddings` does so by default, whatever the model is, and nothing in its request says so.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal

from jaxserve.engine_client.client import EngineClient
from jaxserve.processing import sizes
from jaxserve.processing.served_model import ServedModel
from jaxserve.utils.errors import InvalidArgument, brief

logger = logging.getLogger(__name__)

ENCODING = "cl100k_base"
PLAIN_TOKENS = 100_256  # its ids below this are not special
LOAD_SECONDS = 20
RETRY_SECONDS = 300
SAMPLED_INPUTS = 8
SAMPLED_IDS = 512  # of each
NEAR_THE_CUT = 16  # ids, which cutting a text may change
UNREADABLE = (
    f"these token ids are not this model's. If they are tiktoken's, the server could not load {ENCODING} to read them; "
    "send text, as LangChain does with check_embedding_ctx_length=False, or set TIKTOKEN_CACHE_DIR for the server. To "
    "embed the ids as they are, set add_special_tokens to false"
)


class _Loader:
    """Loads the vocabulary when it is first needed. tiktoken downloads it once, with no time limit, and caches it."""

    def __init__(self) -> None:
        self._future: Future[Any] | None = None
        self._retry_at = 0.0

    async def get(self) -> Any:
        """Returns None if it cannot be had."""
        has_failed = self._future and self._future.done() and self._future.result() is None
        if self._future is None or (has_failed and time.monotonic() > self._retry_at):
            self._future = Future()
            self._retry_at = time.monotonic() + RETRY_SECONDS
            threading.Thread(target=self._load, args=(self._future,), daemon=True).start()
        await asyncio.wait([asyncio.wrap_future(self._future)], timeout=LOAD_SECONDS)
        return self._future.result() if self._future.done() else None

    @staticmethod
    def _load(future: Future[Any]) -> None:
        try:
            import tiktoken

            future.set_result(tiktoken.get_encoding(ENCODING))
        except Exception as error:  # the network's errors have no common base
            logger.warning(
                "Cannot load tiktoken's %s, to read the ids that LangChain sends: %s", ENCODING, brief(error)
            )
            future.set_result(None)


_loader = _Loader()


async def texts_of(engine: EngineClient, inputs: Sequence[list[int]], *, certain: bool) -> list[str] | None:
    """Returns the texts, or None if the ids are the model's own. With `certain`, they are known to be tiktoken's."""
    size = sizes.NAMED_TOKEN * sum(map(len, inputs))
    verdict = "unusable" if certain else await engine.run_in_thread(size, partial(_judge, engine.model, inputs))
    if verdict == "own":
        return None
    if encoding := await _loader.get():
        return await engine.run_in_thread(size, partial(_decode, encoding, inputs, certain))
    if verdict == "unusable":
        raise InvalidArgument(UNREADABLE)
    return None


def _judge(model: ServedModel, inputs: Sequence[list[int]]) -> Literal["own", "odd", "unusable"]:
    """Says whether the model's tokenizer would write these ids, and if not, whether the model could still use them."""
    tokenizer = model.tokenizer
    if not (tokenizer and _are_plain(inputs)):
        return "own"
    if max(map(max, inputs)) >= model.start.vocab_size:
        return "unusable"
    before, after = model.pooler.added_tokens
    if not all(ids[: len(before)] == before and ids[len(ids) - len(after) :] == after for ids in inputs):
        return "unusable" if model.pooler.config.modes and not model.pooler.config.message_format else "odd"
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    sample = (ids[len(before) :] for ids in inputs[:SAMPLED_INPUTS])
    return "own" if after or all(_round_trips(ids, decode, tokenizer.encode_plain) for ids in sample) else "odd"


def _decode(encoding: Any, inputs: Sequence[list[int]], certain: bool) -> list[str] | None:
    if certain and not _are_plain(inputs):
        raise InvalidArgument(f"with the name of one of OpenAI's models, input must be text or ids of {ENCODING}")
    # The later parts of a long text may begin in the middle of a word, so half is enough.
    sample = [_round_trips(ids, encoding.decode, encoding.encode_ordinary) for ids in inputs[:SAMPLED_INPUTS]]
    return [encoding.decode(ids) for ids in inputs] if certain or 2 * sum(sample) >= len(sample) else None


def _are_plain(inputs: Sequence[list[int]]) -> bool:
    return all(set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < PLAIN_TOKENS for ids in inputs)


def _round_trips(ids: list[int], decode: Callable[[list[int]], str], encode: Callable[[str], list[int]]) -> bool:
    """Says whether a tokenizer writes these very ids for their text. Another vocabulary's ids seldom pass."""
    compared = SAMPLED_IDS - NEAR_THE_CUT
    return encode(decode(ids[:SAMPLED_IDS]))[:compared] == ids[:compared]
