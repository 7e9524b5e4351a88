"""Measures several backends, and lays the results out as a table."""

from __future__ import annotations

import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdgraph.api.options import ModelOptions

from .golden import Results
from .measure import Workload, measure


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def build_seeded(name: str, path: Path) -> str:
    """Write a full-size checkpoint with random weights to `path`, and return the path of its yaml."""
    from . import seeded

    seeded.write_seeded(name, path)
    return str(seeded.config_of(name))


def backends_of(device: str) -> list[str]:
    """Return the backends to compare by default: eager, and the device's preferred one."""
    from sdgraph.runtime.runner import GraphRunner, engine_of

    return ["eager", engine_of(GraphRunner(device)).device.backends[0]]


def compare(options: ModelOptions, backends: list[str], work: Workload) -> Results:
    model = Path(options.ckpt or "demo").stem
    results = [in_new_process(measure, replace(options, backend=name), work) | {"model": model} for name in backends]
    eager = next((result["image_seconds"] for result in results if result["backend"] == "eager"), None)
    for result in results:
        saved = eager - result["image_seconds"] if eager else 0
        result["speed_up"] = eager / result["image_seconds"] if eager else None
        result["pays_off_after_images"] = max(math.ceil(result["capture_seconds"] / saved), 1) if saved > 0 else None
    return results


def table(results: Results) -> str:
    def cell(value: Any, layout: str, unit: float = 1) -> str:
        return format(value / unit, layout) if value else "-"

    rows = [
        [
            "backend",
            "stage",
            "precision",
            "time (s)",
            "capture (s)",
            "operators",
            "artifact (kB)",
            "error vs eager",
            "speed-up",
            "pays off after (images)",
            "peak (GB)",
        ]
    ]
    for result in results:
        for name, stage in result["stages"].items():
            figures = [cell(stage["seconds"], ".4g"), cell(stage["capture_seconds"], ".1f")]
            figures += [cell(stage["operators"], ".0f"), cell(stage["artifact_bytes"], ".0f", 1e3)]
            rows.append([stage["backend"], name, "", *figures, cell(stage["error_against_eager"], ".1e"), "", "", ""])
        totals = [cell(result["image_seconds"], ".4g"), cell(result["capture_seconds"], ".1f"), "", "", ""]
        gains = [cell(result["speed_up"], ".2f"), cell(result["pays_off_after_images"], ".0f")]
        peak = cell(result["peak_memory_bytes"], ".2f", 1e9)
        rows.append([result["backend"], "whole image", result["dtype"], *totals, *gains, peak])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    title = "{model}, {shape}, {steps} steps, on {device}".format(**results[0])
    return "\n".join([title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])
