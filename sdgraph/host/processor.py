"""This machine's processor: its name, its instruction sets, and how many of its cores this process may use."""

import contextlib
import functools
import platform
from pathlib import Path

import psutil

from . import cgroups


@functools.cache
def _cpuinfo() -> dict[str, str]:
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
    return {}


def processor_name() -> str:
    facts = _cpuinfo()
    name = facts.get("model name") or platform.processor() or platform.machine()
    # Cloud hosts give every generation the same name.
    return f"{name} (family {facts['cpu family']}, model {facts.get('model')})" if "cpu family" in facts else name


def processor_features() -> str:
    return _cpuinfo().get("flags") or _cpuinfo().get("Features") or platform.node()


def has_matrix_unit() -> bool:
    return "amx_bf16" in processor_features().split()


def usable_cores() -> int:
    """The physical cores, or fewer if the process's affinity or its container's CPU quota allows fewer."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()  # macOS has none
    limits = [allowed, psutil.cpu_count(logical=False), *cgroups.cpu_quotas()]
    return max(1, int(min(filter(None, limits), default=1)))
