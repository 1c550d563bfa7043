"""Follows each constrained request through its grammar, and says which tokens it may sample next.

llguidance lets go of the interpreter while it works, so grammars compile on other threads without holding up a step.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import accumulate, batched, chain, takewhile

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from jaxserve.core import limits
from jaxserve.core.errors import brief
from jaxserve.core.messages import Event, RequestSpec, Start
from jaxserve.core.plan import Result, Row

THREADS = 4
ROWS_A_THREAD = 16
KEPT = 32  # compiled grammars


class _Follower:
    def __init__(self, matcher: LLMatcher, spec: RequestSpec) -> None:
        self.matcher, self._spec = matcher, spec
        self.unseen: list[int] = []
        self.drafts: Sequence[int] = ()
        self._credit = limits.MASK_CREDIT_SECONDS

    def fill(self, lines: np.ndarray) -> str:
        """The next token's mask, and one after each draft while they are allowed. Returns what went wrong."""
        matcher, began = self.matcher, time.thread_time()
        matcher.consume_tokens(self.unseen)
        self.unseen = []
        # A token that is not allowed would break the matcher, and an end token cannot be rolled back.
        drafts = list(takewhile(lambda token: token not in self._spec.stop_ids, self.drafts[: len(lines) - 1]))
        allowed = matcher.validate_tokens(drafts) if drafts else 0
        for index in range(allowed + 1):
            if index:
                matcher.consume_token(drafts[index - 1])
            lines[index] = np.frombuffer(matcher.compute_bitmask(), np.int32, lines.shape[1])
        if allowed:
            matcher.rollback(allowed)
        self._credit += (allowed + 1) * limits.MASK_SECONDS - (time.thread_time() - began)
        self._credit = min(self._credit, limits.MASK_CREDIT_SECONDS)
        slow = f"it takes more than {1000 * limits.MASK_SECONDS:g} ms a token" if self._credit < 0 else ""
        return matcher.get_error() or slow


class Grammars:
    def __init__(self, start: Start | None = None) -> None:
        """Without `start` there is no vocabulary, and every grammar fails."""
        self.failures: list[Event] = []  # for the engine to take, and to end their requests
        self.compiling: dict[int, tuple[RequestSpec, Future[_Follower]]] = {}
        self._followers: dict[int, _Follower] = {}
        self._words = -(-start.vocab_size // 32) if start else 0
        self._compilers, self._maskers = ThreadPoolExecutor(THREADS), ThreadPoolExecutor(THREADS)
        # This one call does hold the interpreter, for up to seconds. So it is made now, while no stream runs.
        tokenizer = self._compilers.submit(_tokenizer, start)
        quiet = LLParserLimits(verbose_errors=False)  # or an error would quote the output
        self._compiled = lru_cache(KEPT)(lambda text: LLMatcher(tokenizer.result(), text, log_level=0, limits=quiet))

    def compile(self, spec: RequestSpec) -> None:
        self.compiling[spec.id] = spec, self._compilers.submit(self._follow, spec, self._compiled)

    @staticmethod
    def _follow(spec: RequestSpec, compiled: Callable[[str], LLMatcher]) -> _Follower:
        matcher = compiled(spec.sampling.grammar).deep_copy()
        matcher.consume_tokens(spec.output)
        matcher.compute_bitmask()  # the first is the slowest
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return _Follower(matcher, spec)

    def take_compiled(self) -> list[RequestSpec]:
        ready = []
        for id in [id for id, (_, future) in self.compiling.items() if future.done()]:
            spec, future = self.compiling.pop(id)
            if error := future.exception():
                self._fail(id, str(error))
            else:
                self._followers[id] = future.result()
                ready.append(spec)
        return ready

    def forget(self, id: int) -> None:
        self._followers.pop(id, None)
        if id in self.compiling:
            self.compiling.pop(id)[1].cancel()

    def advance(self, rows: Sequence[Row], results: Sequence[Result], events: Sequence[Event]) -> None:
        if not self._followers:
            return
        for row, result in zip(rows, results, strict=True):
            if follower := self._followers.get(row.spec.id):
                follower.unseen += result.tokens
                follower.drafts = result.drafts
        for event in events:
            if event.ending:
                self.forget(event.id)

    def masks(self, rows: Sequence[Row], picks: int) -> np.ndarray | None:
        """As `Executor.sample` takes them. Every earlier step must have been through `advance`."""
        if not self._followers:
            return None
        masks, firsts = (
            np.zeros((picks, self._words), np.int32),
            accumulate((1 + row.drafts for row in rows), initial=0),
        )
        jobs = [
            (row.spec.id, masks[first : first + 1 + row.drafts])
            for row, first in zip(rows, firsts, strict=False)
            if row.samples and row.spec.id in self._followers
        ]

        def fill(some: Sequence[tuple[int, np.ndarray]]) -> list[tuple[int, str]]:
            return [(id, reason) for id, lines in some if (reason := self._followers[id].fill(lines))]

        each = self._maskers.map if len(jobs) > ROWS_A_THREAD else map
        for id, reason in list(chain.from_iterable(each(fill, batched(jobs, ROWS_A_THREAD)))):
            self._fail(id, reason)
        return masks

    def _fail(self, id: int, reason: str) -> None:
        self.forget(id)
        self.failures.append(Event(id, [], [], [], 0, "bad_grammar", reason=brief(reason, 300)))


def _tokenizer(start: Start | None) -> LLTokenizer:
    if not (start and start.vocabulary and start.end_ids):
        raise ValueError("this model has no tokenizer, or no end token")
    return LLTokenizer(start.vocabulary, eos_token=list(start.end_ids))
