"""Plays the part of the clients, round the real `Engine`."""

import gc
import heapq
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from jaxserve.core.defaults import options_in_force
from jaxserve.core.messages import RequestSpec
from jaxserve.core.step_stats import Step
from jaxserve.tools.bench.run import Run, Timing
from jaxserve.tools.bench.workload import Workload
from jaxserve.tools.sim.fleet import Fleet, Modelled

VOCAB_SIZE = 256  # of random prompts; Python shares the objects of such small numbers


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
    """Runs a workload at one rate. With several engines, the run has the steps of the first that decodes."""
    fleet = Fleet(subject)
    arrivals = deque(workload.arrivals(rate))
    permits = [0.0] * workload.most_open  # a heap of the times since which they are free
    timings: list[Timing] = []
    steps: list[Step] = []
    while (node := min(fleet.nodes, key=lambda one: one.due)).due < math.inf or arrivals:
        if arrivals and permits and (due := max(arrivals[0], permits[0])) <= node.due:
            id, item = len(timings), workload.items[len(timings)]
            limit = item.input_len + item.output_len
            fleet.submit(RequestSpec(id, workload.prompt(id, VOCAB_SIZE), limit, priority=item.priority), due)
            timings.append(Timing(due, due, item.input_len))
            arrivals.popleft()
            heapq.heappop(permits)
            continue
        outputs, now = fleet.step(node), node.device.now
        steps += [outputs.step] if outputs.step and node is fleet.nodes[0] else []
        for output in outputs.outputs if node in fleet.decodes else ():
            (timing := timings[output.id]).chunks.append(now)
            timing.output_tokens += len(output.tokens)
            if output.ending:
                timing.cached_tokens = output.cached_tokens
                # However quick a client is, the next step is planned before its next request arrives.
                heapq.heappush(permits, math.nextafter(now, math.inf))
    options = options_in_force(subject.options, subject.shapes, subject.options.dtype)
    warnings = subject.cost.doubts(steps)
    if max(step.waiting for step in steps) > (limit := subject.options.max_waiting):
        warnings.append(f"the queue grew past --max-waiting {limit}, where a real server would refuse requests")
    if fleet.no_room:
        warnings.append(f"{fleet.no_room} prompts found no room in --swap-space, so a decode engine computed them")
    end = max(node.device.now for node in fleet.nodes)
    return Run(subject.label, rate, timings, end, steps, options, capacity(subject, workload), warnings)


def capacity(subject: Modelled, workload: Workload) -> dict[str, Any]:
    """Returns the limits on the batch. Memory is counted for requests at their full length, sharing nothing."""
    shapes = subject.shapes
    pages = fmean(shapes.most_pages(item.input_len + item.output_len) for item in workload.items)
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
