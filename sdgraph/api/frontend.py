"""The call that library users make, whether the model is in this process or in a worker."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from os import PathLike
from typing import Any

from PIL import Image

from sdgraph._errors import InputError
from sdgraph.reporting.events import Progress

from . import notes
from .fields import check_range, declarations
from .infotext import describe
from .options import ModelInfo
from .request import LARGEST_BATCH, SEED_MODES, Item, Request, Settings
from .video import Video, with_metadata

Picture = str | PathLike[str] | Image.Image
Pictures = Picture | Sequence[Picture | None] | None
Numbers = float | Sequence[float] | None
Names = str | Sequence[str] | None


class Frontend(abc.ABC):
    """A loaded model. Call it to make pictures."""

    runner: Any  # its `report()` says how each network ran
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
        variation_strength: float | None = None,
        variation_seed: int | None = None,
        steps: int | None = None,
        sampler: str | None = None,
        schedule: str | Sequence[float] | None = None,
        height: int | None = None,
        width: int | None = None,
        init_image: Picture | None = None,
        mask: Picture | None = None,
        strength: float | None = None,
        img2img_steps: str = "original",
        reference: Pictures = None,
        prompt_syntax: str = "auto",
        clip_skip: int | None = None,
        karras: bool = False,
        eta: float = 0.0,
        penultimate_sigma: str = "auto",
        sde_noise: str = "brownian",
        shift: float | None = None,
        guidance_rescale: float = 0.0,
        guidance_interval: Sequence[float] | None = None,
        fast: bool = False,
        tiled_vae: bool = False,
        frames: int | None = None,
        fps: float | None = None,
        hires_scale: float | None = None,
        hires_size: Sequence[int] | None = None,
        hires_upscaler: str | PathLike[str] = "latent",
        hires_steps: int | None = None,
        hires_strength: float = 0.7,
        hires_guidance: float | None = None,
        control_image: Pictures = None,
        control_scale: Numbers = None,
        control_start: Numbers = None,
        control_end: Numbers = None,
        control_preprocessor: Names = None,
        control_resolution: int | Sequence[int] | None = None,
        control_mask: Pictures = None,
        control_resize: Names = None,
        control_mode: Names = None,
        control_type: Names = None,
        ip_image: Pictures = None,
        ip_scale: Numbers = None,
        ip_start: Numbers = None,
        ip_end: Numbers = None,
        refiner_start: float | None = None,
        original_size: Sequence[int] | None = None,
        crop_top_left: Sequence[int] | None = None,
        target_size: Sequence[int] | None = None,
        progress: Progress | None = None,
        **unknown: Any,
    ) -> list[Any]:
        """Return `n_samples` pictures for each prompt, made as one batch. Picture i has the seed `seed + i`.

        The pictures are PIL images. A video model returns `Video` objects instead.

        None selects the model's default. A picture is a path or a PIL image. The `control_` and `ip_` keywords take one
        value for all ControlNets or IP-Adapters, or a list with one for each. `progress` is called with the steps done
        and their total. docs/library.md explains every keyword; any other raises InputError.
        """
        arguments = locals()
        settings = {field.name: arguments[field.name] for field, _ in declarations(Settings)} | unknown
        check_range("n_samples", n_samples, 1, LARGEST_BATCH)
        check_range("the seed", seed, 0, 2**63 - 1)
        if seed_mode not in SEED_MODES:
            raise InputError(f"unknown seed mode {seed_mode!r}; choose image or stream")
        if not (progress is None or callable(progress)):
            raise InputError(f"progress must be a function, not a {type(progress).__name__}")
        prompts: list[Any] = list(prompt) if isinstance(prompt, (list, tuple)) else [prompt]
        repeated = [text for text in prompts for _ in range(n_samples)]
        first = Item(None, seed, negative_prompt or "", scale, variation_seed, variation_strength)
        items = tuple(replace(first.later(i), prompt=text) for i, text in enumerate(repeated))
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
