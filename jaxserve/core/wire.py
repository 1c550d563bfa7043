"""Frames between the two processes: a four-byte length, then MessagePack."""

import struct

from msgspec import msgpack

from jaxserve.core.messages import Cancel, Failed, Ready, Report, RequestSpec, Start

type ToEngine = Start | RequestSpec | Cancel
type ToFront = Ready | Failed | Report

HEADER = struct.Struct("<I")
decode_for_engine = msgpack.Decoder(ToEngine).decode
decode_for_front = msgpack.Decoder(ToFront).decode


def encode(message: ToEngine | ToFront) -> bytes:
    body = msgpack.encode(message)
    return HEADER.pack(len(body)) + body
