"""Plays the part of the clients, round the real `Engine`."""

import gc
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from jaxserve.core.defaults import options_in_force
from jaxserve.core.messages import Ready, RequestSpec
from jaxserve.core.options import Options
from jaxserve.core.shapes import Shapes
from jaxserve.core.steps import Step
from jaxserve.engine.loop import Engine
from jaxserve.load.run import Run, Timing
from jaxserve.load.workload import Workload
from jaxserve.sim.device import VirtualDevice
from jaxserve.sim.roofline import Cost

VOCAB_SIZE = 256  # of random prompts; Python shares the objects of such small numbers


@dataclass(frozen=True)
class Modelled:
    """One engine to simulate."""

    label: str
    options: Options
    shapes: Shapes
    cost: Cost
    acceptance: float = 0  # of a draft, if all before it were accepted


@contextmanager
def _no_collection() -> Iterator[None]:
    """The loop leaves no cycles, and searching every waiting prompt for them would take a third of its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_no_collection()
def simulate(subject: Modelled, workload: Workload, rate: float) -> Run:
    device = VirtualDevice(subject.cost, subject.acceptance)
    engine = Engine(device, Ready(subject.shapes, "modelled", "modelled", 1), subject.options, lambda: device.now)
    arrivals = deque(workload.arrivals(rate))
    places = deque([0.0] * workload.most_open)  # free since when
    timings: list[Timing] = []
    steps: list[Step] = []
    while arrivals or not engine.scheduler.idle:
        due = max(arrivals[0], places[0]) if arrivals and places else math.inf
        if due <= device.now:
            id, item = len(timings), workload.items[len(timings)]
            limit = item.input_len + item.output_len
            engine.handle(RequestSpec(id, workload.prompt(id, VOCAB_SIZE), limit, priority=item.priority))
            timings.append(Timing(due, due, item.input_len))
            arrivals.popleft()
            places.popleft()
        elif engine.scheduler.due > device.now:
            device.now = min(engine.scheduler.due, due)
        else:
            report, now = engine.step(), device.now
            steps += [report.step] if report.step else []
            for event in report.events:
                (timing := timings[event.id]).chunks.append(now)
                timing.output_tokens += len(event.tokens)
                if event.ending:
                    timing.cached_tokens = event.cached_tokens
                    places.append(now)
    options = options_in_force(subject.options, subject.shapes, subject.options.dtype)
    warnings = subject.cost.doubts(steps)
    if max(step.waiting for step in steps) > (limit := subject.options.max_waiting):
        warnings.append(f"the queue grew past --max-waiting {limit}, where a real server would refuse requests")
    return Run(subject.label, rate, timings, device.now, steps, options, capacity(subject, workload), warnings)


def capacity(subject: Modelled, workload: Workload) -> dict[str, Any]:
    """The limits on the batch. Memory is counted for requests at their full length, sharing nothing."""
    shapes = subject.shapes
    pages = fmean(shapes.pages_for(item.input_len + item.output_len) for item in workload.items)
    context = fmean(item.input_len + item.output_len / 2 for item in workload.items)
    batches = {"memory": int(shapes.pages / pages), "compute": subject.cost.compute_batch}
    binds = min(batches, key=batches.__getitem__)
    return {
        "memory_batch": batches["memory"],
        "compute_batch": batches["compute"],
        "compute_batch_with_kv": subject.cost.compute_batch_with_kv(context),
        "binds": binds,
        "slot_batch": shapes.rows,
    }
