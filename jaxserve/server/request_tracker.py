"""Observes each call that generates, from its arrival to its last byte, for the metrics, the log and a drain."""

import asyncio
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxserve.core.chat import Chat
from jaxserve.core.pooling import PoolingInput
from jaxserve.processing.memory_budget import current_account
from jaxserve.processing.stats import CallRecord
from jaxserve.server.metrics import Metrics
from jaxserve.utils import limits
from jaxserve.utils.errors import Error

logger = logging.getLogger(__name__)

LOGGED_PROMPT = 2000  # characters


class RequestTracker:
    def __init__(self, metrics: Metrics, log_requests: str) -> None:
        self.in_flight = 0  # what a drain waits for
        self._metrics = metrics
        self._log_requests = log_requests

    @contextmanager
    def track(self, protocol: str, tenant: str, request_id: str = "") -> Iterator[CallRecord]:
        """Goes round the whole of a call, and gives the record that `EngineClient.generate` fills in."""
        record = CallRecord(request_id or uuid.uuid4().hex, tenant)
        with self.delay_drain():
            try:
                yield record
            except BaseException as error:
                cause = current_account().cause if isinstance(error, asyncio.CancelledError) else None
                self._finish(protocol, record, cause or error)
                raise
            self._finish(protocol, record, None)

    def record_refusal(self, protocol: str, error: Error) -> None:
        """Counts and logs a call that reached no handler."""
        self._finish(protocol, CallRecord(uuid.uuid4().hex), error)

    @contextmanager
    def delay_drain(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    def _finish(self, protocol: str, record: CallRecord, error: BaseException | None) -> None:
        seconds = time.monotonic() - record.arrived_at
        code = _status_code(error)
        if error is None:
            self._metrics.duration.observe(seconds)
        self._metrics.requests.labels(protocol, code).inc()
        self._metrics.tenants.count_call(record, code)
        if self._log_requests == "off":
            return
        fields: dict[str, Any] = {
            "request_id": record.request_id[: limits.LABEL_CHARACTERS],
            "protocol": protocol,
            "code": code,
            "prompt_tokens": record.prompt_tokens,
            "cached_tokens": record.cached_tokens,
            "completion_tokens": record.completion_tokens,
            "ms": round(1000 * seconds),
        }
        if record.tenant:
            fields["tenant"] = record.tenant
        if self._log_requests == "prompts" and (prompt := record.first_prompt) is not None:
            shown = prompt.content if isinstance(prompt, PoolingInput) else prompt
            parts = shown.messages if isinstance(shown, Chat) else shown
            fields["prompt"] = str(parts[:LOGGED_PROMPT])[:LOGGED_PROMPT]
        if record.first_token_at is not None:
            fields["ttft_ms"] = round(1000 * (record.first_token_at - record.arrived_at), 1)
        if isinstance(error, Error):
            fields["error"] = str(error)
        logger.info("Request", extra={"fields": fields})


def _status_code(error: BaseException | None) -> str:
    if error is None:
        return "OK"
    if isinstance(error, Error):
        return error.code
    return "CANCELLED" if isinstance(error, ConnectionError) or not isinstance(error, Exception) else "INTERNAL"
