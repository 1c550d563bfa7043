"""Turns a stream of tokens into a stream of whole characters, and holds back what may begin a stop string."""

from collections.abc import Sequence

from jaxserve.text.tokenizer import Tokenizer

REPLACEMENT = "\ufffd"
MOST_PENDING = 16  # tokens; a longer run that makes no whole character is invalid bytes
PARTIAL_BYTES = 3  # the most that an unfinished character has


class Detokenizer:
    """Decodes only the tokens whose text is not yet sent, so a token costs the same however long the output is.

    Decoders drop the first token's leading space, so the tokenizer's anchor goes first and is cut off again.
    `tokenizers.DecodeStream` cannot replace this class: it holds a run of invalid bytes back for ever, and raises
    when a stray byte follows a character that was made of byte tokens.
    """

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._anchor = [] if tokenizer.anchor is None else [tokenizer.anchor]
        self._anchor_length = len(tokenizer.decode(self._anchor, skip_special_tokens))
        self._pending: list[int] = []
        self._sent = 0  # characters of the pending tokens' text

    def push(self, token: int) -> str:
        """Returns the new text. Trailing U+FFFD is held back, since later bytes may turn it into a character."""
        self._pending.append(token)
        text = self._decode()
        held = len(text) - max(len(text.rstrip(REPLACEMENT)), self._sent)
        overlong = len(self._pending) > MOST_PENDING
        if overlong:
            held = min(held, PARTIAL_BYTES)
        new = text[self._sent : len(text) - held]
        self._sent = len(text) - held
        if held <= 0:
            self._pending, self._sent = [], 0
        elif overlong:
            del self._pending[: MOST_PENDING // 2]
            self._sent = max(len(self._decode()) - held, 0)
        return new

    def flush(self) -> str:
        return self._decode()[self._sent :]

    def _decode(self) -> str:
        return self._tokenizer.decode(self._anchor + self._pending, self._skip)[self._anchor_length :]


class StopStrings:
    """Lets text through, but for an ending that may turn out to begin a stop string."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.held = ""
        self.matched: str | None = None

    def push(self, new: str, *, armed: bool) -> str:
        """Returns the text that is now safe to send. After a match, that is all the text before it."""
        if not self._strings:
            return new
        text, seen = self.held + new, len(self.held)
        found = ((text.find(string, max(seen - len(string) + 1, 0)), string) for string in self._strings)
        if armed and (matches := [(index, string) for index, string in found if index >= 0]):
            index, self.matched = min(matches)
            self.held = ""
            return text[:index]
        safe = next(start for start in range(len(text) + 1) if self._may_begin_one(text[start:]))
        self.held = text[safe:]
        return text[:safe]

    def _may_begin_one(self, ending: str) -> bool:
        return any(string.startswith(ending) and string != ending for string in self._strings)
