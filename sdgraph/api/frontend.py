"""The call that library users make, whether the model is in this process or in a worker."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from PIL import Image

from sdgraph._errors import InputError
from sdgraph.reporting.events import Progress

from . import notes
from .fields import check_range
from .infotext import describe
from .options import ModelInfo
from .request import LARGEST_BATCH, SEED_MODES, Item, Request, Settings
from .video import Video, with_metadata


class Frontend(abc.ABC):
    _info: ModelInfo

    def __call__(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        negative_prompt: str = "",
        scale: float | None = None,
        seed: int = 42,
        n_samples: int = 1,
        seed_mode: str = "image",
        progress: Progress | None = None,
        **settings: Any,
    ) -> list[Any]:
        """Return `n_samples` pictures for each prompt, made as one batch. Picture i has the seed `seed + i`.

        The pictures are PIL images. A video model returns `Video` objects instead.

        The other keywords are those of docs/library.md: `steps`, `sampler`, `height`, `width`, `init_image` and more.
        None selects the model's default. `progress` is called with the steps done and their total.
        """
        check_range("n_samples", n_samples, 1, LARGEST_BATCH)
        check_range("the seed", seed, 0, 2**63 - 1)
        if seed_mode not in SEED_MODES:
            raise InputError(f"unknown seed mode {seed_mode!r}; choose image or stream")
        if not (progress is None or callable(progress)):
            raise InputError(f"progress must be a function, not a {type(progress).__name__}")
        prompts: list[Any] = list(prompt) if isinstance(prompt, (list, tuple)) else [prompt]
        repeated = [text for text in prompts for _ in range(n_samples)]
        items = tuple(Item(text, seed + i, negative_prompt or "", scale) for i, text in enumerate(repeated))
        stream = (seed, 0) if seed_mode == "stream" else None
        request = Request(items, Settings.given(**settings), stream=stream)
        with self._steady_weights():
            request = request.resolved(self._info)
            pictures = self._render(request, progress)
            describe(pictures, request, self._info)
        videos = [picture.info.pop(notes.KEY).video for picture in pictures]
        return [
            Video(with_metadata(video, picture.info["parameters"]), picture.size, picture.info) if video else picture
            for picture, video in zip(pictures, videos, strict=True)
        ]

    @abc.abstractmethod
    def close(self) -> None:
        """Free the captured graphs, or end the worker."""

    def __enter__(self) -> Frontend:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def set_loras(self, loras: Iterable[Any]) -> list[str]:
        """Replace the active LoRAs with these `(path, strength)` pairs.

        Returns the keys that weren't applied. That list is empty, since a file that can't be fully applied is refused.
        """

    @abc.abstractmethod
    def load_weights(self, ckpt: Any, config: Any = None) -> None:
        """Swap in another checkpoint of the same architecture, keeping the captured graphs and the LoRAs."""

    @abc.abstractmethod
    def _steady_weights(self) -> AbstractContextManager[None]:
        """Within this context, the weights are those that `_info` describes, and no other thread changes them."""

    @abc.abstractmethod
    def _render(self, request: Request, progress: Progress | None) -> list[Image.Image]: ...
