"""How many drafts each row tries, and how many are made for the next step.

A request that accepts a draft with chance `p` gains `p ** j` tokens from its j-th. Drafts are taken best first, for as
long as they raise the step's tokens over its cost. So there are many while the device waits for its weights, and none
once it is busy.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.request import Acceptance, Demand, Lease

HOPE = 0.9  # the chance that is assumed until something is known; any lower, and a costly draft model is never tried
OWN_MEMORY, SHARED_MEMORY = 0.75, 0.98  # the share of the evidence that outlasts a step
LEAST_GAIN = 0.2  # of a draft that is worth trying
# In tokens: the cost of a row of logits, and what a draft costs even where it only fills buckets.
PICK_COST, DRAFT_COST = 0.3, 0.2
STATE_COST = 0.2  # of a row that has drafts, as a share of reading the weights: recurrent layers take those one by one


class Shares(NamedTuple):
    tried: list[int]  # by lease
    ahead: list[int]
    drafting: bool


class Drafts:
    def __init__(self, shapes: Shapes, *, paced: bool) -> None:
        """If steps are `paced`, prompts fill them up to their target, and then leave no time for drafts."""
        self._shapes, self._paced = shapes, paced
        self._places = np.arange(1, shapes.drafts + 1)
        self._everyone = Acceptance()

    def share(self, demands: Sequence[Demand], counts: Sequence[int], paddings: Sequence[int]) -> Shares:
        """Drafts get what `counts` and `paddings` leave of the step."""
        if not (self._shapes.drafts and any(counts)):
            return Shares([0] * len(demands), [0] * len(demands), False)
        self._everyone.fade(SHARED_MEMORY)
        usual = self._everyone.chance(HOPE, weight=4)
        chances = np.array([lease.request.acceptance.chance(usual, weight=1) for lease, _, _ in demands])
        # A request's last token needs no KV, and nothing follows it.
        rooms = np.array(
            [
                lease.request.spec.max_total_tokens - 1 - cursor - want if count == want > 0 else 0
                for (lease, cursor, want), count in zip(demands, counts, strict=True)
            ]
        )
        sizes = np.add(counts, paddings)
        drafted = [lease.drafted for lease, _, _ in demands]
        ready = np.minimum(drafted, 0 if self._paced and max(counts) > 1 else rooms)
        _, tried = self._best(chances, ready, int(sizes.sum()), int(np.count_nonzero(sizes)))
        if not (depth := self._depth(chances)):  # nothing is learned meanwhile, so a bad record must wear off
            for lease, _, _ in demands:
                lease.request.acceptance.fade(SHARED_MEMORY)
        return Shares(tried.tolist(), np.minimum(rooms - tried, depth).tolist(), depth > 0)

    def observe(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Drafts that were made and not tried count too, so a request needs no trials to win them back."""
        trials = min(len(lease.drafts), len(tokens))
        hits = trials - (lease.drafts[trials - 1] != tokens[trials - 1])
        lease.request.acceptance.fade(OWN_MEMORY)
        lease.request.acceptance.add(hits, trials)
        self._everyone.add(hits, trials)

    def _depth(self, chances: np.ndarray) -> int:
        """The best number of passes for a draft model, once all these requests decode. At 0 it does not run at all."""
        if not self._shapes.draft_cost:
            return self._shapes.drafts
        rows, depths = min(len(chances), self._shapes.rows), range(self._shapes.drafts + 1)
        return max(depths, key=lambda depth: self._best(chances, np.full(len(chances), depth), rows, rows, depth)[0])

    def _best(
        self, chances: np.ndarray, most: np.ndarray, tokens: int, rows: int, passes: int = 0
    ) -> tuple[float, np.ndarray]:
        """The highest rate of a step that has so many tokens and rows already, and each request's drafts in it."""
        shapes = self._shapes
        gains = np.where(self._places <= most[:, None], chances[:, None] ** self._places, 0).ravel()
        room = min(int((gains >= LEAST_GAIN).sum()), shapes.max_num_batched_tokens - tokens, shapes.picks - rows)
        order, taken = np.argsort(-gains, kind="stable")[:room], np.arange(room + 1)
        costs = shapes.ridge_tokens + _padded(tokens + taken, shapes.token_buckets) + DRAFT_COST * taken
        costs += PICK_COST * _padded(rows + taken, shapes.row_buckets)
        if shapes.recurrent:
            costs += STATE_COST * shapes.ridge_tokens * np.append(0, np.cumsum(order % shapes.drafts == 0))
        if passes:  # the draft model also runs the step itself
            costs += shapes.draft_cost * (costs + passes * costs[0])
        rates = (tokens + np.append(0, gains[order].cumsum())) / costs
        return rates.max(), np.bincount(order[: rates.argmax()] // shapes.drafts, minlength=len(chances))


def _padded(sizes: np.ndarray, buckets: list[int]) -> np.ndarray:
    return np.take(buckets, np.searchsorted(buckets, sizes))
