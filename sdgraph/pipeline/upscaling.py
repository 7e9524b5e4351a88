"""Enlarges pictures with an upscaler network, tile by tile.

All of a picture's tiles have one size, so the network is captured as a graph once and then replayed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.fields import check_range
from sdgraph.api.input_pictures import open_upright
from sdgraph.host.input_files import content_hash
from sdgraph.models.upscaler import load_upscaler_network
from sdgraph.reporting.events import Progress, StageEntered
from sdgraph.runtime.dispatch import Dispatcher
from sdgraph.runtime.module import WrapOptions
from sdgraph.runtime.runner import GraphRunner, engine_of

from .pixels import to_tensor

STAGE = "upscaler"
TILE = 192
MOST_PIXELS = 16_384**2
_MARGIN = 16  # the network sees this many pixels around the part of a tile that is kept, which hides the seams
_MOST_ROUNDS = 3  # as in A1111, a network is applied again while the picture is too small


class Upscaler:
    """An upscaler network, such as ESRGAN. Call it with a picture. `runner.report()` says how it ran."""

    def __init__(self, path: Path, runner: GraphRunner) -> None:
        self.path, self.runner, self._engine = path, runner, engine_of(runner)
        self._hash = content_hash(path)
        with torch.inference_mode(False):  # inference tensors have no version counter, by which writes are noticed
            network = load_upscaler_network(path).to(self._engine.device.weight_device)
        self.scale = network.scale
        self._network = Dispatcher(self._engine, network, STAGE, WrapOptions(is_private=True))

    def __call__(self, picture: Any, *, scale: float | None = None, progress: Progress | None = None) -> Image.Image:
        """Return a picture, or a picture's file, enlarged by `scale`. The default is the network's own factor.

        Transparency is kept. `progress` is called with the tiles done and their total.
        """
        if scale is not None:
            check_range("the scale", scale, 1, 16, integer=False)
        picture = open_upright(picture)
        width, height = (round(side * (scale or self.scale)) for side in picture.size)
        result = self._enlarged(picture.convert("RGB"), (width, height), progress)
        if picture.mode == "RGBA":
            result.putalpha(picture.getchannel("A").resize(result.size, Image.Resampling.LANCZOS))
        return result

    def close(self) -> None:
        """Free the captured graphs."""
        self._network.drop_programs()

    def _enlarged(self, picture: Image.Image, size: tuple[int, int], progress: Progress | None) -> Image.Image:
        """Apply the network until the picture covers `size`, and then resample it to that size."""
        needed = max(size[0] / picture.width, size[1] / picture.height)
        rounds = int(needed >= 1)  # at the same size the network still runs once, to restore the picture
        while 1 < self.scale**rounds < needed and rounds < _MOST_ROUNDS:
            rounds += 1
        if (
            pixels := max(picture.width * picture.height * self.scale ** (2 * rounds), size[0] * size[1])
        ) > MOST_PIXELS:
            raise InputError(f"enlarging that picture takes {pixels:,} pixels, and the limit is {MOST_PIXELS:,}")
        sizes = [[side * self.scale**done for side in picture.size] for done in range(rounds)]
        total, done = sum(len(_spans(width)) * len(_spans(height)) for width, height in sizes), itertools.count()
        report = progress or (lambda done, total: None)
        self._engine.events.send(StageEntered(STAGE))
        for _ in range(rounds):
            picture = self._tiled(picture, lambda: report(next(done), total))
        report(total, total)
        return picture.resize(size, Image.Resampling.LANCZOS)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _tiled(self, picture: Image.Image, before_tile: Callable[[], None]) -> Image.Image:
        scale = self.scale
        canvas = np.empty((picture.height * scale, picture.width * scale, 3), np.uint8)
        for rows, columns in itertools.product(_spans(picture.height), _spans(picture.width)):
            before_tile()
            tile = picture.crop((columns.start, rows.start, columns.end, rows.end))
            pixels = self._network(self._engine.device.upload(to_tensor(tile, tile.size).contiguous())).cpu()[0]
            if not pixels.isfinite().all():
                raise SdgraphError(f"{self.path} gave NaN or infinity, so no picture was made; try another upscaler")
            levels = (pixels * 255).round().byte().permute(1, 2, 0).numpy()  # the network clamps to 0 to 1
            kept = levels[rows.kept(scale, rows.start), columns.kept(scale, columns.start)]
            canvas[rows.kept(scale), columns.kept(scale)] = kept
        return Image.fromarray(canvas)


class _Span(NamedTuple):
    """A tile's pixels along one side of the picture, and the part of them that is kept."""

    start: int
    end: int
    kept_start: int
    kept_end: int

    def kept(self, scale: int, origin: int = 0) -> slice:
        return slice((self.kept_start - origin) * scale, (self.kept_end - origin) * scale)


def _spans(length: int) -> list[_Span]:
    """The last tile is moved back, so that it has the full size too."""
    starts = [*range(0, length - TILE, TILE - 2 * _MARGIN), max(length - TILE, 0)]
    cuts = [0, *(start + TILE - _MARGIN for start in starts[:-1]), length]
    return [_Span(start, min(start + TILE, length), cuts[n], cuts[n + 1]) for n, start in enumerate(starts)]


class Upscalers:
    """A pipeline's upscalers. The latest network stays loaded, until its file changes or another is asked for."""

    def __init__(self, runner: GraphRunner) -> None:
        self._runner = runner
        self._latest: Upscaler | None = None

    def load(self, upscaler: str) -> dict[str, str]:
        """Load the upscaler if it is a network's path, and return its file's hash by that path."""
        if not (path := Path(upscaler)).is_absolute():
            return {}
        if self._latest and (self._latest.path, self._latest._hash) != (path, content_hash(path)):
            self._latest.close()
            self._latest = None
        self._latest = self._latest or Upscaler(path, self._runner)
        return {upscaler: self._latest._hash}

    def enlarge(self, picture: Image.Image, size: tuple[int, int], upscaler: str, progress: Progress) -> Image.Image:
        """`upscaler` is "lanczos", "nearest", or the absolute path of a network."""
        if self.load(upscaler) and self._latest:
            return self._latest._enlarged(picture, size, progress)
        return picture.resize(size, Image.Resampling[upscaler.upper()])
