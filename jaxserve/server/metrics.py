"""Keeps the Prometheus series, which docs/monitoring.md lists, and logs a summary of them under load."""

import asyncio
import logging
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NoReturn

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from jaxserve.core.messages import EngineOutputs
from jaxserve.engine_client.client import EngineClient
from jaxserve.processing.stats import IterationStats
from jaxserve.server.tenant_metrics import TenantMetrics

logger = logging.getLogger(__name__)

STATUS_SECONDS = 5  # between two summaries in the log
PROTOCOLS = "grpc", "openai", "responses", "anthropic", "vllm", "jetstream", "handoff"
CODES = (
    "OK",
    "CANCELLED",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "UNIMPLEMENTED",
    "UNAVAILABLE",
    "INTERNAL",
)
SECONDS = [float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 1.5, 2, 3, 5, 7)]
SHARES = [0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.99, 1]

disable_created_metrics()


class Metrics:
    def __init__(self) -> None:
        self.engine: EngineClient | None = None  # once one has started
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        histogram = partial(Histogram, namespace="jaxserve", registry=self.registry, buckets=SECONDS)
        counter = partial(Counter, namespace="jaxserve", registry=self.registry)
        self.ready = Gauge("jaxserve_ready", "1 while the server takes new requests", registry=self.registry)
        self.held = Gauge("jaxserve_request_memory_bytes", "What calls hold in the front", registry=self.registry)
        self.stored = Gauge("jaxserve_response_store_bytes", "What stored responses hold", registry=self.registry)
        self._first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token")
        self._inter_token = histogram("inter_token_latency_seconds", "Between a sample's tokens")
        self._queue_time = histogram("queue_time_seconds", "From joining the queue to getting a slot")
        self.duration = histogram("request_duration_seconds", "From arrival to the last message, of calls that succeed")
        self.requests = counter("requests", "Calls to generate or to no route, by how they ended", ["protocol", "code"])
        self.unauthenticated = counter("unauthenticated", "Calls refused for a missing or wrong key")
        self._late = counter("late_refusals", "Calls refused since they would miss a deadline or --target-ttft-ms")
        self.tenants = TenantMetrics(self.registry, SECONDS)
        self._prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that have had a first token")
        self._cached_tokens = counter("cached_prompt_tokens", "Those of them that came from the prefix cache")
        self.restarts = counter("engine_restarts", "Engines started after the first")
        self._generated = counter("generated_tokens", "Tokens sampled")
        self._step_time = histogram("step_seconds", "A step's time")
        self._fill = histogram("batch_fill_ratio", "A step's rows over the slots", buckets=SHARES)
        self._computed = counter("computed_tokens", "Tokens that steps computed, padding included")
        self._padding = counter("padding_tokens", "Those of them that only filled a bucket or a static batch")
        self._drafts = counter("draft_tokens", "Drafts that steps tried")
        self._accepted = counter("accepted_draft_tokens", "Those of them that were right")
        for labels in product(PROTOCOLS, CODES):  # a series that starts at 1 hides that event from `rate`
            self.requests.labels(*labels)

    def observe(self, outputs: EngineOutputs, iteration: IterationStats) -> None:
        for histogram, values in (
            (self._first_token, iteration.first_token_seconds),
            (self._queue_time, iteration.queue_seconds),
            (self._inter_token, iteration.inter_token_seconds),
        ):
            for seconds in values:
                histogram.observe(seconds)
        self.tenants.count_tokens(iteration.tenant_tokens)
        self._late.inc(iteration.late_refusals)
        if iteration.prompt_tokens:
            self._prompt_tokens.inc(iteration.prompt_tokens)
            self._cached_tokens.inc(iteration.cached_tokens)
        if (step := outputs.step) and self.engine:
            self._generated.inc(sum(len(output.tokens) for output in outputs.outputs))
            self._step_time.observe(step.seconds)
            self._fill.observe(step.work.rows / self.engine.ready.shapes.slots)
            self._computed.inc(step.work.token_bucket)
            self._padding.inc(step.work.token_bucket - step.work.tokens + step.padding)
            self._drafts.inc(step.work.drafts)
            self._accepted.inc(step.accepted)

    def collect(self) -> Iterator[Metric]:
        """Yields the series that are read from the engines' last figures."""
        if (engine := self.engine) is None:
            return
        stats = engine.stats()
        shapes = engine.ready.shapes
        for name, help, count in (
            ("preemptions", "Samples sent back to the queue", stats.preemptions),
            ("pages_swapped_in", "Pages copied back from the swap space", stats.pages_swapped_in),
            ("adapters_paged_in", "Adapters copied to the devices", stats.adapters_paged_in),
            ("compilations_after_warmup", "Always 0 on a sound server", stats.compilations_after_warmup),
        ):
            yield CounterMetricFamily(f"jaxserve_{name}", help, count)
        for name, help, count in (
            ("requests_running", "Samples that have a slot", stats.running),
            ("requests_waiting", "Samples that wait for one", stats.waiting),
            ("max_waiting", "--max-waiting", engine.model.start.options.max_waiting),
            ("slots", "--max-num-seqs, over all replicas", engine.slots),
            ("replicas_up", "Engines that are running", engine.replicas_up),
            ("adapters", "Adapters that requests may ask for", len(engine.model.adapters.names)),
            ("pool_pages", "Pages in the KV pool", stats.pages_total),
        ):
            yield GaugeMetricFamily(f"jaxserve_{name}", help, count)
        started, unstarted = engine.samples_by_tenant()
        yield self.tenants.gauge("requests_running", "Samples that have had a first token", started)
        yield self.tenants.gauge("requests_waiting", "Samples that wait for one", unstarted)
        pages = GaugeMetricFamily("jaxserve_pages", "Held by requests, cached, or in the swap space", labels=["state"])
        for state, count in ("used", stats.pages_used), ("cached", stats.pages_cached), ("host", stats.pages_on_host):
            pages.add_metric([state], count)
        yield pages
        handoffs = CounterMetricFamily("jaxserve_handoffs", "A decode server's prompts", labels=["outcome"])
        for outcome, count in engine.handoff_outcomes.items():
            handoffs.add_metric([outcome], count)
        yield handoffs
        kernels = GaugeMetricFamily("jaxserve_kernel_info", "1 for what runs each op", labels=["op", "backend"])
        for op, backend in engine.ready.kernels.items():
            kernels.add_metric([op, backend], 1)
        yield kernels

        model = {"model_name": engine.model.name}
        pool = {"block_size": str(shapes.page_size), "num_gpu_blocks": str(stats.pages_total)}
        for name, labels, value in (
            ("num_requests_running", model, stats.running),
            ("num_requests_waiting", model, stats.waiting),
            ("kv_cache_usage_perc", model, stats.pages_used / stats.pages_total),
            ("cache_config_info", pool, 1),
        ):
            family = GaugeMetricFamily(f"vllm:{name}", "For routers that read vLLM's series", labels=list(labels))
            family.add_metric(list(labels.values()), value)
            yield family


class CounterReader:
    """Reads by how much some counters have risen since its last reading."""

    def __init__(self, metrics: Metrics, *counters: str) -> None:
        self._registry = metrics.registry
        self._totals = dict.fromkeys((f"jaxserve_{name}_total" for name in counters), 0.0)
        self.read_at = time.monotonic()

    def read(self) -> tuple[float, list[float]]:
        """Returns the seconds that have passed, and the rise of each counter."""
        samples = {sample.name: sample.value for family in self._registry.collect() for sample in family.samples}
        seconds = time.monotonic() - self.read_at
        rises = [samples.get(name, 0) - total for name, total in self._totals.items()]
        self._totals = {name: samples.get(name, 0) for name in self._totals}
        self.read_at += seconds
        return seconds, rises


async def log_status(metrics: Metrics) -> NoReturn:
    counters = CounterReader(metrics, "prompt_tokens", "cached_prompt_tokens", "generated_tokens", "preemptions")
    while True:
        await asyncio.sleep(STATUS_SECONDS)
        seconds, (prompt, cached, generated, preemptions) = counters.read()
        engine = metrics.engine
        if engine and (generated or engine.busy):
            stats = engine.stats()
            fields = {
                "running": stats.running,
                "waiting": stats.waiting,
                "prompt_tokens_per_s": round(prompt / seconds, 1),
                "generated_tokens_per_s": round(generated / seconds, 1),
                "pool_use": round(stats.pages_used / stats.pages_total, 3),
                "prefix_hits": round(cached / max(prompt, 1), 3),
                "preemptions": round(preemptions),
            }
            logger.info("Status", extra={"fields": fields})
