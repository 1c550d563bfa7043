"""Reads the calls that follow one opening marker, in whichever syntax they are written.

A call is announced as soon as its name is known, and its arguments follow as they come. An announced call cannot be
taken back, so one that turns out to be broken is completed to valid JSON, with the rest of it under `invalid_json`.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxserve.core.chat import Tool
from jaxserve.text.scanner import Reading, Scanner, Sink, discard
from jaxserve.text.tool_parsers.expected import Expected
from jaxserve.text.tool_parsers.json_reader import ANYTHING, QUOTES, JsonReader, Malformed
from jaxserve.text.tool_parsers.json_writer import JsonWriter
from jaxserve.text.tool_parsers.tag_reader import END_FUNCTION, FUNCTION, TagReader, read_tag

type Announce = Callable[[str], Sink]  # takes a tool's name, and returns the sink for the call's arguments

ARGUMENT_KEYS = "arguments", "parameters"
LABEL_KEYS = "type", "id"
NAME = re.compile(r"[\w.:/-]*", re.ASCII)
_STRAY_BRACES = re.compile(r"}*")


class Markers(NamedTuple):
    """The texts that set a format's calls apart from prose."""

    opener: str
    closer: str = ""
    after_name: str = ""  # set if the name stands outside the JSON
    bare: bool = False  # whether a call may stand at the answer's start, with no opener
    call_opener: str = ""  # set if the opener begins a section, in which each call has markers of its own
    call_closers: tuple[str, ...] = ()


class Call:
    """The state of one call. Nothing of it goes out unless it names a tool that was offered."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.is_offered = False
        self.expected = ANYTHING
        self.sink: Sink = discard
        self.writer = JsonWriter(lambda text: self.sink(text))


class CallReader:
    """Reads calls in JSON or in tags. A format whose calls may begin with the tool's name has a subclass."""

    pythonic = False  # whether calls may be a list in Python's syntax
    json_reader = JsonReader
    other_markers: tuple[str, ...] = ()  # those that it knows beside the format's own

    def __init__(
        self, scanner: Scanner, format: Markers, tools: Mapping[str, Tool], announce: Announce, outer_end: str = ""
    ) -> None:
        """`outer_end` is the marker that closes the thought, for calls that stand in one."""
        self.in_call = False  # whether a call has been announced and is not yet complete
        self.owes_closer = False  # whether the last call's closing marker has yet to come
        self.was_sound = False  # whether all that was last read were whole calls of offered tools
        self._scanner = scanner
        self._format = format
        self._tools = tools
        self._announce = announce
        around = format.opener, format.closer, format.call_opener, *format.call_closers, outer_end
        self._markers = tuple(filter(None, around))
        self._next_call = "" if format.closer else '{"name"'  # with no closer, only this shows where a call ends
        self._tags = TagReader(scanner, self._markers)

    def read(self, text: Sink) -> Reading[bool]:
        """Reads at an opener, or where a format needs none. What is no call of an offered tool goes to `text`."""
        scanner = self._scanner
        start = scanner.position
        marked = bool((yield from scanner.accept(self._format.opener)))
        if not (marked or self._format.bare):
            return False
        end = scanner.position
        listed = bool((marked or self.pythonic) and (yield from scanner.accept("[")))
        called = False
        rejected = []
        self.was_sound = True
        while True:
            begin = scanner.position
            if not (call := (yield from self._read_call(certain=marked or called, named=marked or listed))):
                break
            yield from scanner.take(_STRAY_BRACES)
            yield from scanner.accept(*self._format.call_closers)
            called |= call.is_offered
            if not call.is_offered:
                rejected.append(scanner.since(begin))
            end = scanner.position
            yield from scanner.accept(",", ";")
        scanner.position = end
        if listed and (called or rejected):
            yield from scanner.accept("]")
        closed = yield from scanner.accept(self._format.closer)
        self.owes_closer = bool(called and self._format.closer and not closed)
        self.was_sound &= called and not (rejected or self.owes_closer)
        text("".join(rejected) if called else scanner.since(start))
        return called

    def _read_call(self, certain: bool, named: bool) -> Reading[Call | None]:
        """Returns None if no call stands here. Unless one is `certain` to, it gives up at the first sign of that.

        A call that begins with the tool's name counts only where it may be `named`, since prose can begin so too.
        """
        scanner = self._scanner
        call = Call()
        json = self.json_reader(scanner, call.writer, self._markers, self._next_call, self.pythonic)
        try:
            if not (yield from self._read_any_syntax(call, json, certain, named)):
                return None
        except Malformed:
            if not (certain or call.is_offered):
                return None
            self.was_sound = False
            found = yield from scanner.until(discard, *self._markers, self._next_call, trim=True)
            if scanner.out_of_tokens and not found:
                return call
            unread = scanner.since(min(json.unwritten, scanner.position))
            call.writer.give_up(unread.strip().removesuffix(END_FUNCTION))
        if call.writer.depth:
            call.writer.close()
        self.in_call = False
        return call

    def _read_any_syntax(self, call: Call, json: JsonReader, certain: bool, named: bool) -> Reading[bool]:
        if (yield from self._scanner.accept("{")):
            yield from self._read_json_call(call, json)
        elif certain and (name := (yield from read_tag(self._scanner, FUNCTION))):
            yield from self._read_tagged_call(call, json, name.strip())
        else:
            return named and (yield from self._read_named_call(call, json))
        return True

    def _name(self, call: Call, name: str) -> None:
        call.name = name
        if tool := self._tools.get(name):
            call.is_offered = self.in_call = True
            call.expected = Expected([tool.parameters], tool.parameters)
            call.sink = self._announce(name)
        call.writer.open("{")

    def _read_json_call(self, call: Call, json: JsonReader) -> Reading[None]:
        """Reads `"name": NAME, "arguments": {...}}`, with the keys in any order."""
        scanner = self._scanner
        early = None  # where the arguments stand, if they came before the name
        has_arguments = False
        while (key := (yield from json.next_key())) is not None:
            if key == "name" and call.name is None:
                self._name(call, (yield from json.string(",}")))
                if early is not None:
                    resume, scanner.position = scanner.position, early
                    yield from self._read_arguments(call, json)
                    scanner.position = resume
            elif key in ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                if call.name is None:
                    early = scanner.position
                    yield from json.skip_value()
                else:
                    yield from self._read_arguments(call, json)
            elif key not in LABEL_KEYS and call.expected.declares(key):  # it has slipped out of the arguments
                yield from json.member(key, call.expected)
            elif key in LABEL_KEYS or (has_arguments and call.name is not None):
                yield from json.skip_value()
            else:
                raise Malformed

    def _read_arguments(self, call: Call, json: JsonReader) -> Reading[None]:
        scanner = self._scanner
        if (yield from scanner.accept("{")):
            yield from json.members(call.expected)
        elif (yield from scanner.skip_space()) in QUOTES:  # as OpenAI's API has them
            _read_quoted_arguments(call, (yield from json.string(",}")).strip() or "{}")
        elif not ((yield from json.at_end_of_call()) or (yield from json.skip_value()) in ("null", "[]")):
            raise Malformed

    def _read_arguments_of(self, name: str, call: Call, json: JsonReader) -> Reading[bool]:
        self._name(call, name)
        json.unwritten = self._scanner.position
        yield from self._read_arguments(call, json)
        return True

    def _read_tagged_call(self, call: Call, json: JsonReader, name: str) -> Reading[None]:
        scanner = self._scanner
        self._name(call, name)
        if (yield from scanner.accept("{")):
            yield from json.members(call.expected)
        try:
            yield from self._tags.parameters(call.writer, call.expected)
        finally:
            json.unwritten = scanner.position

    def _read_named_call(self, call: Call, json: JsonReader) -> Reading[bool]:
        """Reads a call that begins with the tool's name, if the format has such calls. Returns whether it did."""
        yield from self._scanner.accept(self._format.call_opener)
        yield from self._scanner.skip_space()
        name = yield from self._scanner.take(NAME)
        return bool(name) and (yield from self._read_after_name(call, json, name))

    def _read_after_name(self, call: Call, json: JsonReader, name: str) -> Reading[bool]:
        yield from ()
        return False


def _read_quoted_arguments(call: Call, text: str) -> None:
    scanner = Scanner()
    scanner.feed(text.removeprefix("{"))
    scanner.end()
    json = JsonReader(scanner, call.writer)
    try:
        next(json.members(call.expected), None)
    except Malformed:
        call.writer.give_up(text.removeprefix("{")[json.unwritten :])
