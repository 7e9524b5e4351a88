"""What /metrics tells Prometheus."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from .task import ServerTask

_DURATION_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)


class Metrics:
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("sdgraph_requests", "Valid picture requests.", ["api", "outcome"], registry=registry)
        self.batches = Counter("sdgraph_batches", "Batches made, by their size.", ["size"], registry=registry)
        self._seconds = Histogram(
            "sdgraph_request_seconds",
            "From acceptance to the last picture.",
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, task: ServerTask) -> None:
        """Count a task that has ended."""
        self.requests.labels(task.api, task.outcome).inc()
        if task.outcome == "done":
            self._seconds.observe(time.monotonic() - task.accepted)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("sdgraph_ready", "1 once the workers are warm.", status["status"] == "ready")
        yield GaugeMetricFamily("sdgraph_queue_length", "Requests that haven't started.", status["waiting"])
        for key, name, text in (
            ("images", "images", "Pictures made."),
            ("restarts", "worker_restarts", "Restarts after a crash or a hang."),
            ("fallbacks", "fallbacks", "Moves to a later backend of the fallback chain, or a smaller memory plan."),
        ):
            family = CounterMetricFamily(f"sdgraph_{name}", text, labels=["worker", "device"])
            for number, worker in enumerate(status["workers"]):
                family.add_metric([str(number), worker["device"]], worker[key] if key == "images" else len(worker[key]))
            yield family
        for key in ("captures", "replays", "eager_calls"):
            totals = collections.Counter[tuple[str, str, str]]()
            for number, worker in enumerate(status["workers"]):
                for stage in worker["stages"]:
                    totals[str(number), stage["stage"], stage["backend"]] += stage[key]
            text = f"A stage's {key.replace('_', ' ')} since its worker started."
            family = CounterMetricFamily(f"sdgraph_stage_{key}", text, labels=["worker", "stage", "backend"])
            for labels, total in totals.items():
                family.add_metric(labels, total)
            yield family
