"""The name and the instruction sets of this machine's processor."""

import contextlib
import functools
import platform
from pathlib import Path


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
