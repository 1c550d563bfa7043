"""Turns a tool's schema into a Lark grammar for its arguments, in the formats that do not write them as JSON.

The readers of these formats take JSON too, so what has no spelling here is forced as JSON.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from jaxserve.text.markers import spell, without
from jaxserve.text.schemas.strings import Schema, whole_match
from jaxserve.text.tool_parsers import gemma_reader as gemma
from jaxserve.text.tool_parsers import glm_reader as glm
from jaxserve.text.tool_parsers.expected import ALL_TYPES, Expected

_SCALARS = {"integer", "number", "boolean", "null"}
_ANNOTATIONS = {"title", "description", "readOnly", "writeOnly", "$comment", "$schema", "$defs"}
_ABOUT_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ABOUT_OBJECTS = {"properties", "required", "additionalProperties"}
_SPELT = {"type", "minLength", "maxLength", "items", "minItems", "maxItems", *_ABOUT_NUMBERS, *_ABOUT_OBJECTS}
_PLAIN_KEY = r"/[\w-]+/"


class NoSpelling(Exception):
    """The schema asks for something that only a JSON grammar can enforce."""


class _Arguments:
    """Builds one grammar. Each method returns a Lark expression, and adds the rules that it uses."""

    separator = ""  # between two members of an object

    def __init__(self, schema: Schema, tokens: Mapping[str, int], json_options: Schema) -> None:
        """The schema comes from `enforceable`."""
        self._root = schema
        self._tokens = tokens
        self._json_options = json_options
        self._rules: list[str] = []
        self._names: dict[str, str] = {}  # of the rule for each schema, so that one may refer to itself

    def lark(self) -> str:
        return "\n".join([f"start: {self._start()}", *self._rules])

    def _start(self) -> str:
        raise NotImplementedError

    def _member(self, key: str, schema: Any) -> str:
        """`key` is a terminal for the key's text."""
        raise NotImplementedError

    def _string(self, text: str) -> str:
        """`text` is a terminal for the string's own characters."""
        raise NotImplementedError

    def _key(self, key: str) -> str:
        """Returns a terminal for a declared key."""
        raise NotImplementedError

    def _scalar(self, schema: Any) -> str:
        return self._json(schema)

    def _container(self, kind: str, schema: Schema) -> str:
        raise NoSpelling

    def _unspelt(self, schema: Any) -> str:
        raise NoSpelling

    def _rule(self, body: str, prefix: str = "rule") -> str:
        self._rules.append(f"{prefix}{len(self._rules)}: {body}")
        return f"{prefix}{len(self._rules) - 1}"

    def _up_to(self, text: str, closer: str) -> str:
        """Returns the text and then the marker. If that is no token, only one terminal for both can find its start."""
        name = self._rule(f"({text}) {without(closer)}", "TEXT")
        both = f"{name} {spell(closer, self._tokens)}"
        return both if closer in self._tokens else self._rule(both, "TEXT")

    def _json(self, schema: Any) -> str:
        context = {key: value for key, value in self._root.items() if key != "allOf"}
        if "$ref" not in json.dumps(schema):
            del context["$defs"]
        return self._rule("%json " + json.dumps(context | {"allOf": [schema], "x-guidance": self._json_options}))

    def _types(self, schema: Any) -> frozenset[str]:
        return Expected([schema], self._root).types

    def _value(self, schema: Any) -> str:
        if (text := json.dumps(schema)) not in self._names:
            self._names[text] = name = f"value{len(self._names)}"
            try:
                body = self._scalar(schema) if self._types(schema) <= _SCALARS else self._choices(_keywords(schema))
            except NoSpelling:
                body = self._unspelt(schema)
            self._rules.append(f"{name}: {body}")
        return self._names[text]

    def _choices(self, schema: Schema) -> str:
        patterns: list[str] = []
        if schema.keys() == {"allOf"} and all(map(_is_pattern, schema["allOf"][1:])):
            patterns = [part["pattern"] for part in schema["allOf"][1:]]
            if not patterns:
                return self._value(schema["allOf"][0])
            schema = _keywords(schema["allOf"][0])
        elif schema.keys() == {"$ref"}:
            return self._value(self._target(schema))
        elif schema.keys() == {"anyOf"}:
            return " | ".join(self._value(choice) for choice in schema["anyOf"])
        elif schema.keys() - {"type"} in ({"enum"}, {"const"}):
            return self._listed(schema)
        if schema.keys() - _SPELT:
            raise NoSpelling
        types = self._types({"type": schema.get("type")})
        choices = [self._container(kind, schema) for kind in ("array", "object") if kind in types]
        if "string" in types:
            choices.append(self._string(_text(schema, patterns)))
        if scalars := sorted(types & _SCALARS):
            bounds = {key: value for key, value in schema.items() if key in _ABOUT_NUMBERS}
            choices.append(self._scalar(bounds | {"type": scalars}))
        return " | ".join(choices)

    def _listed(self, schema: Schema) -> str:
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        types = self._types({"type": schema.get("type")})
        texts = [json.dumps(value) for value in values if isinstance(value, str) and "string" in types]
        others = [value for value in values if not isinstance(value, str) and self._types({"const": value}) <= types]
        if not values or len(texts) + len(others) < len(values):
            raise NoSpelling
        choices = [self._string(" | ".join(texts))] if texts else []
        return " | ".join([*choices, self._scalar({"enum": others})] if others else choices)

    def _target(self, schema: Schema) -> Any:
        return self._root["$defs"][schema["$ref"].rpartition("/")[2]]

    def _members(self, schema: Schema, keys: Sequence[str]) -> str:
        """Returns an object's members: those of the `keys` in order, and then any others that it allows."""
        others = schema.get("additionalProperties", True)
        required = set(schema.get("required", ()))
        first = later = '""'  # the rest of the members if none has been written, and if one has
        if others is not False:
            declared = f" & ~({' | '.join(map(json.dumps, keys))})" if keys else ""
            member = self._rule(self._member(_PLAIN_KEY + declared, others))
            later = self._rule(f"({self.separator} {member})*")
            first = self._rule(f"({member} {later})?")
        for key in reversed(keys):
            if (value := schema.get("properties", {}).get(key, others)) is not False:
                member = self._rule(self._member(self._key(key), value))
                first = self._rule(f"{member} {later}" + ("" if key in required else f" | {first}"))
                later = self._rule(f"({self.separator} {member}){'' if key in required else '?'} {later}")
        return first


class GemmaArguments(_Arguments):
    """Keys are in alphabetical order, as Gemma's template shows them to the model."""

    separator = '","'

    def _start(self) -> str:
        return self._value(self._root)

    def _key(self, key: str) -> str:
        is_bare = key and key == key.strip() and gemma.BARE_KEY.fullmatch(key)
        return json.dumps(key if is_bare else json.dumps(key, ensure_ascii=False))

    def _member(self, key: str, schema: Any) -> str:
        return f"""{self._rule(f'({key}) ":"', "KEY")} {self._value(schema)}"""

    def _string(self, text: str) -> str:
        return f"{spell(gemma.QUOTE, self._tokens)} {self._up_to(text, gemma.QUOTE)}"

    def _container(self, kind: str, schema: Schema) -> str:
        if kind == "object":
            return f'"{{" {self._members(schema, sorted(_keys(schema), key=str.lower))} "}}"'
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if not isinstance(items := schema.get("items", True), dict) and items is not True:
            raise NoSpelling
        if most == 0:
            return '"[" "]"'
        item = self._value(items)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _unspelt(self, schema: Any) -> str:
        return self._json(schema)


class GlmArguments(_Arguments):
    """A value includes its closing tag. GLM-4.5 puts a line end before each opening tag, and GLM-4.7 does not."""

    def _start(self) -> str:
        schema = _keywords(self._root["allOf"][0])
        if schema.keys() - {"type", *_ABOUT_OBJECTS}:
            raise NoSpelling
        return f'{self._members(schema, _keys(schema))} "\\n"?'

    def _key(self, key: str) -> str:
        if not glm.KEY_TEXT.fullmatch(key):
            raise NoSpelling
        return json.dumps(key)

    def _member(self, key: str, schema: Any) -> str:
        types = self._types(schema)
        if "string" not in types:
            value = self._scalar(schema)
        elif types == ALL_TYPES and not _keywords(schema):
            value = self._string("/(?s:.*)/")
        elif types <= {"string", "null"}:
            value = self._value(schema)
        else:  # with no quotes, a string could be read as a value of another type, which the schema may not allow
            raise NoSpelling
        opener = spell(glm.KEY, self._tokens)
        return f'"\\n"? {opener} {self._up_to(key, glm.END_KEY)} "\\n"? {spell(glm.VALUE, self._tokens)} {value}'

    def _string(self, text: str) -> str:
        return self._up_to(text, glm.END_VALUE)

    def _scalar(self, schema: Any) -> str:
        return f"{self._json(schema)} {spell(glm.END_VALUE, self._tokens)}"


SYNTAXES = {"gemma": GemmaArguments, "glm": GlmArguments}


def _keywords(schema: Any) -> Schema:
    """Returns the keywords that demand something."""
    if schema is False:
        raise NoSpelling
    demands = schema.items() if isinstance(schema, dict) else ()
    return {key: value for key, value in demands if key not in _ANNOTATIONS and not key.startswith("x-")}


def _is_pattern(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.keys() == {"pattern"}


def _keys(schema: Schema) -> list[str]:
    return list(dict.fromkeys([*schema.get("properties", ()), *schema.get("required", ())]))


def _text(schema: Schema, patterns: Sequence[str]) -> str:
    """Returns a terminal for the characters of a string."""
    terminals = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
    for pattern in patterns:
        if (regex := whole_match(pattern)) is None:
            raise NoSpelling
        terminals.append(f"/{regex_to_lark(regex, 'dw')}/")
    return " & ".join(terminals)
