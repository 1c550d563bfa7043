"""Reads text that arrives in chunks. Each reading method is a generator, which yields whenever it needs more.

No method decides anything until the text is conclusive, so the result does not depend on where the chunks were cut.
None copies more than a window beyond what it passes over, so the time does not depend on that either.
"""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cache
from io import StringIO

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

WINDOW = 128  # characters, which is more than any marker has
_SPACE = re.compile(r"\s*")


def discard(_: str) -> None:
    """Drops text that nobody wants."""


class Scanner:
    def __init__(self) -> None:
        self.position = 0  # a reader may set it back, to read something again
        self.ended = False
        self.cut_short = False  # whether something other than the model ended the text
        self.out_of_tokens = False  # and whether that was a limit, and not a stop string
        self._text = StringIO(newline="")
        self._length = 0

    def feed(self, text: str) -> None:
        self._text.seek(self._length)
        self._length += self._text.write(text)

    def end(self, *, cut_short: bool = False, out_of_tokens: bool = False) -> None:
        self.ended = True
        self.cut_short = cut_short or out_of_tokens
        self.out_of_tokens = out_of_tokens

    def since(self, start: int) -> str:
        return self._slice(start, self.position - start)

    @contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """What is read in this block stays unread."""
        start = self.position
        yield
        self.position = start

    def peek(self, count: int = 1) -> Reading[str]:
        """Returns the next characters, or fewer if the text ends."""
        while self.position + count > self._length and not self.ended:
            yield
        return self._slice(self.position, count)

    def take(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes a run of characters. The pattern has the form `[...]*`."""
        start = self.position
        while (yield from self.peek()):
            window = self._slice(self.position, WINDOW)
            match = characters.match(window)
            assert match
            self.position += match.end()
            if match.end() < len(window):
                break
        return self.since(start)

    def skip_space(self) -> Reading[str]:
        """Returns the character that is then next."""
        yield from self.take(_SPACE)
        return self._slice(self.position, 1)

    def at(self, *words: str) -> Reading[str]:
        """Returns the word that comes next, if one does, and takes nothing."""
        while True:
            window = self._slice(self.position, WINDOW)
            if found := next((word for word in words if word and window.startswith(word)), ""):
                return found
            if self.ended or not any(word.startswith(window) for word in words if word):
                return ""
            yield

    def accept(self, *words: str) -> Reading[str]:
        """Takes and returns one of the words, if it comes next but for space."""
        start = self.position
        yield from self.skip_space()
        found = yield from self.at(*words)
        self.position = self.position + len(found) if found else start
        return found

    def until(self, sink: Sink, *words: str, trim: bool = False) -> Reading[str]:
        """Gives `sink` all that stands before the first of the words, and returns that word, or nothing at the end.

        The word stays unread, and with `trim` so does the space ahead of it.
        """
        sent = self.position
        while True:
            window = self._slice(self.position, WINDOW)
            is_last = self.position + len(window) == self._length
            is_final = is_last and self.ended
            match = _finder(words, not is_final).search(window)
            before = window[: match.start()] if match else window
            if size := len(before.rstrip() if trim else before):
                sink(self._slice(sent, self.position + size - sent))
                sent = self.position + size
            self.position += len(before)
            found = (match and match["word"]) or ""
            if found or is_final:
                self.position = sent
                return found
            if is_last:
                yield

    def _slice(self, start: int, count: int) -> str:
        self._text.seek(start)
        return self._text.read(count)


@cache
def _finder(words: tuple[str, ...], may_go_on: bool) -> re.Pattern[str]:
    """Finds a word, or an end of the text that may turn out to begin one."""
    whole = "|".join(re.escape(word) for word in words if word) or "(?!)"
    beginnings = "|".join(re.escape(word[:size]) for word in words for size in range(1, len(word)))
    return re.compile(f"(?P<word>{whole})" + (rf"|(?:{beginnings})\Z" if may_go_on and beginnings else ""))
