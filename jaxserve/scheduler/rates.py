"""What the engine has measured of itself: how long its steps take, and how long its outputs are."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from jaxserve.core.step_stats import DECODE, Step
from jaxserve.scheduler.request import Request

KEPT = 128  # outputs, and steps of each kind
REFIT = 8  # steps between fits, and before the first
USUAL_OUTPUT = 128  # tokens, until an output has ended
MEMORY = 0.99  # the share of a running mean that outlasts a step


class OutputLengths:
    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=KEPT)
        self.usual = USUAL_OUTPUT

    def observe(self, request: Request) -> None:
        if request.spec.stop_ids and (length := len(request.tokens) - len(request.spec.prompt)):
            self._recent.append(length)
            self.usual = sum(self._recent) // len(self._recent)

    def expected(self, request: Request) -> int:
        """Returns how many more tokens a request is likely to make."""
        return min(request.most_output, self.usual) if request.spec.stop_ids else request.most_output

    def at_least(self, request: Request) -> int:
        """Returns a length that three outputs in four reach, so that a generous `max_tokens` is held against nobody."""
        short = sorted(self._recent)[len(self._recent) // 4] if self._recent else 1
        return min(request.most_output, max(short, request.least_output))


class StepCosts(NamedTuple):
    """The seconds of a step, as a sum of three parts."""

    fixed: float
    decode: float
    prompt_token: float

    def of_decodes(self, count: float) -> float:
        return self.fixed + self.decode * count

    def of_prompt(self, tokens: int, budget: int) -> float:
        """Returns the seconds in which an empty engine computes a prompt, in steps of `budget` tokens."""
        return math.ceil(tokens / budget) * self.fixed + tokens * self.prompt_token


class StepRates:
    """Fits `StepCosts` to recent steps. Unlike `StepModel` it is linear, so it can price a whole queue at once."""

    def __init__(self) -> None:
        self.prompt_tokens_a_step = 0.0  # that have lately run beside decodes
        self.tokens_a_decode = 1.0  # which accepted drafts raise
        # Steps with prompts are kept apart, so that a long run of decodes does not push them all out.
        self._steps = [deque[tuple[int, int, int, float]](maxlen=KEPT) for _ in range(2)]
        self._unfitted = 0
        self._costs: StepCosts | None = None

    def observe(self, step: Step) -> None:
        decodes = step.slots.count(DECODE)
        prompt_tokens = step.work.tokens - step.work.drafts - decodes
        if step.seconds > 0:
            self._steps[prompt_tokens > 0].append((1, decodes, prompt_tokens, step.seconds))
            self._unfitted += 1
        if decodes:
            self.prompt_tokens_a_step += (1 - MEMORY) * (prompt_tokens - self.prompt_tokens_a_step)
            self.tokens_a_decode += (1 - MEMORY) * (1 + step.accepted / decodes - self.tokens_a_decode)

    def costs(self) -> StepCosts | None:
        """Returns the fit, or None while too little has been measured."""
        if self._unfitted >= REFIT:
            self._unfitted = 0
            self._costs = _fit(np.array([*self._steps[0], *self._steps[1]]))
        return self._costs


def _fit(steps: np.ndarray) -> StepCosts:
    """Fits rows of the three sizes and the seconds, with no negative part.

    An error counts relative to its step's time, so that a pause of the machine weighs little. The step after a pause
    seems to take no time, since it ran meanwhile, and would outweigh all others. So none weighs more than the median.
    """
    seconds = steps[:, 3]
    units = np.maximum(seconds, np.median(seconds))
    terms = steps[:, :3] / units[:, None]
    scale = np.maximum(terms.max(axis=0), 1e-9)
    while (parts := np.linalg.lstsq(terms / scale, seconds / units)[0]).min() < -1e-9:
        terms[:, parts.argmin()] = 0
    return StepCosts(*np.maximum(parts / scale, 0).tolist())
