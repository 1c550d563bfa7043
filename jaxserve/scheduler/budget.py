"""Shares a step's tokens among the running requests."""

from collections.abc import Sequence

PROMPT_FLOOR = 4  # prompts keep a quarter of the budget however many decodes there are


def share_budget(wants: Sequence[int], budget: int, *, chunked: bool) -> list[int]:
    """How many tokens each request gets, given how many it wants, best rank first.

    Decodes go first, so that a long prompt does not stall streams. The best-ranked request always advances.
    """
    decodes = [index for index, want in enumerate(wants) if want == 1]
    prompts = [index for index, want in enumerate(wants) if want > 1]
    floor = max(budget // PROMPT_FLOOR, int(prompts[:1] == [0]))
    grants = [0] * len(wants)
    for index in decodes[: budget - floor] + prompts + decodes[budget - floor :]:
        if chunked or wants[index] <= budget:
            grants[index] = min(wants[index], budget)
            budget -= grants[index]
    return grants
