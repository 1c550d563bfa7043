"""The step loop."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from jaxserve.core.messages import Cancel, Command, Ready, Report
from jaxserve.core.options import Options
from jaxserve.core.plan import Executor, Plan, Result
from jaxserve.scheduler.scheduler import Scheduler


class Engine:
    def __init__(
        self, executor: Executor, ready: Ready, options: Options, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.ready = ready
        self.scheduler = Scheduler(ready.shapes, options)
        self._clock = clock
        self._executor = executor
        self._overlap = options.async_scheduling
        self._forwarded: Plan | None = None  # the step on the device, which has yet to sample

    @property
    def pause(self) -> float:
        """Seconds until a step is worth taking, unless a command comes first. Infinite when there are no requests."""
        return max(self.scheduler.due - self._clock(), 0)

    def handle(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self.scheduler.finish(command.id)
        else:
            self.scheduler.submit(command, self._clock())

    def step(self) -> Report:
        """Start step N+1, then wait for step N. Without overlap, wait for N+1 itself.

        N+1 samples in the next call, once N's tokens are on their way and while its layers still run.
        """
        wait = self._sample()
        plan = self.scheduler.plan(self._clock())
        if plan.rows:
            self._executor.forward(plan)
            self._forwarded = plan
        if not self._overlap:
            wait = self._sample()
        events, step = self.scheduler.commit(wait(), self._clock()) if wait else ([], None)
        compilations = self._executor.compilations_after_warmup
        return Report(events, replace(self.scheduler.stats(), compilations_after_warmup=compilations), step)

    def _sample(self) -> Callable[[], list[Result]] | None:
        plan, self._forwarded = self._forwarded, None
        return self._executor.sample(plan) if plan else None
