"""Refuses a new request that would be late, so that under overload the device works only for those that are in time.

What other requests add to its time is its delay. The forecast of that gets a margin for the errors of recent ones, and
must then fit the time that the request has to spare. An idle engine refuses nothing.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from jaxserve.core.messages import EngineOutput
from jaxserve.scheduler.forecast import Forecast, Forecaster
from jaxserve.scheduler.rates import OutputLengths
from jaxserve.scheduler.request import Request

# Under overload every request is accepted near its limit, and an error is learned of only a whole queue later. A late
# request wastes all its work, while a somewhat shorter queue wastes none. So the margin never falls to 1.
LEAST_MARGIN, MOST_MARGIN = 1.2, 3.0
ERRORS_KEPT = 64
TELLING_DELAY = 0.2  # of a request's time to spare; the error of a smaller forecast would be mostly noise
LEAST_RETRY, MOST_RETRY = 0.1, 60.0  # seconds


class Limit(NamedTuple):
    """Says that a request must have so many tokens within so many seconds of its arrival."""

    forecast: Forecast
    tokens: int
    seconds: float

    @property
    def delay(self) -> float:
        return self.forecast.delay(self.tokens)

    @property
    def spare(self) -> float:
        return self.seconds - self.forecast.alone.seconds(self.tokens)


class Margin:
    """Learns by how much real delays exceed their forecasts, for one kind of limit."""

    def __init__(self) -> None:
        self.factor = LEAST_MARGIN
        self.watched: dict[int, tuple[Request, Forecast]] = {}  # by id
        self._errors = deque([LEAST_MARGIN], maxlen=ERRORS_KEPT)

    def lateness(self, limit: Limit) -> float:
        return self.factor * limit.delay - limit.spare

    def watch(self, request: Request, limit: Limit) -> None:
        if limit.delay > TELLING_DELAY * limit.spare:
            self.watched[request.spec.id] = request, limit.forecast

    def observe(self, id: int, now: float) -> None:
        if id not in self.watched:
            return
        request, forecast = self.watched.pop(id)
        tokens = len(request.tokens) - len(request.spec.prompt)
        error = (now - request.arrival - forecast.alone.seconds(tokens)) / max(forecast.delay(tokens), 1e-9)
        if tokens or error > 1:  # one that left before its first token shows only that the wait was at least so long
            self._errors.append(error)
            large_error = sorted(self._errors)[len(self._errors) * 19 // 20]
            self.factor = min(max(large_error, LEAST_MARGIN), MOST_MARGIN)


class Deadlines:
    def __init__(self, forecaster: Forecaster, lengths: OutputLengths, *, enabled: bool) -> None:
        self._forecaster = forecaster
        self._lengths = lengths
        self._enabled = enabled
        self._first_token = Margin()
        self._last_token = Margin()

    def retry_seconds(self, request: Request) -> float:
        """Returns 0 if a new request can be in time, and otherwise how much too late it would be."""
        limits = self._limits(request)
        if (lateness := max((margin.lateness(limit) for margin, limit in limits), default=0)) > 0:
            return min(max(lateness, LEAST_RETRY), MOST_RETRY)
        for margin, limit in limits:
            margin.watch(request, limit)
        return 0

    def rules_out(self, request: Request) -> bool:
        """Says whether a request would be late even if another server computed its prompt in no time."""
        request.expected_prompt = 1
        return any(margin.lateness(limit) > 0 for margin, limit in self._limits(request))

    def _limits(self, request: Request) -> list[tuple[Margin, Limit]]:
        spec = request.spec
        if not (self._enabled and spec.has_deadline and (forecast := self._forecaster.forecast(request))):
            return []
        limits = []
        if spec.first_token_by is not None and forecast.queues:  # or no retry could do better
            limits.append((self._first_token, Limit(forecast, 1, spec.first_token_by - request.arrival)))
        if spec.last_token_by is not None:
            limit = Limit(forecast, self._lengths.at_least(request), spec.last_token_by - request.arrival)
            # The length is a guess from others' outputs. It is not held against a request that waits for nobody, nor
            # against one whose caller must expect less, since even an idle engine could not make so much in time.
            if not forecast.queues or limit.spare < 0:
                limit = limit._replace(tokens=request.least_output)
            limits.append((self._last_token, limit))
        return limits

    def note_outputs(self, outputs: Sequence[EngineOutput], now: float) -> None:
        for output in outputs if self._first_token.watched else ():
            self._first_token.observe(output.id, now)
        self._forecaster.refresh()

    def note_end(self, request: Request, now: float) -> None:
        self._first_token.observe(request.spec.id, now)
        self._last_token.observe(request.spec.id, now)
        self._forecaster.refresh()
