"""A request to a worker that only enlarges a picture. The server queues it like any other."""

from __future__ import annotations

from dataclasses import dataclass

from .fields import declare
from .options import ModelInfo
from .request import Settings


@dataclass(frozen=True)
class UpscaleSettings(Settings):
    """Enlarges `init_image` to `width` and `height`. Nothing is sampled, so the loaded model doesn't matter."""

    upscaler: str = declare("lanczos")  # "lanczos", "nearest", or the path of a network

    def resolved(self, info: ModelInfo) -> Settings:
        return self
