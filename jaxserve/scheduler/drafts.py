"""Chooses how many draft tokens each row verifies, and how many are proposed for the next step.

A request that accepts a draft with chance `p` gains `p ** j` tokens from its j-th. Drafts are taken best first, for as
long as they raise the step's tokens over its cost. So there are many while the device waits for its weights, and none
once it is busy. Since the chances are only estimates, nothing is tried that `DraftBudget` could not afford to lose.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxserve.core.shapes import Shapes
from jaxserve.core.step_stats import Step
from jaxserve.scheduler.draft_costs import DraftBudget, cost_with_drafts, following_cost, proposing_cost, step_cost
from jaxserve.scheduler.request import Acceptance, Demand, Lease

PRIOR_ACCEPTANCE = 0.9  # assumed until something is known; any lower, and a costly draft model is never tried
OWN_DECAY, SHARED_DECAY = 0.75, 0.98  # the share of the evidence that outlasts a step
LEAST_GAIN = 0.2  # the expected tokens from a draft that is worth trying


class DraftShares(NamedTuple):
    tried: list[int]  # the drafts that each lease verifies in this step
    lookahead: list[int]  # the drafts that it proposes for the next
    drafting: bool  # whether the proposer runs


class DraftPlanner:
    def __init__(self, shapes: Shapes, *, paced: bool) -> None:
        """If steps are `paced`, prompts fill them up to their target, and then leave no time for drafts."""
        self._shapes = shapes
        self._paced = paced
        self._positions = np.arange(1, shapes.drafts + 1)
        self._overall = Acceptance()
        self.budget = DraftBudget(shapes)

    def share(self, demands: Sequence[Demand], counts: Sequence[int], paddings: Sequence[int]) -> DraftShares:
        """Gives drafts whatever `counts` and `paddings` leave of the step."""
        shapes = self._shapes
        if not (shapes.drafts and any(counts)):
            return DraftShares([0] * len(demands), [0] * len(demands), False)
        self._overall.decay(SHARED_DECAY)
        usual = self._overall.chance(PRIOR_ACCEPTANCE, weight=4)
        draftable = np.array([lease.request.draftable for lease, _, _ in demands])
        chances = draftable * [lease.request.acceptance.chance(usual, weight=1) for lease, _, _ in demands]
        # A request's last token needs no KV, and nothing follows it.
        rooms = draftable * [
            lease.request.spec.max_total_tokens - 1 - cursor - want if count == want > 0 else 0
            for (lease, cursor, want), count in zip(demands, counts, strict=True)
        ]
        sizes = np.add(counts, paddings)
        drafted = [lease.drafted for lease, _, _ in demands]
        ready = np.minimum(drafted, 0 if self._paced and max(counts) > 1 else rooms)
        tokens = int(sizes.sum())
        rows = int(np.count_nonzero(sizes))
        tried, verifying = self._try(chances, ready, tokens, rows)
        self.budget.spend(verifying)

        following = following_cost(shapes, step_cost(shapes, tokens, rows) + verifying)
        backlog = sum(want for _, _, want in demands) - sum(counts)
        reserve = self.budget.reserve_for(backlog) if max(counts) > 1 else 0
        depth = self._depth(chances, self.budget.credit - following - reserve)
        lookahead = np.minimum(rooms - tried, depth)
        if depth:
            proposing = proposing_cost(shapes, int(np.count_nonzero(lookahead)), int(lookahead.max()))
            self.budget.spend(following + proposing)
        else:
            self._sit_out(demands, counts)
        return DraftShares(tried.tolist(), lookahead.tolist(), depth > 0)

    def observe(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Records acceptance. Untried drafts count too, so a request can win drafts back without trying any."""
        proposed = min(len(lease.drafts), len(tokens))
        accepted = proposed - (lease.drafts[proposed - 1] != tokens[proposed - 1])
        lease.request.acceptance.decay(OWN_DECAY)
        lease.request.acceptance.add(accepted, proposed)
        self._overall.add(accepted, proposed)

    def settle(self, step: Step) -> None:
        if self._shapes.drafts:
            self.budget.settle(step)

    def _sit_out(self, demands: Sequence[Demand], counts: Sequence[int]) -> None:
        """Notes a step with no proposer. A bad record must wear off meanwhile, and a draft model misses its prompts."""
        for (lease, _, _), count in zip(demands, counts, strict=True):
            lease.request.acceptance.decay(SHARED_DECAY)
            if count > 1 and not self._shapes.draft_head:
                lease.request.draftable = False

    def _depth(self, chances: np.ndarray, credit: float) -> int:
        """Returns the best number of a proposer's passes once these requests decode. At 0 it does not run.

        The credit must cover the next step's check of the drafts too, or they would be made and never tried.
        """
        shapes = self._shapes
        if not shapes.draft_cost:  # n-grams cost next to nothing, so they are always proposed
            return shapes.drafts
        rows = min(len(chances), shapes.rows)
        one_pass = proposing_cost(shapes, rows, 1)
        deepest = int(min(max(credit, 0) / one_pass, shapes.drafts))
        order, gains = self._ranked(chances, deepest)
        if not len(order):
            return 0
        # Each depth has a row here, and takes those of the ranked drafts that it reaches.
        depths = self._positions[:deepest, None]
        reached = order % shapes.drafts < depths
        drafts = reached.cumsum(axis=1)
        costs = cost_with_drafts(shapes, rows, rows, drafts, np.cumsum(order % shapes.drafts == 0))
        costs += following_cost(shapes, costs) + depths * one_pass
        plain = step_cost(shapes, rows, rows)
        possible = (drafts <= shapes.max_sampled_tokens - rows) & (costs - plain <= credit)
        rates = np.where(possible, (rows + (gains * reached).cumsum(axis=1)) / costs, 0).max(axis=1)
        return 1 + int(rates.argmax()) if rates.max() > rows / plain else 0

    def _try(self, chances: np.ndarray, ready: np.ndarray, tokens: int, rows: int) -> tuple[np.ndarray, float]:
        """Returns how many of its `ready` drafts each request adds to a step of this size, and what they cost."""
        shapes = self._shapes
        if not ready.any():
            return ready, 0
        room = min(shapes.max_num_batched_tokens - tokens, shapes.max_sampled_tokens - rows)
        order, gains = (ranked[:room] for ranked in self._ranked(chances, ready[:, None]))
        if not len(order):
            return np.zeros_like(ready), 0
        drafted_rows = np.append(0, np.cumsum(order % shapes.drafts == 0))
        costs = cost_with_drafts(shapes, tokens, rows, np.arange(len(order) + 1), drafted_rows)
        taken = self._best((tokens + np.append(0, gains.cumsum())) / costs, costs - costs[0])
        return np.bincount(order[:taken] // shapes.drafts, minlength=len(chances)), costs[taken] - costs[0]

    def _best(self, rates: np.ndarray, extra_costs: np.ndarray) -> int:
        """Returns the number of drafts with the best rate, of those that the budget affords."""
        return int(np.where(extra_costs <= max(self.budget.credit, 0), rates, 0).argmax())

    def _ranked(self, chances: np.ndarray, most: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the drafts worth trying, best first, as indices into `[requests, drafts]`, and their gains."""
        gains = np.where(self._positions <= most, chances[:, None] ** self._positions, 0).ravel()
        order = np.argsort(-gains, kind="stable")[: np.count_nonzero(gains >= LEAST_GAIN)]
        return order, gains[order]
