"""Copies a model's JSON to a `JsonWriter` as it comes, and gives each value the type that its schema asks for.

It mends the slips whose meaning is plain: brackets missing at the call's end, a comma too many, Python's quotes
and constants, and a line end, a quote or a backslash that lacks its escape. Anything else raises `Malformed`.
"""

import json
import re

from jaxserve.text.scanner import Reading, Scanner, Sink, discard
from jaxserve.text.tool_parsers.expected import Expected
from jaxserve.text.tool_parsers.json_writer import JsonWriter, escaped, quoted
from jaxserve.utils import limits

ANYTHING = Expected()
QUOTES = '"', "'"

_WORD = re.compile(r"[\w.+-]*")
_BETWEEN_CALLS = re.compile(r"[\s;\]]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UNICODE_ESCAPE = re.compile(r"\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:(?!d[89a-f])[0-9a-f]{4})")
_PYTHON_ESCAPE = re.compile(r"\\x[0-9a-fA-F]{2}|\\U00(?:0[1-9a-fA-F]|10)[0-9a-fA-F]{4}")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_TYPES = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}


class Malformed(Exception):
    pass


class JsonReader:
    """Outside a string, one of the `markers` ends the call. So does `next_call`, where no object can begin."""

    def __init__(
        self,
        scanner: Scanner,
        writer: JsonWriter,
        markers: tuple[str, ...] = (),
        next_call: str = "",
        pythonic: bool = False,
        depth: int = 0,
    ) -> None:
        self.unwritten = scanner.position  # where the text begins that the writer has had nothing of
        self._scanner = scanner
        self._writer = writer
        self._markers = markers
        self._next_call = next_call
        self._pythonic = pythonic
        self._after_value = ",}])" if pythonic else ",}]"
        self._depth = depth  # of what stands round the writer's outermost value

    def members(self, expected: Expected) -> Reading[None]:
        """Reads from after an object's opening brace to after its closing one, and writes neither."""
        while (key := (yield from self.next_key())) is not None:
            yield from self.member(key, expected)

    def member(self, key: str, expected: Expected) -> Reading[None]:
        self._writer.key(key)
        yield from self.value(expected.member(key))

    def next_key(self) -> Reading[str | None]:
        """Returns None at the object's end."""
        if not (yield from self.has_entry("}")):
            return None
        key = yield from self._key()
        if not (yield from self._scanner.accept(":")):
            raise Malformed
        return key

    def has_entry(self, closer: str) -> Reading[bool]:
        """Moves to the next entry of an object, an array or a list of keywords, or else past the closer."""
        scanner = self._scanner
        yield from scanner.accept(",")
        self.unwritten = scanner.position
        if (yield from scanner.accept(closer)):
            return False
        return not (yield from self.at_end_of_call(in_array=closer == "]"))

    def at_end_of_call(self, in_array: bool = False) -> Reading[bool]:
        scanner = self._scanner
        with scanner.looking_ahead():
            yield from scanner.take(_BETWEEN_CALLS)
            marker = yield from scanner.at(*self._markers, "" if in_array else self._next_call)
            is_last = not (marker or (yield from scanner.peek()))
        return bool(marker) or (is_last and not scanner.cut_short)

    def value(self, expected: Expected) -> Reading[None]:
        scanner = self._scanner
        first = yield from scanner.skip_space()
        depth = self._depth + self._writer.depth
        if depth > limits.JSON_DEPTH or (yield from scanner.at(*self._markers)):
            raise Malformed
        if "string" in expected.types and (yield from self._opening_quote()):
            self._writer.open('"')
            try:
                yield from self._copy_string(self._writer.write, self._after_value)
            finally:
                self.unwritten = scanner.position
            self._writer.close()
        elif first in ("{", "[") and (_TYPES[first] in expected.types or "string" not in expected.types):
            yield from self._container(first, expected)
        else:
            text = yield from self._whole_value(first, expected, depth)
            self._writer.value(text, nullable="null" in expected.types)
        self.unwritten = scanner.position
        if not (yield from self._is_followed_by(self._after_value)):
            raise Malformed

    def skip_value(self) -> Reading[str]:
        """Writes nothing, and returns the value as valid JSON."""
        parts: list[str] = []
        depth = self._depth + self._writer.depth
        writer = JsonWriter(parts.append)
        reader = type(self)(self._scanner, writer, self._markers, self._next_call, self._pythonic, depth)
        yield from reader.value(ANYTHING)
        return "".join(parts)

    def string(self, followers: str) -> Reading[str]:
        """Writes nothing, and returns the string's text."""
        if not (yield from self._opening_quote()):
            raise Malformed
        parts: list[str] = []
        yield from self._copy_string(parts.append, followers)
        return str(json.loads(f'"{"".join(parts)}"'))

    def _key(self) -> Reading[str]:
        return (yield from self.string(":"))

    def _opening_quote(self) -> Reading[str]:
        """Returns the quote that comes next, if one does, and takes only the space before it."""
        first = yield from self._scanner.skip_space()
        if first not in QUOTES:
            return ""
        return ((yield from self._scanner.at(first * 3)) if self._pythonic else "") or first

    def _container(self, opener: str, expected: Expected) -> Reading[None]:
        self._scanner.position += 1
        self._writer.open(opener)
        if opener == "{":
            yield from self.members(expected)
        else:
            while (yield from self.has_entry("]")):
                yield from self.value(expected.item)
        self._writer.close()

    def _whole_value(self, first: str, expected: Expected, depth: int) -> Reading[str]:
        """Reads a value that cannot go out in parts, because it is a single word or has the wrong type."""
        if (yield from self._opening_quote()):
            return with_type((yield from self.string(self._after_value)), expected, depth + 1)
        if first in ("{", "["):
            return quoted((yield from self.skip_value()))
        word = yield from self._scanner.take(_WORD)
        if not (word in _CONSTANTS or _NUMBER.fullmatch(word)):
            raise Malformed
        word = _CONSTANTS.get(word, word)
        if word != "null" and "string" in expected.types and not _fits(word, expected):
            return quoted(word)
        return word if "number" in expected.types else re.sub(r"\.0+$", "", word)

    def _copy_string(self, sink: Sink, followers: str) -> Reading[None]:
        """A marker is a part of the string if the string goes on to end properly. If not, it ends the call."""
        scanner = self._scanner
        quote = yield from self._opening_quote()
        scanner.position += len(quote)
        known_end = 0
        while True:
            stops = quote, _escape_in(quote), *self._markers, self._next_call
            found = yield from scanner.until(lambda text: sink(escaped(text)), *stops)
            if found == "\\":
                sink((yield from self._escape()))
                continue
            if found not in ("", quote) and scanner.position >= known_end:
                known_end = yield from self._find_end(quote, followers)
            if found != quote and scanner.position >= known_end:
                raise Malformed
            start = scanner.position
            scanner.position += len(found)
            if found == quote and (yield from self._is_followed_by(followers)):
                return
            scanner.position = start + 1
            sink(escaped(found[0]))

    def _find_end(self, quote: str, followers: str) -> Reading[int]:
        """Returns the position after the string's next quote if that can close it, and otherwise 0."""
        scanner = self._scanner
        with scanner.looking_ahead():
            while (found := (yield from scanner.until(discard, quote, _escape_in(quote)))) == "\\":
                yield from self._escape()
            scanner.position += len(found)
            end = scanner.position if found and (yield from self._is_followed_by(followers)) else 0
        return end

    def _is_followed_by(self, followers: str) -> Reading[bool]:
        with self._scanner.looking_ahead():
            following = yield from self._scanner.skip_space()
        return not following or following in followers or (yield from self.at_end_of_call())

    def _escape(self) -> Reading[str]:
        """Returns the escape as JSON spells it. A backslash that begins none stands for itself."""
        scanner = self._scanner
        letter = (yield from scanner.peek(2))[1:]
        if letter and letter in "\"\\/bfnrt'":
            scanner.position += 2
            return "'" if letter == "'" else f"\\{letter}"
        if letter == "u":
            for size in 6, 12:  # one character may take a pair
                if match := _UNICODE_ESCAPE.match((yield from scanner.peek(size))):
                    scanner.position += match.end()
                    return match[0]
        if self._pythonic and letter in ("x", "U"):
            code = yield from scanner.peek(4 if letter == "x" else 10)
            if _PYTHON_ESCAPE.fullmatch(code):
                scanner.position += len(code)
                return escaped(chr(int(code[2:], 16)))
        scanner.position += 1
        return "\\\\"


def _escape_in(quote: str) -> str:
    """Between quotes that are markers, a backslash is a character like any other."""
    return "\\" if quote.startswith(QUOTES) else ""


def with_type(text: str, expected: Expected, depth: int = 1) -> str:
    """Returns the JSON of a value that was written as plain text. It stays a string if no other reading fits."""
    if not (text.strip() or "string" in expected.types):
        return "null"
    if text.lstrip().startswith(QUOTES):
        return quoted(text)
    scanner = Scanner()
    scanner.feed(text)
    scanner.end(cut_short=True)  # so that no bracket is added
    parts: list[str] = []
    try:
        next(JsonReader(scanner, JsonWriter(parts.append), depth=depth).value(expected), None)
    except Malformed:
        return quoted(text)
    value = "".join(parts)
    if text[scanner.position :].strip() or value.startswith('"'):
        return quoted(text)
    is_left_out = value == "null" and "string" not in expected.types
    return value if is_left_out or _fits(value, expected) else quoted(text)


def _fits(value: str, expected: Expected) -> bool:
    if name := _TYPES.get(value[0]):
        return name in expected.types
    return not expected.types.isdisjoint(("integer", "number"))
