"""The front's end of the parcels in one engine."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from jaxserve.core.messages import Delivery, Mail, Piece, Release, RequestSpec, Reserve, Reserved
from jaxserve.utils.errors import Error

_ids = itertools.count(1)


class Parcel:
    def __init__(self, send: Callable[[Delivery], None]) -> None:
        self.id, self.mail, self._send = next(_ids), asyncio.Queue[Mail](), send

    async def read[T: (Reserved, Piece)](self, kind: type[T]) -> T:
        if not isinstance(mail := await self.mail.get(), kind):
            raise Error("the engine lost this handoff", "ABORTED")
        return mail

    def write(self, number: int, data: bytes) -> None:
        self._send(Piece(self.id, number, data))


class Mailbox:
    def __init__(self) -> None:
        self.parcels: dict[int, Parcel] = {}
        self._send: Callable[[Delivery], None] | None = None

    @contextmanager
    def reserve(self, spec: RequestSpec, first_page: int | None = None) -> Iterator[Parcel]:
        """The parcel's first mail is `Reserved`. Leaving the block frees it."""
        if (send := self._send) is None:
            raise Error("the server has no engine at present", "UNAVAILABLE")
        parcel = Parcel(send)
        self.parcels[parcel.id] = parcel
        send(Reserve(parcel.id, spec, first_page))
        try:
            yield parcel
        finally:
            self.parcels.pop(parcel.id, None)
            send(Release(parcel.id))

    def attach(self, send: Callable[[Delivery], None]) -> None:
        self._send = send

    def receive(self, mail: Iterable[Mail]) -> None:
        for one in mail:
            if parcel := self.parcels.get(one.parcel):
                parcel.mail.put_nowait(one)

    def detach(self) -> None:
        self.receive(map(Release, self.parcels))
        self._send, self.parcels = None, {}
