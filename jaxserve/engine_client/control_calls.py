"""Asks the engine to switch its profiler or its weights, and waits for it to answer."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from jaxserve.core.messages import ControlCall


class ControlCalls:
    def __init__(self) -> None:
        self._send: Callable[[ControlCall], None] | None = None
        self._asked: deque[asyncio.Future[str | None]] = deque()

    @property
    def open(self) -> bool:
        return bool(self._asked)

    def ask(self, question: ControlCall) -> Awaitable[str | None]:
        """Gives why the engine refused, nothing, or None if it was lost first."""
        assert self._send
        self._asked.append(answer := asyncio.Future[str | None]())
        self._send(question)
        return asyncio.shield(answer)

    def attach(self, send: Callable[[ControlCall], None]) -> None:
        self._send = send

    def receive(self, answers: Iterable[str]) -> None:
        for answer in answers if self._send else ():
            self._asked.popleft().set_result(answer)

    def detach(self) -> None:
        self._send = None
        while self._asked:
            self._asked.popleft().set_result(None)
