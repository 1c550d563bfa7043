"""Writes a call's arguments in parts. What it has written can always be completed to valid JSON."""

import json

from jaxserve.text.scanner import Sink

INVALID = "invalid_json"  # the key for what could not be read
_CLOSERS = {"{": "}", "[": "]", '"': '"'}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    return quoted(text)[1:-1]


class JsonWriter:
    def __init__(self, sink: Sink) -> None:
        self.write = sink  # for the escaped text of a string that is open
        self._closers: list[str] = []
        self._comma = ""
        self._key = ""

    @property
    def depth(self) -> int:
        return len(self._closers)

    def key(self, key: str) -> None:
        """The key is written with its value, and so not at all if none follows."""
        self._key = f"{quoted(key)}: "

    def value(self, text: str, *, nullable: bool = True) -> None:
        """Writes a whole value. Models put null for a property that they mean to leave out."""
        if text != "null" or nullable or not self._key:
            self.write(self._comma + self._key + text)
            self._comma = ", "
        self._key = ""

    def open(self, opener: str) -> None:
        """Begins an object, an array or a string."""
        self.value(opener)
        self._closers.append(_CLOSERS[opener])
        self._comma = ""

    def close(self) -> None:
        self.write(self._closers.pop())
        self._comma = ", "
        self._key = ""

    def give_up(self, unread: str) -> None:
        """Returns to the outermost object, and adds a member which shows that the call is broken."""
        while self.depth > 1:
            self.close()
        self.key(INVALID)
        self.value(quoted(unread))
