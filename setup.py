"""Compiles the CPU kernels into the wheel. setup.cfg and pyproject.toml have the package's metadata."""

import os
import platform
import runpy
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

KERNELS = Path("sdgraph/runtime/targets/cpu/kernels")


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # a checkout compiles its kernels at first use, so that they follow its C files
            return
        build = runpy.run_path(str(KERNELS / "build.py"))
        (folder := Path(self.build_lib, KERNELS, "prebuilt")).mkdir(exist_ok=True)
        for leftover in folder.iterdir():
            leftover.unlink()
        names = [build["PROCESSOR"], *build["variants_for"](platform.machine())]
        try:
            failures = build["build"](
                {name: folder / (name + build["SUFFIX"]) for name in names}, build["find_compiler"]()
            )
        except (OSError, subprocess.SubprocessError) as error:
            failures = {"all variants": str(error)}
        for name, message in failures.items():  # sdgraph works without them, and says so when it first runs
            self.warn(f"the CPU kernels were not built ({name}): {message}")
        if failures and os.environ.get("SDGRAPH_REQUIRE_KERNELS") == "1":  # for a wheel that is to be published
            raise SystemExit("SDGRAPH_REQUIRE_KERNELS is 1, and some of the CPU kernels were not built")


class WheelForAnyPython(bdist_wheel):
    """The kernels are loaded with ctypes, so the wheel depends on the platform but not on Python's version."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class WithLibraries(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(cmdclass={"build_py": BuildWithKernels, "bdist_wheel": WheelForAnyPython}, distclass=WithLibraries)
