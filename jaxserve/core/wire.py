"""Frames between processes: a four-byte length, then MessagePack.

The samples of one prompt follow one another to the engine. All but the first go without the prompt and the other large
fields, and the engine gives them the first one's, so that neither side copies those.
"""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from jaxserve.core.messages import RequestSpec, Reserve, ToEngine, ToFront
from jaxserve.utils.errors import Error, brief

HEADER = struct.Struct("<I")
LONGEST = 2**30  # bytes; a longer frame is taken for garbage, and not waited for
_FOR_ENGINE = msgpack.Decoder(ToEngine)
_FOR_FRONT = msgpack.Decoder(ToFront)
_BLANK = RequestSpec(0, [], 0)
_LARGE_SAMPLING_FIELDS = "logit_bias", "grammar", "allowed", "bad_words"


class SharedPrompts:
    """One end's memory of the last request that crossed with its prompt. An empty prompt stands for that one's."""

    def __init__(self) -> None:
        self._last = _BLANK

    def shorten(self, message: ToEngine) -> ToEngine:
        if (spec := _spec_in(message)) is None:
            return message
        if spec.prompt is self._last.prompt and spec == _with_large_fields(spec, self._last):
            return _with_spec(message, _with_large_fields(spec, _BLANK))
        self._last = spec
        return message

    def restore(self, message: ToEngine) -> ToEngine:
        if (spec := _spec_in(message)) is None:
            return message
        if not spec.prompt:
            return _with_spec(message, _with_large_fields(spec, self._last))
        self._last = spec
        return message


def _spec_in(message: ToEngine) -> RequestSpec | None:
    if isinstance(message, Reserve):
        return message.spec
    return message if isinstance(message, RequestSpec) else None


def _with_spec(message: ToEngine, spec: RequestSpec) -> ToEngine:
    return replace(message, spec=spec) if isinstance(message, Reserve) else spec


def _with_large_fields(spec: RequestSpec, source: RequestSpec) -> RequestSpec:
    sampling = replace(spec.sampling, **{name: getattr(source.sampling, name) for name in _LARGE_SAMPLING_FIELDS})
    return replace(spec, prompt=source.prompt, stop_ids=source.stop_ids, sampling=sampling)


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
    prompts = SharedPrompts()
    return (prompts.restore(_decode(_FOR_ENGINE, body)) for body in read_frames(stream))


def read_frames(stream: BinaryIO) -> Iterator[bytes]:
    """Yields bodies until the stream ends, which it may do within a frame if the writer is killed."""
    while len(header := stream.read(HEADER.size)) == HEADER.size:
        if len(body := stream.read(size := body_size(header))) == size:
            yield body


def _decode(decoder: msgpack.Decoder[Any], body: bytes) -> Any:
    try:
        return decoder.decode(body)
    except (DecodeError, UnicodeError, RecursionError) as error:
        raise Error(f"a frame between the front and the engine is malformed: {brief(error, 100)}") from None
