"""One tenant's waiting requests. They start in order of rank, but a warm one may pass while its pages are cached.

The first request can be passed by as many tokens as it has to compute itself, and no more. So the work that starts
before any request is at most its own plus twice that of the requests ahead of it, and a small one hardly waits.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from jaxserve.scheduler.request import Request

CANDIDATES = 4  # of the warmest requests, which are tried for passing

_rank = attrgetter("rank")


class Backlog(NamedTuple):
    """Some waiting requests, and the tokens that they are expected to compute."""

    requests: float = 0
    prompt_tokens: float = 0
    output_tokens: float = 0

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "Backlog":
        prompts = sum([request.expected_prompt for request in requests])
        return cls(len(requests), prompts, sum([request.expected_output for request in requests]))

    @classmethod
    def total(cls, parts: Sequence["Backlog"]) -> "Backlog":
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def tokens(self) -> float:
        return self.prompt_tokens + self.output_tokens

    def times(self, factor: float) -> "Backlog":
        return Backlog(factor * self.requests, factor * self.prompt_tokens, factor * self.output_tokens)

    def first(self, tokens: float) -> "Backlog":
        """Returns the part that has so many tokens, taking the requests to be alike."""
        return self.times(min(tokens / self.tokens, 1))


def _coldness(request: Request) -> tuple[int, float, int]:
    return request.spec.priority, request.expected_prompt / request.expected_hit, request.spec.id


def may_pass(request: Request, first: Request) -> bool:
    """Says whether a request has more at stake in the cache than the first, and fits within that one's bound."""
    if first.started or request.spec.priority != first.spec.priority:
        return False
    warmer = request.expected_hit - first.expected_hit >= request.expected_prompt
    return warmer and first.passed_by + request.expected_tokens <= first.expected_tokens


class TenantQueue:
    def __init__(self) -> None:
        self.requests: list[Request] = []  # best rank first
        self.backlog = Backlog()
        self._warm: list[Request] = []  # those of them with a prefix hit, warmest first

    def head(self) -> Request:
        first = self.requests[0]
        return next((request for request in self._warm[:CANDIDATES] if may_pass(request, first)), first)

    def note_admission(self, request: Request) -> None:
        if request is not self.requests[0]:
            self.requests[0].passed_by += request.expected_tokens

    def add(self, request: Request) -> None:
        insort(self.requests, request, key=_rank)
        if request.expected_hit:
            insort(self._warm, request, key=_coldness)
        self.backlog = Backlog.total([self.backlog, Backlog.of([request])])

    def remove(self, request: Request) -> None:
        del self.requests[bisect_left(self.requests, request.rank, key=_rank)]
        if request.expected_hit:
            del self._warm[bisect_left(self._warm, _coldness(request), key=_coldness)]
        self.backlog = Backlog.total([self.backlog, Backlog.of([request]).times(-1)])

    def revise(self, request: Request, hit: int) -> None:
        self.remove(request)
        request.expect_hit(hit)
        self.add(request)

    def ahead_of(self, request: Request) -> Backlog:
        """Returns what would start before a request that is not queued yet."""
        if may_pass(request, self.requests[0]):
            return Backlog.of([one for one in self._warm[:CANDIDATES] if may_pass(one, self.requests[0])])
        index = bisect_left(self.requests, request.rank, key=_rank)
        if 2 * index < len(self.requests):
            return Backlog.of(self.requests[:index])
        return Backlog.total([self.backlog, Backlog.of(self.requests[index:]).times(-1)])
