"""What the scheduler asks of the device, and what comes back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from jaxserve.core.messages import AdapterChange, RequestSpec, Weights
from jaxserve.core.outputs import Logprob
from jaxserve.core.step_stats import Work

NO_PAGE = -1  # in a page table, behind the window


class Bind(Struct, frozen=True):
    """Puts a request in a slot. Its cursor starts after the KV that came from the prefix cache or the host."""

    slot: int
    spec: RequestSpec
    tokens: Sequence[int]  # the prompt, and the output so far
    cursor: int = 0
    pages: Sequence[Sequence[int]] = ()  # the pages that hold that KV, by table
    adapter_slot: int | None = None  # where its adapter is on the device, or must be put if another is there


class Row(Struct, frozen=True, gc=False):
    """Advances a slot by `count` tokens, and tries `drafts` more. Prompt chunks and decodes differ only in those."""

    slot: int
    spec: RequestSpec
    start: int  # the cursor, if all drafts in flight are accepted; the device reads its own
    count: int
    padding: int  # tokens to compute after those, without advancing
    samples: bool  # whether the row reaches the end of the slot's tokens, and so makes the next one
    pages: Sequence[Sequence[int]]  # for each page that the row is first to write: its index, and its id in every table
    scored: range  # the row's tokens that are pooled, or else whose successor in the prompt needs a logprob
    drafts: int = 0  # how many it tries of those that the slot's last row proposed
    lookahead: int = 0  # how many drafts to propose for the slot's next row

    @property
    def size(self) -> int:
        return self.count + self.padding + self.drafts


def mask_spans(rows: Sequence[Row]) -> Iterator[tuple[Row, slice]]:
    """Yields each row that samples, with the place of its masks among those that `Executor.sample` takes."""
    first = 0
    for row in rows:
        end = first + 1 + row.drafts
        if row.samples:
            yield row, slice(first, end)
        first = end


class Copy(Struct, frozen=True):
    """Copies a page of the pool, or a slot's recurrent state, out to a swap buffer or back."""

    page: int  # or slot
    buffer: int  # in host memory, except that the first `Shapes.state_snapshots` for states are on the device
    out: bool


class SwapBuffer(NamedTuple):
    """Names the buffer where a `Copy` of a page or of a state is kept."""

    is_state: bool
    number: int


class Plan(Struct, frozen=True):
    binds: Sequence[Bind] = ()
    rows: Sequence[Row] = ()
    copies: Sequence[Copy] = ()  # made in order, before the rows run
    work: Work = Work()
    state_copies: Sequence[Copy] = ()  # also made in order, before the rows run


class Result(Struct, frozen=True, gc=False):
    """What the device made of one row."""

    cursor: int  # how many of the slot's tokens now have KV
    tokens: list[int]  # accepted drafts, and one more
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]
    finite: bool
    drafts: Sequence[int] = ()  # for the next row
    states: Any = None  # float32 `[scored tokens, width]`, if the row has any to pool


class Executor(Protocol):
    """Runs plans in order. Dispatch waits for the device only in a burst of copies past its staging space."""

    def forward(self, plan: Plan) -> Any:
        """Starts the plan's layers, and returns their activations, which only `sample` looks into."""

    def sample(self, plan: Plan, activations: Any, masks: Any = None) -> Callable[[], list[Result]]:
        """Finishes the plan that was last given to `forward`. The returned function waits for its results.

        `masks` is int32 `[Shapes.max_sampled_tokens, vocab / 32]`, with a bit set for each token that is allowed, or
        None if all are. A row has one mask, and one more after each of its drafts. Only `masked` requests obey theirs.
        """

    def copy(self, plan: Plan) -> None:
        """Makes a plan's copies, and runs no step."""

    def read(self, buffer: SwapBuffer) -> bytes: ...

    def write(self, buffer: SwapBuffer, data: bytes) -> bool:
        """Returns False if the data has the wrong size."""

    def identity(self) -> dict[str, str]:
        """Returns all that the bytes of `read` depend on, besides the tokens."""

    @property
    def compilations_after_warmup(self) -> int: ...


class WeightManager(Protocol):
    """Changes the weights and the caches, which it may do only while no step runs."""

    def change_adapters(self, change: AdapterChange) -> None:
        """Changes only the adapters in host memory, and so may be called at any time."""

    def prepare_update(self, new: Weights | Mapping[str, Any]) -> Callable[[], None]:
        """Raises `InvalidArgument` if the weights do not fit. The returned function loads them."""

    def sleep(self) -> None:
        """Gives up the memory of all KV and state, until `wake_up`."""

    def wake_up(self) -> None: ...


class Profiler(Protocol):
    def stage(self, name: str) -> AbstractContextManager[object]:
        """Names a stretch of the host's time."""

    def trace(self, on: bool) -> str:
        """Starts or stops tracing, unless that is already so. Returns why it failed, or nothing."""
