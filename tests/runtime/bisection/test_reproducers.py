"""Each backend's form of the reproducer must pass where there is no fault, or its failure would prove nothing."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import sdgraph
from sdgraph.reporting.faults import RAISES, Fault
from sdgraph.runtime.bisection import reproducer
from sdgraph.runtime.bisection.graphs import extract, suspects_in
from sdgraph.runtime.guards.scalars import ScalarUse
from sdgraph.runtime.runner import engine_of
from sdgraph.runtime.trace.tracer import Tracer
from sdgraph.runtime.trace.tracing import trace
from tests import doubles


def operators(x, codes):
    weight = torch.ops.sdgraph.dequantize(codes, None, None, "q8_0", torch.float32)
    rows = nn.functional.linear(x, weight) + torch.arange(4, device=x.device)
    return [rows.masked_fill(rows > 0, -torch.inf).chunk(2, 0)[1]]


def script_for(device, backend):
    tracer = Tracer()
    inputs = [tracer.fake(torch.empty(2, 32)), tracer.fake(torch.empty(4, 34, dtype=torch.uint8))]
    traced = trace(tracer, lambda: operators(*inputs), inputs, ScalarUse(), torch.device("cpu"))
    opened, fault = (
        engine_of(sdgraph.GraphRunner(device, backend)).device,
        Fault("aten.x", "", "", "", RAISES, "", "", ""),
    )
    folder = reproducer.write(opened, backend, fault, extract(traced, suspects_in(traced.graph)))
    return Path(folder, "reproduce.py")


def assert_script_passes(device, backend):
    done = subprocess.run([sys.executable, script_for(device, backend)], capture_output=True, text=True)
    assert done.stdout == "passed\n", done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("device, backend", [("cpu", "fx"), ("cpu", "compile:aot_eager"), ("lazy", "lazy")])
def test_a_script_passes_without_a_fault(device, backend):
    assert_script_passes(device, backend)


@pytest.mark.simulated
def test_gaudis_script_records_and_replays(monkeypatch):
    card = doubles.simulate("hpu", monkeypatch)
    script, package = script_for("hpu", "hpu").read_text(encoding="utf-8"), sys.modules["habana_frameworks"]
    package.torch = sys.modules["habana_frameworks.torch"]
    package.torch.hpu = sys.modules["habana_frameworks.torch.hpu"]
    exec(script, {})
    assert (card.count("capture"), card.count("replay")) == (1, 1)
