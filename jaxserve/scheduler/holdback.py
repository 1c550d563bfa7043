"""Holds a cold request back for a moment, if it would evict conversations that are about to return.

In a small pool, a queue of cold requests otherwise takes each conversation's pages as soon as its turn ends, and no
request is ever warm. The wait is bounded by the request's own prefill time, and the device is never left idle for it.
"""

import math

from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.kv.manager import KVCacheManager
from jaxserve.scheduler.kv.retention import Retention
from jaxserve.scheduler.queue import WaitingQueue
from jaxserve.scheduler.rates import StepRates
from jaxserve.scheduler.request import Request

MOST_HELD = 3  # times the request's own prefill time


class Holdback:
    def __init__(
        self, shapes: Shapes, waiting: WaitingQueue, kv_cache: KVCacheManager, retention: Retention, rates: StepRates
    ) -> None:
        self._budget = shapes.max_num_batched_tokens
        self._waiting = waiting
        self._kv_cache = kv_cache
        self._retention = retention
        self._rates = rates

    def holds(self, request: Request, lacking_pages: int, now: float) -> bool:
        """Says whether the head should wait, though it fits. It never does at another tenant's expense."""
        pool = self._kv_cache.pool
        cold = request.expected_hit < request.expected_prompt and not request.started
        evicts_claims = lacking_pages > pool.available - len(pool.spared)
        if not (cold and evicts_claims and self._waiting.is_one_tenants_backlog and (costs := self._rates.costs())):
            return False
        tokens = request.expected_prompt
        seconds = MOST_HELD * (math.ceil(tokens / self._budget) * costs.fixed + tokens * costs.prompt_token)
        if self._retention.conversations.returns_within(seconds) < 1:
            return False
        request.held_until = min(request.held_until, now + seconds)
        return now < request.held_until
