"""`sdgraph doctor`. Checks that import torch run in child processes, with a timeout for each step."""

from __future__ import annotations

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from sdgraph.diagnosis.finding import Finding, problem
from sdgraph.diagnosis.matcher import diagnose_error
from sdgraph.runtime.targets.platforms import PLATFORMS, candidates
from sdgraph.workers.preflight import cheap_checks

from .toolchain import check_cache, check_compiler

_LIBRARY_STEPS = ["import transformers", "import diffusers", "import open_clip"]
# The child gets the parent's sys.path, so that files in the current folder can't shadow a library.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; import json; from sdgraph.checks.probe import main;"
    "main(*json.loads(sys.argv[1]))"
)


def examine(
    device: str = "auto",
    *,
    full: bool = False,
    timeout: float = 120.0,
    announce: Callable[[str], None] = lambda _: None,
) -> list[Finding]:
    """Check one device, or with "auto" all that are present. Inductor, which takes long, is tried only if `full`."""
    with tempfile.TemporaryDirectory(prefix="sdgraph-doctor-") as folder, contextlib.ExitStack() as stack:
        children = [
            _Child(Path(folder, str(number)), prepared, device != "auto", timeout, steps)
            for number, (prepared, steps) in enumerate(_plan(device, full))
        ]
        for child in children:
            stack.callback(child.stop)
            child.start()
        announce("the installation and the compiler")
        findings, announced = [*cheap_checks(device), check_cache(), check_compiler()], set[str]()
        while steps := [child.step for child in children if child.poll()]:
            for step in sorted(set(steps) - announced):
                announce(step)
            announced.update(steps)
            time.sleep(0.05)
    # Several children import torch; the same finding is shown once.
    return list(dict.fromkeys([*findings, *(finding for child in children for finding in child.findings)]))


def _plan(device: str, full: bool) -> list[tuple[str, list[str]]]:
    """Return, for each child, the device to prepare for and its steps."""
    if device != "auto":
        groups = [[device]]
    else:
        likely = [platform for platform in PLATFORMS.values() if platform.is_likely()]
        # A plug-in reads its settings when torch is imported, so each needs a process of its own.
        groups = [[p.kind for p in likely if not p.package], *([p.kind] for p in likely if p.package)]
    plan = [("cpu", ["import torch", *_LIBRARY_STEPS, *["kernels cpu"] * (device in ("auto", "cpu"))])]
    for group in groups:
        steps = ["import torch"]
        for name in group:
            (platform,) = candidates(name)
            if platform.doctor_check:
                steps.append(f"device {name}")
            steps += [
                f"capture {name} {backend}" for backend in platform.doctor_backends if full or backend != "compile"
            ]
        plan.append((group[0], steps))
    return plan


class _Child:
    """Runs a list of steps in a child process. After a crash or a hang, a new process runs the remaining steps."""

    def __init__(self, stem: Path, device: str, required: bool, timeout: float, steps: list[str]) -> None:
        self.findings: list[Finding] = []
        self._results, self._log = stem.with_suffix(".jsonl"), stem.with_suffix(".log")
        self._device, self._required, self._timeout = device, required, timeout
        self._steps = steps
        self._process: subprocess.Popen[bytes] | None = None
        self._lines_read = 0
        self._deadline = 0.0

    @property
    def step(self) -> str:
        return self._steps[0]

    def start(self) -> None:
        self._results.write_bytes(b"")
        self._lines_read, self._deadline = 0, time.monotonic() + self._timeout
        arguments = json.dumps([str(self._results), self._device, self._required, self._timeout, self._steps])
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, arguments, *sys.path], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def poll(self) -> bool:
        """Collect new findings, and say whether more are to come."""
        if not self._steps or self._process is None:
            return False
        status = self._process.poll()  # Before reading, so that the last lines of a finished child are seen.
        for line in self._results.read_bytes().split(b"\n")[self._lines_read : -1]:
            if fields := json.loads(line):
                self.findings.append(Finding(**fields))
            self._steps = self._steps[1:]
            self._lines_read, self._deadline = self._lines_read + 1, time.monotonic() + self._timeout
        if self._steps and (status is not None or time.monotonic() > self._deadline):
            self.stop()
            self._record_failed_step(status)
        return bool(self._steps)

    def stop(self) -> None:
        if self._process is None or self._process.poll() is not None:
            return
        with contextlib.suppress(psutil.Error):
            for compiler in psutil.Process(self._process.pid).children(recursive=True):
                compiler.kill()
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process stuck in a driver cannot be killed.
            self._process.wait(5)

    def _record_failed_step(self, status: int | None) -> None:
        step, *rest = self._steps
        action, subject, *_ = step.split()
        if status is None:
            kind = "unknown" if action == "import" or not candidates(subject)[0].is_accelerator else "device_hang"
            fix = "If the machine is only slow or busy, raise --timeout." if kind == "unknown" else None
            self.findings.append(problem(step, "fail", f"no answer within {self._timeout:g} s", kind, fix))
        else:
            log = self._log.read_text(encoding="utf-8", errors="replace")
            ending = f"exit status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"
            importing = action == "import"
            cause = diagnose_error(
                f"{log}\n{ending}", phase="import" if importing else "capture", device="auto" if importing else subject
            )
            last_line = log.partition("Fatal Python error")[0].strip().rpartition("\n")[2][:300]
            detail = f"the process died ({ending})" + (f": {last_line}" if last_line else "")
            self.findings.append(Finding(step, "fail", detail, cause.kind, cause.fix))
        if subject == "torch":
            rest = []
        elif action == "device":
            rest = [later for later in rest if later.split()[1] != subject]
        self._steps = rest
        if rest:
            self.start()
