"""Keeps the Prometheus series that have a `tenant` label. Its values are names, which show no key."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from jaxserve.processing.stats import CallRecord
from jaxserve.processing.tenants import ANONYMOUS

MOST_TENANTS = 256  # with series of their own, since an authority may sign any number of certificates
OTHERS = "others"


class TenantMetrics:
    def __init__(self, registry: CollectorRegistry, seconds: list[float]) -> None:
        """`seconds` are the bounds of the histogram."""
        self._labels: dict[str, str] = {}  # by tenant
        self._requests = Counter("jaxserve_tenant_requests", "Calls, by ending", ["tenant", "code"], registry=registry)
        self._tokens = Counter("jaxserve_tenant_tokens", "Tokens computed", ["tenant"], registry=registry)
        self._first_token = Histogram(
            "jaxserve_tenant_time_to_first_token_seconds",
            "A call's TTFT",
            ["tenant"],
            registry=registry,
            buckets=seconds,
        )
        self._label("")

    def count_call(self, record: CallRecord, code: str) -> None:
        label = self._label(record.tenant)
        self._requests.labels(label, code).inc()
        if record.first_token_at is not None:
            self._first_token.labels(label).observe(record.first_token_at - record.arrived_at)

    def count_tokens(self, by_tenant: Mapping[str, int]) -> None:
        for tenant, tokens in by_tenant.items():
            self._tokens.labels(self._label(tenant)).inc(tokens)

    def gauge(self, name: str, help: str, by_tenant: Mapping[str, int]) -> Metric:
        totals = dict.fromkeys([*self._labels.values(), *map(self._label, by_tenant)], 0)
        for tenant, count in by_tenant.items():
            totals[self._label(tenant)] += count
        family = GaugeMetricFamily(f"jaxserve_tenant_{name}", help, labels=["tenant"])
        for label, total in totals.items():
            family.add_metric([label], total)
        return family

    def _label(self, tenant: str) -> str:
        if tenant not in self._labels and len(self._labels) < MOST_TENANTS:
            label = self._labels[tenant] = tenant or ANONYMOUS
            for code in "OK", "RESOURCE_EXHAUSTED":  # a series that starts at 1 hides that event from `rate`
                self._requests.labels(label, code)
            self._tokens.labels(label)
            self._first_token.labels(label)
        return self._labels.get(tenant, OTHERS)
