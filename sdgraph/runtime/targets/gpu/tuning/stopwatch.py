"""Times work as a replay would run it: on the card, without Python between its kernels."""

from collections.abc import Callable

import torch

from sdgraph.runtime.targets.gpu.device import GpuDevice

# Filler matrix products keep the card busy while the host queues the timed work. Each pair is a size and a count.
_FILLERS = ((256, 1), (1024, 1), (2048, 1), (4096, 1), (4096, 8))
_LONG_ENOUGH, _MOST_REPEATS, _ROUNDS = 1e-3, 8, 2


class BlockingLaunchError(Exception):
    """The host can't get ahead of the card, as when launches block."""


class Stopwatch:
    def __init__(self, device: GpuDevice) -> None:
        self._device, self._level = device, 0

    def seconds(self, work: Callable[[], object]) -> float:
        with self._device.lock:  # a background capture must not time other calls' work
            once = self._time(work, 1)
            repeats = max(1, min(_MOST_REPEATS, int(_LONG_ENOUGH / max(once, 1e-9))))
            return min(self._time(work, repeats) for _ in range(_ROUNDS))

    def _time(self, work: Callable[[], object], repeats: int) -> float:
        api = self._device.api
        for level in range(self._level, len(_FILLERS)):
            side, products = _FILLERS[level]
            filler = torch.ones(side, side, dtype=torch.float32, device=self._device.torch_device)
            start, end = api.Event(enable_timing=True), api.Event(enable_timing=True)
            for _ in range(products):
                torch.mm(filler, filler)
            start.record()
            for _ in range(repeats):
                work()
            end.record()
            was_ahead = not start.query()
            end.synchronize()
            if was_ahead:
                self._level = min(level, len(_FILLERS) - 2)  # the longest filler is only for a stall of the host
                return start.elapsed_time(end) / 1e3 / repeats
        raise BlockingLaunchError
