"""Shares the tokens computed among the tenants that wait at one priority, in proportion to their weights.

This is start-time fair queueing. An admission moves its tenant's virtual time on by the request's tokens over the
tenant's weight, and the earliest time goes next. The tokens are estimated, since an output's length is not known yet,
and the error is added to the tenant's next charge. So a time never goes back, and a step costs no accounting.
"""

from dataclasses import dataclass, field
from heapq import nlargest
from operator import attrgetter
from typing import NamedTuple

from jaxserve.scheduler.request import Lease, Request
from jaxserve.scheduler.tenant_queue import Backlog, TenantQueue

IDLE_ACCOUNTS = 1024  # beyond which the half that has had least is forgotten

_precedence = attrgetter("time", "last_admission")


@dataclass(slots=True)
class Account:
    weight: float
    time: float = 0
    owed: int = 0  # tokens that earlier charges left out, or if negative, had too many
    last_admission: int = 0  # which settles a tie in favour of a newcomer
    queue: TenantQueue = field(default_factory=TenantQueue)


class Charge(NamedTuple):
    account: Account
    paid_until: int  # the cursor at which the lease was expected to close

    def settle(self, cursor: int) -> None:
        self.account.owed += cursor - self.paid_until


class FairShares:
    def __init__(self) -> None:
        self.busy: dict[str, Account] = {}  # of the tenants that have a request waiting
        self._accounts: dict[str, Account] = {}
        self._admissions = 0

    def next_account(self) -> Account:
        return min(self.busy.values(), key=_precedence)

    def add(self, request: Request, tenant: str) -> None:
        if tenant not in self.busy:
            start = self._start_time(tenant)
            if len(self._accounts) > len(self.busy) + IDLE_ACCOUNTS:
                kept = nlargest(IDLE_ACCOUNTS // 2, self._accounts.items(), key=lambda item: item[1].time)
                self._accounts = dict(kept) | self.busy
            self.busy[tenant] = self._accounts.setdefault(tenant, Account(request.spec.weight))
            self.busy[tenant].time = start
        self.busy[tenant].queue.add(request)

    def remove(self, request: Request, tenant: str) -> None:
        queue = self.busy[tenant].queue
        queue.remove(request)
        if not queue.requests:
            del self.busy[tenant]

    def charge(self, lease: Lease, tenant: str, expected_output: int) -> Charge:
        """Charges for a request that is about to leave the queue. What it found in the cache is free."""
        request = lease.request
        account = self.busy[tenant]
        account.queue.note_admission(request)
        paid_until = len(request.tokens) + expected_output - 1
        tokens = paid_until - lease.computed + account.owed
        account.time += max(tokens, 0) / account.weight
        account.owed = min(tokens, 0)
        self._admissions += 1
        account.last_admission = self._admissions
        return Charge(account, paid_until)

    def backlog(self) -> Backlog:
        return Backlog.total([account.queue.backlog for account in self.busy.values()])

    def ahead_of(self, request: Request, tenant: str) -> Backlog:
        """Returns what the tenant has queued before a new request, and what the others are due in the meantime."""
        own = self.busy[tenant].queue.ahead_of(request) if tenant in self.busy else Backlog()
        start = self._start_time(tenant) + own.tokens / request.spec.weight
        others = [
            account.queue.backlog.first((start - account.time) * account.weight)
            for name, account in self.busy.items()
            if name != tenant and account.time < start
        ]
        return Backlog.total([own, *others])

    def _now(self) -> float:
        return self.next_account().time if self.busy else 0

    def _start_time(self, tenant: str) -> float:
        """Returns a tenant's time if it queued now. It has saved nothing up while it had no request waiting."""
        return max(self._accounts[tenant].time if tenant in self._accounts else 0, self._now())
