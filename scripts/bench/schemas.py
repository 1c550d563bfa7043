"""Seeded JSON Schemas that use every kind of keyword that can be enforced."""

import random
from typing import Any

type Schema = dict[str, Any]

KEYS = "name", "city", "age", "tags", "price", "in stock", "größe", 'a "b"', "id", "note"
PATTERNS = "^[A-Z]{2}-[0-9]{3}$", "^(red|green|blue)$", "^[a-z]{1,6}@[a-z]{1,6}$", "^#[0-9a-f]{6}$"
TREE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}, "additionalProperties": False}


def varied_schemas(count: int) -> list[Schema]:
    generator = random.Random(0)
    return [_container(generator, 2) | {"$defs": {"tree": TREE, "leaf": _leaf(generator)}} for _ in range(count)]


def _leaf(generator: random.Random) -> Schema:
    low = generator.randint(-50, 50)
    leaves: list[Schema] = [
        {"type": "string", "minLength": generator.randint(0, 3), "maxLength": generator.randint(3, 20)},
        {"type": "string", "pattern": generator.choice(PATTERNS)},
        {"type": "string", "format": generator.choice(["date", "ipv4", "uuid"])},
        {"type": "integer", "minimum": low, "maximum": low + generator.randint(0, 500)},
        {"type": "integer", "multipleOf": generator.randint(2, 9), "minimum": 0, "maximum": 99},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 2.5},
        {"type": ["boolean", "null"]},
        {"enum": generator.sample([1, 2.5, "é", "a\nb", None, [1], {"a": 1}, True], 3)},
        {"const": generator.choice(KEYS)},
        {"allOf": [{"type": "integer", "minimum": low}, {"maximum": low + 9}]},
        {"oneOf": [{"type": "boolean"}, {"type": "string", "maxLength": 4}]},
    ]
    return generator.choice(leaves)


def _value(generator: random.Random, depth: int) -> Schema:
    match generator.randrange(10):
        case 0 | 1 if depth:
            return _container(generator, depth)
        case 2:
            return {"anyOf": [_leaf(generator), _leaf(generator)]}
        case 3:
            return {"$ref": f"#/$defs/{generator.choice(['tree', 'leaf'])}"}
    return _leaf(generator)


def _container(generator: random.Random, depth: int) -> Schema:
    values = [_value(generator, depth - 1) for _ in range(generator.randint(1, 3))]
    match generator.randrange(5):
        case 0:
            return {"type": "array", "items": values[0], "minItems": generator.randint(0, 2), "maxItems": 3}
        case 1:
            return {"type": "array", "prefixItems": values, "items": False, "minItems": len(values)}
    keys = generator.sample(KEYS, len(values))
    properties, required = dict(zip(keys, values, strict=True)), keys[: generator.randint(1, len(keys))]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
