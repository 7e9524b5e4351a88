"""The doctor's child process: the checks that import torch, open a device, and so may crash or hang.

A step is "import MODULE", "kernels cpu", "device DEVICE" or "capture DEVICE BACKEND". Each adds one line to the
results file: its finding, or null if it does not apply.
"""

from __future__ import annotations

import dataclasses
import faulthandler
import importlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import psutil

from sdgraph.diagnosis.finding import Finding, problem
from sdgraph.diagnosis.matcher import cause_of, diagnose_error
from sdgraph.runtime.runner import GraphRunner
from sdgraph.runtime.targets import platforms

# These libraries import lazily, so only naming a class shows whether they work.
_CLASSES = {"diffusers": ("UNet2DConditionModel", "AutoencoderKL"), "transformers": ("CLIPTextModel",)}
_TOLERANCE = 0.03  # Tenstorrent computes in bfloat16; a stale or empty replay is off by about 1.


def main(results: str, device: str, required: bool, timeout: float, steps: Sequence[str]) -> None:
    faulthandler.enable()
    platforms.prepare(device, True)
    unusable: set[str] = set()
    with open(results, "a", encoding="utf-8") as file:
        for step in steps:
            # The parent enforces the timeout. This one ends a hung child whose parent has been killed.
            faulthandler.dump_traceback_later(timeout + 5, exit=True)
            finding = _run(step, required, unusable)
            print(json.dumps(finding and dataclasses.asdict(finding)), file=file, flush=True)
    os._exit(0)  # Vendor runtimes can take long, or hang, while they shut down.


def _run(step: str, required: bool, unusable: set[str]) -> Finding | None:
    action, subject, *backend = step.split()
    if "torch" in unusable or subject in unusable:
        return None
    finding: Finding | None
    try:
        if action == "capture":
            return _capture(step, subject, backend[0])
        if action == "kernels":
            return _kernels(step)
        if action == "import":
            finding = _import(step, subject)
        else:
            finding = platforms.load(str(platforms.candidates(subject)[0].doctor_check))(step, subject, required)
    except Exception as error:
        finding = _failure(step, error)
    if action != "capture" and (finding is None or finding.status != "ok"):
        unusable.add(subject)
    return finding


def _failure(step: str, error: Exception) -> Finding:
    action, subject, *_ = step.split()
    phase = {"import": "import", "device": "load"}.get(action, "capture")
    cause = diagnose_error(error, phase=phase, device="auto" if action == "import" else subject)
    if cause.kind == "unknown" and action != "capture":
        cause = cause_of("version_skew" if action == "import" else "wrong_wheel_or_driver")
    detail = " ".join(f"{type(error).__name__}: {error}".split())[:600]
    return Finding(step, "fail", detail, cause.kind, cause.fix)


def _import(step: str, name: str) -> Finding:
    module = importlib.import_module(name)
    for attribute in _CLASSES.get(name, ()):
        getattr(module, attribute)
    return Finding(step, "ok", str(getattr(module, "__version__", "imported")))


def _kernels(step: str) -> Finding:
    import torch

    from sdgraph.runtime.targets.cpu.kernels import calibration, library, operators

    if (kernels := library.load()) is None:
        return problem(
            step,
            "warn",
            f"the C kernels are off: {library.why_off}",
            "unknown",
            "Remove that cause: a CPU is much slower without them.",
        )
    operators.use(kernels := calibration.fastest(kernels))
    query, key, value = torch.randn(3, 1, 2, 32, 16).unbind()
    wanted = torch.nn.functional.scaled_dot_product_attention(query, key, value)
    error = float((operators.attention(query, key, value, 0.25) - wanted).norm() / wanted.norm())
    detail = f"the C kernels run ({kernels.name}), relative error {error:.0e} against torch"
    if not error < 1e-4:
        return problem(step, "fail", detail, "unknown", "Set SDGRAPH_NATIVE=0.")
    if len(runtimes := _openmp_runtimes()) > 1:
        detail += f"; they use torch's OpenMP runtime, but other packages have loaded more: {', '.join(runtimes)}"
    return Finding(step, "ok", detail)


def _openmp_runtimes() -> list[str]:
    """Those that are loaded. macOS doesn't let a process list its libraries in this way."""
    process = psutil.Process()
    paths = {Path(region.path) for region in process.memory_maps()} if hasattr(process, "memory_maps") else set()
    return sorted(str(path) for path in paths if re.match(r"lib(gomp|iomp5(md)?|omp)[-.]", path.name))


def _capture(step: str, device: str, backend: str) -> Finding:
    import torch

    runner = GraphRunner(device=device, backend=backend, strict=True)
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(4, 8, 3, padding=1), torch.nn.GroupNorm(2, 8), torch.nn.SiLU(), torch.nn.Linear(8, 8)]
    module = torch.nn.Sequential(*layers).eval()
    inputs = torch.randn(3, 1, 4, 8, 8).unbind()
    with torch.no_grad():
        expected = torch.cat([module(x) for x in inputs])
        wrapped = runner.wrap(module.to(runner.device), name="probe")
        actual = torch.cat([wrapped(x.clone().to(runner.device)).cpu().float() for x in inputs])
    error = float((actual - expected).norm() / expected.norm())
    (stage,) = runner.report()["stages"]
    detail = f"ran on {stage['backend']}, {stage['replays']} replays, relative error {error:.0e} against the CPU"
    if not error <= _TOLERANCE:
        return problem(step, "fail", detail, "unknown")
    if backend != "eager" and not stage["replays"]:
        return problem(step, "warn", detail, platforms.candidates(device)[0].cause_of_no_replay)
    return Finding(step, "ok", detail)
