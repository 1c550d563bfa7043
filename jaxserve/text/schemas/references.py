"""Finds the part of a schema that a `$ref` points to."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

type Schema = dict[str, Any]


class References:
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
