"""`selftest --ckpt`: the user's model on graphs, against the same model run eagerly on the same device."""

from __future__ import annotations

import functools
import gc
from typing import Any

import numpy as np

from sdgraph.workers.library import load

from .conformance import ConformanceError

_REQUESTS = ({"seed": 1, "steps": 4}, {"seed": 2, "steps": 4})
_MOST_SHARE = 0.25  # of the difference that another seed makes
_LEAST_SPREAD = 1.0  # in levels of 255


class OwnModel:
    """One pipeline is loaded at a time."""

    def __init__(self, ckpt: str, config: str | None, device: str, backend: str) -> None:
        self._load, self._backend = functools.partial(load, ckpt, config, device=device, strict=True), backend
        self._pipe: Any = self._load(use_graph=False)
        self._wanted: list[np.ndarray] = []

    def draw_eagerly(self) -> str:
        self._wanted = [self._draw(number) for number in range(len(_REQUESTS))]
        if (spread := self._wanted[0].std((0, 1)).max()) < _LEAST_SPREAD:
            raise ConformanceError("the picture is one flat colour; likely the VAE or the yaml doesn't fit the model")
        height, width, _ = self._wanted[0].shape
        return f"{width}x{height} in {self._pipe._info.precision}, with a spread of {spread:.0f} levels"

    def draw_on_graphs(self) -> str:
        self._pipe = None
        gc.collect()
        self._pipe = self._load(backend=self._backend)
        return self._compared(0)

    def replay(self) -> str:
        if self._pipe is None:
            raise ConformanceError("the model didn't load")
        before = [stage["captures"] for stage in self._pipe.runner.report()["stages"]]
        detail, stages = self._compared(1), self._pipe.runner.report()["stages"]
        if [stage["captures"] for stage in stages] != before:
            raise ConformanceError("the second picture was captured again")
        return f"{detail}; " + ", ".join(f"{s['stage']} on {s['backend']} ({s['replays']} replays)" for s in stages)

    def _draw(self, number: int) -> np.ndarray:
        return np.asarray(self._pipe(**_REQUESTS[number])[0], dtype=float)

    def _compared(self, number: int) -> str:
        if not self._wanted:
            raise ConformanceError("there is no eager picture to compare with")
        apart = np.abs(self._wanted[number] - self._draw(number)).mean()
        seeds_apart = np.abs(self._wanted[0] - self._wanted[1]).mean()
        detail = (
            f"{apart:.2f} levels from eager in {self._pipe._info.precision}, where another seed is {seeds_apart:.0f}"
        )
        if not apart <= _MOST_SHARE * seeds_apart:
            raise ConformanceError(detail)
        return detail
