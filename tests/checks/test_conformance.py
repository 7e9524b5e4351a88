"""One suite for every backend. Each trap of capture and replay is one check, run by its name."""

import importlib.util

import pytest
import torch

from sdgraph.checks import conformance
from sdgraph.runtime.backends import device_graph
from sdgraph.runtime.guards.changes import Change
from tests import doubles


def installed(name):
    return importlib.util.find_spec(name) is not None


def subject(device, backend, top, double=None, marks=(), needs=True):
    name = f"{double} double {backend}" if double else f"{device} {backend}"
    marks = [*marks, pytest.mark.skipif(not needs, reason=f"no {name} here")]
    return pytest.param((device, backend, top, double), id=name.replace(" ", "-"), marks=marks)


SLOW, VENDOR = [pytest.mark.slow], [pytest.mark.vendor]
HARDWARE = {
    "cuda": torch.cuda.is_available(),
    "xpu": torch.xpu.is_available(),
    "mps": torch.backends.mps.is_available(),
    "hpu": installed("habana_frameworks"),
    "tt": installed("tt_torch"),
}
SUBJECTS = [
    subject("cpu", "eager", "eager"),
    subject("cpu", "auto", "fx"),
    subject("lazy", "auto", "lazy"),
    subject("cpu", "compile:eager", "compile:eager"),
    subject("cpu", "compile", "compile", marks=SLOW),
    subject("cuda", "auto", "cuda", "cuda"),
    subject("cuda", "cuda:plain", "cuda:plain", "cuda"),
    subject("cuda", "compile", "compile", "cuda"),
    subject("cuda", "auto", "cuda", "rocm"),
    subject("xpu", "auto", "xpu", "xpu"),
    subject("mps", "auto", "fx", "mps"),
    subject("hpu", "auto", "hpu", "hpu"),
    subject("hpu", "hpu:plain", "hpu:plain", "hpu"),
    subject("hpu", "eager", "eager", "hpu"),
    subject("hpu", "hpu", "compile:hpu_backend", "hpu-eager"),
    subject("tt", "auto", "tt", "tt"),
    subject("xla", "auto", "xla", marks=VENDOR, needs=installed("torch_xla")),
    subject("cpu", "iree", "iree", marks=VENDOR, needs=installed("iree")),
    *(subject(device, "auto", None) for device, is_there in HARDWARE.items() if is_there),
    *(subject(device, "compile", "compile", marks=SLOW) for device in ("cuda", "xpu") if HARDWARE[device]),
]


@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("setup", SUBJECTS)
def test_trap(setup, check, monkeypatch):
    device, backend, top, double = setup
    card = double and doubles.install(double, monkeypatch)
    checked = conformance.run_check(check, device, backend)
    assert top in (None, checked.top)
    if hasattr(card, "assert_clean"):
        card.assert_clean()
        if top not in ("eager", "compile:hpu_backend") and check is conformance.unet_layers_match_eager:
            assert (card.count("capture"), card.count("replay")) == (1, 3)


@pytest.mark.simulated
@pytest.mark.parametrize(
    "double, backend, top",
    [
        ("cuda", "auto", "cuda"),
        ("cuda", "cuda:plain", "cuda:plain"),
        ("cuda", "compile", "compile"),
        ("hpu", "auto", "hpu"),
        ("hpu", "hpu:plain", "hpu:plain"),
        ("hpu", "eager", "eager"),
        ("hpu-eager", "auto", "compile:hpu_backend"),
    ],
)
def test_every_trap_on_the_simulated_card(double, backend, top, monkeypatch):
    card = doubles.simulate(double, monkeypatch)
    for check in conformance.CHECKS:
        assert conformance.run_check(check, doubles.device_of(double), backend).top == top
        card.assert_clean()


def keep_the_graphs_outputs(monkeypatch):
    monkeypatch.setattr("sdgraph.runtime.program.BoundGraph.copies", lambda self, outputs: outputs)


def never_refresh(monkeypatch):
    monkeypatch.setattr("sdgraph.runtime.guards.changes.ChangeDetector.poll", lambda *args, **options: Change())


def never_compare(monkeypatch):
    monkeypatch.setattr("sdgraph.runtime.check.Check.compare", lambda *args: 0.0)


def allow_host_reads(monkeypatch):
    monkeypatch.setattr(device_graph, "_HOST_READS", frozenset())


def key_on_type_alone(monkeypatch):
    monkeypatch.setattr("sdgraph.runtime.signature._layout", lambda tensor: tensor.dtype)


@pytest.mark.parametrize(
    "sabotage, double, check",
    [
        (keep_the_graphs_outputs, "cuda", conformance.outputs_survive_later_calls),
        (keep_the_graphs_outputs, "cuda", conformance.graphs_keep_separate_outputs),
        (never_refresh, "cuda", conformance.weight_changes_are_followed),
        (never_compare, "cuda", conformance.wrong_programs_are_rejected),
        (key_on_type_alone, "cuda", conformance.new_shape_or_dtype_gets_a_new_graph),
        (allow_host_reads, "hpu", conformance.failed_capture_falls_back),
    ],
)
def test_the_checks_and_doubles_catch_a_broken_runner(sabotage, double, check, monkeypatch):
    doubles.install(double, monkeypatch)
    sabotage(monkeypatch)
    with pytest.raises(conformance.ConformanceError):
        conformance.run_check(check, double, "auto")
