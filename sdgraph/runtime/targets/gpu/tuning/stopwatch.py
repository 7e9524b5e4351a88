"""Times work as a replay would run it: on the card, without Python between its kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch

from sdgraph.runtime.targets.gpu.device import Gpu

# Matrix products keep the card busy while the host queues the work behind them: their side, and how many.
_HEAD_STARTS = ((256, 1), (1024, 1), (2048, 1), (4096, 1), (4096, 8))
_LONG_ENOUGH, _MOST_REPEATS, _ROUNDS = 1e-3, 8, 2


class NoHeadStartError(Exception):
    """The host can't get ahead of the card, as when launches block."""


class Stopwatch:
    def __init__(self, device: Gpu) -> None:
        self._device, self._level = device, 0

    def seconds(self, work: Callable[[], object]) -> float:
        with self._device.lock:  # a background capture must not time other calls' work
            once = self._time(work, 1)
            repeats = max(1, min(_MOST_REPEATS, int(_LONG_ENOUGH / max(once, 1e-9))))
            return min(self._time(work, repeats) for _ in range(_ROUNDS))

    def _time(self, work: Callable[[], object], repeats: int) -> float:
        api = self._device.api
        for level in range(self._level, len(_HEAD_STARTS)):
            side, products = _HEAD_STARTS[level]
            ballast = torch.ones(side, side, dtype=torch.float32, device=self._device.torch_device)
            start, end = api.Event(enable_timing=True), api.Event(enable_timing=True)
            for _ in range(products):
                torch.mm(ballast, ballast)
            start.record()
            for _ in range(repeats):
                work()
            end.record()
            was_ahead = not start.query()
            end.synchronize()
            if was_ahead:
                self._level = min(level, len(_HEAD_STARTS) - 2)  # the last is for hiccups
                return start.elapsed_time(end) / 1e3 / repeats
        raise NoHeadStartError
