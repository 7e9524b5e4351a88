"""The source package and the wheel, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from sdgraph.runtime.targets.cpu.kernels import build, library
from tests.running import ROOT

pytestmark = pytest.mark.slow


def make_package(kind, source, folder, **variables):
    command = [sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "--outdir", folder, source]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The unpacked source package."""
    folder, ignored = (
        tmp_path_factory.mktemp("source"),
        (".venv*", ".git", ".*_cache", "outputs", "build", "*.egg-info"),
    )
    shutil.copytree(ROOT, folder / "checkout", ignore=shutil.ignore_patterns(*ignored))
    make_package("sdist", folder / "checkout", folder).check_returncode()
    with tarfile.open(archive := next(folder.glob("*.tar.gz"))) as package:
        package.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


def test_the_source_package_has_what_the_readme_and_the_makefile_name(source):
    text = (ROOT / "README.md").read_text(encoding="utf-8") + (ROOT / "Makefile").read_text()
    named = {word for word in re.findall(r"[\w.][\w./-]*\.\w+|\.ci/run", text) if (ROOT / word).is_file()}
    named |= {
        "Makefile",
        "tests/conftest.py",
        "tests/doubles/kernels/server.c",
        "training/fit.py",
        "ckpt/demo.safetensors",
    }
    assert {"scripts/txt2img.py", "docs/demo-prompts.txt", "vendors.mk"} < named
    assert [name for name in named if not name.startswith(".venv") and not (source / name).is_file()] == []


def test_the_wheel_has_the_kernels_and_needs_no_compiler(source, tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(f'exec {" ".join(build.find_compiler())} "$@" -O1\n')  # which halves the time
    done = make_package("wheel", source, tmp_path, CC=f"sh {compiler}", SDGRAPH_REQUIRE_KERNELS="1")
    assert done.returncode == 0, done.stdout[-3000:]
    (wheel,) = tmp_path.glob("sdgraph-*-py3-none-*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    files = [path for path in (ROOT / "sdgraph").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert [path for path in files if not (site / path.relative_to(ROOT)).exists()] == []
    assert (site / "sdgraph/_configs/stable-diffusion/v2-inference-v.yaml").is_file() and "any" not in wheel.name

    program = (
        f"import sys; sys.path.insert(0, {str(site)!r}); import sdgraph.cli.main as m; print(m.__file__); m.main()"
    )
    flags = [
        "txt2img",
        "--use_graph",
        "--strict",
        "--steps",
        "2",
        "--n_iter",
        "1",
        "--n_samples",
        "1",
        "--report",
        "r.json",
    ]
    bare = {"PATH": "", "HOME": str(tmp_path), "SDGRAPH_CACHE_DIR": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", program, *flags], cwd=tmp_path, env=bare, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.startswith(str(site)), done.stderr
    assert (tmp_path / "outputs/txt2img-samples/samples/00000.png").is_file()
    stages = json.loads((tmp_path / "r.json").read_text())["stages"]
    assert [stage["kernels"].split(",")[0] for stage in stages] == [library.load().name] * 3


def test_without_a_compiler_it_still_installs(source, tmp_path):
    assert make_package("wheel", source, tmp_path, CC="/nonexistent", SDGRAPH_REQUIRE_KERNELS="1").returncode
    done = make_package("wheel", source, tmp_path, CC="/nonexistent")
    assert done.returncode == 0 and "the CPU kernels were not built" in done.stdout + done.stderr
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert "sdgraph/__init__.py" in names and not any(Path(name).suffix == build.SUFFIX for name in names)
