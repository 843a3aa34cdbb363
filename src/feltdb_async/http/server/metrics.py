"""Prometheus metrics. Labels are route templates and statuses, so requests cannot increase their cardinality."""

from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Final

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.requests import Request
from starlette.responses import Response

type Endpoint = Callable[[Request], Awaitable[Response]]

_BUCKETS: Final = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10)


class Metrics:
    def __init__(self) -> None:
        # A separate registry, because a host application may mount several stores and have its own metrics.
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._revision = Gauge("feltdb_revision", "The store's latest revision.", registry=registry)
        self._requests = Histogram(
            "feltdb_request_seconds",
            "Time until the response starts.",
            ("method", "route", "status"),
            buckets=_BUCKETS,
            registry=registry,
        )

    def instrument(self, method: str, path: str, endpoint: Endpoint) -> Endpoint:
        histograms_by_status: dict[int, Histogram] = {}

        async def serve(request: Request) -> Response:
            started_at = perf_counter()
            response = await endpoint(request)
            if (status := response.status_code) not in histograms_by_status:
                histograms_by_status[status] = self._requests.labels(method, path, status)
            histograms_by_status[status].observe(perf_counter() - started_at)
            return response

        return serve

    def render_text(self, revision: int) -> bytes:
        self._revision.set(revision)
        return generate_latest(self._registry)
