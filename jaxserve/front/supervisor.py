"""Keeps an engine running: starts it, notices its loss, and starts another."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import NoReturn

import msgspec

from jaxserve.core.errors import Error
from jaxserve.core.messages import Ready, Start
from jaxserve.core.options import Options
from jaxserve.front.engine_client import EngineClient
from jaxserve.front.engine_process import EngineProcess, spawn_engine
from jaxserve.front.gate import Gate
from jaxserve.front.model import open_model
from jaxserve.front.tasks import first

logger = logging.getLogger(__name__)

ENGINE = "-m", "jaxserve.launch"
STEADY_SECONDS = 60  # an engine that served for this long was not part of a loop
SLOWER_START = 5  # a restart counts as hung after this many times the first start, plus --watchdog-seconds


class Supervisor:
    def __init__(self, options: Options, gate: Gate, addresses: str) -> None:
        self._options, self._gate, self._addresses = options, gate, addresses
        self._losses = 0  # in a row
        self._finished_at_last_verdict = -1

    async def run(self) -> NoReturn:
        """Raises if the first engine cannot start, or if too many in a row are lost."""
        began = time.monotonic()
        async with spawn_engine(ENGINE) as process:
            model = await _in_daemon_thread(lambda: open_model(replace(self._options, api_key=())))
            engine = EngineClient(model, await process.start(model.start), self._gate.metrics.observe)
            patience = self._options.watchdog_seconds + SLOWER_START * (time.monotonic() - began)
            cause = await self._serve(engine, process, began)
        # The pool and the slots keep their sizes, so that every open request still fits and the compile cache hits.
        shapes = engine.ready.shapes
        options = replace(model.start.options, num_pages=shapes.pages, max_num_seqs=shapes.slots)
        while True:
            self._losses += 1
            if self._losses > (most := self._options.max_restarts):
                times = f"{self._losses} times in a row" if most else "once"
                raise Error(f"the server lost its engine {times} and is stopping (--max-restarts {most}): {cause}")
            logger.error("Lost the engine, and starting another (%d of %d): %s", self._losses, most, cause)
            self._gate.metrics.restarts.inc()
            start = msgspec.structs.replace(model.start, options=options, weights=engine.updates.weights)
            began = time.monotonic()
            async with spawn_engine(ENGINE) as process:
                try:
                    await _start_alike(process, start, engine.ready, patience)
                except Error as error:
                    cause = str(error)
                else:
                    cause = await self._serve(engine, process, began)

    async def _serve(self, engine: EngineClient, process: EngineProcess, began: float) -> str:
        """Serve until the engine is lost, and return the cause."""
        serving_from = time.monotonic()
        engine.replay.attach(process.send)
        engine.questions.attach(process.send)
        await self._gate.open(engine)
        if self._gate.serving:
            facts = engine.model.name, serving_from - began, engine.ready.attention, self._addresses
            logger.info("SERVING %s after %.0f s, with %s attention: %s", *facts)
        try:
            await first(_listen(engine, process), process.watch(self._options.watchdog_seconds, lambda: engine.busy))
        except Error as error:
            cause = str(error)
        await self._gate.refuse("the server lost its engine and is starting another")
        if time.monotonic() - process.silent_seconds - serving_from >= STEADY_SECONDS:
            self._losses = 0
        # A culprit explains the losses so far, unless the engine has been dying of everything since the last one.
        if engine.detach() and engine.replay.finished > self._finished_at_last_verdict:
            self._losses, self._finished_at_last_verdict = 0, engine.replay.finished
        return cause


async def _listen(engine: EngineClient, process: EngineProcess) -> NoReturn:
    while True:
        engine.deliver(await process.report())
        await asyncio.sleep(0)  # a report that is already here is read without letting others run


async def _start_alike(process: EngineProcess, start: Start, before: Ready, patience: float) -> None:
    try:
        ready = await asyncio.wait_for(process.start(start), patience)
    except TimeoutError:
        raise Error(f"the engine did not start in {patience:.0f} s") from None
    if ready != before:  # JAX falls back to the CPU when an accelerator has gone
        now, then = (f"{one.devices} x {one.platform}" for one in (ready, before))
        raise Error(f"the new engine, on {now}, differs from the first, on {then}")


async def _in_daemon_thread[T](function: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, this does not make Ctrl-C wait for a download to end."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
