"""Reads text that arrives in pieces. Each reading method is a generator, which yields whenever it needs more.

None decides anything until the text settles it, so the result does not depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator

import msgspec

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

_SCALAR = re.compile(r'[^\s,:{}\[\]"]*')


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # unread
        self.ended = False
        self._since_mark: list[str] | None = None

    def mark(self) -> None:
        self._since_mark = []

    def unmark(self) -> None:
        self._since_mark = None

    def rewind(self) -> None:
        """Back to the mark, if there is one."""
        self.text, self._since_mark = "".join(self._since_mark or ()) + self.text, None

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        if self._since_mark is not None:
            self._since_mark.append(taken)
        return taken

    def skip(self, characters: str | None = None) -> Reading[str]:
        """Pass over these, or any space, and return the character that is then next."""
        while not self.text.lstrip(characters) and not self.ended:
            yield
        self.take(len(self.text) - len(self.text.lstrip(characters)))
        return self.text[:1]

    def accept(self, *words: str) -> Reading[bool]:
        """Take one of the words, if it comes next but for space."""
        while True:
            rest = self.text.lstrip()
            if word := next((word for word in words if word and rest.startswith(word)), None):
                self.take(len(self.text) - len(rest) + len(word))
                return True
            if self.ended or not any(word.startswith(rest) for word in words if word):
                return False
            yield

    def until(self, sink: Sink, *words: str, space: str | None = None) -> Reading[bool]:
        """Give `sink` all that stands before one of the words and the `space` ahead of it. False if the text ends."""
        while True:
            places = [place for word in words if (place := self.text.find(word)) >= 0]
            maybe = [] if self.ended else [place for word in words for place in _beginnings(self.text, word)]
            end = min([*places, *maybe, len(self.text)])
            sink(self.take(len(self.text[:end].rstrip(space))))
            if end in places or self.ended:
                return end in places
            yield

    def rest(self, sink: Sink) -> Reading[None]:
        yield from self.until(sink, space="")

    def json_value(self, sink: Sink) -> Reading[None]:
        """Give `sink` the next value as it comes. Only brackets and quotes are followed, so it may be invalid."""
        if (yield from self.skip()) not in ("{", "[", '"'):
            while (end := _SCALAR.match(self.text).end()) == len(self.text) and not self.ended:  # type: ignore[union-attr]
                yield
            sink(self.take(end))
            return
        depth, quoted, escaped = 0, False, False
        while True:
            for count, character in enumerate(self.text, 1):
                if escaped or (quoted and character == "\\"):
                    escaped = not escaped
                elif character == '"':
                    quoted = not quoted
                elif not quoted:
                    depth += (character in "{[") - (character in "}]")
                if not (depth or quoted):
                    sink(self.take(count))
                    return
            sink(self.take(len(self.text)))
            if self.ended:
                return
            yield

    def json_string(self) -> Reading[str | None]:
        pieces: list[str] = []
        if (yield from self.skip()) == '"':
            yield from self.json_value(pieces.append)
        try:
            return msgspec.json.decode("".join(pieces), type=str)
        except msgspec.DecodeError:
            return None


def _beginnings(text: str, word: str) -> list[int]:
    """Where the text's end may turn out to begin the word."""
    return [place for place in range(max(len(text) - len(word) + 1, 0), len(text)) if word.startswith(text[place:])]
