"""Splits a chat's streamed answer into thoughts, text and tool calls.

A call is announced as soon as its name is known, and its arguments follow as they come. What only looked like the start
of a call goes out as text.
"""

import json
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import msgspec

from jaxserve.core.chat import TOOL_NAME, Chat
from jaxserve.core.outputs import Chunk, ToolCall, join_calls
from jaxserve.front.dialect import CALL_ID, Dialect
from jaxserve.front.scanner import Reading, Scanner, Sink

MOST_SCHEMAS = 64  # looked at for one value's type, since references may go round
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template spells them


class ReplyForm(NamedTuple):
    chat: Chat
    dialect: Dialect
    thinks: Literal["already", "perhaps", ""]


def reply_form(chat: Chat, dialect: Dialect, prompt_end: str) -> ReplyForm | None:
    """None if the answer is plain text. A template may open the thought itself, or close it to switch thinking off."""
    thinks: Literal["already", "perhaps", ""] = ""
    if dialect.think and not prompt_end.rstrip().endswith(dialect.think[1]):
        thinks = "already" if prompt_end.rstrip().endswith(dialect.think[0]) else "perhaps"
    return ReplyForm(chat, dialect, thinks) if thinks or chat.callable else None


class ReplyReader:
    def __init__(self, form: ReplyForm) -> None:
        self._form, self._format, self._input = form, form.dialect.calls, Scanner()
        self._tools = {tool.name: tool for tool in form.chat.callable}
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[ToolCall] = []
        self._count = 0  # of calls so far
        self._reading = self._read()

    def split(self, chunk: Chunk) -> Chunk:
        self._input.text += chunk.text
        self._input.ended = chunk.finish_reason is not None
        next(self._reading, None)
        calls = [call for call in join_calls(self._calls) if self._form.chat.several or not call.index]
        chunk = replace(chunk, text="".join(self._text), reasoning="".join(self._thoughts), tool_calls=calls)
        for new in self._text, self._thoughts, self._calls:
            new.clear()
        return chunk

    def _read(self) -> Reading[None]:
        scanner, opener = self._input, self._format.opener
        yield from self._read_thought()
        if self._tools and self._format.bare:
            yield from self._try_calls(marked=False)
        while self._tools and (yield from scanner.until(self._text.append, opener)):
            yield from self._calls_or_text(self._text.append)
        if not self._count:  # after a call, only space is left
            yield from scanner.rest(self._text.append)

    def _read_thought(self) -> Reading[None]:
        scanner, think, thinks = self._input, self._form.dialect.think, self._form.thinks
        if think and thinks and ((yield from scanner.accept(think[0])) or thinks == "already"):
            yield from scanner.skip()
            # Qwen3.5 sometimes goes straight on to a call. No grammar holds a thought, so it could not check that one.
            openers = [self._format.opener] if self._tools and not self._form.chat.checked else []
            while (yield from scanner.until(self._thoughts.append, think[1], *openers)):
                if (yield from scanner.accept(think[1])):
                    break
                yield from self._calls_or_text(self._thoughts.append)
            yield from scanner.skip("\n")

    def _calls_or_text(self, sink: Sink) -> Reading[None]:
        """At an opener."""
        scanner, opener = self._input, self._format.opener
        if not (yield from self._try_calls(marked=True)):
            sink(scanner.take(scanner.text.index(opener) + len(opener)))

    def _try_calls(self, *, marked: bool) -> Reading[bool]:
        """One call, or several in a list or with separators. If there is none, nothing is taken."""
        scanner, before = self._input, self._count
        scanner.mark()
        listed = marked and (yield from scanner.accept(self._format.opener)) and (yield from scanner.accept("["))
        while (yield from self._read_call(marked)):
            scanner.mark()
            if not (yield from scanner.accept(",", ";")):
                break
        scanner.rewind()
        if self._count > before:
            yield from scanner.accept("]" if listed else "")
            yield from scanner.accept(self._format.closer)
        return self._count > before

    def _read_call(self, marked: bool) -> Reading[bool]:
        scanner, before = self._input, self._count
        if (yield from scanner.accept("{")):
            yield from self._read_json_call(marked)
        elif marked and (yield from scanner.accept("<function=")):
            yield from self._read_tagged_call()
        elif self._format.after_name and (name := (yield from self._read_name(self._format.after_name, CALL_ID, "{"))):
            self._announce(name)
            if (yield from scanner.accept(CALL_ID)):
                yield from self._read_name(self._format.after_name)
            yield from scanner.accept(self._format.after_name)
            yield from scanner.json_value(self._add_arguments)
        return self._count > before

    def _read_name(self, *ends: str) -> Reading[str]:
        pieces: list[str] = []
        found = yield from self._input.until(pieces.append, *ends)
        return name if found and TOOL_NAME.fullmatch(name := "".join(pieces).strip()) else ""

    def _read_json_call(self, marked: bool) -> Reading[None]:
        scanner, named, argued = self._input, False, False
        early: list[str] = []  # arguments that came before the name
        while (key := (yield from scanner.json_string())) is not None and (yield from scanner.accept(":")):
            if key == "name" and not named:
                name = (yield from scanner.json_string()) or ""
                if not (named := name in self._tools or (marked and bool(TOOL_NAME.fullmatch(name)))):
                    return
                self._announce(name)
                self._add_arguments("".join(early))
            elif key in ("arguments", "parameters") and not argued:
                argued = True
                yield from self._read_arguments(self._add_arguments if named else early.append)
            elif named or key in ("type", "id"):
                yield from scanner.json_value(len)
            else:
                return
            if not (yield from scanner.accept(",")):
                break
        if named and (yield from scanner.accept("}")) and not argued:
            self._add_arguments("{}")

    def _read_arguments(self, sink: Sink) -> Reading[None]:
        if (yield from self._input.skip()) == '"':  # as OpenAI's API has them
            sink((yield from self._input.json_string()) or "")
        else:
            yield from self._input.json_value(sink)

    def _read_tagged_call(self) -> Reading[None]:
        """Values have no quotes there, so the tool's schema says which are strings."""
        scanner = self._input
        if not ((name := (yield from self._read_name(">"))) and (yield from scanner.accept(">"))):
            return
        self._announce(name)
        root = self._tools[name].parameters if name in self._tools else {}
        separator = "{"
        while (yield from scanner.accept("<parameter=")):
            pieces: list[str] = []
            if not ((yield from scanner.until(pieces.append, ">")) and (yield from scanner.accept(">"))):
                return
            key = "".join(pieces)
            self._add_arguments(f"{separator}{_quoted(key)}: ")
            separator = ", "
            yield from self._read_tagged_value(_types(_within(root, "properties", key), root))
        if (yield from scanner.accept("</function>", self._format.closer)):
            self._add_arguments("{}" if separator == "{" else "}")

    def _read_tagged_value(self, types: set[str]) -> Reading[None]:
        """Models do forget its closing tag."""
        scanner, ends = self._input, ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>")
        while not (scanner.text or scanner.ended):
            yield
        scanner.take(scanner.text.startswith("\n"))
        if types == {"string"}:
            self._add_arguments('"')
            whole = yield from scanner.until(lambda text: self._add_arguments(_quoted(text)[1:-1]), *ends, space="")
            self._add_arguments('"' * whole)
        else:
            pieces: list[str] = []
            yield from scanner.until(pieces.append, *ends, space="")
            self._add_arguments(_as_json("".join(pieces), types))
        yield from scanner.accept(ends[1])

    def _announce(self, name: str) -> None:
        self._input.unmark()
        self._calls.append(ToolCall(self._count, secrets.token_hex(5)[:9], name))  # Mistral's templates demand 9
        self._count += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            self._calls.append(ToolCall(self._count - 1, arguments=text))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _within(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    types, unseen = set(), [schema]
    for _ in range(MOST_SCHEMAS):
        match one := unseen.pop() if unseen else None:
            case str():
                types.add(one)
            case list():
                unseen += one[:MOST_SCHEMAS]
            case dict():
                values = one["enum"][:MOST_SCHEMAS] if isinstance(one.get("enum"), list) else [one.get("const")]
                types |= {"string" for value in values if isinstance(value, str)}
                unseen += filter(None, map(one.get, ("type", "anyOf", "oneOf", "allOf")))
                unseen += [_within(root, *str(one["$ref"]).split("/")[1:])] if "$ref" in one else []
    return types


def _as_json(text: str, types: set[str]) -> str:
    spelt = _PYTHON.get(text.strip(), text.strip())
    try:
        value = msgspec.json.decode(spelt)
    except (msgspec.DecodeError, RecursionError):
        return _quoted(text)
    return _quoted(text) if types - {"null"} == {"string"} and value is not None else spelt
