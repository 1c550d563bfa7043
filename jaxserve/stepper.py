"""Drives the engine of an `LLM`, in place of a server's engine process."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec import structs

from jaxserve.core.outputs import Chunk
from jaxserve.engine.loop import Engine
from jaxserve.processing.adapters import AdapterFeed
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.output_processor import OutputProcessor, RequestState
from jaxserve.processing.served_model import ServedModel
from jaxserve.processing.stats import CallRecord
from jaxserve.utils.errors import Error, brief

ASLEEP = "this LLM is asleep; call wake_up first"


class Stepper:
    """Steps the engine whenever a reader has nothing to read.

    All state is touched on one thread of its own. Ctrl-C reaches only the caller's, so it cannot cut a step in two.
    """

    def __init__(self, engine: Engine, model: ServedModel) -> None:
        self.engine = engine
        # This is a queue, since the garbage collector may close a stream at any moment.
        self.abandoned: deque[RequestState] = deque()
        self._adapters = model.adapters
        self._held: dict[RequestState, str] = {}  # the digest of each open request's adapter
        feed = AdapterFeed(engine.handle, model.adapters.contents)
        model.adapters.on_drop = feed.drop_unused
        self._output_processor = OutputProcessor(feed.send, model.tokenizer, engine.ready.shapes.slots)
        self._thread = ThreadPoolExecutor(1, "jaxserve")
        self._failure: str | None = None
        self._sleeper: threading.Thread | None = None  # while the engine is asleep, the thread that asked for that
        self._may_read = threading.Event()  # which is clear while paused requests have a `wake_up` to wait for
        self._may_read.set()

    def open(self, request: ProcessedRequest, request_id: str, adapter: str = "") -> RequestState:
        def open() -> RequestState:
            self._close_abandoned()
            if self._sleeper:
                raise Error(ASLEEP, "UNAVAILABLE")
            digest = self._adapters.digest_of(adapter)
            adapted = request._replace(spec=structs.replace(request.spec, adapter=digest))
            state = self._output_processor.open(adapted, CallRecord(request_id or uuid.uuid4().hex))
            self._adapters.acquire(digest)
            self._held[state] = digest
            return state

        return self._thread.submit(open).result()

    def between_steps(self, change: Callable[[], None]) -> None:
        self._thread.submit(self._close_abandoned).result()
        self._thread.submit(change).result()

    def read(self, state: RequestState) -> Iterator[Chunk]:
        done = False
        while not done:
            chunk, done = self._thread.submit(self._read_or_step, state).result()
            if chunk:
                yield chunk
            elif self._sleeper is threading.current_thread() and not done:  # it would wait for itself
                raise Error(ASLEEP, "UNAVAILABLE")
            elif not done:
                self._may_read.wait()

    def update(self, load: Callable[[], None], version: int | None, pause: bool) -> int:
        def run() -> int:
            self._finish_unless(pause)
            new = self.engine.weights_version + 1 if version is None else version
            self._guarded(partial(self.engine.replace_weights, load, new))
            return new

        return self._thread.submit(run).result()

    def sleep(self, pause: bool) -> None:
        def run(caller: threading.Thread) -> None:
            self._finish_unless(pause)
            self._guarded(self.engine.forget_kv)
            self._guarded(self.engine.weight_manager.sleep)
            self._sleeper = caller
            self._may_read.clear()

        self._thread.submit(run, threading.current_thread()).result()

    def _finish_unless(self, pause: bool) -> None:
        """Finishes the open requests, unless they are to pause or have paused. New ones wait for the thread."""
        self._close_abandoned()
        while not (pause or self._sleeper or self.engine.idle):
            self._step()
            self._close_abandoned()

    def close(self) -> None:
        """Ends the requests that wait for a `wake_up`, which can no longer come."""
        self._adapters.on_drop = None  # or the `LLM` would keep the engine alive through its adapters
        if self._sleeper:
            self._fail("this LLM was closed while it was asleep")

    def _fail(self, reason: str) -> Error:
        self._failure = reason
        self._may_read.set()
        return Error(reason, "UNAVAILABLE")

    def wake_up(self) -> None:
        def run() -> None:
            self._close_abandoned()
            try:
                self.engine.weight_manager.wake_up()
            except RuntimeError as error:
                raise Error(f"the pool no longer fits; free some memory and try again: {brief(error)}") from error
            self._sleeper = None
            self._may_read.set()

        self._thread.submit(run).result()

    def _read_or_step(self, state: RequestState) -> tuple[Chunk | None, bool]:
        if not state.unread and state.unfinished:
            self._close_abandoned()
            if not self._sleeper:
                self._step()
        return state.read(), state.done

    def _step(self) -> None:
        if pause := self.engine.pause:  # a batch is filling, perhaps from other threads, which need this one
            time.sleep(min(pause, 0.002))
        self._guarded(lambda: self._output_processor.deliver(self.engine.step()))

    def _guarded(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:  # the pool was donated or the weights half replaced, so nothing can go on
            raise self._fail(f"the engine failed, so make a new LLM: {brief(error)}") from error

    def _close_abandoned(self) -> None:
        """Frees the requests whose readers have left. Raises if the engine has failed."""
        if self._failure:
            raise Error(self._failure, "UNAVAILABLE")
        while self.abandoned:
            self._output_processor.close(state := self.abandoned.popleft())
            self._adapters.release(self._held.pop(state))
