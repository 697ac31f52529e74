"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "tpuexp_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "tpuexp_request_seconds",
            "From a request's headers to its answer",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.batch_examples = Histogram(
            "tpuexp_batch_examples",
            "Examples that were answered together",
            registry=registry,
            buckets=[2**power for power in range(11)],
        )
        self.waiting = Gauge(
            "tpuexp_waiting_examples", "Examples taken and not yet answered", registry=registry
        )
