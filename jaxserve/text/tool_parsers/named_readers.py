"""Reads the formats in which a tool's name stands before its arguments: Mistral's, DeepSeek's, Kimi's and Python's."""

import re

from jaxserve.text.scanner import Reading
from jaxserve.text.tool_parsers.call_reader import NAME, Call, CallReader
from jaxserve.text.tool_parsers.json_reader import JsonReader, Malformed

CALL_ID = "[CALL_ID]"


class MistralReader(CallReader):
    """Reads Mistral's `NAME[ARGS]{...}` too."""

    other_markers = (CALL_ID,)

    def _read_after_name(self, call: Call, json: JsonReader, name: str) -> Reading[bool]:
        scanner = self._scanner
        if (yield from scanner.accept(CALL_ID)):
            yield from scanner.take(NAME)
        is_marked = yield from scanner.accept(self._format.after_name)
        if not (is_marked or (name in self._tools and (yield from scanner.skip_space()) == "{")):
            return False
        return (yield from self._read_arguments_of(name, call, json))


class DeepSeekReader(CallReader):
    """Reads V3.1's name, separator and JSON, and V3's `function`, separator, name and fenced JSON."""

    def _read_after_name(self, call: Call, json: JsonReader, name: str) -> Reading[bool]:
        scanner = self._scanner
        if not (yield from scanner.accept(self._format.after_name)):
            return False
        if name == "function":
            yield from scanner.skip_space()
            name = (yield from scanner.take(NAME)) or name
        yield from scanner.accept("```json", "```\n")
        return (yield from self._read_arguments_of(name, call, json))


class KimiReader(CallReader):
    """Reads a call that begins with its id, `functions.NAME:NUMBER`."""

    def _read_after_name(self, call: Call, json: JsonReader, name: str) -> Reading[bool]:
        if not (yield from self._scanner.accept(self._format.after_name)):
            return False
        name = re.sub(r"^functions\.|:\d+$", "", name)
        return (yield from self._read_arguments_of(name, call, json))


class PythonicReader(CallReader):
    """Reads Python's `NAME(KEY=VALUE)` too."""

    pythonic = True

    def _read_after_name(self, call: Call, json: JsonReader, name: str) -> Reading[bool]:
        scanner = self._scanner
        if not (yield from scanner.accept("(")):
            return False
        self._name(call, name)
        while (yield from json.has_entry(")")):
            yield from scanner.skip_space()
            key = yield from scanner.take(NAME)
            if key in self._tools and (yield from scanner.at("(")):  # the next call, so a bracket is missing
                scanner.position = json.unwritten
                break
            if not (yield from scanner.accept("=")):
                raise Malformed
            yield from json.member(key, call.expected)
        return True
