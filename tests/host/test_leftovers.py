"""What a killed process, or a full disk, leaves in the cache."""

import logging
import os
import subprocess
import sys
from pathlib import Path

from sdgraph.host.disk_cache import DiskCache
from sdgraph.runtime.targets.cpu.kernels import library


def test_a_killed_processs_folder_is_swept_and_a_live_ones_is_not(empty_cache):
    code = "from sdgraph.host.disk_cache import *\nwith DiskCache().scratch_folder() as name: print(name); input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        folder = Path(process.stdout.readline().decode().strip())
        os.utime(folder, (1, 1))
        DiskCache().write("graph", "a", b"", "")
        assert folder.is_dir()
        process.kill()
    os.utime(folder, (1, 1))
    DiskCache().write("graph", "b", b"", "")
    assert not folder.exists() and len(DiskCache().entries()) == 2


def test_a_kernel_library_that_cannot_be_written_is_not_blamed_on_the_compiler(empty_cache, monkeypatch, caplog):
    monkeypatch.delenv("SDGRAPH_SHIPPED_CACHE")
    failure = "ld: error: final link: No space left on device"
    monkeypatch.setattr(library.build, "build", lambda libraries, *_: dict.fromkeys(libraries, failure))
    monkeypatch.setattr(library, "why_off", "")
    with caplog.at_level(logging.INFO):
        assert library._load_or_explain("") is None
    assert "can't be written (No space left on device)" in caplog.text and "gcc" not in caplog.text
