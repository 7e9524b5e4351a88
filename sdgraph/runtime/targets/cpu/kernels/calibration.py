"""Whether the kernels pay on this processor. One with a matrix unit (AMX, SME) beats them through torch."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from sdgraph.host.disk_cache import DiskCache

from . import operators

PAYS_AS_IS = 0.8  # fusion makes up the rest
PAYS_WITH_WINOGRAD = 0.4
_ROUNDS = 30

_measured: dict[str, float] = {}


def relative_speed(library: Any) -> float:
    """Our matrix product's speed over torch's."""
    if library.key not in _measured:
        cache = DiskCache()
        speed = cache.read_json("speed", library.key, float)
        if speed is None:
            speed = _measure()
            if speed >= PAYS_AS_IS:  # a bad figure may only mean a busy moment, so it isn't kept
                cache.write_json("speed", library.key, speed, f"the C kernels run at {speed:.2f} times torch's speed")
        _measured[library.key] = speed
    return _measured[library.key]


def _measure() -> float:
    x, weight = torch.ones(264, 320, dtype=torch.float32), torch.ones(640, 320, dtype=torch.float32)
    packed = operators.pack_linear(weight)
    ours, theirs = [], []
    with torch.autocast("cpu", enabled=False):
        for _ in range(_ROUNDS):
            ours.append(_seconds(lambda: operators.linear(x, packed, None, len(weight))))
            theirs.append(_seconds(lambda: torch.nn.functional.linear(x, weight)))
    return min(theirs) / min(ours)


def _seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started
