"""Refuses what a request asks for and jaxserve lacks, so that no field is silently ignored."""

from collections.abc import Mapping

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from jaxserve.utils.errors import InvalidArgument

SEARCHED_BYTES = 2**16  # listing the unknown fields of a larger message could take seconds


def refuse_unsupported(message: Message, lacking: Mapping[str, str]) -> None:
    """Raises if an unknown field is set, or one that `lacking` maps to a feature. An empty or zero value passes."""
    for name, feature in lacking.items():
        value = getattr(message, name)
        if value.ByteSize() if isinstance(value, Message) else value:
            raise unsupported(name, feature)
    if (size := message.ByteSize()) <= SEARCHED_BYTES:
        _refuse_unknown(message)
    else:
        message.DiscardUnknownFields()
        if message.ByteSize() < size:
            raise InvalidArgument(f"a field of {message.DESCRIPTOR.name} is unknown to jaxserve; leave it out")


def unsupported(name: str, feature: str) -> InvalidArgument:
    return InvalidArgument(f"{name} is not supported, since jaxserve has no {feature}; leave it out")


def _refuse_unknown(message: Message) -> None:
    """Raises for a field that our protos do not have, which a client with newer ones may send."""
    if unknown := UnknownFieldSet(message):
        number = unknown[0].field_number
        raise InvalidArgument(f"field {number} of {message.DESCRIPTOR.name} is unknown to jaxserve; leave it out")
    for _, value in message.ListFields():
        if isinstance(value, Message):
            _refuse_unknown(value)
