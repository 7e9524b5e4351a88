"""Clearing the disk cache while other threads and processes use it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sdgraph.host.disk_cache import DiskCache


def test_neither_a_writer_nor_a_clear_fails_beside_the_other(empty_cache, caplog):
    def write(name):
        for number in range(100):
            cache.write("blob", f"{name}{number}", b"x" * 1000, "")
            assert cache.read("blob", f"{name}{number}") in (None, b"x" * 1000)
            with cache.scratch_folder() as folder:
                Path(folder, "built").write_text("whole")
                assert Path(folder, "built").read_text() == "whole"

    cache, clears = DiskCache(), 0
    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, name) for name in "ab"]
        while not all(writer.done() for writer in writers):
            assert "(damaged)" not in [entry.label for entry in cache.entries()]
            cache.clear()
            clears += 1
    for writer in writers:
        writer.result()
    cache.clear()
    assert clears > 1 and not caplog.records and not list(empty_cache.glob("*/*"))


def test_a_clear_in_the_middle_of_a_write_loses_nothing(empty_cache, monkeypatch, caplog):
    cache, replace = DiskCache(), Path.replace
    cache.write("blob", "old", b"old", "")
    monkeypatch.setattr(Path, "replace", lambda *paths: cache.clear() or replace(*paths))
    cache.write("blob", "new", b"new", "")
    assert (cache.read("blob", "old"), cache.read("blob", "new")) == (None, b"new") and not caplog.records


def test_a_vendors_folder_stays_until_the_process_that_uses_it_ends(empty_cache):
    code = "from sdgraph.host.disk_cache import *\nDiskCache().lend_folder('A_VENDOR', 'acme'); print(); input()"
    folder = empty_cache / "vendor-caches" / "acme"

    def age_the_marks():
        for mark in folder.parent.glob(".*"):
            os.utime(mark, (1, 1))

    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        (folder / "kernel").write_text("half built")
        age_the_marks()
        assert DiskCache().clear() == [folder]
        subprocess.run(
            [sys.executable, "-c", code], input=b"\n", env=os.environ | {"SDGRAPH_CACHE_MB": "0"}, check=True
        )
        assert (folder / "kernel").exists(), "nor may another process trim it"
        process.kill()
    age_the_marks()
    assert DiskCache().clear() == [] and not list(folder.parent.iterdir())


def test_a_clear_cures_a_folder_that_others_can_write_to(empty_cache):
    cache = DiskCache()
    cache.write("blob", "a", b"", "")
    (empty_cache / "graph-cache").chmod(0o777)
    assert "writable by other users" in cache.why_unusable()
    cache.clear()
    assert cache.why_unusable() is None and not cache.entries()
