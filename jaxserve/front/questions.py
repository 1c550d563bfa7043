"""Asks the engine to switch its profiler or its weights, and waits for it to answer."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

from jaxserve.core.errors import Error
from jaxserve.core.messages import Question


class Questions:
    def __init__(self) -> None:
        self._send: Callable[[Question], None] | None = None
        self._asked: deque[asyncio.Future[str | None]] = deque()

    @property
    def open(self) -> bool:
        return bool(self._asked)

    async def ask(self, question: Question) -> str:
        """Returns why the engine refused, or nothing."""
        if self._send is None:
            raise Error("the server has no engine at present", "UNAVAILABLE")
        answer: asyncio.Future[str | None] = asyncio.Future()
        self._asked.append(answer)
        self._send(question)
        if (refusal := await asyncio.shield(answer)) is None:
            raise Error("the engine was lost before it had done that; the server's log has the cause", "UNAVAILABLE")
        return refusal

    def attach(self, send: Callable[[Question], None]) -> None:
        self._send = send

    def receive(self, answers: Iterable[str]) -> None:
        for answer in answers if self._send else ():
            self._asked.popleft().set_result(answer)

    def detach(self) -> None:
        self._send = None
        while self._asked:
            self._asked.popleft().set_result(None)
