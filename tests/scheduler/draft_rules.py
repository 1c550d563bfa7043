"""The invariant of drafts' cost, kept from the plans and from what the fake device accepted."""

from jaxserve.scheduler import draft_costs
from jaxserve.scheduler.draft_costs import DraftBudget, step_cost

PROMISED = 0.05
EVERY_STEP = 0.03  # of that, for a draft head's KV and for errors in the prices


class DraftRules:
    def __init__(self, world):
        self.world, self.budget = world, DraftBudget(world.shapes)
        self.plain = self.lost = 0.0  # the price of all steps without their drafts, and what drafts cost, less gains
        self.accepted, self.token_price = 0, 0.0

    def check_cost(self, plan):
        """Called as each plan is made, which is after the device has sampled the one before."""
        shapes, accepted = self.world.shapes, self.world.device.accepted
        self.lost -= (accepted - self.accepted) * self.token_price
        self.accepted = accepted
        if not (shapes.drafts and plan.rows):
            return
        tokens, drafts = sum(row.count + row.padding for row in plan.rows), sum(row.drafts for row in plan.rows)
        plain = step_cost(shapes, tokens, len(plan.rows))
        cost = step_cost(shapes, tokens + drafts, len(plan.rows) + drafts) + draft_costs.DRAFT_COST * drafts
        if plan.work.drafting and not shapes.draft_head:
            cost += shapes.draft_cost * cost
        for offset in range(plan.work.lookahead):
            rows = sum(row.lookahead > offset for row in plan.rows)
            cost += shapes.draft_cost * step_cost(shapes, rows, rows)
        self.lost += cost - plain
        self.plain += plain
        self.token_price = plain / tokens
        assert self.lost - (PROMISED - EVERY_STEP) * self.plain <= self.budget.stake + 1e-6, "drafts cost too much"
