"""How much memory this process may still take, under container and ulimit caps too."""

from __future__ import annotations

import contextlib
import re
import sys
from pathlib import Path

import psutil

from . import cgroups


def host_memory() -> tuple[int, int]:
    """Return free and total bytes."""
    system, used = psutil.virtual_memory(), psutil.Process().memory_info()
    bounds = [(system.available, system.total)]
    bounds += [(limit - used.rss, limit) for limit in cgroups.memory_limits()]
    if sys.platform == "linux":
        for name, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            limit = psutil.Process().rlimit(name)[0]
            if limit != psutil.RLIM_INFINITY:
                bounds.append((limit - taken, limit))
    return max(0, min(free for free, _ in bounds)), min(total for _, total in bounds)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: in this cgroup, or else on this machine."""
    counters = [group / name for group in cgroups.folders("memory") for name in ("memory.events", "memory.oom_control")]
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
