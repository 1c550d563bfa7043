"""Reads the fields of a JSON body into typed structures, with errors that name the field at fault."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from jaxserve.utils.errors import InvalidArgument, brief

_UNKNOWN_VALUE = re.compile(r"^Invalid (?:enum )?value (.*)")


class UnreadFields(NamedTuple):
    """Says which of the fields that no structure has taken are harmless. Null is the same as absent, for any field."""

    ignored: Collection[str] = ()  # the answer is the same whatever these say
    neutral: Mapping[str, tuple[Any, ...]] = {}  # what we cannot do, and the values that ask for none of it

    def refuse(self, given: dict[str, Any], where: str = "") -> None:
        """Raises if ignoring any of these fields could change the answer."""
        for name, value in given.items():
            neutral = self.neutral.get(name, ())
            if not (value is None or name in self.ignored or value in neutral):
                remedy = f", or set it to {msgspec.json.encode(neutral[0]).decode()}" if neutral else ""
                raise InvalidArgument(f"the field {where}{brief(name, 60)} is not supported; leave it out{remedy}")


def take[T: Struct](given: dict[str, Any], kind: type[T], where: str = "") -> T:
    """Removes the fields of `kind` from `given`, and returns them checked. An error names a field after `where`.

    A field that is itself a structure may have no unknown keys. The entries of a list may, as a chat's messages do.
    """
    own = {name: value for name in kind.__struct_fields__ if (value := given.pop(name, None)) is not None}
    for name, nested in _nested_structures(kind):
        if isinstance(inner := own.get(name), dict):
            own[name] = take(inner, nested, f"{where}{name}.")
            UnreadFields().refuse(inner, f"{where}{name}.")
    with suppress(msgspec.ValidationError):
        return msgspec.convert(own, kind)
    for field in msgspec.structs.fields(kind):  # one at a time, to find the field that is at fault
        try:
            if field.name in own:
                msgspec.convert(own[field.name], field.type)
        except msgspec.ValidationError as error:
            raise InvalidArgument(_describe(error, where + field.name)) from None
    missing = next(field.name for field in msgspec.structs.fields(kind) if field.required and field.name not in own)
    raise InvalidArgument(f"the request is missing required field {where}{missing}")


@cache
def _nested_structures(kind: type[Struct]) -> list[tuple[str, Any]]:
    fields = msgspec.structs.fields(kind)
    return [(field.name, field.type) for field in fields if isinstance(field.type, msgspec.StructMeta)]


def _describe(error: msgspec.ValidationError, name: str) -> str:
    """Puts the path first. The cause may quote a value of any length, and goes into the log."""
    cause, found, path = str(error).rpartition(" - at `$")
    if not found or not path.endswith("`"):
        cause = str(error)
        path = ""
    cause = _UNKNOWN_VALUE.sub(r"the value \1 is not supported", brief(cause, 120))
    return f"{name}{brief(path, 120)}: {cause}".replace("`", "")
