"""A container's CPU quota, in the files of both versions of control groups."""

import psutil
import pytest
import torch

import sdgraph
from sdgraph.host import cgroups
from sdgraph.host.processor import usable_cores
from sdgraph.runtime import device
from sdgraph.workers.placement import cards

VERSION_1 = "4:memory:/pod\n2:cpu,cpuacct:/pod\n1:cpuset:/other"


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A machine with 64 cores. Call this with the text of /proc/self/cgroup, and the groups' files."""
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 64)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda process: list(range(64)), raising=False)
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    "membership, files, cores",
    [
        ("0::/", {"cpu.max": "800000 100000"}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 2),
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": 300000, "cpu,cpuacct/cpu.cfs_period_us": 50000}, 6),
        (VERSION_1, {"cpu,cpuacct/pod/cpu.cfs_quota_us": -1, "cpu,cpuacct/pod/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_the_smallest_quota_limits_the_cores(container, membership, files, cores):
    container(membership, files)
    assert usable_cores() == cores


def test_workers_share_the_quota(container):
    container("0::/", {"cpu.max": "800000 100000"})
    assert [card.variables["OMP_NUM_THREADS"] for card in cards("cpu,cpu", "cpu")] == ["4", "4"]


@pytest.mark.parametrize("variable, threads", [(None, [8]), ("OMP_NUM_THREADS", [])])
def test_torch_keeps_to_the_quota_unless_a_variable_says_otherwise(container, variable, threads, monkeypatch):
    container("0::/", {"cpu.max": "800000 100000"})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", (given := []).append)
    if variable:
        monkeypatch.setenv(variable, "64")
    device._keep_to_cpu_quota.cache_clear()
    for _ in range(2):
        sdgraph.GraphRunner("cpu")
    assert given == threads
