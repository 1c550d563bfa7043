"""Drives one run against one server. It reads raw messages, so that as little as possible of the time is its own."""

import asyncio
import logging
import math
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import grpc
import numpy as np
from msgspec.structs import replace

from jaxserve.core.step_stats import Step
from jaxserve.rpc import convert
from jaxserve.rpc.connection import Connection
from jaxserve.tools.bench.run import Run, Timing
from jaxserve.tools.bench.summary import spread
from jaxserve.tools.bench.workload import Workload
from jaxserve.utils.errors import Error, brief
from jaxserve.utils.logs import progress
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub

logger = logging.getLogger(__name__)

BUSY = 0.8  # of a core; past this the client adds to the latencies that it measures
LATE_MS = 25  # lateness below this, or below a tenth of the median TTFT, is no cause for a warning
LAST_STEPS = 0.2  # seconds for which the watch outlives the last request, since the server merges its messages


@dataclass(frozen=True)
class Target:
    label: str
    connection: Connection
    info: pb.GetInfoResponse
    sampling: pb.SamplingParams
    timeout: float
    tenants: Sequence[Connection] = ()  # which differ from `connection` in their keys, for a load with several
    adapters: Sequence[str] = ()  # which the requests ask for in rotation


async def drive(target: Target, workload: Workload, rate: float) -> Run:
    async with target.connection.open(grpc.aio) as channel:
        return await _Driver(InferenceServiceStub(channel), target, workload).run(rate)


class _Driver:
    def __init__(self, stub: InferenceServiceStub, target: Target, workload: Workload) -> None:
        self._stub = stub
        self._target = target
        self._workload = workload
        self._metadata = target.connection.metadata
        self._salt = uuid.uuid4().hex  # so that an earlier run leaves this one nothing in the prefix cache
        self._timings: list[Timing] = []
        self._begun = 0  # items
        self._steps: list[Step] = []
        self._warnings: list[str] = []
        # The first error text under each status.
        self._reasons = dict.fromkeys(["CANCELLED", "NOT_SENT"], "the run was cut short")
        self._began = 0.0

    def _now(self) -> float:
        return time.perf_counter() - self._began

    async def run(self, rate: float) -> Run:
        watch = self._stub.WatchSteps(pb.WatchStepsRequest(), metadata=self._metadata)
        with suppress(grpc.RpcError, TimeoutError):  # the requests will say what is wrong
            await asyncio.wait_for(watch.initial_metadata(), self._target.timeout)  # this also connects
        watched_from = time.perf_counter()
        watcher = asyncio.create_task(self._watch(watch))
        arrivals = self._workload.arrivals(rate)
        logger.info("Sending %d requests, due over %.1f s", len(arrivals), arrivals[-1])
        self._request(0)  # whatever loads on first use does so before the clock starts
        done = iter(progress(arrivals, self._target.label))
        next(done)
        self._began = time.perf_counter()
        processor = time.thread_time()
        sender = asyncio.create_task(self._send_all(arrivals, done))
        cut_short = await self._outcome(sender, watcher)
        duration = self._now()
        busy = (time.thread_time() - processor) / duration
        await asyncio.wait([watcher], timeout=LAST_STEPS)
        watcher.cancel()
        for arrival, item in list(zip(arrivals, self._workload.items, strict=True))[self._begun :]:
            self._timings.append(Timing(arrival, arrival, item.input_len, error="NOT_SENT", tenant=item.tenant))

        info = self._target.info
        steps = [replace(step, end=step.end + watched_from - self._began) for step in self._steps]
        run = Run(self._target.label, rate, self._timings, duration, steps, dict(info.options))
        run.cut_short = cut_short
        run.facts |= spread("late", 1000 * np.array([one.sent - one.due for one in self._timings]))
        run.facts |= {"client_busy": busy, "model": info.model, "platform": info.platform, "devices": info.devices}
        run.facts |= {"weight_bytes": info.weight_bytes, "kv_bytes_per_token": info.kv_bytes_per_token}
        run.warnings += self._warnings + self._failures() + bottleneck_warnings(run)
        return run

    async def _outcome(self, sender: asyncio.Task[None], watcher: asyncio.Task[bool]) -> BaseException | None:
        """Waits for the requests. If Ctrl-C or the loss of the server comes first, it returns that as an exception."""
        cause: BaseException
        try:
            await asyncio.wait([sender, watcher], return_when=asyncio.FIRST_COMPLETED)
            if not (watcher.done() and watcher.result()):
                await sender
                return None
            await asyncio.wait([sender], timeout=LAST_STEPS)  # so that open requests end with their own status
            cause = Error(
                f"{self._target.connection.address} was lost during a run, so the figures are of a part of it"
            )
        except asyncio.CancelledError:
            cause = KeyboardInterrupt()
        sender.cancel()
        await asyncio.wait([sender])
        return cause

    async def _send_all(self, arrivals: list[float], done: Iterator[object]) -> None:
        """Sends each request when it is due, and advances `done` for each that ends."""
        # A permit holds the time at which it came free. A request that waited for one is due only from then.
        permits: asyncio.Queue[float] = asyncio.Queue()
        for _ in range(self._workload.most_open):
            permits.put_nowait(0)

        async def send(index: int, request: pb.GenerateRequest, due: float) -> None:
            self._begun += 1
            await self._converse(index, request, due)
            permits.put_nowait(self._now())
            next(done, None)

        async with asyncio.TaskGroup() as requests:
            for index, arrival in enumerate(arrivals):
                request = self._request(index)
                due = max(arrival, await permits.get())
                while (wait := due - self._now()) > 0:
                    await asyncio.sleep(wait)
                requests.create_task(send(index, request, due))
                await asyncio.sleep(0)  # so that it goes out before the next is built

    def _request(self, index: int) -> pb.GenerateRequest:
        item = self._workload.items[index]
        ids = self._workload.prompt(index, self._target.info.vocab_size)
        request = pb.GenerateRequest(
            tokens={"ids": ids}, sampling=self._target.sampling, priority=item.priority, cache_salt=self._salt
        )
        request.sampling.max_tokens = item.output_len
        request.sampling.ignore_eos = True
        if adapters := self._target.adapters:
            request.adapter = adapters[index % len(adapters)]
        return request

    async def _converse(self, index: int, request: pb.GenerateRequest, due: float) -> None:
        """Sends an item's turns, one after another. A failure ends the conversation."""
        item = self._workload.items[index]
        answer = await self._send(request, due, item.tenant)
        for number, turn in enumerate(item.later):
            if not answer:
                return
            due = self._now() + turn.pause
            request.tokens.ids.extend(answer + self._workload.added(index, number, self._target.info.vocab_size))
            request.sampling.max_tokens = turn.output_len
            while (wait := due - self._now()) > 0:
                await asyncio.sleep(wait)
            answer = await self._send(request, due, item.tenant)

    async def _send(self, request: pb.GenerateRequest, due: float, tenant: int) -> list[int]:
        """Returns the answer's tokens, or none if the request failed."""
        target = self._target
        self._timings.append(
            timing := Timing(due, self._now(), len(request.tokens.ids), error="CANCELLED", tenant=tenant)
        )
        metadata = target.tenants[tenant - 1].metadata if target.tenants else self._metadata
        answer: list[int] = []
        try:
            async for reply in self._stub.Generate(request, timeout=target.timeout, metadata=metadata):
                if reply.token_ids:
                    timing.chunks.append(self._now())
                    answer += reply.token_ids
                    timing.output_tokens = len(answer)
            if timing.output_tokens == request.sampling.max_tokens:
                timing.error, timing.cached_tokens = None, reply.usage.cached_tokens
                return answer
            timing.error, reason = "ABORTED", "the answer ended early"
        except grpc.aio.AioRpcError as error:
            timing.error, reason = error.code().name, brief(error.details(), 160)
        self._reasons.setdefault(timing.error, reason)
        return []

    async def _watch(self, watch: grpc.aio.UnaryStreamCall[pb.WatchStepsRequest, pb.WatchStepsResponse]) -> bool:
        """Records steps until the watch fails, and then returns whether that is because the server is gone."""
        try:
            async for message in watch:
                self._steps += map(convert.step_from_proto, message.steps)
        except grpc.aio.AioRpcError as error:
            self._warnings.append(f"the record of steps is cut short ({error.code().name})")
            return error.code() == grpc.StatusCode.UNAVAILABLE
        return False

    def _failures(self) -> list[str]:
        counts = Counter(timing.error for timing in self._timings if timing.error)
        return [f"{count} failed with {status}: {self._reasons[status]}" for status, count in counts.items()]


def bottleneck_warnings(run: Run) -> list[str]:
    ttft = float(np.median(run.latencies["ttft"])) if run.completed else math.inf
    signs = []
    if run.facts["p99_late_ms"] > max(LATE_MS, ttft / 10):
        signs.append(f"it sent requests up to {run.facts['max_late_ms']:.0f} ms late")
    if run.facts["client_busy"] > BUSY and run.completed:
        signs.append(f"it was busy {run.facts['client_busy']:.0%} of the time")
    remedy = "give it a core of its own, or share the load among several"
    return [f"the client is a bottleneck, since {' and '.join(signs)}; {remedy}"] if signs else []
