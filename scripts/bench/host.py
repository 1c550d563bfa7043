"""The host's time for a step of 256 decodes: plan, pack and commit, with no device. Exits 1 above 1 ms."""

import statistics
import sys
import time

from jaxserve.config.options import Options
from jaxserve.core.messages import RequestSpec
from jaxserve.core.plan import Result
from jaxserve.core.shapes import Shapes
from jaxserve.runtime.step.batch import pack
from jaxserve.scheduler.scheduler import Scheduler

RUNNING, STEPS, ROUNDS = 256, 300, 5
CASES = {
    "256 running": (0, 8192, 1),
    "and 4,096 waiting": (4096, 8192, 1),
    "and 4,096 waiting, of 100 tenants": (4096, 8192, 100),
    "and ten times the pages": (0, 81920, 1),
}


def step_times(waiting: int, pages: int, tenants: int) -> list[float]:
    """Median milliseconds of each stage. As in the engine, a step is planned while the one before is in flight."""
    shapes = Shapes(context=2048, slots=RUNNING, max_num_batched_tokens=2048, page_size=64, pages=pages)
    scheduler = Scheduler(shapes, Options())
    for id in range(RUNNING + waiting):
        scheduler.submit(RequestSpec(id, [id] * (900 + id % 200), shapes.context, tenant=str(id % tenants)), 0)
    times: list[tuple[float, float, float]] = []
    before = scheduler.plan(0)
    while len(times) < STEPS:
        results = [Result(row.start + row.count, [7] * row.samples, [], [], True) for row in before.rows]
        began = time.perf_counter()
        before = scheduler.plan(0)
        planned = time.perf_counter()
        pack(before, shapes)
        packed = time.perf_counter()
        scheduler.commit(results, 0)
        if before.work.tokens == before.work.rows == RUNNING:
            times.append((planned - began, packed - planned, time.perf_counter() - packed))
    return [1000 * statistics.median(stage) for stage in zip(*times, strict=True)]


def main() -> int:
    rounds = [[step_times(*case) for case in CASES.values()] for _ in range(ROUNDS)]
    best = [min(times, key=sum) for times in zip(*rounds, strict=True)]
    print("| Milliseconds a step | Plan | Pack | Commit | Together |\n|---|---|---|---|---|")
    for name, times in zip(CASES, best, strict=True):
        print("|", name, *(f"| {value:.2f}" for value in (*times, sum(times))), "|")
    return int(max(map(sum, best)) > 1)


if __name__ == "__main__":
    sys.exit(main())
