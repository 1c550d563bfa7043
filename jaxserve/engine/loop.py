"""The step loop."""

from collections.abc import Callable

from msgspec.structs import replace

from jaxserve.core.messages import Cancel, Command, Event, Ready, Report
from jaxserve.core.options import Options
from jaxserve.core.plan import Executor, Result
from jaxserve.scheduler.scheduler import Scheduler


class Engine:
    def __init__(self, executor: Executor, ready: Ready, options: Options) -> None:
        self.ready = ready
        self.scheduler = Scheduler(
            ready.shapes, chunked_prefill=options.chunked_prefill, prefix_caching=options.prefix_caching
        )
        self._executor = executor
        self._overlap = options.async_scheduling
        self._wait: Callable[[], list[Result]] | None = None  # for the step in flight

    def handle(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self.scheduler.finish(command.id)
        else:
            self.scheduler.submit(command)

    def step(self) -> Report:
        """Start step N+1, then wait for step N. Without overlap, wait for N+1 too."""
        plan = self.scheduler.plan()
        if plan.rows:
            self._executor.forward(plan)
        events = self._commit()
        if plan.rows:
            self._wait = self._executor.sample(plan)
        if not self._overlap:
            events += self._commit()
        compilations = self._executor.compilations_after_warmup
        return Report(events, replace(self.scheduler.stats(), compilations_after_warmup=compilations))

    def _commit(self) -> list[Event]:
        wait, self._wait = self._wait, None
        return self.scheduler.commit(wait()) if wait else []
