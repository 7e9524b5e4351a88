"""Backends from other packages, missing packages, and `sdgraph selftest`."""

import re
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import sdgraph
from sdgraph.checks import conformance
from sdgraph.cli.selftest import selftest
from tests import doubles
from tests.doubles import gaudi


@pytest.fixture
def documented_plug_in(tmp_path, monkeypatch):
    """Installs the example of docs/backends.md, as it is printed there."""
    page = (Path(__file__).parents[2] / "docs" / "backends.md").read_text(encoding="utf-8")
    group, name, target = re.search(r'entry-points\."(.+)"\]\n(\w+) = "(.+)"', page).groups()
    module = target.partition(":")[0]
    (tmp_path / f"{module}.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    metadata = tmp_path / f"{module}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(module, None)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.__name__)
def test_the_documented_plug_in_conforms(documented_plug_in, check):
    assert conformance.run_check(check, "cpu", documented_plug_in).top == documented_plug_in


@pytest.mark.parametrize(
    "device, backend, module, advice",
    [
        ("xla", "auto", "torch_xla", "pip install .*torch_xla"),
        ("tt", "auto", "tt_torch", "pip install pjrt-plugin-tt"),
        ("cpu", "iree", "iree.turbine", "pip install iree-turbine"),
        ("cpu", "compile:migraphx", "torch_migraphx", "pip install torch_migraphx"),
        ("cpu", "compile:openvino", "openvino.torch", "pip install openvino"),
    ],
)
def test_a_missing_package_says_what_to_install(device, backend, module, advice, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sdgraph.InputError, match=advice):
        sdgraph.GraphRunner(device, backend)


@pytest.mark.simulated
def test_selftest_confirms_a_working_device(monkeypatch):
    doubles.simulate("cuda", monkeypatch)
    result = CliRunner().invoke(selftest, ["--device", "cuda"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert all(
        words in result.output
        for words in ("cuda double", "unet_step on cuda (13 replays)", "unet_step on cuda in fp16", "18 of 18")
    )


def test_selftest_fails_a_device_that_cannot_capture(monkeypatch):
    doubles.install("hpu", monkeypatch).fail("begin", gaudi.STATUS_26, times=None)
    for slow in ("_demo_model", "_eps_model"):  # tested above
        monkeypatch.setattr(f"sdgraph.checks.selftest.{slow}", lambda *arguments: "")
    result = CliRunner().invoke(selftest, ["--device", "hpu"], catch_exceptions=False)
    assert result.exit_code == 1
    assert re.search(
        r"\| new shape or dtype gets a new graph \| FAILED \|.*synStatus 26.*GC_KERNEL_PATH", result.output
    )


def test_selftest_does_not_pass_the_cpu_off_as_the_card(monkeypatch):
    doubles.install("hpu", monkeypatch).has_kernels = False
    result = CliRunner().invoke(selftest, ["--device", "hpu"], catch_exceptions=False)
    assert result.exit_code == 1 and "hpu can't compute at all" in result.stdout and "| ok |" not in result.stdout
