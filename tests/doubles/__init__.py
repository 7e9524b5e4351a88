"""Stand-ins for the vendors' APIs, so that the real device and backend code runs on a CPU.

In a test, `doubles.install("cuda", monkeypatch)` returns the card. For a subprocess, add
`doubles.environment("hpu", ...)` to its variables. Tensors stay on the CPU: what a double can't show
is a tensor left on the wrong device, and a kernel that the real card lacks.
"""

import json
import os
from pathlib import Path

_HERE = Path(__file__).parent
NAMES = ("cuda", "rocm", "xpu", "mps", "hpu", "hpu-eager", "tt")


def install(name, monkeypatch):
    from . import gaudi, gpu, others

    if name.startswith("hpu"):
        return gaudi.install(monkeypatch, lazy=name == "hpu")
    return gpu.install(monkeypatch, name) if name in ("cuda", "rocm", "xpu") else getattr(others, name)(monkeypatch)


def device_of(name):
    return {"rocm": "cuda", "hpu-eager": "hpu"}.get(name, name)


def environment(device, faults=(), kernels=None):
    """Variables that put a double in every Python process started with them.

    `faults` are keyword arguments of Card.fail. `kernels` stands for the usual place of Gaudi's library.
    """
    paths = [_HERE / "site", _HERE.parents[1], *([_HERE / "gaudi_package"] if device == "hpu" else [])]
    setting = {"device": device, "faults": list(faults), "kernels": kernels and str(kernels)}
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "SDGRAPH_TEST_DOUBLE": json.dumps(setting)}
