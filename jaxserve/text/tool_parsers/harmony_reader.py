"""Reads a reply in Harmony, the format of gpt-oss. It is a series of messages, each with a header and a body.

    <|channel|>analysis<|message|>A thought<|end|>
    <|start|>assistant<|channel|>commentary<|message|>Text that comes before a call<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{...}<|call|>

The prompt ends with the first `<|start|>assistant`. The answer's channel is `final`, and a recipient may stand before
the channel too. A marker ends a body only if another header follows it, or nothing.
"""

import re
from dataclasses import dataclass

from jaxserve.text.scanner import Reading, Sink
from jaxserve.text.tool_parsers.call_reader import NAME, Call, CallReader
from jaxserve.text.tool_parsers.json_reader import JsonReader

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = ENDS = "<|end|>", "<|call|>", "<|return|>"
NEW_MESSAGE = f"{START}assistant"
# The models write a call in each of these ways.
CALL_SPELLINGS = [
    f"{address}{content_type}{MESSAGE}$arguments"
    for address in (f"{CHANNEL}commentary to=functions.$name", f" to=functions.$name{CHANNEL}commentary")
    for content_type in (f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json", "")
]
_RECIPIENT = "to="
_AFTER_CALL = re.compile(r"[\s}]*")


@dataclass
class _Header:
    channel: str = "final"
    recipient: str = ""


class _Paragraphs:
    """Passes on the bodies of several messages, with a line end between two."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._has_text = False
        self._separator = ""

    def begin(self) -> Sink:
        self._separator = "\n" * self._has_text
        return self._write

    def _write(self, text: str) -> None:
        self._sink(self._separator + text)
        self._separator = ""
        self._has_text = True


class HarmonyReader(CallReader):
    other_markers = START, CONSTRAIN, MESSAGE
    _callee = ""  # the tool that the present message goes to

    def read_messages(self, text: Sink, thoughts: Sink, open_channel: str, constrained: bool) -> Reading[None]:
        """Reads the whole reply, which begins in a body if the prompt left a channel open.

        No marker counts in a `constrained` answer, which has the caller's own form.
        """
        scanner = self._scanner
        answer = _Paragraphs(text)
        analysis = _Paragraphs(thoughts)
        while (yield from scanner.peek()):
            start = scanner.position
            header = _Header(open_channel) if open_channel else (yield from self._read_header())
            open_channel = ""
            sink = (analysis if header.channel == "analysis" else answer).begin()
            self._callee = header.recipient.removeprefix("functions.")
            if self._callee in self._tools:
                yield from self._read_call(certain=True, named=True)
                yield from scanner.take(_AFTER_CALL)
                yield from self._read_body(sink)
            elif header.recipient not in ("", "assistant"):  # a tool that was not offered
                sink(scanner.since(start).removeprefix(NEW_MESSAGE).lstrip())
                yield from self._read_body(sink)
            elif constrained and header.channel == "final":
                yield from scanner.until(sink)
            else:
                yield from self._read_body(sink)

    def _read_header(self) -> Reading[_Header]:
        """Reads up to the body. That begins after `<|message|>`, or else with the first text that no header has."""
        scanner = self._scanner
        header = _Header()
        start = scanner.position
        while found := (yield from scanner.accept(MESSAGE, START, CHANNEL, CONSTRAIN, _RECIPIENT)):
            if found == MESSAGE:
                return header
            yield from scanner.skip_space()
            word = yield from scanner.take(NAME)
            if found == CHANNEL and word in ("analysis", "commentary", "final"):
                header.channel = word
            elif found == _RECIPIENT:
                header.recipient = word
            if header.recipient:
                yield from scanner.accept("json", "code")  # the type of the content
        if scanner.position > start:
            yield from scanner.skip_space()
            rest = yield from scanner.peek(len(CONSTRAIN))
            if scanner.cut_short and len(rest) < len(CONSTRAIN):  # the header itself was cut off
                scanner.position += len(rest)
                return _Header()
        return header

    def _read_body(self, sink: Sink) -> Reading[None]:
        scanner = self._scanner
        while found := (yield from scanner.until(sink, *ENDS)):
            scanner.position += len(found)
            if not (yield from scanner.peek()) or (yield from scanner.at(START, CHANNEL)):
                return
            sink(found)

    def _read_any_syntax(self, call: Call, json: JsonReader, certain: bool, named: bool) -> Reading[bool]:
        return (yield from self._read_arguments_of(self._callee, call, json))
