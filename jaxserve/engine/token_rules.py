"""Narrows each step's masks by a request's `allowed_token_ids`, `bad_words` and `thinking_token_budget`.

All three depend only on the output so far. So a draft is tried by looking one token further, and a request that another
engine began is caught up by reading its output.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from jaxserve.core.messages import EngineOutput, RequestSpec, ThoughtLimit
from jaxserve.core.plan import Result, Row, mask_spans

ALL = -1  # a word of a mask that allows its 32 tokens

type Spelling = Callable[[int], bytes]  # gives a token's bytes


class _Thought(NamedTuple):
    """Says where an output stands with its thinking. It reads the markers as text, as the reply's parser does."""

    is_open: bool
    may_open: bool
    spent: int = 0  # tokens
    tail: bytes = b""  # the latest text, in which a marker may have begun
    forced: tuple[int, ...] = ()  # the tokens so far of a closing that is not yet whole

    def next_tokens(self, limit: ThoughtLimit) -> set[int]:
        """Returns the tokens of which one must come next, or none if the model is free."""
        if not (self.forced or (self.is_open and self.spent >= limit.budget)):
            return set()
        done = len(self.forced)
        return {closing[done] for closing in limit.closings if closing[:done] == self.forced}

    def after(self, token: int, limit: ThoughtLimit, spell: Spelling) -> "_Thought":
        if not (self.is_open or self.may_open or self.forced):
            return self
        forced = (*self.forced, token) if token in self.next_tokens(limit) else ()
        if forced in limit.closings:
            forced = ()
        text = self.tail + spell(token)
        if self.is_open:
            is_open = limit.closer not in text
            return _Thought(is_open, limit.reopens, self.spent + is_open, text[-len(limit.closer) :], forced)
        if limit.reopens:
            return _Thought(limit.opener in text, True, self.spent, text[-len(limit.opener) :], forced)
        text = text.lstrip()
        return _Thought(text.startswith(limit.opener), limit.opener.startswith(text), self.spent, text)


class _Position(NamedTuple):
    recent: tuple[int, ...]  # the output's last tokens, as many as may begin a bad word
    thought: _Thought


class _RuleState:
    """Follows one request's output."""

    def __init__(self, spec: RequestSpec, spell: Spelling) -> None:
        self._spec = spec
        self._spell = spell
        self._limit = limit = spec.sampling.thought_limit
        self._position = _Position((), _Thought(is_open=bool(limit and limit.is_open), may_open=bool(limit)))
        self.unseen = list(spec.output)
        self.drafts: Sequence[int] = ()
        self.dead_end: int | None = None  # the first of its row's masks that allows no token

    @cached_property
    def _bad_words(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """The bad words' last tokens, by the number of tokens before them and then by those tokens."""
        by_length: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
        for word in self._spec.sampling.bad_words:
            by_length[len(word) - 1][word[:-1]].append(word[-1])
        return by_length

    def _after(self, position: _Position, token: int) -> _Position:
        longest = max(self._bad_words, default=0)
        thought = position.thought.after(token, self._limit, self._spell) if self._limit else position.thought
        return _Position((*position.recent, token)[-longest:] if longest else (), thought)

    def positions(self, drafts: int) -> list[_Position]:
        """Returns the position after the output, and after each of so many drafts."""
        self._position = reduce(self._after, self.unseen, self._position)
        self.unseen = []
        self.dead_end = None
        return list(accumulate(self.drafts[:drafts], self._after, initial=self._position))

    def _banned(self, position: _Position) -> list[int]:
        found = (words.get(position.recent[-length:], ()) for length, words in self._bad_words.items())
        return [token for tokens in found for token in tokens]

    def _forced(self, position: _Position) -> set[int]:
        return position.thought.next_tokens(self._limit) if self._limit else set()

    def restricts(self, position: _Position) -> bool:
        return bool(self._spec.sampling.allowed or self._banned(position) or self._forced(position))

    def narrow(self, masks: np.ndarray, positions: Sequence[_Position]) -> None:
        """Narrows a row's masks, which a grammar has filled if the request has one."""
        if not self._spec.sampling.grammar:
            masks[:] = ALL
        for index, (mask, position) in enumerate(zip(masks, positions, strict=False)):
            mask[:] = self._narrowed(mask, position)
            if not mask.any():
                self.dead_end = index
                return

    def _narrowed(self, mask: np.ndarray, position: _Position) -> np.ndarray:
        sampling = self._spec.sampling
        # A grammar puts the closing off while the thought is in the middle of a character.
        if (forced := self._forced(position)) and (closing := mask & _mask_of(forced, len(mask))).any():
            return closing
        left = mask & ~_mask_of(self._banned(position), len(mask))
        if sampling.allowed:
            left &= np.frombuffer(sampling.allowed, np.int32)
        # An output that its grammar calls complete may end, whatever the rules say of the end tokens.
        return mask & _mask_of(self._spec.stop_ids, len(mask)) if sampling.grammar and not left.any() else left


def _mask_of(tokens: Iterable[int], words: int) -> np.ndarray:
    mask = np.zeros(words, np.uint32)
    for token in tokens:
        mask[token // 32] |= 1 << token % 32
    return mask.view(np.int32)


class TokenRules:
    def __init__(self, mask_words: int, spell: Spelling) -> None:
        self._words = mask_words
        self._spell = spell
        self._states: dict[int, _RuleState] = {}

    def add(self, spec: RequestSpec) -> None:
        if spec.sampling.has_rules:
            self._states[spec.id] = _RuleState(spec, self._spell)

    def forget(self, id: int) -> None:
        self._states.pop(id, None)

    def narrow(self, rows: Sequence[Row], masks: np.ndarray | None, count: int) -> np.ndarray | None:
        """Takes the grammars' masks, and returns the step's. There are none while nothing is ruled out."""
        if not self._states:
            return masks
        wanted = [
            (state, own, state.positions(row.drafts))
            for row, own in mask_spans(rows)
            if (state := self._states.get(row.spec.id))
        ]
        if masks is None:
            if not any(state.restricts(position) for state, _, positions in wanted for position in positions):
                return None
            masks = np.zeros((count, self._words), np.int32)
        for state, own, positions in wanted:
            state.narrow(masks[own], positions)
        return masks

    def advance(
        self, rows: Sequence[Row], results: Sequence[Result], outputs: list[EngineOutput]
    ) -> list[EngineOutput]:
        """Takes in a step. Returns its outputs, with a failure for each request that drew from an empty mask."""
        if not self._states:
            return outputs
        stuck = set()
        for row, result in zip(rows, results, strict=True):
            if state := self._states.get(row.spec.id):
                state.unseen += result.tokens
                state.drafts = result.drafts
                if state.dead_end is not None and state.dead_end < len(result.tokens):
                    stuck.add(row.spec.id)
        return [EngineOutput(one.id, ending="dead_end") if one.id in stuck else one for one in outputs]
