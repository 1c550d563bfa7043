"""One budget for the bytes that all calls hold in the front, on every protocol.

Each call has an `Account`, and whatever allocates for the call adds to it. When the accounts together pass the budget,
the largest is ended: its task is cancelled, which frees all that it holds, and its caller gets an error.
"""

import asyncio
import math
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

from jaxserve.config.options import Options
from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument, QueueFull

RETRY_SECONDS = 1.0
ALIKE = 7 / 8  # of the largest account's size, from which another counts as just as large
STALLED_SECONDS = 5  # of waiting for a client

_current: ContextVar["Account"] = ContextVar("account")


def current_account() -> "Account":
    """Returns the account of the call that this task serves."""
    return _current.get()


def budget_bytes(options: Options) -> int:
    return round(options.request_memory * 2**30)


class MemoryBudget:
    def __init__(self, most: int) -> None:
        self.most = most
        self.share = most // limits.REQUEST_SHARES  # the most that one call may ask for
        self.total = 0
        self.accounts: dict[Account, None] = {}  # of the calls that have not been ended, oldest first

    @asynccontextmanager
    async def account(self) -> AsyncIterator["Account"]:
        """Opens the account of one call. If the call is ended, the block is cancelled and raises the cause."""
        try:
            async with asyncio.timeout(None) as scope:
                account = Account(self, scope)
                self.accounts[account] = None
                token = _current.set(account)
                try:
                    yield account
                except BaseException as error:
                    _clear_frames(error)
                    raise
                finally:
                    _current.reset(token)
                    account.close()
        except TimeoutError:
            if account.cause is None:
                raise
            raise account.cause from None

    def make_room(self) -> None:
        """Ends one of the largest calls while over budget: a stalled one, or else the newest, so the others finish."""
        while self.total > self.most:
            least = ALIKE * max(account.size for account in self.accounts)
            largest = [account for account in self.accounts if account.size >= least]
            stalled = [account for account in largest if account.waiting_since < time.monotonic() - STALLED_SECONDS]
            message = (
                f"requests hold all of the server's {mib(self.most)} for them (--request-memory), and this one held "
                "the most; try again shortly, read sooner, or ask for less"
            )
            (stalled[0] if stalled else largest[-1]).end(QueueFull(message, retry_seconds=RETRY_SECONDS))

    def end_all(self, cause: Exception) -> None:
        for account in list(self.accounts):
            account.end(cause)


class Account:
    def __init__(self, budget: MemoryBudget, scope: asyncio.Timeout) -> None:
        self.size = 0  # bytes
        self.cause: Exception | None = None  # for which it was ended
        self.waiting_since = math.inf  # for its client
        self._reserved = 0  # the part of the size that counts towards the call's share
        self._budget = budget
        self._scope = scope
        self._open = True

    def check(self, size: int) -> None:
        """Raises if the call could never reserve so many more bytes."""
        if self._reserved + size > self._budget.share:
            raise InvalidArgument(
                f"the request would hold more than the {mib(self._budget.share)} that one may hold in the server (a "
                "quarter of --request-memory); send fewer or shorter prompts, ask for fewer samples or logprobs or "
                "for no echo, or stream the answer"
            )

    def reserve(self, size: int) -> None:
        """Counts bytes that the request itself calls for, or raises if it may not have them."""
        self.check(size)
        self._reserved += size
        self.add(size)
        if self.cause:
            raise self.cause

    def add(self, size: int) -> None:
        """Counts bytes that the call holds for a while, or has let go of if negative. This may end any call."""
        if self._open:
            self.size += size
            self._budget.total += size
            self._budget.make_room()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.add(size)
        try:
            if self.cause:
                raise self.cause
            yield
        finally:
            self.add(-size)

    async def wait_for_client[T](self, transfer: Awaitable[T]) -> T:
        self.waiting_since = time.monotonic()
        try:
            return await transfer
        finally:
            self.waiting_since = math.inf

    def end(self, cause: Exception) -> None:
        """Cancels the call, unless it is over."""
        if self._open:
            self.close()
            self.cause = cause
            self._scope.reschedule(0)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._budget.total -= self.size
            del self._budget.accounts[self]


def mib(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB".replace(".0 ", " ")


def _clear_frames(error: BaseException | None) -> None:
    """Drops an error's frames, which would keep all that the call held while the error is sent, or in a cycle."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
