"""Prices steps with and without drafts, and keeps what drafts lose within a budget.

The unit is the time of one token's arithmetic. Prices come from the model's sizes, and not from a clock.
"""

from typing import Any

import numpy as np

from jaxserve.core.shapes import Shapes, bucket_for
from jaxserve.core.step_stats import Step

PICK_COST = 0.3  # of a row of logits
DRAFT_COST = 0.2  # of a draft, even where it only fills buckets
STATE_COST = 0.2  # of a row that has drafts, as a share of reading the weights: recurrent layers take those one by one
# The share of each step that drafts may lose. The rest of 5% is for what every step pays, which is an n-gram search or
# a draft head's KV, and for errors in the prices.
ALLOWANCE = 0.02
TRIAL_STEPS = 3  # from a first proposal until the plan that knows what it gained


def step_cost(shapes: Shapes, tokens: Any, rows: Any) -> Any:
    """Returns the price of a step with so many tokens and rows of logits. Both may be arrays."""
    met = 1 - (1 - shapes.expert_share) ** tokens  # the share of the experts that some token chooses
    reading = (1 + shapes.expert_weights * met) / (1 + shapes.expert_weights * shapes.expert_share)
    computing = _padded(tokens, shapes.token_buckets) + PICK_COST * _padded(rows, shapes.row_buckets)
    return shapes.ridge_tokens * reading + computing


def cost_with_drafts(shapes: Shapes, tokens: int, rows: int, drafts: Any, drafted_rows: Any) -> Any:
    """Returns the price of a step that also verifies so many `drafts`, in so many of its rows."""
    states = STATE_COST * shapes.ridge_tokens * shapes.recurrent * drafted_rows
    return step_cost(shapes, tokens + drafts, rows + drafts) + DRAFT_COST * drafts + states


def following_cost(shapes: Shapes, step: Any) -> Any:
    """Returns what a draft model pays to run a step of this price too. A draft head needs only the target's states."""
    return 0 if shapes.draft_head else shapes.draft_cost * step


def proposing_cost(shapes: Shapes, rows: int, passes: int) -> float:
    return float(passes * shapes.draft_cost * step_cost(shapes, rows, rows))


def _padded(sizes: Any, buckets: list[int]) -> Any:
    if isinstance(sizes, int):  # which is many times quicker without NumPy
        return bucket_for(min(sizes, buckets[-1]), buckets)
    return np.take(buckets, np.searchsorted(buckets, sizes), mode="clip")


class DraftBudget:
    """Holds the `credit` that pays for drafts. Each step adds its allowance, and what its accepted drafts saved.

    So from the start on, drafts lose at most the allowance and the `stake`, which pays for one request's first trial.
    The credit has a `limit`, so that old gains cannot pay for a long run of losses.
    """

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        alone = cost_with_drafts(shapes, 1, 1, shapes.drafts, 1)
        verifying = alone - step_cost(shapes, 1, 1)
        self._trial_step = verifying + following_cost(shapes, alone) + proposing_cost(shapes, 1, shapes.drafts)
        self._full_step = step_cost(shapes, shapes.max_num_batched_tokens, shapes.rows)
        self.stake = float(TRIAL_STEPS * self._trial_step + following_cost(shapes, self._full_step))
        self.limit = self.stake + float(self._full_step) + self.reserve_for(shapes.context)
        self.credit = self.stake

    def reserve_for(self, backlog: int) -> float:
        """Returns what a draft model needs to follow so many more prompt tokens, and then to finish its trial."""
        shapes = self._shapes
        following = following_cost(shapes, -(-backlog // shapes.max_num_batched_tokens) * self._full_step)
        return float(following + (not shapes.draft_head) * (TRIAL_STEPS - 1) * self._trial_step)

    def spend(self, cost: float) -> None:
        self.credit -= cost

    def settle(self, step: Step) -> None:
        """An accepted draft is worth what each of the step's other tokens cost."""
        tokens = step.work.tokens - step.work.drafts
        plain = float(step_cost(self._shapes, tokens, step.work.rows))
        self.credit = min(self.credit + plain * (ALLOWANCE + step.accepted / tokens), self.limit)
