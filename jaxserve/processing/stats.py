"""Records the times and token counts of calls. The output processor writes them, for the metrics and the log."""

import time
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field

from jaxserve.core.messages import EngineOutput
from jaxserve.core.params import Prompt

call_deadline = ContextVar[float | None]("call_deadline", default=None)  # which a protocol that has deadlines sets


@dataclass(slots=True)
class CallRecord:
    """Says whose call this is, and how far its requests have got. Times are on the monotonic clock."""

    request_id: str
    tenant: str = ""
    arrived_at: float = field(default_factory=time.monotonic)
    deadline: float | None = field(default_factory=call_deadline.get)
    submitted_at: float = 0  # when all of its prompts had been processed
    first_token_at: float | None = None
    first_prompt: Prompt | None = None
    prompt_tokens: int = 0  # of the prompts that have had a first token
    cached_tokens: int = 0
    completion_tokens: int = 0
    weights_version: int = 0  # of the weights that made its latest output


@dataclass(slots=True)
class IterationStats:
    """What one step of an engine added to the latencies and token counts of all calls."""

    first_token_seconds: list[float] = field(default_factory=list)
    queue_seconds: list[float] = field(default_factory=list)
    inter_token_seconds: list[float] = field(default_factory=list)
    tenant_tokens: Counter[str] = field(default_factory=Counter)  # computed for each
    late_refusals: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def add_first_token(self, record: CallRecord, prompt_tokens: int, output: EngineOutput, now: float) -> None:
        """Counts a request's first token, both here and in the record of its call."""
        self.first_token_seconds.append(now - record.arrived_at)
        self.queue_seconds.append(max(output.admitted_at - record.submitted_at, 0))
        for totals in self, record:
            totals.prompt_tokens += prompt_tokens
            totals.cached_tokens += output.cached_tokens
        record.first_token_at = record.first_token_at or now
