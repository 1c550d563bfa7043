"""The engine as the protocols see it. Each protocol is a thin adapter over this."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import NoReturn

from jaxserve.core import limits
from jaxserve.core.errors import Error, QueueFull
from jaxserve.core.messages import Ready, Report
from jaxserve.core.outputs import Chunk
from jaxserve.core.params import Prompt, SamplingParams, check_labels, prompt_size
from jaxserve.front.calls import Call, Calls
from jaxserve.front.engine_process import EngineProcess
from jaxserve.front.intake import Intake
from jaxserve.front.model import Model
from jaxserve.front.step_watch import StepWatch

SHORT_PROMPT = 2048  # characters or ids; about a millisecond's work
RETRY_SECONDS = 1.0


class Stream:
    """An open request's chunks."""

    def __init__(self, call: Call, news: asyncio.Event) -> None:
        self.request_id = call.request_id
        self._call, self._news = call, news

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Chunk:
        while not self._call.done:
            if chunk := self._call.read():
                return chunk
            self._news.clear()
            await self._news.wait()
        raise StopAsyncIteration


class EngineClient:
    def __init__(self, process: EngineProcess, model: Model, ready: Ready) -> None:
        self.model, self.ready = model, ready
        self.calls = Calls(process.send, model.tokenizer, ready.shapes, most_unread=limits.UNREAD_TOKENS)
        self._process = process
        self._options = model.start.options
        self._intake = Intake(model, ready.shapes)
        self._silent_seconds = 0.0
        self._threads, self._tokenizing = ThreadPoolExecutor(2), 0
        self._watches: set[StepWatch] = set()
        self._closed: Error | None = None

    async def tokenize(self, prompt: Prompt) -> list[int]:
        """A long prompt goes to a thread, and counts as waiting meanwhile. A short one never waits behind it."""
        if prompt_size(prompt) <= SHORT_PROMPT:
            return self._intake.encode(prompt)
        self._check_room()
        self._tokenizing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._intake.encode, prompt)
        finally:
            self._tokenizing -= 1

    @asynccontextmanager
    async def generate(
        self, prompt: Prompt, params: SamplingParams, *, request_id: str, priority: int, cache_salt: str
    ) -> AsyncIterator[Stream]:
        """Leaving the block, for any reason, frees the request."""
        check_labels(request_id, priority, cache_salt)
        self._check_room()
        job = self._intake.accept(await self.tokenize(prompt), params, priority, cache_salt)
        self._check_room()  # others may have come meanwhile
        news = asyncio.Event()
        call = self.calls.open(job, request_id, news.set)
        try:
            yield Stream(call, news)
        finally:
            self.calls.close(call)

    @contextmanager
    def watch_steps(self) -> Iterator[StepWatch]:
        self._check_open()
        self._watches.add(watch := StepWatch())
        try:
            yield watch
        finally:
            self._watches.remove(watch)

    def _check_open(self) -> None:
        if self._closed:
            raise Error(str(self._closed), self._closed.code)

    def _check_room(self) -> None:
        self._check_open()
        if not self.calls.has_room((limit := self._options.max_waiting) - self._tokenizing):
            message = f"the waiting queue is full (--max-waiting {limit}); try again shortly"
            raise QueueFull(message, retry_seconds=RETRY_SECONDS)

    def close(self, reason: str) -> None:
        """End every stream, and refuse new ones."""
        self._closed = Error(reason, "UNAVAILABLE")
        self.calls.fail_all(self._closed)
        for watch in self._watches:
            watch.fail(Error(reason, "UNAVAILABLE"))

    async def listen(self) -> NoReturn:
        """Fan the engine's reports out to the streams. Raises when the engine is lost."""
        while True:
            report = await self._process.receive()
            assert isinstance(report, Report)
            self._silent_seconds = 0
            self.calls.deliver(report)
            if report.step:
                for watch in self._watches:
                    watch.add(report.step)

    async def watch(self) -> NoReturn:
        """Raises when the engine stays silent over work. It counts ticks, so a suspended machine is no stall."""
        patience = self._options.watchdog_seconds
        tick = min(patience / 4, 1)
        while self._silent_seconds <= patience:
            await asyncio.sleep(tick)
            # A stall goes on counting after its callers have given up, as long as the engine holds their requests.
            working = self.calls.busy or self._silent_seconds > 0
            self._silent_seconds += tick if working else 0
        raise Error(f"the engine finished no step in {patience:g} s (--watchdog-seconds)")
