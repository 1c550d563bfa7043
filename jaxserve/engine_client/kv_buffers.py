"""Reserves, reads and writes the buffers in an engine's swap space through which a handoff's KV leaves or arrives."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager

from jaxserve.core.messages import Delivery, KVChunk, Release, RequestSpec, Reserve, Reserved, TransferMessage
from jaxserve.utils.errors import Error

_ids = itertools.count(1)


class TransferBuffer:
    def __init__(self, send: Callable[[Delivery], None]) -> None:
        self.id = next(_ids)
        self.messages = asyncio.Queue[TransferMessage]()
        self._send = send

    async def read[T: (Reserved, KVChunk)](self, kind: type[T]) -> T:
        if not isinstance(message := await self.messages.get(), kind):
            raise Error("the engine lost this handoff", "ABORTED")
        return message

    async def read_chunks(self, count: int) -> AsyncIterator[bytes]:
        for _ in range(count):
            yield (await self.read(KVChunk)).data

    def write(self, number: int, data: bytes) -> None:
        self._send(KVChunk(self.id, number, data))


class TransferBuffers:
    def __init__(self) -> None:
        self.by_id: dict[int, TransferBuffer] = {}
        self._send: Callable[[Delivery], None] | None = None

    @contextmanager
    def reserve(self, spec: RequestSpec, first_page: int | None = None) -> Iterator[TransferBuffer]:
        """Gives a buffer whose first message is `Reserved`. Leaving the block frees it."""
        if (send := self._send) is None:
            raise Error("the server has no engine at present", "UNAVAILABLE")
        buffer = TransferBuffer(send)
        self.by_id[buffer.id] = buffer
        send(Reserve(buffer.id, spec, first_page))
        try:
            yield buffer
        finally:
            self.by_id.pop(buffer.id, None)
            send(Release(buffer.id))

    def attach(self, send: Callable[[Delivery], None]) -> None:
        self._send = send

    def receive(self, messages: Iterable[TransferMessage]) -> None:
        for message in messages:
            if buffer := self.by_id.get(message.transfer):
                buffer.messages.put_nowait(message)

    def detach(self) -> None:
        self.receive(map(Release, self.by_id))
        self._send = None
        self.by_id = {}
