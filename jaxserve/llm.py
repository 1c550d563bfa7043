"""The engine in the caller's own process."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from os import PathLike
from typing import Any

from jaxserve.core.errors import Error, brief
from jaxserve.core.messages import Weights
from jaxserve.core.outputs import Chunk, collect
from jaxserve.core.settings import load_options
from jaxserve.engine.loop import Engine
from jaxserve.front.calls import Call, Calls
from jaxserve.front.intake import Intake, Job
from jaxserve.front.model import Model, find_update, open_model
from jaxserve.generator import Ask, Pending, TextGenerator
from jaxserve.launch import build_engine


class LLM(TextGenerator):
    """Loads a model and compiles its steps. The keywords are the engine options, such as `dtype` or `max_num_seqs`.

    It may be shared between threads, whose requests are then batched together.
    """

    def __init__(
        self, model: str | PathLike[str] | None = None, *, devices: Sequence[Any] | None = None, **options: Any
    ) -> None:
        """`devices` are the JAX devices to share the model among."""
        self._model = opened = open_model(load_options({"model": model, **options}))
        engine = build_engine(opened.start, None if devices is None else list(devices))
        self._intake = Intake(opened, engine.ready.shapes)
        self._stepper: _Stepper | None = _Stepper(engine, opened)

    def update_weights(self, weights: Mapping[str, Any] | Iterable[tuple[str, Any]] | str | PathLike[str]) -> None:
        """Take JAX or NumPy arrays under their Hugging Face names, or a checkpoint's folder. Nothing is compiled.

        Arrays come in a mapping, or as pairs of a name and an array. Open requests finish first, on the old weights,
        and the prefix cache is cleared. Weights that do not fit raise `InvalidArgument`, and change nothing.
        """
        from jaxserve.runtime.updates import collect_pairs  # not at the top, since it imports JAX

        stepper = self._open_stepper()
        new: Weights | Mapping[str, Any]
        if isinstance(weights, str | PathLike):
            new = find_update(os.fspath(weights), self._model)
        else:
            new = weights if isinstance(weights, Mapping) else collect_pairs(weights)
        stepper.when_idle(stepper.engine.keeper.prepare_update(new))

    def sleep(self) -> None:
        """Finish open requests, and give the pool's memory back. The weights stay, and can be updated."""
        stepper = self._open_stepper()
        stepper.when_idle(stepper.sleep)

    def wake_up(self) -> None:
        """Take the pool's memory again."""
        self._open_stepper().wake_up()

    def _open_stepper(self) -> "_Stepper":
        if (stepper := self._stepper) is None:
            raise Error("this LLM is closed", "UNAVAILABLE")
        return stepper

    def close(self) -> None:
        """Give the weights' and the pool's memory back, once open streams have ended."""
        self._stepper = None

    @contextmanager
    def _open(self, ask: Ask) -> Iterator[Iterator[Chunk]]:
        stepper = self._open_stepper()
        prompt = self._intake.check(ask.prompt)
        ids = prompt if isinstance(prompt, list) else self._intake.encode(prompt)
        job = self._intake.accept(ids, ask.params, ask.priority, ask.cache_salt, prompt)
        call = stepper.open(job.tried(), ask.request_id)
        try:
            yield stepper.read(call)
        finally:
            stepper.abandoned.append(call)

    @contextmanager
    def _start_all(self, asks: Sequence[Ask]) -> Iterator[list[Pending]]:
        with ExitStack() as streams:

            def start(ask: Ask) -> Pending:
                try:
                    return partial(collect, streams.enter_context(self._open(ask)))
                except Error as error:
                    return error

            yield list(map(start, asks))


class _Stepper:
    """Steps the engine whenever a reader has nothing to read.

    All state is touched on one thread of its own. Ctrl-C reaches only the caller's, so it cannot cut a step in two.
    """

    def __init__(self, engine: Engine, model: Model) -> None:
        self.engine = engine
        self.abandoned: deque[Call] = deque()  # a queue, since the garbage collector may close a stream at any moment
        self._calls = Calls(engine.handle, model.tokenizer, engine.ready.shapes.slots)
        self._thread = ThreadPoolExecutor(1, "jaxserve")
        self._failure: str | None = None
        self._asleep = False

    def open(self, job: Job, request_id: str) -> Call:
        def open() -> Call:
            self._tidy()
            if self._asleep:
                raise Error("this LLM is asleep; call wake_up first", "UNAVAILABLE")
            return self._calls.open(job, request_id)

        return self._thread.submit(open).result()

    def read(self, call: Call) -> Iterator[Chunk]:
        done = False
        while not done:
            chunk, done = self._thread.submit(self._read_or_step, call).result()
            if chunk:
                yield chunk

    def when_idle(self, change: Callable[[], None]) -> None:
        """Finish the open requests, and make a change that outdates all KV. New requests wait for the thread."""

        def run() -> None:
            self._tidy()
            while not self.engine.idle:
                self._step()
            self.engine.scheduler.forget_prefixes()
            self._guarded(change)

        self._thread.submit(run).result()

    def sleep(self) -> None:
        self.engine.keeper.sleep()
        self._asleep = True

    def wake_up(self) -> None:
        def run() -> None:
            self._tidy()
            try:
                self.engine.keeper.wake_up()
            except RuntimeError as error:
                raise Error(f"the pool no longer fits; free some memory and try again: {brief(error)}") from error
            self._asleep = False

        self._thread.submit(run).result()

    def _read_or_step(self, call: Call) -> tuple[Chunk | None, bool]:
        if not call.unread and call.unfinished:
            self._step()
        return call.read(), call.done

    def _step(self) -> None:
        self._tidy()
        if pause := self.engine.pause:  # a batch is filling, perhaps from other threads, which need this one
            time.sleep(min(pause, 0.002))
        self._guarded(lambda: self._calls.deliver(self.engine.step()))

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:  # the pool was donated or the weights half replaced, so nothing can go on
            self._failure = f"the engine failed, so make a new LLM: {brief(error)}"
            raise Error(self._failure, "UNAVAILABLE") from error

    def _tidy(self) -> None:
        if self._failure:
            raise Error(self._failure, "UNAVAILABLE")
        while self.abandoned:
            self._calls.close(self.abandoned.popleft())
