"""Runs the real command line: in a subprocess, or with its worker in this process."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
from PIL import Image

from sdgraph.workers.opening import load_pipeline, open_runner

ROOT = Path(__file__).parents[1]
PATIENCE = 240


class InThisProcess:
    """A worker without the ten seconds that a new process takes."""

    device = "cpu"

    def __init__(self, options):
        pipe = load_pipeline(options, open_runner(replace(options, device="cpu", strict=True)))
        self.start, self.render, self.find_fault = lambda: pipe._info, pipe._render, pipe._find_fault
        self.report, self.close = pipe.runner.report, pipe.close


class Run:
    def __init__(self, out, *flags, script="txt2img.py", variables=None, prefix=()):
        self.out, self._log = out, out.with_name(f"{out.name}-{time.monotonic_ns()}.log")
        self._report = self._log.with_suffix(".json")
        command = [
            *prefix,
            sys.executable,
            ROOT / "scripts" / script,
            "--outdir",
            out,
            "--report",
            self._report,
            *flags,
        ]
        with self._log.open("w") as log:
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (variables or {})
            self.process = psutil.Popen(list(map(str, command)), stderr=log, stdin=subprocess.DEVNULL, env=environment)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def report(self):
        return json.loads(self._report.read_text())

    @property
    def pictures(self):
        return [Image.open(path).convert("RGB") for path in sorted(self.out.glob("samples/*"))]

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.01)
        return result

    def worker(self, besides=()):
        return self.until(lambda: [child for child in self.process.children() if child not in besides])[0]

    def finish(self, status=0):
        try:
            assert self.process.wait(PATIENCE) == status, self.log
        finally:
            if self.process.poll() is None:
                self.process.kill()
        assert "Traceback" not in self.log or "--debug" in self.process.args, self.log
        return self
