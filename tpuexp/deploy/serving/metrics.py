"""The server's Prometheus metrics. No label takes its value from a request's own text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "tpuexp_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self._errors = Counter(
            "tpuexp_errors",
            "Requests answered with a client error (4xx) or a server error (5xx)",
            ["route", "kind"],
            registry=registry,
        )
        self._request_seconds = Histogram(
            "tpuexp_request_seconds",
            "Time from a request's headers to its response",
            ["route"],
            registry=registry,
            buckets=_LATENCY_BUCKETS,
        )
        self.model_seconds = Histogram(
            "tpuexp_model_seconds",
            "Time that the model takes for the requests that it runs together",
            registry=registry,
            buckets=_LATENCY_BUCKETS,
        )
        self.batch_examples = Histogram(
            "tpuexp_batch_examples",
            "Examples in each batch",
            registry=registry,
            buckets=[2**power for power in range(11)],
        )
        self.waiting = Gauge(
            "tpuexp_waiting_examples", "Examples waiting for a prediction", registry=registry
        )
        # Prometheus's rate() misses the first increase of a series that does not start at zero.
        for route in ("predict", "upload"):
            self._requests.labels(route, 200)
            self._request_seconds.labels(route)
            for kind in ("client", "server"):
                self._errors.labels(route, kind)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._request_seconds.labels(route).observe(seconds)
        if status >= 400:
            self._errors.labels(route, "server" if status >= 500 else "client").inc()
