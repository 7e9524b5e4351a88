"""Stand-ins for the vendors' APIs, so that the real device and backend code runs on a CPU.

In a test, `doubles.install("cuda", monkeypatch)` returns the card. For a subprocess, add
`doubles.environment("hpu", ...)` to its variables. Tensors stay on the CPU, unless
`simulate` puts a second device type under the double. No double can show a kernel that the real card lacks.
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


def simulate(name, monkeypatch):
    """Install a double whose tensors are on the simulated device. A process can do this only once."""
    from . import simulated

    simulated.register("hpu" if name.startswith("hpu") else "card")
    return install(name, monkeypatch)


def device_of(name):
    return {"rocm": "cuda", "hpu-eager": "hpu"}.get(name, name)


def environment(device, faults=(), kernels=None, simulated=False, torch_version=None, journal=None):
    """Variables that put a double in every Python process started with them.

    `faults` are keyword arguments of Card.fail. `kernels` stands for the usual place of Gaudi's library, and
    `torch_version` for the installed one. Each process that opens the card adds a line to the file `journal`; with
    that, only the first has the faults.
    """
    paths = [_HERE / "site", _HERE.parents[1], *([_HERE / "gaudi_package"] if device == "hpu" else [])]
    setting = {"device": device, "faults": list(faults), "kernels": kernels and str(kernels)}
    setting |= {"simulated": simulated, "torch": torch_version, "journal": journal and str(journal)}
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "SDGRAPH_TEST_DOUBLE": json.dumps(setting)}
