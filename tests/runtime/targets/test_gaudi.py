"""Gaudi's modes and variables, and `Graph compile failed. synStatus=synStatus 26`."""

import os
import sys

import pytest
import torch
from torch import nn

import sdgraph
from sdgraph._errors import RestartNeeded
from sdgraph.runtime.targets import platforms
from sdgraph.runtime.targets.gaudi import platform
from sdgraph.workers.preflight import cheap_checks
from tests import doubles
from tests.doubles import gaudi

VARIABLES = ("PT_HPU_LAZY_MODE", "GC_KERNEL_PATH", "PT_HPU_RECIPE_CACHE_CONFIG", "HLS_MODULE_ID")


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    """Gaudi's software is installed but not loaded, and no variable is set."""
    for name in VARIABLES:
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.syspath_prepend(os.path.join(os.path.dirname(gaudi.__file__), "gaudi_package"))
    monkeypatch.setattr(platform, "GAUDI_KERNELS", str(tmp_path / "libtpc_kernels.so"))
    use_torch(gaudi.INTELS_TORCH, monkeypatch)
    with torch.no_grad():
        yield
    if hasattr(sys.modules.get("habana_frameworks"), "__path__"):
        del sys.modules["habana_frameworks"]


def use_torch(version, monkeypatch):
    monkeypatch.setattr("sdgraph.diagnosis.versions.library_versions", lambda: {"torch": version})


def moves(runner):
    return [(entry["from"], entry["to"], entry["kind"]) for entry in runner.report()["fallbacks"]]


@pytest.mark.parametrize(
    "users, device, use_graph, backend, expected",
    [
        (None, "hpu", True, "auto", "1"),
        (None, "auto", True, "auto", "1"),
        ("0", "hpu", True, "auto", "0"),
        (None, "hpu", True, "compile", "0"),
        (None, "hpu", False, "eager", None),
        (None, "cpu", True, "auto", None),
    ],
)
def test_lazy_mode_is_set_for_graphs_unless_the_user_chose(users, device, use_graph, backend, expected, monkeypatch):
    if users:
        monkeypatch.setenv("PT_HPU_LAZY_MODE", users)
    platforms.prepare(device, use_graph, backend)
    assert os.environ.get("PT_HPU_LAZY_MODE") == expected


@pytest.mark.parametrize("use_graph", [True, False])
@pytest.mark.parametrize("version", ["2.13.0", "2.13.0+cpu"])
def test_an_upstream_torch_gets_eager_mode_and_no_warning(version, use_graph, monkeypatch):
    use_torch(version, monkeypatch)
    platforms.prepare("auto", use_graph)
    assert os.environ["PT_HPU_LAZY_MODE"] == "0"
    assert [finding.status for finding in cheap_checks("hpu") if finding.name == "Gaudi mode"] == ["ok"]


@pytest.mark.parametrize("visible, users, expected", [("5", None, "5"), ("4,5", None, None), ("5", "2", "2")])
def test_the_one_visible_card_is_the_one_that_the_bridge_acquires(visible, users, expected, monkeypatch):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", visible)
    if users:
        monkeypatch.setenv("HLS_MODULE_ID", users)
    platforms.prepare("hpu", True)
    assert os.environ.get("HLS_MODULE_ID") == expected


def test_a_bridge_that_is_loaded_keeps_its_mode(monkeypatch):
    gaudi.install(monkeypatch, lazy=None)
    platforms.prepare("hpu", True)
    assert "PT_HPU_LAZY_MODE" not in os.environ


def test_the_kernel_library_in_its_usual_place_is_used_and_announced(caplog, empty_cache, monkeypatch):
    open(platform.GAUDI_KERNELS, "w").close()
    platforms.prepare("hpu", True)
    assert os.environ["GC_KERNEL_PATH"] == platform.GAUDI_KERNELS and platform.GAUDI_KERNELS in caplog.text
    assert os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] == f"{empty_cache}/vendor-caches/gaudi,false,1024"
    monkeypatch.setenv("GC_KERNEL_PATH", "mine.so")
    platforms.prepare("hpu", True)
    assert os.environ["GC_KERNEL_PATH"] == "mine.so"


@pytest.mark.parametrize("backend", ["auto", "hpu", "hpu:plain", "eager", "compile"])
def test_without_kernels_the_probe_names_the_fix_and_moves_to_the_cpu(backend, monkeypatch, caplog):
    platforms.prepare("hpu", True, backend)
    gaudi.install(monkeypatch, lazy=None)
    runner = sdgraph.GraphRunner("hpu", backend)
    assert runner.report()["device"] == "cpu" and moves(runner) == [("hpu", "cpu", "hpu_kernel_path")]
    assert all(words in caplog.text for words in ("synStatus 26", "THE CPU", "Set GC_KERNEL_PATH="))
    assert runner._engine.fallback_chain("any", runner._engine.device)[0] in ("fx", backend)
    with pytest.raises(sdgraph.CaptureError, match="GC_KERNEL_PATH"):
        sdgraph.GraphRunner("hpu", backend, strict=True)


def test_status_26_at_capture_begin_leaves_mark_step(monkeypatch):
    card, layer, x = doubles.install("hpu", monkeypatch), nn.Linear(4, 4).eval(), torch.randn(4)
    card.fail("begin", gaudi.STATUS_26, times=None)
    runner = sdgraph.GraphRunner("hpu")
    fast = runner.wrap(layer)
    for _ in range(2):
        fast(x)
    card.events.clear()
    torch.testing.assert_close(fast(x), layer(x))
    assert card.events == ["mark_step"]
    assert moves(runner) == [("hpu", "hpu:plain", "hpu_kernel_path"), ("hpu:plain", "eager", "hpu_kernel_path")]


@pytest.mark.parametrize("double, top", [("hpu", "hpu"), ("hpu-eager", "compile:hpu_backend")])
def test_a_compiler_that_breaks_later_is_no_way_out(double, top, monkeypatch):
    card, layer, x = doubles.install(double, monkeypatch), nn.Linear(4, 4).eval(), torch.randn(4)
    runner = sdgraph.GraphRunner("hpu")
    card.has_kernels = False
    fast = runner.wrap(layer)
    for _ in range(2):
        torch.testing.assert_close(fast(x), layer(x))
    assert moves(runner) == [(top, "cpu", "hpu_kernel_path")]


def test_a_supervised_worker_tries_eager_mode_before_the_cpu(monkeypatch):
    card = doubles.install("hpu", monkeypatch)
    runner = sdgraph.GraphRunner("hpu")
    runner._engine.fallbacks.can_restart = True
    card.fail("mark_step", gaudi.STATUS_26, times=None)
    with pytest.raises(RestartNeeded) as raised:
        runner.wrap(torch.tanh)(torch.ones(2))
    assert raised.value.variables == {"PT_HPU_LAZY_MODE": "0"}


def test_compile_in_lazy_mode_says_what_to_set(monkeypatch):
    doubles.install("hpu", monkeypatch)
    with pytest.raises(sdgraph.InputError, match="PT_HPU_LAZY_MODE=0"):
        sdgraph.GraphRunner("hpu", "compile")


def test_software_that_does_not_load_is_bad_input_unless_the_device_is_auto(caplog):
    with pytest.raises(sdgraph.InputError, match="Gaudi software"):
        sdgraph.GraphRunner("hpu")
    assert sdgraph.GraphRunner().report()["device"] != "hpu" and "not using Gaudi" in caplog.text


@pytest.mark.parametrize(
    "flavor, dtype, mode", [("1", torch.bfloat16, "fast"), ("0", torch.bfloat16, "None"), ("1", torch.float32, "None")]
)
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": torch.ones(5, 5, dtype=torch.bool).tril(-1)}]
)
@pytest.mark.parametrize(
    "double, backend", [("hpu", "hpu"), ("hpu", "hpu:plain"), ("hpu", "eager"), ("hpu-eager", "auto")]
)
def test_attention_is_fused_with_the_chosen_softmax(double, backend, flavor, dtype, mode, options, monkeypatch):
    card, inputs = doubles.install(double, monkeypatch), torch.randn(3, 1, 2, 5, 4, dtype=dtype).unbind()
    runner = sdgraph.GraphRunner("hpu", backend, strict=True)
    runner._engine.device.softmax_flavor = flavor
    attend = nn.functional.scaled_dot_product_attention
    fast = runner.wrap(attend)
    fast(*inputs, **options)
    torch.testing.assert_close(fast(*inputs, **options), attend(*inputs, **options))
    assert card.softmax_modes == {mode}
