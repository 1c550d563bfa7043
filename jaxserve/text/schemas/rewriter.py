"""Narrows a schema to what its author means, in the keywords that llguidance has.

An object gets only the properties that are declared for it, and a tagged union gets its tag. Whatever matches the
result matches the original, unless that contradicts itself in a way that zod is known for. A keyword that is not
understood here stays as it is, for llguidance to take or to refuse by name.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import permutations
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from jaxserve.text.schemas.strings import Schema, key_pattern, narrowed_numbers, take_patterns

MOST_UNIQUE_VALUES = 5  # every order of them is spelt out
_BRANCHES = "allOf", "anyOf", "oneOf"
_ABOUT_KEYS = "properties", "patternProperties", "additionalProperties", "required"
# Annotations go too, since beside a `$ref` they keep llguidance from following a cycle.
_NOT_COPIED = {"$defs", "definitions", "$id", "$anchor", "$schema", "x-guidance"}
_NOT_COPIED |= {"default", "examples", "deprecated", "discriminator"}


class _References:
    """Finds the part of a schema that a `$ref` points to."""

    def __init__(self, root: Schema) -> None:
        self._named: dict[str, Schema] = {"": root}  # by `$id`, or by that and `$anchor`
        self._bases: dict[int, str] = {}  # the `$id` in force, by the identity of each schema that has a `$ref`
        self._index(root, "")

    def target(self, schema: Schema) -> Any:
        """Follows the schema's `$ref`."""
        reference = str(schema["$ref"])
        base = self._bases.get(id(schema), "")
        address, fragment = urldefrag(reference)
        address = urljoin(base, address) if address else base
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[f"{address}#{fragment}"]
            found: Any = self._named[address]
            for step in unquote(fragment).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
            return found
        except (LookupError, TypeError, ValueError):
            raise ValueError(f'the "$ref" {reference} points to nothing in the schema') from None

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(own := value.get("$id"), str):
                address, anchor = urldefrag(own)  # an anchor stood here before draft 2019-09
                base = urljoin(base, address) if address else base
                self._named.setdefault(f"{base}#{anchor}" if anchor else base, value)
            if isinstance(name := value.get("$anchor"), str):
                self._named.setdefault(f"{base}#{name}", value)
            if "$ref" in value:
                self._bases[id(value)] = base
            value = list(value.values())
        for inner in value if isinstance(value, list) else ():
            self._index(inner, base)


class _Context(NamedTuple):
    """What surrounds a schema."""

    shares_object: bool = False  # other schemas describe the same object, so this one alone cannot close it
    shared_keys: frozenset[str] | None = frozenset()  # those whose values they describe too; None is all, at any depth
    tags: frozenset[str] = frozenset()  # the keys that it must write


_ALONE, _SHARED = _Context(), _Context(True, None)


def enforceable(schema: Schema) -> Schema:
    rewriter = _Rewriter(schema)
    root = rewriter.rewrite(schema, _ALONE)
    dialect = {"$schema": schema["$schema"]} if "$schema" in schema else {}
    return dialect | {"allOf": [root], "$defs": rewriter.definitions()}


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._references = _References(root)
        self._numbers: dict[tuple[int, _Context], int] = {}
        self._targets: list[tuple[Any, _Context]] = []

    def definitions(self) -> Schema:
        """Returns what each `$ref` points to, rewritten for its context. The list grows while it is read."""
        return {str(number): self.rewrite(*target) for number, target in enumerate(self._targets)}

    def rewrite(self, original: Any, context: _Context) -> Any:
        if not isinstance(original, dict):
            return original
        if original.get("not") in ({}, True):  # zod's `never`
            return False
        schema = {key: value for key, value in original.items() if key not in _NOT_COPIED}
        self._replace_property_names(schema)
        self._replace_unique_items(schema)
        demands = [{"pattern": pattern} for pattern in take_patterns(schema)]
        if isinstance(schema.get("anyOf"), list):
            schema["anyOf"] = narrowed_numbers(schema["anyOf"])
        if tag := self._find_tag(schema.get("oneOf")) if "anyOf" not in schema else None:
            schema["anyOf"] = schema.pop("oneOf")
        if schema.pop("nullable", None) is True and isinstance(schema.get("type"), str):  # OpenAPI's spelling
            schema["type"] = [schema["type"], "null"]

        # Closing the choices of a `oneOf` one by one would hide that they overlap.
        closes_parts = not context.shares_object and ("oneOf" in schema or _count_parts(schema) > 1)
        declared = self._declared_keys(original) if closes_parts else None
        if closes_parts:
            repeated = None if declared is None else frozenset(key for key, count in declared.items() if count > 1)
            context = _Context(True, repeated, context.tags)
        self._rewrite_values(schema, context)
        self._rewrite_parts(schema, original, context._replace(tags=context.tags | {tag}) if tag else context)
        _join_intersection(_listed(schema.get("allOf")))
        _require_tags(schema, _properties(original), context)
        if not context.shares_object:
            _close(schema)
        if declared:
            demands.append(_only(declared))
        return {"allOf": [schema, *demands]} if demands else schema

    def _rewrite_values(self, schema: Schema, context: _Context) -> None:
        """Rewrites the schemas of an object's values and of an array's items."""
        inner = _SHARED if context.shared_keys is None else _ALONE
        for keyword in "properties", "patternProperties":
            if isinstance(schemas := schema.get(keyword), dict):
                shared = context.shared_keys or ()
                schema[keyword] = {
                    key: self.rewrite(value, _SHARED if key in shared else inner) for key, value in schemas.items()
                }
        inner = _SHARED if context.shares_object else _ALONE
        for keyword in "additionalProperties", "items", "prefixItems", "additionalItems":
            if isinstance(value := schema.get(keyword), list):
                schema[keyword] = [self.rewrite(one, inner) for one in value]
            elif keyword in schema:
                schema[keyword] = self.rewrite(value, inner)

    def _rewrite_parts(self, schema: Schema, original: Schema, context: _Context) -> None:
        """Rewrites the schemas that describe this same value."""
        for keyword in _BRANCHES:
            if isinstance(parts := schema.get(keyword), list):
                schema[keyword] = [self.rewrite(part, context) for part in parts]
        if "$ref" in schema:
            target = self._references.target(original)
            number = self._numbers.setdefault((id(target), context), len(self._targets))
            if number == len(self._targets):
                self._targets.append((target, context))
            schema["$ref"] = f"#/$defs/{number}"

    def _parts(self, schema: Any) -> Iterator[Schema]:
        """Yields the schema, and all others that describe the same value."""
        unseen, seen = [schema], set()
        while unseen:
            if isinstance(part := unseen.pop(), dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                unseen += reversed([one for keyword in _BRANCHES for one in _listed(part.get(keyword))])
                unseen += [self._references.target(part)] if "$ref" in part else []

    def _declared_keys(self, schema: Schema) -> Counter[str] | None:
        """Counts the parts that declare each property. Returns None if a part asks for further ones."""
        declared: Counter[str] = Counter()
        for part in self._parts(schema):
            if part.get("additionalProperties", False) is not False or "patternProperties" in part:
                return None
            if "propertyNames" in part or "minProperties" in part:
                return None
            declared.update(list(_properties(part)))
            declared.update(dict.fromkeys(_required(part), 0))
            for value in [part.get("const"), *_listed(part.get("enum"))]:
                declared.update(dict.fromkeys(value if isinstance(value, dict) else (), 2))
        return declared

    def _choices(self, schema: Any) -> list[Schema] | None:
        """Returns the plain schemas among which a union chooses, or None if it is more than a union."""
        parts = list(self._parts(schema))
        if any(_count_parts(part) > 1 for part in parts):
            return None
        return [part for part in parts if "$ref" not in part and not any(key in part for key in _BRANCHES)]

    def _values(self, schema: Any) -> list[Any] | None:
        """Returns every value that the schema may allow, if it lists them."""
        values = []
        for choice in self._choices(schema) or [{}]:
            if "const" not in choice and "enum" not in choice:
                return None
            values += [choice["const"]] if "const" in choice else _listed(choice["enum"])
        return values

    def _find_tag(self, members: Any) -> str | None:
        """Returns a property whose value tells which of a union's members an object is."""
        choices = [self._choices(member) or [{}] for member in _listed(members)]
        if not choices or any(choice.get("type") != "object" for own in choices for choice in own):
            return None
        for key in _properties(choices[0][0]):
            tags = [self._values({"anyOf": [_properties(choice).get(key, {}) for choice in own]}) for own in choices]
            if all(tags) and not any(isinstance(tag, dict | list) for own in tags for tag in own or ()):
                sets = [set(own or ()) for own in tags]
                if len(set().union(*sets)) == sum(map(len, sets)):
                    return key
        return None

    def _replace_property_names(self, schema: Schema) -> None:
        """Spells out the keys of a map, as properties or as a pattern."""
        if "propertyNames" not in schema:
            return
        names = schema["propertyNames"]
        values = schema.get("additionalProperties", True)
        choices = self._choices(names) or []
        pattern = key_pattern(choices[0]) if len(choices) == 1 else None
        if names is True or pattern == "":
            if not (_properties(schema) or "patternProperties" in schema):
                schema["additionalProperties"] = values
        elif _properties(schema) or "patternProperties" in schema:
            return
        elif (keys := self._values(names)) is not None:
            schema |= {"properties": {str(key): values for key in keys}, "additionalProperties": False}
        elif pattern:
            schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        else:
            return
        del schema["propertyNames"]

    def _replace_unique_items(self, schema: Schema) -> None:
        """A grammar cannot remember items, so only a set of a few listed values can be kept free of repeats."""
        if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
            schema.pop("uniqueItems", None)
        if schema.get("uniqueItems") and "enum" not in schema and "prefixItems" not in schema:
            values = self._values(schema.get("items"))
            if values and len(values) <= MOST_UNIQUE_VALUES and all(values.count(value) == 1 for value in values):
                orders = (order for size in range(len(values) + 1) for order in permutations(values, size))
                schema["enum"] = [list(order) for order in orders]
                del schema["uniqueItems"]


def _require_tags(schema: Schema, properties: Schema, context: _Context) -> None:
    """A constant with a default is a tag too. Without it, pydantic would take an object for a union's first member."""
    tags = [key for key in properties if key in context.tags]
    if not context.shares_object:
        constants = {key: value for key, value in properties.items() if isinstance(value, dict) and "const" in value}
        tags += [key for key, value in constants.items() if "default" in value and value["default"] == value["const"]]
    if tags and isinstance(schema.get("required", []), list):
        schema["required"] = list(dict.fromkeys([*_required(schema), *tags]))


def _close(schema: Schema) -> None:
    """Forbids undeclared properties. An object that declares none is a map, and stays open."""
    if "additionalProperties" in schema:
        return
    properties = _properties(schema)
    keys = dict.fromkeys([*properties, *_required(schema)])
    least = schema.get("minProperties")
    if "patternProperties" in schema:
        if len(keys) == len(properties):
            schema["additionalProperties"] = False
    elif properties and not (isinstance(least, int) and least > len(keys)):
        schema |= {"properties": dict.fromkeys(keys, True) | properties, "additionalProperties": False}


def _join_intersection(parts: list[Any]) -> None:
    """zod may close each side of an intersection, so that nothing matches. It means that their sum is closed."""
    closed = [part for part in parts if isinstance(part, dict) and part.get("additionalProperties") is False]
    required = {key for part in closed for key in _required(part)}
    if len(closed) == len(parts) > 1 and any(required - _properties(part).keys() for part in closed):
        for part in closed:
            del part["additionalProperties"]


def _only(keys: Counter[str]) -> Schema:
    return {"properties": dict.fromkeys(keys, True), "additionalProperties": False}


def _count_parts(schema: Schema) -> int:
    """Counts the schemas that a value must match at once, where a union counts as one."""
    own = any(keyword in schema for keyword in (*_ABOUT_KEYS, "items", "prefixItems"))
    return own + len(_listed(schema.get("allOf"))) + sum(keyword in schema for keyword in ("anyOf", "oneOf", "$ref"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _properties(schema: Schema) -> Schema:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _required(schema: Schema) -> list[str]:
    return [key for key in _listed(schema.get("required")) if isinstance(key, str)]
