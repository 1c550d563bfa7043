"""The scheduler's record of a request. It holds confirmed facts only, so nothing ever rolls back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple, Protocol

from jaxserve.core.messages import Ending, RequestSpec
from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import NO_PAGE
from jaxserve.scheduler.prefix import PageKeys

type Entry = tuple[int, int]  # a page table, and an index in it


@dataclass(slots=True)
class Acceptance:
    """Of recent drafts. One counts as a trial only if all before it were right."""

    hits: float = 0
    trials: float = 0

    def add(self, hits: int, trials: int) -> None:
        self.hits, self.trials = self.hits + hits, self.trials + trials

    def fade(self, share: float) -> None:
        self.hits, self.trials = self.hits * share, self.trials * share

    def chance(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.trials + weight)


class Request:
    def __init__(self, spec: RequestSpec, page_size: int, arrival: float) -> None:
        self.spec, self.arrival = spec, arrival
        self.rank = spec.rank
        self._page_size = page_size
        self.lease: Lease | None = None
        self.snapshot: Snapshot | None = None  # while it waits after a preemption or a handoff
        self.most_cached = len(spec.prompt) + len(spec.output)  # KV from another engine is no cache hit
        self.finished = False
        self.cached_tokens: int | None = None  # the prefix hit of its first admission
        self.admitted_at = arrival  # and the time of that
        self.prompt_logprobs: list[Logprob] = []  # entry i is for prompt token i + 1
        self.acceptance = Acceptance()

    @cached_property
    def tokens(self) -> list[int]:
        """Append-only. It is made at the head of the queue, so samples that wait further back share their prompt."""
        return [*self.spec.prompt, *self.spec.output]

    @cached_property
    def keys(self) -> PageKeys:
        return PageKeys(self.tokens, self._page_size, self.spec.cache_scope)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for prompt logprobs."""
        wanted = self.spec.sampling.prompt_logprobs is not None
        return range(len(self.prompt_logprobs), len(self.spec.prompt) - 1 if wanted else 0)

    def unscored_within(self, start: int, count: int) -> range:
        """Those among `count` positions from `start`, counted from there."""
        return range(max(self.unscored.start - start, 0), min(self.unscored.stop - start, count))

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, which has no logits: never the last, nor unscored ones."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    @property
    def ending(self) -> Ending | None:
        if len(self.tokens) > len(self.spec.prompt) and self.tokens[-1] in self.spec.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.spec.max_total_tokens else None


@dataclass(eq=False, slots=True)
class Lease:
    """One stay on the device. Late results are matched by lease, since its slot may already be someone else's."""

    request: Request
    slot: int
    tables: list[list[int]]
    computed: int  # tokens whose KV is confirmed
    resumed: bool  # after a preemption
    kept_from: int  # the cursor at which windows last gave their pages back
    reach: int  # the tokens that it is meant to have pages for
    listed: int  # the entries of each table that the device has been told
    covered: int = 0  # up to so many tokens, it is known to lack no page
    stops: tuple[int, ...] = ()  # where a row should end, to leave a checkpoint of the recurrent state
    drafted: int = 0  # drafts that its last planned row makes
    drafts: Sequence[int] = ()  # those that its last committed row made

    @property
    def open(self) -> bool:
        return self.request.lease is self

    @property
    def pages(self) -> list[int]:
        """In order of position."""
        return [page for level in zip_longest(*self.tables, fillvalue=NO_PAGE) for page in level if page != NO_PAGE]

    def list_pages(self, end: int) -> list[tuple[int, ...]]:
        """For a row. An entry never changes while it is in use, so the device is told it once."""
        first, self.listed = self.listed, end
        return [(index, *(table[index] for table in self.tables)) for index in range(first, end)]


class Extent(Protocol):
    computed: int


class Snapshot(NamedTuple):
    """What the host has of a victim or a handoff: some pages, of which there may be none, and perhaps its state."""

    source: Extent  # a victim's `computed` is read on resuming, when the row that was in flight has been committed
    places: dict[Entry, int]
    state: int | None


# A lease, the furthest that its cursor can be after the plan in flight, and how many tokens it wants computed there.
type Demand = tuple[Lease, int, int]
