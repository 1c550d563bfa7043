"""Follows each constrained request through its grammar, and says which tokens it may sample next.

llguidance lets go of the interpreter while it works, so grammars compile on other threads without holding up a step.
"""

import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import batched, chain, takewhile
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from jaxserve.core.messages import EngineOutput, RequestSpec, Start
from jaxserve.core.plan import Result, Row, mask_spans
from jaxserve.utils import limits
from jaxserve.utils.errors import brief

COMPILERS, SLOW_COMPILERS, MASKERS = 8, 2, 4  # threads
ROWS_A_THREAD = 16
KEPT_GRAMMARS = 32


class _Compiled(NamedTuple):
    matcher: LLMatcher  # at the start, and only ever copied
    rolls_back: bool  # a grammar with `max_tokens=` or `stop=` cannot


class _GrammarState:
    """Keeps one request's position in its grammar."""

    def __init__(self, compiled: _Compiled, spec: RequestSpec) -> None:
        self._compiled = compiled
        self._spec = spec
        self.unseen: list[int] = []
        self.drafts: Sequence[int] = ()
        self._credit = limits.MASK_CREDIT_SECONDS

    @cached_property
    def _matcher(self) -> LLMatcher:
        """The matcher is copied only once the request samples, since thousands may be waiting."""
        matcher = self._compiled.matcher.deep_copy()
        matcher.consume_tokens(self._spec.output)
        return matcher

    def fill(self, masks: np.ndarray) -> str:
        """Writes the next token's mask, and one after each draft while they are allowed. Returns what went wrong."""
        matcher = self._matcher
        began = time.thread_time()
        matcher.consume_tokens(self.unseen)
        self.unseen = []
        # A token that is not allowed would break the matcher, and an end token cannot be rolled back.
        drafts = list(takewhile(lambda token: token not in self._spec.stop_ids, self.drafts[: len(masks) - 1]))
        if drafts and not self._compiled.rolls_back:
            matcher = matcher.deep_copy()
        taken = 0
        while True:
            masks[taken] = np.frombuffer(matcher.compute_bitmask(), np.int32, masks.shape[1])
            if taken == len(drafts) or not masks[taken, drafts[taken] // 32] >> drafts[taken] % 32 & 1:
                break
            matcher.consume_token(drafts[taken])
            taken += 1
        if taken and self._compiled.rolls_back:
            matcher.rollback(taken)
        self._credit += (taken + 1) * limits.MASK_SECONDS - (time.thread_time() - began)
        self._credit = min(self._credit, limits.MASK_CREDIT_SECONDS)
        slow = f"it takes more than {1000 * limits.MASK_SECONDS:g} ms a token" if self._credit < 0 else ""
        return matcher.get_error() or slow


class GrammarMasks:
    """Compiles grammars and makes each step's masks. Without `start` there is no vocabulary, so every grammar fails."""

    def __init__(self, start: Start | None = None) -> None:
        self.failures: list[EngineOutput] = []  # for the engine to take, and to end their requests
        self.compiling: dict[int, tuple[RequestSpec, Future[_Compiled]]] = {}
        self._states: dict[int, _GrammarState] = {}
        self.words = -(-start.vocab_size // 32) if start else 0
        self._compilers = ThreadPoolExecutor(COMPILERS)
        self._slow_compilers = ThreadPoolExecutor(SLOW_COMPILERS)  # so that a quick grammar waits for no slow one
        self._maskers = ThreadPoolExecutor(MASKERS)
        # This one call does hold the interpreter, for up to seconds. So it is made now, while no stream runs.
        self._tokenizer = self._compilers.submit(_tokenizer, start)
        self._kept: dict[str, Future[_Compiled]] = {}  # by text, least recently used first
        self._waiters = Counter[Future[_Compiled]]()  # how many of `compiling` have each

    def spell(self, token: int) -> bytes:
        """Returns a token's bytes, or none if llguidance cannot read the vocabulary."""
        return b"" if self._tokenizer.exception() else self._tokenizer.result().decode_bytes([token])

    def compile(self, spec: RequestSpec) -> None:
        text = spec.sampling.grammar
        future = self._kept.pop(text, None)
        if future is None or future.cancelled():
            threads = self._slow_compilers if spec.sampling.slow_grammar else self._compilers
            future = threads.submit(_compile, self._tokenizer, text)
        self._kept[text] = future
        if len(self._kept) > KEPT_GRAMMARS:
            del self._kept[next(iter(self._kept))]
        self.compiling[spec.id] = spec, future
        self._waiters[future] += 1

    def take_compiled(self) -> list[RequestSpec]:
        ready = []
        for id in [id for id, (_, future) in self.compiling.items() if future.done()]:
            spec, future = self._stop_waiting(id)
            if error := future.exception():
                self._fail(id, str(error))
            else:
                self._states[id] = _GrammarState(future.result(), spec)
                ready.append(spec)
        return ready

    def forget(self, id: int) -> None:
        self._states.pop(id, None)
        if id in self.compiling:
            self._stop_waiting(id)

    def _stop_waiting(self, id: int) -> tuple[RequestSpec, Future[_Compiled]]:
        """A compile that has not begun is called off when its last request leaves."""
        spec, future = self.compiling.pop(id)
        self._waiters[future] -= 1
        if not self._waiters[future]:
            del self._waiters[future]
            future.cancel()
        return spec, future

    def advance(self, rows: Sequence[Row], results: Sequence[Result]) -> None:
        if not self._states:
            return
        for row, result in zip(rows, results, strict=True):
            if state := self._states.get(row.spec.id):
                state.unseen += result.tokens
                state.drafts = result.drafts

    def masks(self, rows: Sequence[Row], count: int) -> np.ndarray | None:
        """Returns the masks for `Executor.sample`. Every earlier step must have been through `advance`."""
        if not self._states:
            return None
        masks = np.zeros((count, self.words), np.int32)
        wanted = [(row.spec.id, masks[own]) for row, own in mask_spans(rows) if row.spec.id in self._states]

        def fill(some: Sequence[tuple[int, np.ndarray]]) -> list[tuple[int, str]]:
            return [(id, reason) for id, own in some if (reason := self._states[id].fill(own))]

        each = self._maskers.map if len(wanted) > ROWS_A_THREAD else map
        for id, reason in list(chain.from_iterable(each(fill, batched(wanted, ROWS_A_THREAD)))):
            self._fail(id, reason)
        return masks if wanted else None

    def _fail(self, id: int, reason: str) -> None:
        self.forget(id)
        self.failures.append(EngineOutput(id, ending="bad_grammar", reason=brief(reason, 300)))


def _tokenizer(start: Start | None) -> LLTokenizer:
    if not (start and start.vocabulary and start.end_ids):
        raise ValueError("this model has no tokenizer, or no end token")
    return LLTokenizer(start.vocabulary, eos_token=list(start.end_ids))


def _compile(tokenizer: Future[LLTokenizer], text: str) -> _Compiled:
    quiet = LLParserLimits(verbose_errors=False)  # or an error would quote the output
    matcher = LLMatcher(tokenizer.result(), text, log_level=0, limits=quiet)
    allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)  # the first mask is the slowest
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    probe = matcher.deep_copy()
    return _Compiled(matcher, probe.consume_token(int(allowed.nonzero()[0][-1])) and probe.rollback(1))
