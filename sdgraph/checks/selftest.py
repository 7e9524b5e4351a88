"""Runs the conformance checks and the demo model, and writes the outcome as Markdown."""

from __future__ import annotations

import functools
import platform
import time
from collections.abc import Callable

import numpy as np
import torch

from sdgraph._version import __version__
from sdgraph.diagnosis.matcher import diagnose_error
from sdgraph.diagnosis.versions import library_versions
from sdgraph.host.paths import bundled
from sdgraph.reporting.report import summarise
from sdgraph.runtime.runner import GraphRunner, engine_of
from sdgraph.workers.library import load

from .conformance import CHECKS, ConformanceError, run_check
from .own_model import OwnModel

# Limits on the mean difference from the CPU's float32 picture, out of 255. Two seeds' pictures differ by tens.
_MAX_PIXEL_DIFFERENCE = {torch.float32: 1.0, torch.float16: 2.0, torch.bfloat16: 6.0}
_REQUESTS = ({"seed": 1, "steps": 8}, {"seed": 2, "steps": 6, "scale": 3.0, "sampler": "euler"})


def run_selftest(
    device: str, backend: str, write: Callable[[str], None], ckpt: str | None = None, config: str | None = None
) -> bool:
    """Return whether all passed. Each line is written as soon as it is known, in case the next check crashes."""
    runner = GraphRunner(device, backend)
    engine = engine_of(runner)
    libraries = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    write(f"### sdgraph {__version__} selftest: --device {device} --backend {backend}\n")
    write(f"- Device: {engine.device.description}")
    write(f"- Fallback chain: {', '.join(engine.fallback_chain('', engine.device))}")
    write(f"- Software: Python {platform.python_version()} on {platform.platform()}; {libraries}")
    for entry in runner.report()["fallbacks"]:
        write(f"\nFAILED: {entry['from']} can't compute at all. {entry['error']}\nFix: {entry['fix']}")
        return False
    steps: dict[str, Callable[[], object]] = {
        check.__name__.replace("_", " "): functools.partial(run_check, check, device, backend) for check in CHECKS
    }
    steps["demo model matches the CPU"] = functools.partial(_demo_model, device, backend)
    steps["half-precision eps model passes the check"] = functools.partial(
        _eps_model, device, backend, engine.device.half_dtype
    )
    if ckpt:
        own = OwnModel(ckpt, config, device, backend)
        steps = {
            "eager draws a picture": own.draw_eagerly,
            "graphs match eager": own.draw_on_graphs,
            "second picture replays the graphs": own.replay,
        }
    write("\n| Check | Result | Seconds | Detail |\n|---|---|---|---|")
    passed = sum(_report(name, step, engine.device.kind, write) for name, step in steps.items())
    write(f"\n{passed} of {len(steps)} checks passed.")
    return passed == len(steps)


def _report(name: str, step: Callable[[], object], kind: str, write: Callable[[str], None]) -> bool:
    started, passed = time.perf_counter(), True
    try:
        outcome = step()
        detail = outcome if isinstance(outcome, str) else ""
    except Exception as error:
        cause = diagnose_error(error, phase="capture", device=kind)
        passed, detail = False, summarise(error) + ("" if cause.kind == "unknown" else f" Fix: {cause.fix}")
    cell = detail.replace("|", r"\|")
    write(f"| {name} | {'ok' if passed else 'FAILED'} | {time.perf_counter() - started:.1f} | {cell} |")
    return passed


def _demo_model(device: str, backend: str) -> str:
    tested, reference = load(device=device, backend=backend, strict=True), load(device="cpu", use_graph=False)
    differences = []
    for request in _REQUESTS:
        actual, wanted = (np.asarray(pipe("a red circle", **request)[0], dtype=float) for pipe in (tested, reference))
        differences.append(np.abs(actual - wanted).mean())
    stages, dtype = tested.runner.report()["stages"], engine_of(tested.runner).device.default_dtype
    detail = f"mean pixel difference {max(differences):.2f}/255 in {str(dtype).removeprefix('torch.')}; "
    detail += ", ".join(f"{s['stage']} on {s['backend']} ({s['replays']} replays)" for s in stages)
    if max(differences) > _MAX_PIXEL_DIFFERENCE[dtype]:
        raise ConformanceError(detail)
    if len({stage["stage"] for stage in stages}) < len(stages) or any(stage["captures"] > 1 for stage in stages):
        raise ConformanceError(f"the second picture was captured again: {detail}")
    return detail


def _eps_model(device: str, backend: str, dtype: torch.dtype) -> str:
    """Check that a correct program passes the check against eager in the case with the most rounding error.

    That case is the first steps of a trained eps-prediction model, in half precision and with a high guidance scale.
    """
    precision = "fp16" if dtype == torch.float16 or backend.startswith("iree") else "bf16"  # IREE has no bfloat16
    pipe = load(
        bundled("ckpt", "demo-eps.safetensors"), device=device, backend=backend, precision=precision, strict=True
    )
    pipe("a red circle", steps=2, scale=30.0, sampler="euler")
    (step,) = (stage for stage in pipe.runner.report()["stages"] if stage["stage"] == "unet_step")
    if step["check"] == "unchecked":
        raise ConformanceError("there was no memory to check the step")
    error = "" if step["check"] is None else f", {step['error_against_eager']:.1e} from eager"
    return f"unet_step on {step['backend']} in {precision}{error}"
