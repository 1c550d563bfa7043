"""Learns which finished requests come back as the start of a longer prompt, and how soon, and claims their pages.

Nothing names a conversation. A request continues an earlier one if its prompt is longer, and has the last whole page
of that one's prompt. The earlier one is remembered even if its pages are gone, so misses teach as much as hits.

A prefix that separate requests share, such as a system prompt, is claimed too. Otherwise the conversations' claims
would have it evicted first, however often it is used.
"""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from jaxserve.scheduler.kv.page_pool import PagePool
from jaxserve.scheduler.request import Request

TURNS_KEPT = 8192
PAUSES_KEPT = 128
PROMPTS_KEPT = 64  # against which a new one is compared for a shared prefix
MEMORY = 0.995  # the share of the evidence that outlasts a turn
LEAST_CHANCE = 0.25  # that a first turn is continued, below which first turns get no claim
MOST_CHANCE = 0.95
PATIENCE = 1.5  # times the longest recent pause, after which a conversation counts as over


class Turn(NamedTuple):
    ended_at: float
    prompt_tokens: int
    kind: "TurnKind"
    gap: float = 0  # for a shared prefix, the seconds between its last two uses


class Prompt(NamedTuple):
    ended_at: float
    keys: list[bytes]  # of its whole pages


@dataclass(eq=False, slots=True)
class TurnKind:
    """First turns, or later ones, which are continued far more often where agents and single requests mix."""

    claims: OrderedDict[bytes, list[bytes]]  # the pages' keys, by the key of their turn, oldest first
    ended: float = 0
    continued: float = 0

    @property
    def chance(self) -> float:
        return min(self.continued / max(self.ended, 1), MOST_CHANCE)


class Conversations:
    def __init__(self, pool: PagePool, page_size: int) -> None:
        self._pool = pool
        self._page_size = page_size
        self._turns: OrderedDict[bytes, Turn] = OrderedDict()  # by the key of the prompt's last page, oldest first
        self._first = TurnKind(OrderedDict())
        self._later = TurnKind(OrderedDict())
        self._shared = TurnKind(OrderedDict())  # the last use of each shared prefix
        self._kinds = self._first, self._later, self._shared
        self._prompts: OrderedDict[bytes, Prompt] = OrderedDict()  # by the key of the first page, oldest first
        self._pauses: deque[float] = deque(maxlen=PAUSES_KEPT)
        self._patience = 0.0  # seconds
        self._now = 0.0

    def note_end(self, request: Request, now: float, page_keys: Callable[[int], list[bytes]], computed: int) -> None:
        """`page_keys` gives the keys of the pages that a hit of so many of the request's tokens needs."""
        length = len(request.spec.prompt)
        if not (pages := length // self._page_size):
            return
        continues = self._note_return(request, pages)
        if self._pauses and not continues:
            self._note_shared_prefix(request, pages, now, page_keys)
        if not continues and (request.cached_tokens or 0) + self._page_size >= length:
            return  # it is a repeat, or adds no page to a prefix that many share
        kind = self._later if continues else self._first
        kind.ended = kind.ended * MEMORY + 1
        kind.continued *= MEMORY
        likely = continues or kind.chance >= LEAST_CHANCE
        self._remember(request.keys[pages - 1], Turn(now, length, kind), page_keys(computed) if likely else [])

    def _note_shared_prefix(
        self, request: Request, pages: int, now: float, page_keys: Callable[[int], list[bytes]]
    ) -> None:
        """Claims what a prompt has in common with the last one that began alike, unless the two came together."""
        keys = [request.keys[index] for index in range(pages)]
        earlier = self._prompts.get(keys[0])
        if earlier and earlier.ended_at > request.arrival:
            return
        self._prompts[keys[0]] = Prompt(now, keys)
        self._prompts.move_to_end(keys[0])
        if len(self._prompts) > PROMPTS_KEPT:
            self._prompts.popitem(last=False)
        if earlier:
            both = range(min(pages, len(earlier.keys)))
            common = bisect_left(both, True, key=lambda index: keys[index] != earlier.keys[index])
            tokens = common * self._page_size
            use = Turn(now, tokens, self._shared, now - earlier.ended_at)
            self._remember(b"shared" + keys[common - 1], use, page_keys(tokens))

    def _remember(self, key: bytes, turn: Turn, claimed: list[bytes]) -> None:
        self._forget(key)
        self._turns[key] = turn
        if claimed:
            turn.kind.claims[key] = claimed
            self._pool.claim(claimed)
        if len(self._turns) > TURNS_KEPT:
            self._forget(next(iter(self._turns)))

    def expire(self, now: float) -> None:
        """Drops the claims of conversations that have been away for too long."""
        self._now = now
        for kind in self._kinds:
            while kind.claims and now - self._turns[key := next(iter(kind.claims))].ended_at > self._patience:
                self._pool.unclaim(kind.claims.pop(key))

    def drop_least_likely(self) -> bool:
        """Drops the claim that promises the fewest hits for the time that it holds its pages. False if there is none.

        That is the oldest if pauses vary widely, and the newest if they are alike, where LRU would never hit.
        """
        kinds = [kind for kind in self._kinds if kind.claims]
        candidates = [next(end(kind.claims)) for end in (iter, reversed) for kind in kinds]
        if candidates:
            key = min(candidates, key=lambda key: self._hit_rate(self._turns[key]))
            self._pool.unclaim(self._turns[key].kind.claims.pop(key))
        return bool(candidates)

    def returns_within(self, seconds: float) -> float:
        """Returns about how many of the conversations that have claims will come back in so many seconds."""
        paused = sum(len(kind.claims) * kind.chance for kind in (self._first, self._later))
        return paused * seconds / max(fmean(self._pauses), seconds) if paused and seconds else 0

    def _hit_rate(self, turn: Turn) -> float:
        age = self._now - turn.ended_at
        if turn.kind is self._shared:
            return 1 / max(turn.gap, age, 1e-9)
        waits = [pause - age for pause in self._pauses if pause > age]
        chance = max(turn.kind.chance, LEAST_CHANCE)
        seconds = chance * sum(waits) + (1 - chance) * len(self._pauses) * (self._patience - age)
        return chance * len(waits) / seconds if waits else 0

    def _note_return(self, request: Request, pages: int) -> bool:
        """Returns whether a request continues an earlier turn, and learns from it if so."""
        for index in reversed(range(pages)):
            turn = self._turns.get(key := request.keys[index])
            if turn and turn.prompt_tokens < len(request.spec.prompt) and turn.ended_at <= request.arrival:
                turn.kind.continued += 1
                self._pauses.append(request.arrival - turn.ended_at)
                self._patience = PATIENCE * max(self._pauses)
                self._forget(key)
                return True
        return False

    def _forget(self, key: bytes) -> None:
        if turn := self._turns.pop(key, None):
            self._pool.unclaim(turn.kind.claims.pop(key, ()))
