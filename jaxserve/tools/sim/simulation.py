"""Runs a workload through the real `Engine`, in virtual time."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from jaxserve.core.defaults import options_in_force
from jaxserve.core.step_stats import Step
from jaxserve.tools.bench.run import Run
from jaxserve.tools.bench.workload import Workload
from jaxserve.tools.sim.callers import Callers
from jaxserve.tools.sim.fleet import Fleet, Modelled


@contextmanager
def _no_collection() -> Iterator[None]:
    """The loop leaves no cycles, and searching every waiting prompt for them would take a third of its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_no_collection()
def simulate(subject: Modelled, workload: Workload, rate: float, fleet: Fleet | None = None) -> Run:
    """Runs a workload at one rate. With several engines, the run has the steps of the first that decodes."""
    fleet = fleet or Fleet(subject)
    callers = Callers(fleet, subject, workload, rate)
    steps: list[Step] = []
    while min((node := min(fleet.nodes, key=lambda one: one.due)).due, due := callers.due) < math.inf:
        if due <= node.due:
            callers.act()
            continue
        outputs = fleet.step(node)
        steps += [outputs.step] if outputs.step and node is fleet.nodes[0] else []
        if node in fleet.decodes:
            callers.receive(outputs.outputs, node.device.now)
    options = options_in_force(subject.options, subject.shapes, subject.options.dtype)
    warnings = subject.cost.doubts(steps)
    if max((step.waiting for step in steps), default=0) > (limit := subject.options.max_waiting):
        warnings.append(f"the queue grew past --max-waiting {limit}, where a real server would refuse requests")
    if fleet.no_room:
        warnings.append(f"{fleet.no_room} prompts found no room in --swap-space, so a decode engine computed them")
    end = max(node.device.now for node in fleet.nodes)
    return Run(subject.label, rate, callers.timings, end, steps, options, capacity(subject, workload), warnings)


def capacity(subject: Modelled, workload: Workload) -> dict[str, Any]:
    """Returns the limits on the batch. Memory is counted for requests at their full length, sharing nothing."""
    shapes = subject.shapes
    pages = fmean(shapes.most_pages(item.full_len) for item in workload.items)
    context = fmean((item.input_len + item.full_len) / 2 for item in workload.items)
    batches = {"memory": int(shapes.pages / pages), "compute": subject.cost.compute_batch}
    binds = min(batches, key=batches.__getitem__)
    return {
        "memory_batch": batches["memory"],
        "compute_batch": batches["compute"],
        "compute_batch_with_kv": subject.cost.compute_batch_with_kv(context),
        "binds": binds,
        "slot_batch": shapes.rows,
    }
