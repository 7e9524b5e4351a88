"""The limits that a Linux container sets through control groups. Other systems have none of these files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

_MOUNT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def folders(controller: str) -> list[Path]:
    """This process's group for a controller, such as "cpu", and then the groups above it. Each can set a limit."""
    found = []
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 has one unnamed hierarchy
                group = Path(path.lstrip("/"))
                found += [_MOUNT / controllers / part for part in (group, *group.parents)]
    return found


def memory_limits() -> Iterator[int]:
    """In bytes."""
    for folder in folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                yield int((folder / name).read_text())


def cpu_quotas() -> Iterator[float]:
    """In cores, as in `docker run --cpus`."""
    for folder in folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:  # nor is -1
                    yield quota / period
