"""The doctor's child process: the checks that import torch, open a device, and so may crash or hang.

A step is "import MODULE", "device DEVICE" or "capture DEVICE BACKEND". Each adds one line to the results file: its
finding, or null if it does not apply.
"""

from __future__ import annotations

import dataclasses
import faulthandler
import importlib
import json
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

from sdgraph.diagnosis import hardware
from sdgraph.diagnosis.finding import Finding, problem
from sdgraph.diagnosis.matcher import cause_of, diagnose_error

# These libraries import lazily, so only naming a class shows whether they work.
_CLASSES = {"diffusers": ("UNet2DConditionModel", "AutoencoderKL"), "transformers": ("CLIPTextModel",)}
_VENDORS_OF_DEVICE = {"cuda": {"nvidia", "amd"}, "xpu": {"intel"}}
_TOLERANCE = 0.03  # Tenstorrent computes in bfloat16; a stale or empty replay is off by about 1.


def main(results: str, device: str, required: bool, timeout: float, steps: Sequence[str]) -> None:
    faulthandler.enable()
    importlib.import_module("sdgraph.runtime.targets.platforms").prepare(device, True)
    unusable: set[str] = set()
    with open(results, "a", encoding="utf-8") as file:
        for step in steps:
            # The parent keeps the deadline. This one ends a hung child whose parent was killed.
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
        finding = _import(step, subject) if action == "import" else _device(step, subject, required)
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


def _device(step: str, device: str, required: bool) -> Finding | None:
    """Check a cuda, xpu or mps device. One that is neither present nor asked for gives no finding."""
    import torch

    kind, _, number = device.partition(":")
    api = getattr(torch, kind)
    with warnings.catch_warnings(record=True) as caught:  # torch gives the driver's complaint only as a warning.
        warnings.simplefilter("always")
        available = torch.backends.mps.is_available() if kind == "mps" else api.is_available()
    if not available:
        if not required and not hardware.vendors() & _VENDORS_OF_DEVICE.get(kind, set()):
            return None
        detail = "; ".join([f"torch {torch.__version__} finds no {kind} device", *(str(w.message) for w in caught)])
        return problem(step, "fail" if required else "warn", detail, "wrong_wheel_or_driver")
    if kind == "mps":
        return Finding(step, "ok", "available")
    properties = api.get_device_properties(int(number or 0))
    detail = f"{properties.name}, {properties.total_memory / 2**30:.0f} GB"
    if kind == "cuda":
        card = (
            properties.gcnArchName.partition(":")[0]
            if torch.version.hip
            else f"sm_{properties.major}{properties.minor}"
        )
        built = torch.cuda.get_arch_list()
        detail += f", {card}; torch has kernels for {' '.join(built)}"
        if built and not covers(built, card):
            return problem(step, "fail", detail, "gpu_arch_mismatch")
    return Finding(step, "ok", detail)


def covers(built: Sequence[str], card: str) -> bool:
    """Say whether a torch built for these architectures has code that the card can run."""
    if card.startswith("gfx"):
        # A generic target, such as gfx11-generic or gfx10-3-generic, serves its whole family.
        families = tuple(name.removesuffix("generic").replace("-", "") for name in built if name.endswith("generic"))
        return card in {name.partition(":")[0] for name in built} or card.startswith(families)
    capability = int(card.removeprefix("sm_"))
    for match in filter(None, (re.fullmatch(r"(sm|compute)_(\d+)([a-z]?)", name) for name in built)):
        target = int(match[2])
        # Machine code runs on later cards of its major version, PTX on all later ones, an "a" target only on its own.
        portable = match[1] == "compute" and not match[3]
        same_family = target // 10 == capability // 10 and match[3] != "a"
        if target == capability or (target < capability and (portable or same_family)):
            return True
    return False


def _capture(step: str, device: str, backend: str) -> Finding:
    import torch

    runner: Any = importlib.import_module("sdgraph").GraphRunner(device=device, backend=backend, strict=True)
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
        return problem(step, "warn", detail, "hpu_lazy_mode" if device.startswith("hpu") else "unknown")
    return Finding(step, "ok", detail)
