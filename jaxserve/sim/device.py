"""The `Executor` that computes nothing, and only moves a clock."""

from collections.abc import Callable

from jaxserve.core.plan import Plan, Result
from jaxserve.sim.roofline import Cost


class VirtualDevice:
    compilations_after_warmup = 0

    def __init__(self, cost: Cost) -> None:
        self.now = 0.0  # the host's time; its own work takes none
        self._cost = cost
        self._free_at = 0.0

    def forward(self, plan: Plan) -> None:
        self._free_at = max(self._free_at, self.now) + self._cost.seconds(plan.work)

    def sample(self, plan: Plan) -> Callable[[], list[Result]]:
        end, token, nothing = self._free_at, [0], list[int]()

        def wait() -> list[Result]:
            self.now = max(self.now, end)
            return [Result(row.start + row.count, token if row.samples else nothing, [], [], True) for row in plan.rows]

        return wait
