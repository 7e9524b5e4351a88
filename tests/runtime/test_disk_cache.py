"""The disk cache: what it spares, what it must never spare, and how it fails."""

import json
import logging
import os
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import sdgraph
from sdgraph.cli.cache import cache
from sdgraph.host.disk_cache import DiskCache
from sdgraph.runtime.targets import platforms

pytestmark = pytest.mark.usefixtures("empty_cache")


def network():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU()).eval()


@torch.no_grad()
def first_call(module):
    """Return where a new runner's graph and check came from."""
    runner, x = sdgraph.GraphRunner("cpu", strict=True), torch.randn(1, 4, 8, 8)
    torch.testing.assert_close(runner.wrap(module)(x), module(x), rtol=1e-4, atol=1e-4)
    (stage,) = runner.report()["stages"]
    return stage["graph"], stage["check"]


FRESH, CACHED = ("traced", "passed"), ("cache", "cached")


def warnings(caplog):
    return [record for record in caplog.records if record.name == "sdgraph" and record.levelno >= logging.WARNING]


@torch.no_grad()
def test_one_entry_serves_other_weights_without_running_the_module():
    assert first_call(network()) == FRESH
    module, x, runner, calls = network(), torch.randn(1, 4, 8, 8), sdgraph.GraphRunner("cpu", strict=True), []
    expected = module(x)
    sys.setprofile(lambda frame, event, _: frame.f_code is nn.Sequential.forward.__code__ and calls.append(event))
    try:
        actual = runner.wrap(module)(x)
        calls_by_sdgraph = len(calls)
        module(x)  # to prove that the hook sees a call
    finally:
        sys.setprofile(None)
    assert calls_by_sdgraph == 0 < len(calls)
    assert [(stage["graph"], stage["check"]) for stage in runner.report()["stages"]] == [CACHED]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


class Doubling(nn.SiLU):
    def forward(self, x):
        return 2 * x


CHANGES = {
    "subclass": lambda m, patch: m.__setitem__(2, Doubling().eval()),
    "hook": lambda m, patch: m[2].register_forward_hook(lambda module, inputs, output: output + 1),
    "instance": lambda m, patch: setattr(m[2], "forward", lambda x: x.cos()),
    "class": lambda m, patch: patch.setattr(nn.SiLU, "forward", Doubling.forward),
    "functional": lambda m, patch: patch.setattr(nn.functional, "silu", lambda x, inplace: x.sin()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_foreign_or_patched_code_is_always_traced(change, monkeypatch):
    first_call(network())
    module = network()
    CHANGES[change](module, monkeypatch)
    assert first_call(module) == first_call(module) == FRESH


@pytest.mark.parametrize("target, name", [(nn.functional, "silu"), (nn.SiLU, "forward")])
def test_library_code_patched_with_other_library_code_is_traced(target, name, monkeypatch):
    first_call(network())
    monkeypatch.setattr(target, name, nn.functional.relu if name == "silu" else nn.ReLU.forward)
    assert first_call(network()) == FRESH


def test_a_changed_attribute_is_another_entry():
    first_call(network())
    module = network()
    module[1].eps = 3.0
    assert (first_call(module), first_call(module)) == (FRESH, CACHED)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data.replace(b"silu", b"relu") + b" ", lambda _: b"[1]\n"],
)
def test_a_damaged_cache_costs_one_warning_and_heals(damage, caplog):
    first_call(network())
    for entry in DiskCache().entries():
        entry.path.write_bytes(damage(entry.path.read_bytes())) if entry.kind in ("graph", "verdict") else None
    assert (first_call(network()), first_call(network())) == (FRESH, CACHED)
    assert len(warnings(caplog)) == 1


def test_an_unwritable_cache_costs_one_warning(empty_cache, caplog, monkeypatch):
    monkeypatch.delenv("SDGRAPH_SHIPPED_CACHE")  # with one, no writable cache is expected
    empty_cache.write_text("a file, not a folder")
    assert first_call(network()) == first_call(network()) == FRESH
    assert len(warnings(caplog)) == 1


def test_a_cache_that_others_can_write_is_not_trusted(empty_cache, caplog, monkeypatch):
    monkeypatch.delenv("SDGRAPH_SHIPPED_CACHE")
    first_call(network())
    assert empty_cache.stat().st_mode & 0o077 == 0
    (empty_cache / "graph-cache").chmod(0o777)
    assert first_call(network()) == FRESH and "other users" in caplog.text


def test_the_cache_is_bounded_and_keeps_what_was_used_last(monkeypatch):
    monkeypatch.setenv("SDGRAPH_CACHE_MB", "1")
    cache = DiskCache()
    for age, key in enumerate("ab"):
        cache.write("blob", key, bytes(400_000), key)
        os.utime(cache.entries()[-1].path, (age, age))
    cache.read("blob", "a")
    cache.write("blob", "c", bytes(400_000), "c")
    assert [entry.label for entry in cache.entries()] == ["a", "c"]


def test_inductors_cache_follows_ours_unless_the_user_set_it(monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())  # as an earlier torch.compile leaves it
    for name in ("one", "two"):
        monkeypatch.setenv("SDGRAPH_CACHE_DIR", str(tmp_path / name))
        platforms.prepare("cpu", True)
        assert cache_dir() == str(tmp_path / name / "vendor-caches" / "inductor")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "mine"))
    platforms.prepare("cpu", True)
    assert cache_dir() == str(tmp_path / "mine")


PROCESS = """
import json, sdgraph, torch
module = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3), torch.nn.GroupNorm(2, 8), torch.nn.SiLU()).eval()
runner, x = sdgraph.GraphRunner("cpu", strict=True), torch.randn(1, 4, 8, 8)
with torch.no_grad():
    torch.testing.assert_close(runner.wrap(module)(x), module(x), rtol=1e-4, atol=1e-4)
print(json.dumps(runner.report()["stages"][0]))
"""


@pytest.mark.slow
def test_two_processes_fill_it_at_once_and_a_third_traces_and_checks_nothing():
    def start():
        return subprocess.Popen([sys.executable, "-c", PROCESS], stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def finish(process):
        output, errors = process.communicate()
        assert process.returncode == 0 and b"damaged" not in errors, errors
        stage = json.loads(output)
        return stage["graph"], stage["check"]

    assert FRESH in [finish(process) for process in [start(), start()]]
    assert finish(start()) == CACHED


def cache_command(*arguments):
    return CliRunner().invoke(cache, list(map(str, arguments)))


def test_an_exported_cache_serves_another_user_read_only_and_only_when_named(tmp_path, monkeypatch, caplog):
    shipped = tmp_path / "shipped"
    assert "warmup" in str(cache_command("export", shipped).exception)
    first_call(network())
    assert "SDGRAPH_SHIPPED_CACHE" in cache_command("export", shipped).output
    before = {path: (path.stat().st_mode & 0o777, path.stat().st_mtime_ns) for path in shipped.iterdir()}
    (tmp_path / "no-home").write_text("a file, so that nothing can be written under it")
    with monkeypatch.context() as other_user:
        other_user.setattr(os, "getuid", lambda: 54321)
        other_user.setenv("SDGRAPH_CACHE_DIR", str(tmp_path / "no-home"))
        other_user.setenv("SDGRAPH_SHIPPED_CACHE", str(shipped))
        assert first_call(network()) == CACHED and not warnings(caplog)
        other_user.delenv("SDGRAPH_SHIPPED_CACHE")
        assert first_call(network()) == FRESH
    assert before == {path: (0o644, path.stat().st_mtime_ns) for path in shipped.iterdir()}


def test_import_copies_a_whole_cache_or_nothing(tmp_path, monkeypatch):
    first_call(network())
    cache_command("export", shipped := tmp_path / "shipped")
    monkeypatch.setenv("SDGRAPH_CACHE_DIR", str(tmp_path / "second"))
    assert cache_command("import", shipped).exit_code == 0 and first_call(network()) == CACHED
    monkeypatch.setenv("SDGRAPH_CACHE_DIR", str(tmp_path / "third"))
    max(shipped.iterdir()).write_bytes(b"cut short")
    for arguments, words in [([shipped], "is damaged"), ([tmp_path / "typo"], "No such file"), ([], "take a folder")]:
        error = cache_command("import", *arguments).exception
        assert isinstance(error, sdgraph.InputError) and words in str(error)
    assert not DiskCache().entries()
