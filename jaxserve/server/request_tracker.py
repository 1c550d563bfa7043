"""One call that generates, from its arrival to its last byte: what the metrics and the log say of it."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any

from jaxserve.config.options import Options
from jaxserve.core.chat import Chat
from jaxserve.core.messages import EngineOutput
from jaxserve.core.params import Prompt, SamplingParams, check_labels
from jaxserve.engine_client.client import EngineClient
from jaxserve.engine_client.stream import OutputStream
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.memory_budget import current_account
from jaxserve.processing.sequence_state import SequenceState
from jaxserve.server.metrics import Metrics
from jaxserve.text.tokenizer import USUAL, Encoding
from jaxserve.utils import limits
from jaxserve.utils.errors import Error

logger = logging.getLogger(__name__)

LOGGED_PROMPT = 2000  # characters

type Estimate = Callable[[ProcessedRequest], Awaitable[None]]  # reserves what a protocol's reply to the job will hold


class RequestTracker:
    def __init__(
        self,
        protocol: str,
        tenant: str,
        request_id: str,
        engine: Callable[[], EngineClient],
        metrics: Metrics,
        options: Options,
    ) -> None:
        self.tenant = tenant
        self.request_id = request_id or uuid.uuid4().hex
        self._protocol, self._engine, self._metrics, self._logging = protocol, engine, metrics, options.log_requests
        self._arrived = self._submitted = time.monotonic()
        self._last_token: dict[int, float] = {}  # its time, by the engine's id of a sample
        self._prompt_tokens = self._cached_tokens = self._generated = 0
        self._notes: dict[str, Any] = {}

    @property
    def engine(self) -> EngineClient:
        return self._engine()

    @asynccontextmanager
    async def generate(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        *,
        priority: int = 0,
        cache_salt: str = "",
        encoding: Encoding = USUAL,
        estimate: Estimate | None = None,
    ) -> AsyncIterator[OutputStream]:
        """The prompts enter all together or not at all. Leaving the block, for any reason, frees them."""
        with self.open(await self.accept(prompts, params, priority, cache_salt, encoding, estimate)) as stream:
            yield stream

    async def accept(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        priority: int,
        cache_salt: str,
        encoding: Encoding = USUAL,
        estimate: Estimate | None = None,
    ) -> list[ProcessedRequest]:
        engine = self._accepted_by = self.engine
        check_labels(self.request_id, priority, cache_salt)
        jobs: list[ProcessedRequest] = []
        for prompt in prompts:
            if jobs:
                await asyncio.sleep(0)  # a short prompt is tokenized on the event loop, and there may be thousands
            jobs.append(await engine.accept(prompt, params, priority, cache_salt, encoding, self.tenant))
            if estimate:
                await estimate(jobs[-1])
        if self._logging == "prompts":
            first = prompts[0].messages if isinstance(prompts[0], Chat) else prompts[0]
            self._notes["prompt"] = str(first[:LOGGED_PROMPT])[:LOGGED_PROMPT]
        self._submitted = time.monotonic()
        await engine.updates.wait_for_turn()
        return jobs

    def open(self, jobs: Sequence[ProcessedRequest]) -> AbstractContextManager[OutputStream]:
        """What has been accepted may enter even if a drain has begun since."""
        return self._accepted_by.open(jobs, self.request_id, self._observe)

    def _observe(self, sample: SequenceState, event: EngineOutput) -> None:
        metrics, now = self._metrics, time.monotonic()
        if (last := self._last_token.get(event.id)) is not None:
            metrics.inter_token.observe(now - last)
        elif sample.index == 0:
            metrics.first_token.observe(now - self._arrived)
            metrics.queue_time.observe(max(event.admitted_at - self._submitted, 0))
            metrics.prompt_tokens.inc(sample.prompt_tokens)
            metrics.cached_tokens.inc(event.cached_tokens)
            self._prompt_tokens += sample.prompt_tokens
            self._cached_tokens += event.cached_tokens
            self._notes.setdefault("ttft_ms", round(1000 * (now - self._arrived), 1))
        self._last_token[event.id] = now
        self._generated += len(event.tokens)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        seconds, code = time.monotonic() - self._arrived, "OK"
        if isinstance(error, asyncio.CancelledError):
            error = current_account().cause or error
        if isinstance(error, Error):
            code, self._notes["error"] = error.code, str(error)
        elif error:
            code = "CANCELLED" if isinstance(error, ConnectionError) or not isinstance(error, Exception) else "INTERNAL"
        else:
            self._metrics.duration.observe(seconds)
        self._metrics.requests.labels(self._protocol, code).inc()
        if self._logging != "off":
            fields = {"request_id": self.request_id[: limits.LABEL_CHARACTERS], "protocol": self._protocol}
            fields |= {"code": code}
            sizes = {"prompt_tokens": self._prompt_tokens, "cached_tokens": self._cached_tokens}
            sizes |= {"completion_tokens": self._generated, "ms": round(1000 * seconds)}
            logger.info("Request", extra={"fields": fields | sizes | self._notes})
