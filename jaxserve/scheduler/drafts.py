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
from jaxserve.scheduler.draft_costs import DraftBudget, cost_with_drafts, following_cost, proposing_cost
from jaxserve.scheduler.request import Acceptance, Demand, Lease

PRIOR_ACCEPTANCE = 0.9  # assumed until something is known; any lower, and a costly draft model is never tried
OWN_DECAY, SHARED_DECAY = 0.75, 0.98  # the share of the evidence that outlasts a step
LEAST_GAIN = 0.2  # the expected tokens from a draft that is worth trying


class DraftShares(NamedTuple):
    tried: list[int]  # the drafts that each lease verifies in this step
    lookahead: list[int]  # the drafts that it proposes for the next
    drafting: bool


class _Choices(NamedTuple):
    """Describes a step with none of the drafts that are worth trying, with the best one, the best two and so on."""

    order: np.ndarray  # the request of each draft
    tokens: np.ndarray  # that the step is expected to make
    costs: np.ndarray

    def best(self, credit: float, more: np.ndarray | float = 0) -> tuple[float, int]:
        """Returns the best rate that the credit affords, if each choice costs so much `more`, and its drafts."""
        costs = self.costs + more
        rates = np.where(costs - self.costs[0] <= max(credit, 0), self.tokens / costs, 0)
        return rates.max(), int(rates.argmax())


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
        choices = self._choices(chances, ready, int(sizes.sum()), int(np.count_nonzero(sizes)))
        _, taken = choices.best(self.budget.credit)
        tried = np.bincount(choices.order[:taken], minlength=len(demands))
        self.budget.spend(choices.costs[taken] - choices.costs[0])

        following = following_cost(shapes, choices.costs[taken])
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
        """Nothing is learned meanwhile, so a bad record must wear off. A draft model misses this step's prompts."""
        for (lease, _, _), count in zip(demands, counts, strict=True):
            lease.request.acceptance.decay(SHARED_DECAY)
            if count > 1 and not self._shapes.draft_head:
                lease.request.draftable = False

    def _depth(self, chances: np.ndarray, credit: float) -> int:
        """Returns the best number of a proposer's passes once these requests decode. At 0 it does not run.

        The credit must cover the next step's check of the drafts too, or they would be made and never tried.
        """
        shapes = self._shapes
        if not shapes.draft_cost:
            return shapes.drafts
        rows = min(len(chances), shapes.rows)
        one_pass = proposing_cost(shapes, rows, 1)

        def rate(depth: int) -> float:
            choices = self._choices(chances, np.full(len(chances), depth), rows, rows)
            return choices.best(credit, depth and following_cost(shapes, choices.costs) + depth * one_pass)[0]

        return max(range(1 + int(min(max(credit, 0) / one_pass, shapes.drafts))), key=rate)

    def _choices(self, chances: np.ndarray, most: np.ndarray, tokens: int, rows: int) -> _Choices:
        """Lists the choices of a step with so many tokens and rows, and at `most` so many drafts of each request."""
        shapes = self._shapes
        gains = np.where(self._positions <= most[:, None], chances[:, None] ** self._positions, 0).ravel()
        worthwhile = int((gains >= LEAST_GAIN).sum())
        room = min(worthwhile, shapes.max_num_batched_tokens - tokens, shapes.max_sampled_tokens - rows)
        order = np.argsort(-gains, kind="stable")[:room]
        drafted_rows = np.append(0, np.cumsum(order % shapes.drafts == 0))
        costs = cost_with_drafts(shapes, tokens, rows, np.arange(room + 1), drafted_rows)
        return _Choices(order // shapes.drafts, tokens + np.append(0, gains[order].cumsum()), costs)
