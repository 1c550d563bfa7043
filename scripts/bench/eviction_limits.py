"""The fewest tokens that any eviction loses to a load of conversations, where each turn is served in no time.

Both limits know which turn is a conversation's last, and give the whole pool to those that will return.
"""

import heapq
from bisect import insort
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from jaxserve.tools.bench.workload import Workload


class Pause(NamedTuple):
    start: float
    end: float
    tokens: int  # of the context that the next turn needs


def pauses_of(workload: Workload) -> list[Pause]:
    """Returns the pauses in the order in which they start. A conversation opens as soon as another has ended."""
    free_at = [0.0] * workload.most_open
    pauses = []
    for item in workload.items:
        now = heapq.heappop(free_at)
        tokens = item.input_len + item.output_len
        for turn in item.later:
            pauses.append(Pause(now, now + turn.pause, tokens))
            now += turn.pause
            tokens += turn.added_len + turn.output_len
        heapq.heappush(free_at, now)
    return sorted(pauses)


def lost_with_foresight(pauses: list[Pause], pool_tokens: int) -> int:
    """Evicts the tokens that are needed last, which is Belady's rule. Nothing does better."""
    kept: list[tuple[float, int]] = []  # the end of a pause and its tokens in the pool, soonest first
    lost = 0
    for pause in pauses:
        insort(kept, (pause.end, pause.tokens))
        kept = [one for one in kept if one[0] > pause.start]
        excess = sum(tokens for _, tokens in kept) - pool_tokens
        lost += max(excess, 0)
        while excess > 0:
            end, tokens = kept.pop()
            if tokens > excess:
                kept.append((end, tokens - excess))
            excess -= tokens
    return lost


def lost_without_foresight(pauses: list[Pause], pool_tokens: int) -> float:
    """Returns the least loss to expect from exponential pauses, whose age says nothing of their end.

    Every paused token then returns at the same rate, so the tokens that do not fit are lost at that rate, whichever
    they are.
    """
    changes = sorted([(one.start, one.tokens) for one in pauses] + [(one.end, -one.tokens) for one in pauses])
    paused = 0
    token_seconds = 0.0
    for (time, change), (next_time, _) in pairwise(changes):
        paused += change
        token_seconds += max(paused - pool_tokens, 0) * (next_time - time)
    return token_seconds / fmean(one.end - one.start for one in pauses)
