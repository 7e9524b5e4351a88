"""How much memory this process may still take, under container and ulimit caps too."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def host_memory() -> tuple[int, int]:
    """Return free and total bytes."""
    system, used = psutil.virtual_memory(), psutil.Process().memory_info()
    bounds = [(system.available, system.total)]
    bounds += [(limit - used.rss, limit) for limit in _cgroup_limits()]
    if sys.platform == "linux":
        for name, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            limit = psutil.Process().rlimit(name)[0]
            if limit != psutil.RLIM_INFINITY:
                bounds.append((limit - taken, limit))
    return max(0, min(free for free, _ in bounds)), min(total for _, total in bounds)


def _cgroups() -> list[Path]:
    """This process's memory cgroup, then those above it."""
    folders = []
    with contextlib.suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                group = Path(path.lstrip("/"))
                folders += [_CGROUPS / controllers / part for part in (group, *group.parents)]
    return folders


def _cgroup_limits() -> Iterator[int]:
    for folder in _cgroups():
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                yield int((folder / name).read_text())


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: in this cgroup, or else on this machine."""
    counters = [folder / name for folder in _cgroups() for name in ("memory.events", "memory.oom_control")]
    for counter in (*counters, Path("/proc/vmstat")):
        with contextlib.suppress(OSError):
            if match := re.search(r"^oom_kill (\d+)", counter.read_text(), re.MULTILINE):
                return int(match[1])
    return 0


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
