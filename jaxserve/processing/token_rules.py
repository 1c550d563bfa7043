"""Turns `allowed_token_ids`, `bad_words` and `thinking_token_budget` into the token ids that the engine follows."""

from collections.abc import Sequence

import numpy as np

from jaxserve.core.messages import ThoughtLimit
from jaxserve.text.reply_parser import Thinks
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.text.tool_parsers import harmony_reader as harmony
from jaxserve.utils.errors import InvalidArgument

type Words = tuple[tuple[int, ...], ...]


def encode_bans(
    tokenizer: Tokenizer | None, vocab_size: int, allowed_ids: Sequence[int] | None, bad_words: Sequence[str]
) -> tuple[bytes, Words]:
    """Returns `Sampling.allowed` and `Sampling.bad_words`. A word of one token goes into the first."""
    if bad_words and tokenizer is None:
        raise InvalidArgument("bad_words needs a tokenizer and this model has none; use logit_bias")
    # A word has other tokens after a space than at the start of a text.
    spellings = [space + (word.lstrip() or word) for word in bad_words for space in ("", " ")]
    encoded = {tuple(tokenizer.encode_plain(text)) for text in spellings} if tokenizer else set()
    words = sorted(word for word in encoded if word and max(word) < vocab_size)
    single = [word[0] for word in words if len(word) == 1]
    longer = tuple(word for word in words if len(word) > 1)
    if not (single or allowed_ids):
        return b"", longer
    allowed = np.zeros(32 * -(-vocab_size // 32), bool)
    allowed[list(allowed_ids) if allowed_ids else slice(vocab_size)] = True
    allowed[single] = False
    if not allowed.any():
        raise InvalidArgument("bad_words rules out every token of allowed_token_ids")
    return np.packbits(allowed, bitorder="little").tobytes(), longer


def limit_thought(tokenizer: Tokenizer, budget: int, thinks: Thinks, may_call: bool) -> ThoughtLimit | None:
    """Returns None if the reply has no place for a thought."""
    tool_format = tokenizer.tool_format
    if not tool_format.think or thinks not in ("already", "perhaps"):
        return None
    opener, closer = tool_format.think
    closings = [closer]
    if tool_format.has_channels:  # where the model would think on, unless its next message is an answer or a call
        headers = [f"{harmony.CHANNEL}final{harmony.MESSAGE}"]
        headers += [f"{harmony.CHANNEL}commentary", " to"] if may_call else []
        closings = [closer + harmony.NEW_MESSAGE + header for header in headers]
    return ThoughtLimit(
        budget,
        opener.encode(),
        closer.encode(),
        closings=tuple(tuple(tokenizer.encode_plain(closing)) for closing in closings),
        is_open=thinks == "already",
        reopens=tool_format.has_channels,
    )
