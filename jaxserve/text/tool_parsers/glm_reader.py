"""Reads the calls of GLM, whose strings have no quotes and no escapes. Any other value is JSON.

    weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>

A value may hold these very tags, so `</arg_value>` counts only where the call can go on after it. A JSON object may
stand in place of all the tags.
"""

import re

from jaxserve.text.scanner import Reading, Sink
from jaxserve.text.tool_parsers.call_reader import Call, CallReader
from jaxserve.text.tool_parsers.json_reader import JsonReader, Malformed
from jaxserve.text.tool_parsers.tag_reader import copy_unquoted

KEY, END_KEY = "<arg_key>", "</arg_key>"
VALUE, END_VALUE = "<arg_value>", "</arg_value>"
KEY_TEXT = re.compile(r"[^<]*")


class GlmReader(CallReader):
    other_markers = KEY, END_KEY, VALUE, END_VALUE

    def _read_after_name(self, call: Call, json: JsonReader, name: str) -> Reading[bool]:
        scanner = self._scanner
        following = yield from self._next_of(KEY, self._format.closer, "{" if name in self._tools else "")
        if following == "{":
            return (yield from self._read_arguments_of(name, call, json))
        if not following:
            return False
        self._name(call, name)
        json.unwritten = scanner.position
        while (yield from scanner.accept(KEY)):
            key = yield from scanner.take(KEY_TEXT)
            if not ((yield from scanner.accept(END_KEY)) and (yield from scanner.accept(VALUE))):
                raise Malformed
            try:
                yield from copy_unquoted(call.writer, key, call.expected, self._value)
            finally:
                json.unwritten = scanner.position
        if not (yield from json.at_end_of_call()):
            raise Malformed
        return True

    def _value(self, sink: Sink) -> Reading[None]:
        scanner = self._scanner
        while found := (yield from scanner.until(sink, END_VALUE, self._format.closer)):
            start = scanner.position
            scanner.position += len(found)
            with scanner.looking_ahead():
                is_last = not (yield from scanner.skip_space())
            if found == END_VALUE and (is_last or (yield from self._next_of(KEY, *self._markers))):
                return
            if is_last and not scanner.cut_short:  # the model forgot to close its last value
                scanner.position = start
                return
            sink(found)
        raise Malformed

    def _next_of(self, *words: str) -> Reading[str]:
        with self._scanner.looking_ahead():
            found = yield from self._scanner.accept(*words)
        return found
