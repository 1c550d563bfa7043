"""Keeps the engines running: starts them, notices the loss of one, and starts another."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import NoReturn

import msgspec

from jaxserve.config.options import Options
from jaxserve.engine_client.client import EngineClient
from jaxserve.engine_client.connection import EngineProcess, spawn_engine
from jaxserve.engine_client.kv_transfer import connect_prefill_servers
from jaxserve.processing.served_model import open_model
from jaxserve.processing.tenants import without_keys
from jaxserve.server.state import ServerState
from jaxserve.utils.errors import Error
from jaxserve.utils.tasks import every, first

logger = logging.getLogger(__name__)

ENGINE = "-m", "jaxserve.launch"
GROUP_LOST = "the server has lost one of its hosts, and is stopping so that all can start again"
FILES_CHANGED = "the model's files have changed, so a new engine would finish the open streams with other weights"
STEADY_SECONDS = 60  # an engine that served for this long was not part of a loop
SLOWER_START = 5  # a restart counts as hung after this many times the first start, plus --watchdog-seconds


async def supervise(options: Options, server_state: ServerState, addresses: str) -> None:
    """Runs every replica. Raises if an engine cannot start, or if too many in a row are lost."""
    began = time.monotonic()
    prefill_servers = connect_prefill_servers(options)
    async with AsyncExitStack() as stack:
        processes = [await stack.enter_async_context(spawn_engine(ENGINE)) for _ in range(options.data_parallel_size)]
        keyless = replace(without_keys(options), handoff_key=())
        model = await _in_daemon_thread(lambda: open_model(keyless, fixed_adapters=not options.allow_weight_updates))
        # The first engine fixes the shapes, and fills the compile cache for the others.
        if (ready := await processes[0].start(model.start)).follows:
            logger.info("FOLLOWING host 0 after %.0f s, with probes only: %s", time.monotonic() - began, addresses)
            await _follow(processes[0], server_state)
            return
        engine = EngineClient(model, ready, prefill_servers)
        patience = options.watchdog_seconds + SLOWER_START * (time.monotonic() - began)
        supervisors = [Supervisor(engine, index, server_state, addresses, patience) for index in range(engine.replicas)]
        await every(*map(Supervisor.start, supervisors[1:], processes[1:]))
        await first(*(one.run(process, began) for one, process in zip(supervisors, processes, strict=True)))


async def _follow(process: EngineProcess, server_state: ServerState) -> None:
    """Waits for a follower's engine to end. The leader's drain needs that engine, so this host's drain waits for it."""
    await server_state.refuse("this host follows another; send requests to host 0")
    try:
        with server_state.tracker.delay_drain():
            await process.read_outputs()
    except Error as error:
        if not server_state.stopping:
            raise Error(f"{GROUP_LOST}: {error}") from None


class Supervisor:
    """Keeps the engine of one replica running."""

    def __init__(
        self, engine: EngineClient, replica: int, server_state: ServerState, addresses: str, patience: float
    ) -> None:
        self._engine = engine
        self._replica = replica
        self._server_state = server_state
        self._options = engine.model.start.options
        self._addresses = addresses
        self._patience = patience
        self._name = f"replica {replica}" if engine.replicas > 1 else "the engine"
        self._losses = 0  # in a row

    async def start(self, process: EngineProcess) -> None:
        """Starts an engine with the first one's sizes, so that every open request fits and the compile cache hits."""
        engine = self._engine
        options = replace(self._options, num_pages=engine.ready.shapes.pages, max_num_seqs=engine.ready.shapes.slots)
        weights = await engine.current_weights()
        first_start = engine.model.start
        spec = engine.ready.spec or first_start.spec
        start = msgspec.structs.replace(
            first_start, options=options, spec=spec, weights=weights, replica=self._replica, restart=True
        )
        before = engine.ready
        try:
            ready = await asyncio.wait_for(process.start(start), self._patience)
        except TimeoutError:
            raise Error(f"the engine did not start in {self._patience:.0f} s") from None
        if any(ready.identity.get(part) != before.identity.get(part) for part in ("weights", "draft model")):
            raise Error(FILES_CHANGED)
        if ready != before:  # JAX falls back to the CPU when an accelerator has gone
            now, then = (f"{one.devices} x {one.platform}" for one in (ready, before))
            if now == then and ready.kernels != before.kernels:
                now, then = (f"the kernels {one.kernels}" for one in (ready, before))
            raise Error(f"the new engine, on {now}, differs from the first, on {then}")

    async def run(self, process: EngineProcess, began: float) -> NoReturn:
        cause = await self._serve(process, began)
        if self._engine.ready.hosts > 1:
            raise Error(f"{GROUP_LOST}: {cause}")
        await process.stop()
        while True:
            self._losses += 1
            if self._losses > (most := self._options.max_restarts):
                if self._server_state.serving:  # other replicas have its streams
                    logger.error("Giving up on %s, and draining: %s", self._name, cause)
                    await first(self._server_state.drain(), asyncio.sleep(self._options.drain_seconds))
                times = f"{self._losses} times in a row" if most else "once"
                raise Error(f"the server lost its engine {times} and is stopping (--max-restarts {most}): {cause}")
            logger.error("Lost %s, and starting another (%d of %d): %s", self._name, self._losses, most, cause)
            self._server_state.metrics.restarts.inc()
            began = time.monotonic()
            async with spawn_engine(ENGINE) as process:
                try:
                    await self.start(process)
                except Error as error:
                    cause = str(error)
                else:
                    cause = await self._serve(process, began)

    async def _serve(self, process: EngineProcess, began: float) -> str:
        """Serves until the engine is lost, and returns the cause."""
        engine = self._engine
        replica = self._replica
        server_state = self._server_state
        serving_from = time.monotonic()
        engine.attach(replica, process)
        if server_state.serving and self._losses:
            logger.info("Replica %d is back after %.0f s", replica, serving_from - began)
        elif not server_state.serving:
            await server_state.open(engine)
            if server_state.serving:
                facts = engine.model.name, serving_from - began, engine.ready.attention, self._addresses
                logger.info("SERVING %s after %.0f s, with %s attention: %s", *facts)
        try:
            watchdog = process.watch(self._options.watchdog_seconds, lambda: engine.has_work(replica))
            await first(self._listen(process), watchdog)
        except Error as error:
            cause = str(error)
        was_steady = time.monotonic() - process.silent_seconds - serving_from >= STEADY_SECONDS
        if engine.detach(replica) or was_steady:
            self._losses = 0
        if not engine.replicas_up:
            await server_state.refuse("the server lost its engine and is starting another")
        return cause

    async def _listen(self, process: EngineProcess) -> NoReturn:
        while True:
            outputs = await process.read_outputs()
            self._server_state.metrics.observe(outputs, self._engine.deliver(self._replica, outputs))
            await asyncio.sleep(0)  # outputs that are already here are read without letting others run


async def _in_daemon_thread[T](function: Callable[[], T]) -> T:
    """Runs the function in a thread that, unlike `asyncio.to_thread`'s, does not make Ctrl-C wait for a download."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
