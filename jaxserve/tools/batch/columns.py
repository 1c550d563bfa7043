"""Says which keys and columns of a plain row are settings, and converts their values for a request's body."""

import json
from contextlib import suppress
from dataclasses import fields
from typing import Any

import msgspec

from jaxserve.core.params import CONSTRAINTS, SamplingParams
from jaxserve.server.http_api.openai import protocol
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import parse_number

_RANGES = {field.name: field.metadata["range"] for field in fields(SamplingParams)}
_TYPES: dict[str, Any] = {
    **dict.fromkeys(protocol.NEUTRAL, Any),
    **{
        field.name: field.type
        for kind in (protocol.Generate, protocol.Completion, protocol.ChatCompletion, protocol.Constraints)
        for field in msgspec.structs.fields(kind)
    },
    **{field.name: field.type for field in fields(SamplingParams)},
}
# These fields change no answer, so in a file they are data.
_DELIVERY = {"stream", "stream_options", "request_id", "priority", "return_token_ids", "return_tokens_as_token_ids"}
SETTINGS = _TYPES.keys() - _DELIVERY - {"prompt", "messages"}
CONSTRAINT_KEYS = {*CONSTRAINTS, *protocol.Constraints.__struct_fields__}
# Beyond these a model writes noise, so the column is surely data, such as a patient's temperature.
MOST_MEANT = {"temperature": 2, "repetition_penalty": 2}


def read_setting(name: str, value: Any) -> Any:
    """Converts a value from JSON, or from a CSV cell, where everything is text."""
    try:
        setting = _convert(name, value)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        reason = str(error).replace("`", "")
    else:
        if name not in MOST_MEANT or setting <= MOST_MEANT[name]:
            return setting
        reason = f"as a setting it is at most {MOST_MEANT[name]}"
    raise InvalidArgument(f"{name} cannot be {brief(value, 40)!r}: {reason}; if it is data, give it another name")


def read_json_cell(name: str, text: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), list):
            return value
    raise InvalidArgument(f"{name} must be a JSON list, not {brief(text, 40)!r}; plain text goes under prompt")


def _convert(name: str, value: Any) -> Any:
    if name == "logprobs" and (word := str(value).lower()) in ("true", "false"):  # as a chat's body has it
        return word == "true"
    if allowed := _RANGES.get(name):
        return parse_number(str(value), allowed.kind)
    if name in CONSTRAINTS:
        return value
    kind = _TYPES[name]
    if isinstance(value, str):
        if name == "bad_words" and not value.startswith("["):
            return [value]
        if name == "stop" and value.startswith('["'):
            value = json.loads(value)
        with suppress(ValueError, TypeError, msgspec.MsgspecError):
            if not isinstance(decoded := json.loads(value), str | None):
                return msgspec.convert(decoded, kind, str_keys=True)
    return msgspec.convert(value, kind, strict=False, str_keys=True)
