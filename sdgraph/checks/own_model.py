"""`selftest --ckpt`: the user's model on graphs, against the same model run eagerly on the same device."""

from __future__ import annotations

import functools
import gc
from typing import Any

import numpy as np

from sdgraph.workers.library import load

from .conformance import ConformanceError

_REQUESTS = ({"seed": 1, "steps": 4}, {"seed": 2, "steps": 4})
_MAX_DIFFERENCE = 0.25  # from eager, as a fraction of the difference between two seeds' pictures
_MIN_PIXEL_STD = 1.0  # on a scale of 0 to 255


class OwnModel:
    """The three checks, to be run in order. To save memory, only one pipeline is loaded at a time."""

    def __init__(self, ckpt: str, config: str | None, device: str, backend: str) -> None:
        self._load, self._backend = functools.partial(load, ckpt, config, device=device, strict=True), backend
        self._pipe: Any = self._load(use_graph=False)
        self._eager_pictures: list[np.ndarray] = []

    def draw_eagerly(self) -> str:
        self._eager_pictures = [self._draw(number) for number in range(len(_REQUESTS))]
        if (spread := self._eager_pictures[0].std((0, 1)).max()) < _MIN_PIXEL_STD:
            raise ConformanceError("the picture is one flat colour; likely the VAE or the yaml doesn't fit the model")
        height, width, _ = self._eager_pictures[0].shape
        return f"{width}x{height} in {self._pipe._info.precision}, pixel standard deviation {spread:.0f}/255"

    def draw_on_graphs(self) -> str:
        self._pipe = None
        gc.collect()
        self._pipe = self._load(backend=self._backend)
        return self._compare_with_eager(0)

    def replay(self) -> str:
        if self._pipe is None:
            raise ConformanceError("the model didn't load")
        before = [stage["captures"] for stage in self._pipe.runner.report()["stages"]]
        detail, stages = self._compare_with_eager(1), self._pipe.runner.report()["stages"]
        if [stage["captures"] for stage in stages] != before:
            raise ConformanceError("the second picture was captured again")
        return f"{detail}; " + ", ".join(f"{s['stage']} on {s['backend']} ({s['replays']} replays)" for s in stages)

    def _draw(self, number: int) -> np.ndarray:
        return np.asarray(self._pipe(**_REQUESTS[number])[0], dtype=float)

    def _compare_with_eager(self, number: int) -> str:
        if not self._eager_pictures:
            raise ConformanceError("there is no eager picture to compare with")
        difference = np.abs(self._eager_pictures[number] - self._draw(number)).mean()
        between_seeds = np.abs(self._eager_pictures[0] - self._eager_pictures[1]).mean()
        detail = (
            f"mean pixel difference from eager {difference:.2f}/255 in {self._pipe._info.precision} "
            f"(two seeds differ by {between_seeds:.0f}/255)"
        )
        if not difference <= _MAX_DIFFERENCE * between_seeds:
            raise ConformanceError(detail)
        return detail
