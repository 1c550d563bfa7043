"""Splits a chat's streamed answer into thoughts, text and tool calls.

A reply is a thought, if it begins with one, and then text among which calls may stand. `tool_parsers` reads the calls,
and the whole of a reply in Harmony.
"""

import re
import secrets
from dataclasses import replace
from typing import Literal, NamedTuple

from jaxserve.core.chat import Chat
from jaxserve.core.outputs import Chunk, FinishReason, ToolCall, join_calls
from jaxserve.text.scanner import Reading, Scanner, Sink, discard
from jaxserve.text.tool_formats import ToolFormat
from jaxserve.text.tool_parsers.harmony_reader import ENDS, NEW_MESSAGE, HarmonyReader

# How the prompt leaves the thought: open, for the model to open, just closed, or with no place for one.
type Thinks = Literal["already", "perhaps", "done", ""]

_LINE_ENDS = re.compile(r"\n*")


class ReplyForm(NamedTuple):
    chat: Chat
    tool_format: ToolFormat
    thinks: Thinks


def thinks_after(prompt_end: str, tool_format: ToolFormat) -> Thinks:
    """A template may open the thought itself, or close it to stop thinking."""
    if not (think := tool_format.think):
        return ""
    end = prompt_end.rstrip()
    may_open = end.endswith((NEW_MESSAGE, *ENDS)) if tool_format.has_channels else not end.endswith(think[1])
    if end.endswith(think[0]):
        return "already"
    if may_open:
        return "perhaps"
    return "done" if prompt_end.endswith(think[1]) else ""


def reply_form(chat: Chat, tool_format: ToolFormat, prompt_end: str) -> ReplyForm | None:
    """Returns None for a plain text answer."""
    thinks = thinks_after(prompt_end, tool_format)
    return ReplyForm(chat, tool_format, thinks) if thinks or chat.callable or tool_format.has_channels else None


class ReplyParser:
    def __init__(self, form: ReplyForm, constrained: bool = False) -> None:
        """A `constrained` answer is either calls or text of the caller's own form, in which no marker counts."""
        self._form = form
        self._markers = form.tool_format.calls.markers
        self._constrained = constrained
        self._tools = {tool.name: tool for tool in form.chat.callable}
        self._scanner = Scanner()
        self._call_reader = form.tool_format.calls.parser(self._scanner, self._markers, self._tools, self._announce)
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[ToolCall] = []
        self._count = 0  # of calls so far
        self._reading = self._read()

    def split(self, chunk: Chunk) -> Chunk:
        self._scanner.feed(chunk.text)
        next(self._reading, None)
        stopped = chunk.finish_reason == FinishReason.STOP
        # As in OpenAI's API, a call that runs out of tokens stays unfinished, so that nobody takes it for whole.
        if stopped or (chunk.finish_reason and not self._call_reader.in_call):
            self._scanner.end(cut_short=chunk.matched_stop is not None, out_of_tokens=not stopped)
            next(self._reading, None)
        calls = join_calls(self._calls)
        chunk = replace(chunk, text="".join(self._text), reasoning="".join(self._thoughts), tool_calls=calls)
        for new in self._text, self._thoughts, self._calls:
            new.clear()
        return chunk

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        if isinstance(reader := self._call_reader, HarmonyReader):
            channel = {"already": "analysis", "perhaps": ""}.get(self._form.thinks, "final")
            yield from reader.read_messages(self._text.append, self._thoughts.append, channel, self._constrained)
            return
        think = self._form.tool_format.think
        if self._form.thinks == "done":
            yield from scanner.take(_LINE_ENDS)
        elif think and self._form.thinks and ((yield from scanner.accept(think[0])) or self._form.thinks == "already"):
            yield from scanner.skip_space()
            yield from self._read_thought(think[1])
            yield from scanner.take(_LINE_ENDS)
        if self._tools and (self._markers.bare or self._constrained):
            yield from self._call_reader.read(self._text.append)
        if self._tools and (self._count or not self._constrained):
            yield from self._read_calls_among(self._text.append)
        if not self._count:  # after a call, only space is left
            yield from scanner.until(self._text.append)

    def _read_calls_among(self, text: Sink) -> Reading[None]:
        scanner = self._scanner
        reader = self._call_reader
        while True:
            closer = self._markers.closer if reader.owes_closer else ""
            found = yield from scanner.until(text, self._markers.opener, closer, trim=True)
            if not found:
                return
            if found == closer:
                yield from scanner.accept(closer)
                reader.owes_closer = False
            else:
                yield from reader.read(text)

    def _read_thought(self, closer: str) -> Reading[None]:
        """A call in a thought is a sketch if the thought closes. Qwen3.5 sometimes never closes it, and means the call.

        So the thought is held back from its first call until that is known.
        """
        scanner = self._scanner
        # A grammar makes the thought close, at the first closer.
        has_grammar = self._form.chat.checked or self._constrained
        opener = self._markers.opener if self._tools and not has_grammar else ""
        parser = self._form.tool_format.calls.parser
        sketches = parser(scanner, self._markers, self._tools, lambda name: discard, closer)
        held_from = None
        last_call_end = 0
        sink: Sink = self._thoughts.append
        while (found := (yield from scanner.until(sink, closer, opener, trim=True))) not in (closer, ""):
            start = scanner.position
            called = yield from sketches.read(discard)
            scanner.position = start + len(sketch := scanner.since(start).rstrip())
            if closer in sketch and not sketches.was_sound:  # only a sound call's string can hold the closer
                scanner.position = start
                found = yield from scanner.until(sink, closer, trim=True)
                break
            if called:
                held_from = start if held_from is None else held_from
                last_call_end = scanner.position
                sink = discard
            else:
                sink(sketch)
        if held_from is not None:
            was_still_thinking = scanner.cut_short and scanner.position > last_call_end
            if found or was_still_thinking:
                self._thoughts.append(scanner.since(held_from))
            else:
                scanner.position = held_from
                yield from self._read_calls_among(self._thoughts.append)
        yield from scanner.accept(closer)

    def _announce(self, name: str) -> Sink:
        index = self._count
        self._count += 1
        if index and not self._form.chat.several:
            return discard
        self._calls.append(ToolCall(index, secrets.token_hex(5)[:9], name))  # Mistral's templates demand 9
        return lambda text: self._calls.append(ToolCall(index, arguments=text))
