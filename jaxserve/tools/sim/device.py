"""The `Executor` that computes nothing, and only moves a clock."""

import random
from collections.abc import Callable, Sequence
from functools import cache

from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import Plan, Result, Row, SwapBuffer
from jaxserve.tools.sim.roofline import Cost

# Results share their lists, since a long run has millions of rows and nobody changes a result.
_NO_LOGPROBS: list[Logprob] = []


@cache
def _zeros(count: int) -> list[int]:
    return [0] * count


class VirtualDevice:
    """Every token is 0, and a draft is right with the chance `acceptance`."""

    compilations_after_warmup = 0

    def __init__(self, cost: Cost, acceptance: float) -> None:
        self.now = 0.0  # the host's time; its own work takes none
        self._cost = cost
        self._acceptance = acceptance
        self._random = random.Random(0)
        self._free_at = 0.0
        self._drafts: dict[int, list[int]] = {}  # by slot
        self._cursors: dict[int, int] = {}

    def forward(self, plan: Plan) -> None:
        self._free_at = max(self._free_at, self.now) + self._cost.seconds(plan.work)
        self._cursors |= {bind.slot: bind.cursor for bind in plan.binds}

    def sample(self, plan: Plan, activations: None, masks: object = None) -> Callable[[], list[Result]]:
        end, results = self._free_at, list(map(self._result, plan.rows))

        def wait() -> list[Result]:
            self.now = max(self.now, end)
            return results

        return wait

    def identity(self) -> dict[str, str]:
        return {}

    def copy(self, plan: Plan) -> None:
        pass

    def read(self, buffer: SwapBuffer) -> bytes:
        return b""

    def write(self, buffer: SwapBuffer, data: bytes) -> bool:
        return True

    def _result(self, row: Row) -> Result:
        accepted = [*self._drafts[row.slot][: row.drafts], 1].index(1) if row.drafts else 0
        cursor = self._cursors[row.slot] = self._cursors[row.slot] + row.count + accepted
        drafts: Sequence[int] = ()
        if row.lookahead:
            drafts = [int(self._random.random() >= self._acceptance) for _ in range(row.lookahead)]
            self._drafts[row.slot] = drafts
        return Result(cursor, _zeros(row.samples + accepted), _NO_LOGPROBS, _NO_LOGPROBS, True, drafts)
