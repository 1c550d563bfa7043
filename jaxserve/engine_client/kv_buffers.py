"""The front's end of the parcels in one engine."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from jaxserve.core.messages import Delivery, KVChunk, Release, RequestSpec, Reserve, Reserved, TransferMessage
from jaxserve.utils.errors import Error

_ids = itertools.count(1)


class TransferBuffer:
    def __init__(self, send: Callable[[Delivery], None]) -> None:
        self.id, self.transfer_messages, self._send = next(_ids), asyncio.Queue[TransferMessage](), send

    async def read[T: (Reserved, KVChunk)](self, kind: type[T]) -> T:
        if not isinstance(transfer_messages := await self.transfer_messages.get(), kind):
            raise Error("the engine lost this handoff", "ABORTED")
        return transfer_messages

    def write(self, number: int, data: bytes) -> None:
        self._send(KVChunk(self.id, number, data))


class TransferBuffers:
    def __init__(self) -> None:
        self.transfers: dict[int, TransferBuffer] = {}
        self._send: Callable[[Delivery], None] | None = None

    @contextmanager
    def reserve(self, spec: RequestSpec, first_page: int | None = None) -> Iterator[TransferBuffer]:
        """The parcel's first mail is `Reserved`. Leaving the block frees it."""
        if (send := self._send) is None:
            raise Error("the server has no engine at present", "UNAVAILABLE")
        transfer = TransferBuffer(send)
        self.transfers[transfer.id] = transfer
        send(Reserve(transfer.id, spec, first_page))
        try:
            yield transfer
        finally:
            self.transfers.pop(transfer.id, None)
            send(Release(transfer.id))

    def attach(self, send: Callable[[Delivery], None]) -> None:
        self._send = send

    def receive(self, transfer_messages: Iterable[TransferMessage]) -> None:
        for one in transfer_messages:
            if transfer := self.transfers.get(one.transfer):
                transfer.transfer_messages.put_nowait(one)

    def detach(self) -> None:
        self.receive(map(Release, self.transfers))
        self._send, self.transfers = None, {}
