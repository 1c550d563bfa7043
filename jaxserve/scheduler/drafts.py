"""Chooses how many draft tokens each row verifies, and how many are proposed for the next step.

A request that accepts a draft with chance `p` gains `p ** j` tokens from its j-th. Drafts are taken best first, for as
long as they raise the step's tokens over its cost. So there are many while the device waits for its weights, and none
once it is busy.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.request import Acceptance, Demand, Lease

PRIOR_ACCEPTANCE = 0.9  # assumed until something is known; any lower, and a costly draft model is never tried
OWN_DECAY, SHARED_DECAY = 0.75, 0.98  # the share of the evidence that outlasts a step
LEAST_GAIN = 0.2  # the expected tokens from a draft that is worth trying
# In tokens: the cost of a row of logits, and what a draft costs even where it only fills buckets.
PICK_COST, DRAFT_COST = 0.3, 0.2
STATE_COST = 0.2  # of a row that has drafts, as a share of reading the weights: recurrent layers take those one by one


class DraftShares(NamedTuple):
    tried: list[int]  # the drafts that each lease verifies in this step
    lookahead: list[int]  # the drafts that it proposes for the next
    drafting: bool


class DraftPlanner:
    def __init__(self, shapes: Shapes, *, paced: bool) -> None:
        """If steps are `paced`, prompts fill them up to their target, and then leave no time for drafts."""
        self._shapes = shapes
        self._paced = paced
        self._positions = np.arange(1, shapes.drafts + 1)
        self._overall = Acceptance()

    def share(self, demands: Sequence[Demand], counts: Sequence[int], paddings: Sequence[int]) -> DraftShares:
        """Gives drafts whatever `counts` and `paddings` leave of the step."""
        if not (self._shapes.drafts and any(counts)):
            return DraftShares([0] * len(demands), [0] * len(demands), False)
        self._overall.decay(SHARED_DECAY)
        usual = self._overall.chance(PRIOR_ACCEPTANCE, weight=4)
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
                lease.request.acceptance.decay(SHARED_DECAY)
        return DraftShares(tried.tolist(), np.minimum(rooms - tried, depth).tolist(), depth > 0)

    def observe(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Records acceptance. Untried drafts count too, so a request can win drafts back without trying any."""
        proposed = min(len(lease.drafts), len(tokens))
        accepted = proposed - (lease.drafts[proposed - 1] != tokens[proposed - 1])
        lease.request.acceptance.decay(OWN_DECAY)
        lease.request.acceptance.add(accepted, proposed)
        self._overall.add(accepted, proposed)

    def _depth(self, chances: np.ndarray) -> int:
        """Returns the best number of passes for a draft model once these requests decode. At 0 it does not run."""
        if not self._shapes.draft_cost:
            return self._shapes.drafts
        rows = min(len(chances), self._shapes.rows)
        depths = range(self._shapes.drafts + 1)
        return max(depths, key=lambda depth: self._best(chances, np.full(len(chances), depth), rows, rows, depth)[0])

    def _best(
        self, chances: np.ndarray, most: np.ndarray, tokens: int, rows: int, passes: int = 0
    ) -> tuple[float, np.ndarray]:
        """Returns the best rate for a step that has so many tokens and rows, and each request's drafts at that rate."""
        shapes = self._shapes
        gains = np.where(self._positions <= most[:, None], chances[:, None] ** self._positions, 0).ravel()
        worthwhile = int((gains >= LEAST_GAIN).sum())
        room = min(worthwhile, shapes.max_num_batched_tokens - tokens, shapes.max_sampled_tokens - rows)
        order = np.argsort(-gains, kind="stable")[:room]
        taken = np.arange(room + 1)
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
