"""What the scheduler asks of the device, and what comes back."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Struct

from jaxserve.core.messages import RequestSpec
from jaxserve.core.outputs import Logprob
from jaxserve.core.steps import Work


class Bind(Struct, frozen=True):
    """Put a request in a slot. Its cursor starts after the KV that came from the prefix cache or the host."""

    slot: int
    spec: RequestSpec
    tokens: Sequence[int]  # the prompt, and the output so far
    cursor: int = 0
    pages: Sequence[int] = ()  # that hold that KV


class Row(Struct, frozen=True):
    """Advance a slot by `count` tokens. A prompt chunk, a decode and a recompute differ only in that number."""

    slot: int
    spec: RequestSpec
    start: int  # where the host expects the cursor; the device reads its own
    count: int
    padding: int  # tokens to compute after those, without advancing
    samples: bool  # whether the row reaches the end of the slot's tokens, and so makes the next one
    pages: Sequence[int]  # those that the row writes to, from the one that holds `start`
    scored: range  # the row's tokens whose successor in the prompt needs a logprob


class Copy(Struct, frozen=True):
    """Copy a page of the pool to a place in host memory, or back."""

    page: int
    place: int
    to_host: bool


class Plan(Struct, frozen=True):
    binds: Sequence[Bind] = ()
    rows: Sequence[Row] = ()
    copies: Sequence[Copy] = ()  # made in order, before the rows run
    work: Work = Work()


class Result(Struct, frozen=True):
    """One a row."""

    cursor: int  # how many of the slot's tokens now have KV
    tokens: list[int]
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]
    finite: bool


class Executor(Protocol):
    """Runs plans in order. Neither call waits for the device."""

    def forward(self, plan: Plan) -> None: ...

    def sample(self, plan: Plan) -> Callable[[], list[Result]]:
        """Finish the plan last given to `forward`. The returned function waits for its results."""

    @property
    def compilations_after_warmup(self) -> int: ...


class Profiler(Protocol):
    def stage(self, name: str) -> AbstractContextManager[object]:
        """Name a stretch of the host's time."""

    def trace(self, on: bool) -> str:
        """Start or stop tracing, unless that is already so. Returns why it failed, or nothing."""
