"""Times one backend. Each backend is measured in a new process, so that the peak memory figures are independent."""

from __future__ import annotations

import logging
import os
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from PIL import Image

from sdgraph.api.options import ModelOptions
from sdgraph.host.disk_cache import DiskCache
from sdgraph.host.logs import log_to_stderr
from sdgraph.reporting.events import Event, StageEntered

log = logging.getLogger("sdgraph")

_NOT_ARTIFACTS = ("verdict", "speed", "kernels", "vendor", "hash", "prediction")


@dataclass(frozen=True)
class Workload:
    width: int | None
    height: int | None
    batch: int
    steps: int
    repeats: int
    frames: int | None = None


class _Stopwatch:
    """Splits a run's time by stage. No device sync is needed, because each stage ends by reading its result."""

    def __init__(self) -> None:
        self.seconds, self._stage, self._since = Counter[str](), "", time.perf_counter()

    def on_event(self, event: Event) -> None:
        if isinstance(event, StageEntered):
            self.enter(event.stage)

    def enter(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[self._stage] += now - self._since  # type: ignore[assignment]
        self._stage, self._since = stage, now


def measure(options: ModelOptions, work: Workload) -> dict[str, Any]:
    """Time the workload with an empty disk cache, so that the capture time is that of a first run."""
    log_to_stderr()
    with tempfile.TemporaryDirectory(prefix="sdgraph-bench-") as cache:
        os.environ["SDGRAPH_CACHE_DIR"] = cache
        from sdgraph.runtime.runner import engine_of
        from sdgraph.workers.opening import load_pipeline, open_runner

        log.info("%s: loading", options.backend)
        runner = open_runner(options)
        pipe, engine = load_pipeline(options, runner), engine_of(runner)
        shape: dict[str, Any] = {"width": work.width, "height": work.height, "n_samples": work.batch}
        shape["frames"] = work.frames
        if pipe._info.capabilities.needs_picture:
            shape["init_image"] = Image.new("RGB", pipe._info.defaults.shape)
        log.info("%s: the first picture, with any captures", options.backend)
        pipe(steps=1, **shape)
        runs = []
        for repeat in range(work.repeats):
            log.info("%s: timing, run %d of %d", options.backend, repeat + 1, work.repeats)
            watch = _Stopwatch()
            with engine.events.listening(watch.on_event):
                pictures = pipe(steps=work.steps, **shape)
            watch.enter("")
            runs.append(watch.seconds)
        report, entries = runner.report(), DiskCache().entries()
    stages = {}
    for record in report["stages"]:
        name = record["stage"]
        calls = (record["replays"] + record["eager_calls"] + record["captures"]) // (work.repeats + 1) or 1
        stored = [e.size for e in entries if e.kind not in _NOT_ARTIFACTS and e.label.startswith(name)]
        calls = work.steps if pipe._info.capabilities.is_denoiser(name) else calls
        stages[name] = {
            "backend": record["backend"],
            "seconds": statistics.median(run[name] for run in runs) / calls,
            "capture_seconds": record["capture_seconds"],
            "operators": record.get("dispatches") or record.get("operators"),
            "artifact_bytes": record.get("binary_bytes") or sum(stored),
            "error_against_eager": record["error_against_eager"],
        }
    return {
        "backend": options.backend,
        "device": engine.device.description,
        "dtype": str(pipe._info.precision),
        "shape": "{}x{}x{}".format(*pictures[0].size, work.batch) + (f", {work.frames} frames" if work.frames else ""),
        "steps": work.steps,
        "image_seconds": statistics.median(run.total() for run in runs) / work.batch,
        "capture_seconds": sum(stage["capture_seconds"] for stage in stages.values()),
        "peak_memory_bytes": engine.device.peak_memory(),
        "stages": stages,
        "fallbacks": report["fallbacks"],
    }
