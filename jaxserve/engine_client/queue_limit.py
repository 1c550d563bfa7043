"""Applies `--max-waiting`. The tenants that have requests divide it by their weights, so one alone has all of it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from jaxserve.processing.output_processor import OutputProcessor
from jaxserve.processing.tenants import Tenants
from jaxserve.utils.errors import QueueFull

RETRY_SECONDS = 1.0


class QueueLimit:
    def __init__(self, limit: int, tenants: Tenants, live: OutputProcessor) -> None:
        self.preparing = Counter[str]()  # requests that count as waiting, but are not open yet
        self._limit = limit
        self._tenants = tenants
        self._live = live

    def check(self, tenant: str) -> None:
        """Raises unless one more request fits. Its `n` may overshoot the limit, or a large one could never enter."""
        live = self._live
        fits = live.unfinished + self.preparing.total() < live.can_run + self._limit
        what = "the waiting queue"
        if others := {*live.unfinished_by_tenant, *self.preparing} - {tenant}:
            weight = self._tenants.weight(tenant)
            part = self._limit * weight / (weight + sum(map(self._tenants.weight, others)))
            waiting = live.unstarted_by_tenant[tenant] + self.preparing[tenant]
            free_slots = max(live.can_run - live.unfinished + live.unstarted_by_tenant.total(), 0)
            # A tenant gets its part even if another has filled the queue, since what was accepted cannot be refused.
            fits = waiting < part or (fits and waiting < part + free_slots)
            what = "this tenant's part of the waiting queue"
        if not fits:
            message = f"{what} is full (--max-waiting {self._limit}); try again shortly"
            raise QueueFull(message, retry_seconds=RETRY_SECONDS)

    @contextmanager
    def count(self, tenant: str) -> Iterator[None]:
        self.preparing[tenant] += 1
        try:
            yield
        finally:
            self.preparing -= Counter([tenant])
