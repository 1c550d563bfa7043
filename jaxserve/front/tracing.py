"""Switches the engine's profiler, and waits for it to answer."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

from jaxserve.core.errors import Error
from jaxserve.core.messages import Trace


class Tracing:
    def __init__(self) -> None:
        self._send: Callable[[Trace], None] | None = None
        self._asked: deque[asyncio.Future[Error | None]] = deque()

    async def switch(self, on: bool) -> None:
        if self._send is None:
            raise Error("the server has no engine at present", "UNAVAILABLE")
        answer: asyncio.Future[Error | None] = asyncio.Future()
        self._asked.append(answer)
        self._send(Trace(on))
        if error := await asyncio.shield(answer):
            raise error

    def attach(self, send: Callable[[Trace], None]) -> None:
        self._send = send

    def receive(self, failures: Iterable[str]) -> None:
        for failure in failures if self._send else ():
            self._asked.popleft().set_result(Error(failure) if failure else None)

    def detach(self) -> None:
        self._send = None
        while self._asked:
            self._asked.popleft().set_result(Error("the engine was lost, and its trace with it", "UNAVAILABLE"))
