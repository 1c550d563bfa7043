"""A line in the log every few seconds, while there is load."""

import asyncio
import logging
import time
from typing import NoReturn

from jaxserve.server.metrics import Metrics

logger = logging.getLogger(__name__)

INTERVAL = 5  # seconds
_TOTALS = "prompt_tokens", "cached_prompt_tokens", "generated_tokens", "preemptions"


async def log_status(metrics: Metrics) -> NoReturn:
    before, then = [0.0] * len(_TOTALS), time.monotonic()
    while True:
        await asyncio.sleep(INTERVAL)
        totals = metrics.totals(*_TOTALS)
        prompt, cached, generated, preemptions = (total - old for total, old in zip(totals, before, strict=True))
        now, engine = time.monotonic(), metrics.engine
        if engine and (generated or engine.busy):
            stats = engine.stats()
            fields = {
                "running": stats.running,
                "waiting": stats.waiting,
                "prompt_tokens_per_s": round(prompt / (now - then), 1),
                "generated_tokens_per_s": round(generated / (now - then), 1),
                "pool_use": round(stats.pages_used / stats.pages_total, 3),
                "prefix_hits": round(cached / max(prompt, 1), 3),
                "preemptions": round(preemptions),
            }
            logger.info("Status", extra={"fields": fields})
        before, then = totals, now
