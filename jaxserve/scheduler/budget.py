"""Shares a step's tokens among the running requests."""

from collections.abc import Sequence

PROMPT_FLOOR = 4  # prompts keep a quarter of the budget however many decodes there are


def share_budget(wants: Sequence[int], budget: int, prompt_room: int, *, chunked: bool) -> list[int]:
    """How many tokens each request gets, given how many it wants, best rank first.

    Decodes go first, so that a long prompt does not stall streams. Prompts get at most `prompt_room` between them,
    which is at least 1. The best-ranked request always advances.
    """
    decodes = [index for index, want in enumerate(wants) if want == 1]
    prompts = [index for index, want in enumerate(wants) if want > 1]
    floor = max(min(budget // PROMPT_FLOOR, prompt_room), int(prompts[:1] == [0]))
    ahead, behind = decodes[: budget - floor], decodes[budget - floor :]
    grants = [0] * len(wants)
    for index in ahead:
        grants[index] = 1
    budget -= len(ahead)
    for index in prompts:
        if chunked or wants[index] <= budget:
            grants[index] = min(wants[index], budget, prompt_room)
            budget -= grants[index]
            prompt_room -= grants[index]
    for index in behind[:budget]:
        grants[index] = 1
    return grants
