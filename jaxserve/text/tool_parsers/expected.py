"""Finds what a tool's schema says of the type of one value among a call's arguments."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

MOST_SCHEMAS = 256  # looked at for one value, since references may go round
_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ALL_TYPES = frozenset(_NAMES.values())

type Schema = Mapping[str, Any]


class Expected:
    """The value matches one of the `schemas`. They come from a client unchecked, and nonsense allows every type."""

    def __init__(self, schemas: Sequence[Any] = (), root: Any = None) -> None:
        self._schemas = schemas
        self._root = root

    @cached_property
    def types(self) -> frozenset[str]:
        return frozenset().union(*map(_types, self._choices))

    def declares(self, key: str) -> bool:
        return any(_within(choice, "properties", key) is not None for choice in self._choices)

    def member(self, key: str) -> "Expected":
        objects = [choice for choice in self._choices if "object" in _types(choice)]
        return Expected([schema for choice in objects for schema in _member(choice, key)], self._root)

    @cached_property
    def item(self) -> "Expected":
        arrays = [choice for choice in self._choices if "array" in _types(choice)]
        return Expected([None if "prefixItems" in choice else choice.get("items") for choice in arrays], self._root)

    @cached_property
    def _choices(self) -> list[Schema]:
        """The schemas, with references followed and unions spread out."""
        choices: list[Schema] = []
        unseen = list(self._schemas)
        for _ in range(MOST_SCHEMAS):
            if not unseen:
                return choices or [{}]
            match schema := unseen.pop():
                case {"properties": _}:
                    choices.append(schema)
                case {"type": name} if name != "object":
                    choices.append(schema)
                case {"$ref": str(reference)}:
                    unseen.append(_within(self._root, *reference.split("/")[1:]))
                case {"anyOf": list(options)} | {"oneOf": list(options)}:
                    unseen += options[:MOST_SCHEMAS]
                case {"allOf": [first, *_]}:
                    unseen.append(first)
                case _:
                    choices.append(schema if isinstance(schema, Mapping) else {})
        return [{}]


def _member(schema: Schema, key: str) -> list[Any]:
    """Returns the schema of the key's value, or nothing if the object has no place for the key."""
    if (declared := _within(schema, "properties", key)) is not None:
        return [declared]
    if "patternProperties" in schema:
        return [{}]
    others = schema.get("additionalProperties", "properties" not in schema)
    return [] if others is False else [others]


def _types(schema: Schema) -> frozenset[str]:
    match schema:
        case {"type": str(name)}:
            names = [name]
        case {"type": list(listed)}:
            names = [str(name) for name in listed[: len(ALL_TYPES)]]
        case {"const": value}:
            names = [_NAMES[type(value)]]
        case {"enum": list(values)}:
            names = [_NAMES[kind] for kind in set(map(type, values))]
        case _:
            names = []
    if not (names and ALL_TYPES.issuperset(names)):
        return ALL_TYPES
    return frozenset([*names, "null"] if schema.get("nullable") else names)


def _within(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
