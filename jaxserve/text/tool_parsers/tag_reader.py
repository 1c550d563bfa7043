"""Reads the arguments of Qwen3.5 and Qwen3-Coder, which stand between tags with no quotes and no escapes.

    <function=weather>
    <parameter=city>
    Oslo
    </parameter>
    </function>

A value may hold these very tags, so a tag counts only in its place: `</parameter>` where the call can go on after it,
and the others at the start of a line, in a value whose own `</parameter>` never comes.
"""

import re
from collections.abc import Callable

from jaxserve.text.scanner import Reading, Scanner, Sink, discard
from jaxserve.text.tool_parsers.expected import Expected
from jaxserve.text.tool_parsers.json_reader import Malformed, with_type
from jaxserve.text.tool_parsers.json_writer import JsonWriter, escaped

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
MOST_FAILED_SEARCHES = 8  # in one reply, since each reads to its end

_NAME = re.compile(r"[^<>\n]*")


def read_tag(scanner: Scanner, opener: str) -> Reading[str | None]:
    """Takes a tag such as `<parameter=city>` if it comes next, and returns the name in it."""
    start = scanner.position
    if (yield from scanner.accept(opener)):
        name = yield from scanner.take(_NAME)
        if (yield from scanner.at(">")):
            scanner.position += 1
            return name
    scanner.position = start
    return None


def copy_unquoted(writer: JsonWriter, key: str, call: Expected, read: Callable[[Sink], Reading[None]]) -> Reading[None]:
    """Writes an argument whose text `read` gives, and whose type only the schema tells. A string goes out in parts."""
    writer.key(key)
    own = call.member(key)
    if own.types == {"string"}:
        writer.open('"')
        yield from read(lambda text: writer.write(escaped(text)))
        writer.close()
    else:
        parts: list[str] = []
        try:
            yield from read(parts.append)
        finally:
            writer.value(with_type("".join(parts), own), nullable="null" in own.types)


class TagReader:
    """One reader serves all the calls of a reply. The `markers` are those that stand round a call."""

    def __init__(self, scanner: Scanner, markers: tuple[str, ...]) -> None:
        self._scanner = scanner
        self._markers = markers
        self._failed_searches = 0

    def parameters(self, writer: JsonWriter, expected: Expected) -> Reading[None]:
        """Reads from after a function's opening tag to after its closing one."""
        scanner = self._scanner
        given: set[str] = set()
        while (key := (yield from read_tag(scanner, PARAMETER))) is not None:
            given.add(key)
            yield from copy_unquoted(writer, key, expected, lambda sink: self._value(sink, expected, given))
        if not (yield from scanner.accept(END_FUNCTION)):
            with scanner.looking_ahead():
                is_last = not (yield from scanner.skip_space())
                marker = yield from scanner.at(FUNCTION, *self._markers)
            if not marker and (scanner.cut_short or not is_last):
                raise Malformed

    def _value(self, sink: Sink, call: Expected, given: set[str]) -> Reading[None]:
        scanner = self._scanner
        in_lines = bool((yield from scanner.at("\n")))  # as the template writes it
        line_end = "\n" if in_lines else ""
        if in_lines and (yield from self._take_closing_tag(in_lines)):
            return
        scanner.position += len(line_end)
        outer_tags = [line_end + tag for tag in (PARAMETER, FUNCTION, END_FUNCTION, *self._markers)]
        while found := (yield from scanner.until(sink, "\n" + END_PARAMETER, END_PARAMETER, *outer_tags)):
            start = scanner.position
            if found.endswith(END_PARAMETER):
                if (yield from self._take_closing_tag(in_lines)):
                    return
            elif found.endswith(PARAMETER):
                with scanner.looking_ahead():
                    key = yield from read_tag(scanner, PARAMETER)
                if key is not None and call.declares(key) and key not in given:
                    return  # models do forget the closing tag
            elif (yield from self._find_closing_tag(in_lines)):
                sink(scanner.since(start).removesuffix("\n"))
                yield from scanner.accept(END_PARAMETER)
                return
            else:
                scanner.position = start
                return
            scanner.position += len(found)
            sink(found)
        raise Malformed

    def _take_closing_tag(self, in_lines: bool) -> Reading[str]:
        """Takes a `</parameter>` that ends the value, and returns the tag after it, or itself if the reply ends."""
        scanner = self._scanner
        start = scanner.position
        tag = yield from scanner.at("\n" + END_PARAMETER, END_PARAMETER)
        scanner.position += len(tag)
        following = ""
        if tag and (tag != END_PARAMETER or not in_lines or (yield from scanner.peek()) in ("\n", "")):
            with scanner.looking_ahead():
                if not (yield from scanner.skip_space()):
                    following = END_PARAMETER
                elif (yield from read_tag(scanner, PARAMETER)) is not None:
                    following = PARAMETER
                else:
                    following = yield from scanner.at(END_FUNCTION, *self._markers)
        if not following:
            scanner.position = start
        return following

    def _find_closing_tag(self, in_lines: bool) -> Reading[bool]:
        """Moves up to the value's own `</parameter>`, past those of any whole call that stands before it."""
        scanner = self._scanner
        in_other_call = False
        while self._failed_searches < MOST_FAILED_SEARCHES:
            found = yield from scanner.until(discard, FUNCTION, "\n" + END_PARAMETER, END_PARAMETER)
            start = scanner.position
            if not found:
                self._failed_searches += 1
                break
            if found == FUNCTION:
                if (yield from read_tag(scanner, FUNCTION)) is not None:
                    openers = ["\n" + PARAMETER] if in_lines else ["\n" + PARAMETER, PARAMETER]
                    in_other_call |= bool((yield from scanner.at(*openers)))
            elif following := (yield from self._take_closing_tag(in_lines)):
                if not in_other_call:
                    scanner.position -= len(END_PARAMETER)
                    return True
                in_other_call = following == PARAMETER
            scanner.position = start + len(found)
        return False
