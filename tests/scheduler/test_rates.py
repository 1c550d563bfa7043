"""What the engine learns of its own speed."""

import pytest

from jaxserve.core.cost_model import StepModel
from jaxserve.core.step_stats import DECODE, Step, Work
from jaxserve.scheduler.rates import StepRates


def seconds_of(decodes, prompt_tokens):
    return 0.004 + 0.0002 * decodes + 0.0001 * prompt_tokens


def with_a_pause(times):
    """The host is held up in one step. The next ran meanwhile, and so seems to take no time."""
    return [*times[:20], 1.0, 0.0001, *times[22:]]


def test_a_pause_of_the_host_hardly_moves_the_forecast_of_a_step():
    rates = StepRates()
    sizes = [(1 + number % 16, number % 3 * 40) for number in range(90)]
    for (decodes, prompt), seconds in zip(sizes, with_a_pause([seconds_of(*size) for size in sizes]), strict=True):
        work, slots = Work(tokens=decodes + prompt), DECODE * decodes
        rates.observe(
            Step(end=0, seconds=seconds, work=work, padding=0, slots=slots, victims=(), waiting=0, pages_used=0)
        )
    costs = rates.costs()
    assert costs.of_decodes(16) == pytest.approx(seconds_of(16, 0), rel=0.1)
    assert costs.of_prompt(200, budget=80) == pytest.approx(2 * seconds_of(0, 80) + seconds_of(0, 40), rel=0.1)


def test_a_pause_of_the_host_hardly_moves_the_time_of_a_bucket():
    work = Work(token_bucket=16)
    model = StepModel([(work, seconds) for seconds in with_a_pause([0.01] * 64)])
    assert model.seconds(work) == pytest.approx(0.01, rel=0.1)
