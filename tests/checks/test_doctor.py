"""The cheap checks, on made-up machines, and `sdgraph doctor`."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

from sdgraph._errors import InputError
from sdgraph.checks import doctor as examination
from sdgraph.checks import probe
from sdgraph.checks.toolchain import check_compiler
from sdgraph.cli.doctor import doctor
from sdgraph.diagnosis import hardware, versions
from sdgraph.diagnosis.finding import problem
from sdgraph.diagnosis.matcher import diagnose_error
from sdgraph.runtime.targets.gpu.examine import covers
from sdgraph.workers.preflight import cheap_checks

PCI = {"nvidia": "0x10de", "amd": "0x1002", "intel": "0x8086", "gaudi": "0x1da3"}
DISCRETE, INTEGRATED = 110000, 100306


class Machine:
    """A folder that stands in for /sys and for site-packages."""

    def __init__(self, root):
        self.root = root

    def write(self, name, text=""):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def card(self, vendor, slot="0000:03:00.0"):
        self.write(f"sys/bus/pci/devices/{slot}/vendor", f"{PCI[vendor]}\n")
        self.write(f"sys/bus/pci/devices/{slot}/class", "0x030000\n")

    def radeons(self, *targets):
        self.card("amd")
        for node, target in enumerate((0, *targets)):
            self.write(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", f"gfx_target_version {target}\n")

    def torch(self, build, source=""):
        self.write("torch/__init__.py", source)
        lines = (f"{name}: Optional[str] = {'6.4' if name == build else None!r}\n" for name in ("cuda", "hip", "xpu"))
        self.write("torch/version.py", "".join(lines))

    def package(self, name, version, *requirements):
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requirements)]
        self.write(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setenv("SDGRAPH_CACHE_DIR", str(tmp_path / "new/cache"))
    for name in ("HIP", "ROCR", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name in ("GC_KERNEL_PATH", "PT_HPU_LAZY_MODE", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    return Machine(tmp_path)


def problems(device):
    return [(finding.status, finding.kind) for finding in cheap_checks(device) if finding.status != "ok"]


def run_doctor(*arguments):
    result = CliRunner().invoke(doctor, ["--json", *arguments], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["ok"] else 1)
    return report["ok"], {check["name"]: check for check in report["checks"]}


def test_silent_on_a_machine_without_a_gpu(machine):
    machine.torch("cuda")
    assert problems("auto") == problems("cpu") == []
    machine.card("intel", "0000:00:02.0")
    machine.radeons(INTEGRATED)
    assert problems("auto") == []
    assert not (machine.root / "new").exists()


def test_cheap_checks_import_no_torch():
    code = "import sys, sdgraph.cli.doctor, sdgraph.checks.doctor as d; d.cheap_checks('auto'); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert "torch" not in output.split()


@pytest.mark.parametrize(
    ("build", "vendor", "device", "status"),
    [
        ("cuda", "amd", "auto", "warn"),
        ("cuda", "amd", "cuda", "fail"),
        ("cuda", "amd", "cpu", None),
        ("cuda", "nvidia", "cuda:1", None),
        ("cuda", "intel", "xpu", "fail"),
        ("hip", "amd", "cuda", None),
        ("hip", "nvidia", "auto", "warn"),
        ("cpu", "nvidia", "auto", "warn"),
        ("cpu", "gaudi", "auto", "warn"),
        ("xpu", "intel", "xpu", None),
    ],
)
def test_build_against_hardware(machine, build, vendor, device, status):
    machine.torch(build)
    machine.card(vendor)
    assert problems(device) == ([(status, "wrong_wheel_or_driver")] if status else [])


def test_integrated_gpu(machine, monkeypatch):
    error = RuntimeError("HIP error: invalid device function")
    machine.torch("hip")
    machine.radeons(90010)
    assert hardware.radeons()[0].architecture == "gfx90a"
    assert diagnose_error(error, phase="capture", device="cuda").kind == "gpu_arch_mismatch"
    machine.radeons(INTEGRATED, DISCRETE)
    assert diagnose_error(error, phase="capture", device="cuda").kind == "rocm_igpu_selected"
    assert [finding.fix for finding in cheap_checks("cuda") if finding.fix] == ["Set HIP_VISIBLE_DEVICES=1."]
    assert problems("cuda:1") == []
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert problems("cuda") == []
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1,0")
    assert problems("cuda") == [("warn", "rocm_igpu_selected")]


def test_gaudi(machine, monkeypatch):
    assert problems("hpu") == [("fail", "wrong_wheel_or_driver")]
    monkeypatch.setattr(versions, "library_versions", lambda: {"torch": "2.6.0+cpu"})
    machine.write("habana_frameworks/torch/required_version.txt", "2.5.1\n")
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0")
    assert problems("hpu") == [("fail", "version_skew"), ("warn", "hpu_kernel_path")]  # it has no other mode
    machine.write("habana_frameworks/torch/required_version.txt", "2.6.0\n")
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    monkeypatch.setenv("GC_KERNEL_PATH", str(machine.root / "libtpc_kernels.so"))
    assert problems("hpu") == [("warn", "hpu_kernel_path"), ("warn", "hpu_lazy_mode")]
    machine.write("libtpc_kernels.so")
    monkeypatch.setattr(versions, "library_versions", lambda: {"torch": "2.6.0+hpu.1.21"})
    assert problems("hpu") == []
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0")
    assert problems("hpu") == [("warn", "hpu_lazy_mode")]


def test_tenstorrents_own_pair_of_torch_and_torch_xla_is_no_conflict(monkeypatch):
    monkeypatch.setattr(versions, "_requirements", lambda name: [])
    pair = {"torch": "2.11.0+cpu", "torch-xla": "2.9.0+gited8a445"}
    assert len(versions.conflicts(pair)) == 1 and versions.conflicts(pair | {"pjrt-plugin-tt": "1.0"}) == []


def test_version_skew(machine):
    machine.package("peft", "9.0", "xformers>=2.0", "numpy<1; extra == 'old'", "numpy<1; python_version < '3'")
    machine.package("xformers", "2.0a0+git1")
    assert problems("cpu") == []
    machine.package("accelerate", "9.0", "huggingface_hub<0.1")
    (finding,) = (finding for finding in cheap_checks("cpu") if finding.kind == "version_skew")
    assert finding.detail.startswith("accelerate 9.0 needs huggingface-hub<0.1, but ")


def test_unusable_cache_folder(machine):
    machine.write("new", "a file in the folder's way")
    assert problems("cpu") == [("warn", "cache_dir_unusable")]


@pytest.mark.parametrize(
    ("built", "card", "expected"),
    [
        ("sm_75 sm_86", "sm_89", True),
        ("sm_75 sm_86", "sm_61", False),
        ("sm_86 sm_90", "sm_120", False),
        ("sm_90 compute_90", "sm_120", True),
        ("sm_100a compute_100a", "sm_103", False),
        ("gfx90a:xnack- gfx1100", "gfx90a", True),
        ("gfx1030 gfx1100", "gfx1101", False),
        ("gfx10-3-generic", "gfx1031", True),
    ],
)
def test_architectures(built, card, expected):
    assert covers(built.split(), card) == expected


def test_a_card_without_kernels_gets_no_capture(monkeypatch):
    card = SimpleNamespace(name="Radeon", total_memory=2**34, gcnArchName="gfx1101:xnack-")
    cuda = SimpleNamespace(
        is_available=lambda: True, get_device_properties=lambda index: card, get_arch_list=lambda: ["gfx1100"]
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, version=SimpleNamespace(hip="6.4")))
    unusable = set()
    assert probe._run("device cuda", False, unusable).kind == "gpu_arch_mismatch"
    assert probe._run("capture cuda cuda", False, unusable) is None


@pytest.mark.parametrize("compiler", ["/no/such/g++", "false", "'"])
def test_missing_compiler(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    assert check_compiler().kind == "compile_toolchain_missing"


@pytest.mark.parametrize(
    ("source", "kind", "detail"),
    [
        ("raise ImportError('libcudnn.so.9: cannot open shared object file')", "wrong_wheel_or_driver", "libcudnn"),
        ("import os; os.write(2, b'hipErrorNoBinaryForGpu\\n'); os.kill(os.getpid(), 15)", "gpu_arch_mismatch", "died"),
        ("import time; time.sleep(600)", "unknown", "no answer"),
    ],
)
def test_doctor_outlives_a_broken_torch(machine, source, kind, detail):
    machine.torch("cuda", source)
    before = set(psutil.Process().children())
    ok, checks = run_doctor("--timeout", "1" if detail == "no answer" else "60")
    assert not ok
    assert checks["import torch"]["kind"] == kind and detail in checks["import torch"]["detail"]
    assert checks["cache folder"]["status"] == "ok"
    assert set(psutil.Process().children()) <= before


def test_doctor_carries_on_after_a_failed_import_and_a_crash(machine, monkeypatch):
    machine.torch("cpu")
    machine.write("transformers.py", "import os; os._exit(3)")
    machine.write("diffusers.py", "raise ImportError(\"cannot import name 'cached_download' from 'huggingface_hub'\")")
    machine.write("open_clip.py", "__version__ = '7'")
    monkeypatch.setattr("sdgraph.runtime.targets.cpu.platform.CPU.doctor_backends", ())
    result = CliRunner().invoke(doctor, ["--device", "cpu"])
    words = " ".join(result.stdout.split())
    assert result.exit_code == 1
    assert "fail import transformers the process died (exit status 3)" in words
    assert "'huggingface_hub' Fix (version_skew)" in words
    assert "ok import open_clip 7" in words


@pytest.mark.parametrize("arguments", [["--device", "abacus"], ["--timeout", "0"], ["--timeout", "nan"]])
def test_bad_arguments(arguments):
    assert isinstance(CliRunner().invoke(doctor, arguments).exception, InputError)


def test_a_fix_of_no_known_kind_has_no_label(monkeypatch):
    finding = problem("kernels cpu", "warn", "the C kernels are off", "unknown", "Install a compiler.")
    monkeypatch.setattr(examination, "examine", lambda *args, **kwargs: [finding])
    assert CliRunner().invoke(doctor).stdout.splitlines()[-1].strip() == "Fix: Install a compiler."


def test_inductor_is_tried_only_on_request():
    assert "capture cpu compile" in examination._plan("cpu", True)[1][1]
    assert "capture cpu compile" not in examination._plan("cpu", False)[1][1]


@pytest.mark.slow
def test_doctor_really_captures(tmp_path, monkeypatch):
    monkeypatch.setenv("SDGRAPH_CACHE_DIR", str(tmp_path))
    ok, checks = run_doctor("--timeout", "600")
    assert ok, checks
    assert checks["kernels cpu"]["status"] == checks["disk cache"]["status"] == "ok"
    assert checks["import diffusers"]["status"] == "ok"
    assert checks["capture cpu fx"]["detail"].startswith("ran on fx, 2 replays")
    assert checks["capture lazy lazy"]["detail"].startswith("ran on lazy, 2 replays")
