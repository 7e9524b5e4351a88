"""The call that library users make, whether the model is in this process or in a worker."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from PIL import Image

from sdgraph._errors import InputError

from .infotext import parameters_text
from .input_pictures import open_mask, open_picture
from .options import ModelInfo
from .request import LARGEST_BATCH, SEED_MODES, Item, Request, Settings, check_range


class Frontend(abc.ABC):
    _info: ModelInfo

    def __call__(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        negative_prompt: str = "",
        steps: int = 50,
        scale: float | None = None,
        seed: int = 42,
        height: int | None = None,
        width: int | None = None,
        n_samples: int = 1,
        sampler: str | None = None,
        karras: bool = False,
        eta: float = 0.0,
        seed_mode: str = "image",
        fast: bool = False,
        prompt_syntax: str = "plain",
        init_image: Any = None,
        mask: Any = None,
        strength: float | None = None,
        original_size: tuple[int, int] | None = None,
        crop_top_left: tuple[int, int] = (0, 0),
        target_size: tuple[int, int] | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> list[Image.Image]:
        """Return `n_samples` pictures for each prompt, made as one batch. Picture i has the seed `seed + i`.

        What is None takes the model's default. `progress` is called with the steps done and their total.
        """
        check_range("n_samples", n_samples, 1, LARGEST_BATCH)
        check_range("the seed", seed, 0, 2**63 - 1)
        if seed_mode not in SEED_MODES:
            raise InputError(f"unknown seed mode {seed_mode!r}; choose image or stream")
        prompts: list[Any] = list(prompt) if isinstance(prompt, (list, tuple)) else [prompt]
        repeated = [text for text in prompts for _ in range(n_samples)]
        settings = Settings(
            steps=steps,
            sampler=sampler,
            karras=karras,
            eta=eta,
            height=height,
            width=width,
            fast=fast,
            prompt_syntax=prompt_syntax,
            init_image=None if init_image is None else open_picture(init_image),
            mask=None if mask is None else open_mask(mask),
            strength=strength,
            original_size=original_size,
            crop_top_left=crop_top_left,
            target_size=target_size,
        )
        items = tuple(Item(text, seed + i, negative_prompt or "", scale) for i, text in enumerate(repeated))
        request = Request(items, settings, stream=(seed, 0) if seed_mode == "stream" else None).resolved(self._info)
        pictures = self._render(request, progress or (lambda done, total: None))
        for index, picture in enumerate(pictures):
            picture.info["parameters"] = parameters_text(request, index, self._info)
        return pictures

    @abc.abstractmethod
    def close(self) -> None:
        """Free the captured graphs, or end the worker."""

    def __enter__(self) -> Frontend:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def set_loras(self, loras: Iterable[Any]) -> list[str]:
        """Replace the active LoRAs with these `(path, strength)` pairs. Returns the keys that weren't applied."""

    @abc.abstractmethod
    def load_weights(self, ckpt: Any, config: Any = None) -> None:
        """Swap in another checkpoint of the same architecture, keeping the captured graphs and the LoRAs."""

    @abc.abstractmethod
    def _render(self, request: Request, progress: Callable[[int, int], None]) -> list[Image.Image]: ...
