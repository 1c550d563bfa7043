"""The scheduler's record of a request. It holds confirmed facts only, so nothing ever rolls back."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import zip_longest
from typing import NamedTuple, Protocol

from jaxserve.core.messages import Ending, EngineOutput, Rank, RequestSpec
from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import NO_PAGE, Result
from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.pooled_states import PooledStates

type TableEntry = tuple[int, int]  # a page table, and an index in it


@dataclass(slots=True)
class Acceptance:
    """Counts how many recent drafts were accepted. A draft is counted only if all before it were right."""

    accepted: float = 0
    proposed: float = 0

    def add(self, accepted: int, proposed: int) -> None:
        self.accepted += accepted
        self.proposed += proposed

    def decay(self, share: float) -> None:
        self.accepted *= share
        self.proposed *= share

    def chance(self, prior: float, weight: float) -> float:
        return (self.accepted + prior * weight) / (self.proposed + weight)


class Request:
    def __init__(self, spec: RequestSpec, shapes: Shapes, arrival: float) -> None:
        self.spec = spec
        self.arrival = arrival
        self.rank = spec.rank
        # The prompt and the output, append-only. Samples share their prompt's list until `start`.
        self.tokens = [*spec.prompt, *spec.output] if spec.output else spec.prompt
        self.keys = PageKeys(self.tokens, shapes, spec.cache_scope, spec.adapter)
        self.lease: Lease | None = None
        self.swapped: SwappedKV | None = None  # while it waits after a preemption or a KV transfer
        self.most_cached = len(spec.prompt) + len(spec.output)  # KV from another engine is no cache hit
        self.finished = False
        self.cached_tokens: int | None = None  # the prefix hit of its first admission
        self.admitted_at = arrival  # the time of its first admission
        self.prompt_logprobs: list[Logprob] = []  # entry i is for prompt token i + 1
        self.pooled = _no_states(spec)
        self.acceptance = Acceptance()
        self.draftable = not spec.pooling  # until a draft model misses some of its prompt
        # The queue's estimates, in tokens, which hold while it waits.
        self.expected_hit = 0
        self.expected_prompt = len(self.tokens)  # the rest, which it has to compute
        self.expected_output = 0
        self.passed_by = 0  # the expected tokens of the warmer requests that started while it was first
        self.held_until = math.inf  # the end of its one wait for paused conversations, once that has begun

    def start(self, lease: "Lease", now: float) -> None:
        self.lease = lease
        if self.tokens is self.spec.prompt:
            self.tokens = self.keys.tokens = list(self.tokens)
        if self.cached_tokens is None:
            self.cached_tokens = min(lease.computed, self.most_cached)
            self.admitted_at = now

    def forget_kv(self) -> None:
        """Drops all that was computed for it and not yet reported, so that no one figure comes from two models."""
        self.swapped = None
        if self.cached_tokens is not None:
            self.cached_tokens = 0
        if len(self.tokens) == len(self.spec.prompt):
            self.prompt_logprobs = []
            self.pooled = _no_states(self.spec)

    def expect_hit(self, tokens: int) -> None:
        self.expected_hit = tokens
        self.expected_prompt = len(self.tokens) - tokens

    @property
    def expected_tokens(self) -> int:
        return self.expected_prompt + self.expected_output

    @property
    def most_output(self) -> int:
        """How many more tokens it may make."""
        return self.spec.max_total_tokens - len(self.tokens)

    @property
    def least_output(self) -> int:
        """How many tokens a new request is sure to make."""
        least = max(self.spec.sampling.min_tokens, 1) if self.spec.stop_ids else self.most_output
        return min(least, self.most_output)

    @property
    def started(self) -> bool:
        """Whether it has had a slot before, here or on an engine that was lost."""
        return self.cached_tokens is not None or bool(self.spec.output)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for prompt logprobs, or whose states for pooling."""
        if self.pooled:
            return self.pooled.remaining
        wanted = self.spec.sampling.prompt_logprobs is not None
        return range(len(self.prompt_logprobs), len(self.spec.prompt) - 1 if wanted else 0)

    def unscored_within(self, start: int, count: int) -> range:
        """Returns the unscored positions among `count` from `start`, counted from there."""
        return range(max(self.unscored.start - start, 0), min(self.unscored.stop - start, count))

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, which has no logits: never the last, nor unscored ones."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def take(self, result: Result) -> EngineOutput | None:
        """Takes in what a row computed. Returns the output for the front process, if the row sampled."""
        self.prompt_logprobs += result.prompt_logprobs
        prompt_logprobs = self.prompt_logprobs if len(self.tokens) == len(self.spec.prompt) else []
        self.tokens += result.tokens
        if self.pooled and result.states is not None:
            self.pooled.add(result.states)
        if not result.tokens:
            return None
        id = self.spec.id
        cached = self.cached_tokens or 0
        if self.pooled:
            return EngineOutput(id, [], [], [], cached, "stop", self.admitted_at, pooled=self.pooled.vector())
        return EngineOutput(id, result.tokens, result.logprobs, prompt_logprobs, cached, self.ending, self.admitted_at)

    @property
    def ending(self) -> Ending | None:
        if len(self.tokens) > len(self.spec.prompt) and self.tokens[-1] in self.spec.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.spec.max_total_tokens else None


def _no_states(spec: RequestSpec) -> PooledStates | None:
    return PooledStates(spec.pooling, len(spec.prompt)) if spec.pooling else None


@dataclass(eq=False, slots=True)
class Lease:
    """One stay on the device. Late results are matched by lease, since its slot may already be someone else's."""

    request: Request
    rank: Rank  # among the running; it may be that of a request which it passed
    slot: int
    tables: list[list[int]]
    computed: int  # tokens whose KV is confirmed
    resumed: bool  # after a preemption
    kept_from: int  # the cursor at which windows last gave their pages back
    reach: int  # the tokens that it is meant to have pages for
    listed: int  # the entries of each table that the device has been told
    covered: int = 0  # up to so many tokens, it is known to lack no page
    snapshot_at: tuple[int, ...] = ()  # where a row should end, to save the recurrent state
    drafted: int = 0  # drafts that its last planned row makes
    drafts: Sequence[int] = ()  # those that its last committed row made

    @property
    def open(self) -> bool:
        return self.request.lease is self

    @property
    def pages(self) -> list[int]:
        """The pages that the lease holds, in order of position."""
        return [page for level in zip_longest(*self.tables, fillvalue=NO_PAGE) for page in level if page != NO_PAGE]

    def list_pages(self, end: int) -> list[tuple[int, ...]]:
        """Returns the table entries before `end` that the device lacks. None changes in use, so each is sent once."""
        first, self.listed = self.listed, end
        return [(index, *(table[index] for table in self.tables)) for index in range(first, end)]


class Extent(Protocol):
    """A lease or a KV transfer, each of which knows how many tokens it has KV for."""

    computed: int


class SwappedKV(NamedTuple):
    """What the host has of a victim or a KV transfer: some pages, perhaps none, and perhaps its recurrent state."""

    source: Extent  # a victim's `computed` is read on resuming, when the row that was in flight has been committed
    host_pages: dict[TableEntry, int]
    state: int | None

    def saved_tokens(self, page_size: int) -> int:
        """Returns the tokens up to the end of the last page that the host has."""
        return min(max((index + 1 for _, index in self.host_pages), default=0) * page_size, self.source.computed)


# A lease, the furthest that its cursor can be after the plan in flight, and how many tokens it wants computed there.
type Demand = tuple[Lease, int, int]


class PageKeys:
    """A key for each whole page of a growing list of tokens. It covers the salt, the adapter and the tokens so far.

    SHA-256, so that nobody can craft a prompt whose key is that of someone else's page. With a draft head, a page's
    last KV is made from the token after the page, so the key ends with that token.
    """

    def __init__(self, tokens: list[int], shapes: Shapes, salt: str, adapter: str = "") -> None:
        self.tokens = tokens
        self._page_size = shapes.page_size
        self._with_next = shapes.draft_head
        self._chain = [sha256(f"{adapter} salt{salt}".encode()).digest()]  # a digest has no space

    def __getitem__(self, page: int) -> bytes:
        while len(self._chain) <= page + 1:
            start = (len(self._chain) - 1) * self._page_size
            content = array("i", self.tokens[start : start + self._page_size]).tobytes()
            self._chain.append(sha256(b"page" + self._chain[-1] + content).digest())
        if not self._with_next:
            return self._chain[page + 1]
        end = (page + 1) * self._page_size
        return self._chain[page + 1] + array("i", self.tokens[end : end + 1]).tobytes()
