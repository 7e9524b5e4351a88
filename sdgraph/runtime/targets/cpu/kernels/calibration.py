"""Times the C kernels against torch, which is faster on a processor with a matrix unit (AMX, SME)."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.host.processor import has_matrix_unit, processor_features, processor_name

from . import operators

# The relative speeds from which the kernels are used. Fusion, and Winograd's fewer multiplications, make up the rest.
PAYS_AS_IS = 0.8
PAYS_WITH_WINOGRAD = 0.4
_BFLOAT16_WINS_AT = 2.5
_ROUNDS = 30

_measured: dict[str, float] = {}


def relative_speed(library: Any) -> float:
    """The speed of the C kernels' float32 matrix product, divided by torch's."""
    if library.key not in _measured:
        cache = DiskCache()
        speed = cache.read_json("speed", library.key, float)
        if speed is None:
            speed = _measure()
            if speed >= PAYS_AS_IS:  # a bad figure may only mean a busy moment, so it isn't kept
                cache.write_json("speed", library.key, speed, f"the C kernels run at {speed:.2f} times torch's speed")
        _measured[library.key] = speed
    return _measured[library.key]


def bfloat16_wins(library: Any) -> bool:
    """Whether oneDNN's bfloat16 beats the 16-bit C kernels by more than Winograd makes up."""
    if not has_matrix_unit():
        return False  # oneDNN then has the same instructions, and no Winograd
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    key = digest("bfloat16", processor_name(), processor_features(), library.key)
    if key not in _measured:
        cache = DiskCache()
        if (speed := cache.read_json("speed", key, float)) is None:
            speed = _measure_bfloat16()
            cache.write_json("speed", key, speed, f"bfloat16 runs at {speed:.2f} times the speed of the alternative")
        _measured[key] = speed
    return _measured[key] >= _BFLOAT16_WINS_AT


def _measure_bfloat16() -> float:
    x, weight = torch.ones(528, 640, dtype=torch.float32), torch.ones(1280, 640, dtype=torch.float32)
    other = functools.partial(operators.linear, x, operators.pack_linear(weight, "int16"), None, len(weight))
    return _speed_over(functools.partial(torch.nn.functional.linear, x.bfloat16(), weight.bfloat16()), other)


def _measure() -> float:
    x, weight = torch.ones(264, 320, dtype=torch.float32), torch.ones(640, 320, dtype=torch.float32)
    packed = operators.pack_linear(weight)
    ours = functools.partial(operators.linear, x, packed, None, len(weight))
    return _speed_over(ours, functools.partial(torch.nn.functional.linear, x, weight))


def _speed_over(one: Callable[[], object], other: Callable[[], object]) -> float:
    with torch.autocast("cpu", enabled=False):
        ones, others = zip(*((_seconds(one), _seconds(other)) for _ in range(_ROUNDS)), strict=True)
    return min(others) / min(ones)


def _seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started
