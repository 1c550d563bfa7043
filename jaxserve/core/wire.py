"""Frames between processes: a four-byte length, then MessagePack."""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from msgspec import DecodeError, msgpack

from jaxserve.core.errors import Error, brief
from jaxserve.core.messages import Command, Delivery, Failed, Question, Ready, Report, Start

type ToEngine = Start | Command | Question | Delivery
type ToFront = Ready | Failed | Report

HEADER = struct.Struct("<I")
LONGEST = 2**30  # bytes; a longer frame is taken for garbage, and not waited for
_FOR_ENGINE, _FOR_FRONT = msgpack.Decoder(ToEngine), msgpack.Decoder(ToFront)


def encode(message: ToEngine | ToFront) -> bytes:
    return frame(msgpack.encode(message))


def frame(body: bytes) -> bytes:
    return HEADER.pack(len(body)) + body


def body_size(header: bytes) -> int:
    (size,) = HEADER.unpack(header)
    if size > LONGEST:
        raise Error(f"a frame between the front and the engine claims {size} bytes")
    return int(size)


def decode_for_front(body: bytes) -> ToFront:
    return _decode(_FOR_FRONT, body)


def read_for_engine(stream: BinaryIO) -> Iterator[ToEngine]:
    return (_decode(_FOR_ENGINE, body) for body in read_frames(stream))


def read_frames(stream: BinaryIO) -> Iterator[bytes]:
    """Until the stream ends, which it may do within a frame if the writer is killed."""
    while len(header := stream.read(HEADER.size)) == HEADER.size:
        if len(body := stream.read(size := body_size(header))) == size:
            yield body


def _decode(decoder: msgpack.Decoder[Any], body: bytes) -> Any:
    try:
        return decoder.decode(body)
    except (DecodeError, UnicodeError, RecursionError) as error:
        raise Error(f"a frame between the front and the engine is malformed: {brief(error, 100)}") from None
