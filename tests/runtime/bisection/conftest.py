import importlib
import json
import os
from pathlib import Path

import pytest
import torch

VENDOR = Path(__file__).parents[2] / "doubles" / "vendor"


@pytest.fixture(autouse=True)
def no_gradients(empty_cache):
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def faulty(monkeypatch):
    """Installs the backend "faulty", for subprocesses too. `faulty(symptom, operator, ...)` adds a fault to it."""
    monkeypatch.syspath_prepend(VENDOR)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(VENDOR), os.environ.get("PYTHONPATH", "")]))
    compiler, faults = importlib.reload(importlib.import_module("faulty_compiler")), []

    def add(symptom, operator, **conditions):
        faults.append({"symptom": symptom, "operator": operator, **conditions})
        monkeypatch.setenv(compiler.VARIABLE, json.dumps(faults))
        return compiler

    return add
