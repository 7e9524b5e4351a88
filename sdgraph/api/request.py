"""One batch of pictures to make, and the limits on it. It imports no torch."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from sdgraph._errors import InputError
from sdgraph.sampling.samplers import SAMPLERS, TAKE_KARRAS

from .input_pictures import working_size
from .options import ModelInfo

LARGEST_SIDE = 4096
MOST_STEPS = 1000
LARGEST_BATCH = 64
LONGEST_PROMPT = 10_000
PROMPT_SYNTAXES = ("plain", "a1111")
SEED_MODES = ("image", "stream")


def check_range(name: str, value: Any, low: float, high: float, whole: bool = True) -> None:
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        raise InputError(f"{name} must be a {'whole ' * whole}number from {low:,} to {high:,}, not {value!r}")


@dataclass(frozen=True)
class Item:
    """What may differ between the pictures of one batch. None takes the model's default."""

    prompt: str | None
    seed: int
    negative_prompt: str = ""
    scale: float | None = None

    def __post_init__(self) -> None:
        for text in (self.prompt or "", self.negative_prompt):
            if not isinstance(text, str):
                raise InputError(f"a prompt must be text, not a {type(text).__name__}")
            if len(text) > LONGEST_PROMPT:
                raise InputError(f"a prompt of {len(text):,} characters passes the limit of {LONGEST_PROMPT:,}")
        check_range("the seed", self.seed, 0, 2**63 - 1)
        if self.scale is not None:
            check_range("the scale", self.scale, -100, 100, whole=False)


@dataclass(frozen=True)
class Settings:
    """What the pictures of one batch share. None takes the model's default."""

    steps: int = 50
    sampler: str | None = None
    karras: bool = False
    eta: float = 0.0
    height: int | None = None
    width: int | None = None
    fast: bool = False
    prompt_syntax: str = "plain"
    init_image: Image.Image | None = None  # RGB
    mask: Image.Image | None = None  # greyscale; white is repainted
    strength: float | None = None
    original_size: tuple[int, int] | None = None  # SDXL's conditioning, height first
    crop_top_left: tuple[int, int] = (0, 0)
    target_size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        check_range("the step count", self.steps, 1, MOST_STEPS)
        check_range("eta", self.eta, 0, 1, whole=False)
        for name, side in (("the height", self.height), ("the width", self.width)):
            if side is not None:
                check_range(name, side, 1, LARGEST_SIDE)
        if self.strength is not None:
            check_range("the strength", self.strength, 0, 1, whole=False)
        if self.sampler is not None and self.sampler not in SAMPLERS:
            raise InputError(f"unknown sampler {self.sampler!r}; choose from {', '.join(SAMPLERS)}")
        if self.karras and self.sampler not in (None, *TAKE_KARRAS):
            raise InputError(f"--karras needs --sampler {', '.join(TAKE_KARRAS)}; {self.sampler} has its own grid")
        if self.eta and self.sampler not in (None, "ddim"):
            raise InputError(f"--ddim_eta is for the ddim sampler, not {self.sampler}; euler_a also adds noise")
        if self.prompt_syntax not in PROMPT_SYNTAXES:
            raise InputError(f"unknown prompt syntax {self.prompt_syntax!r}; choose plain or a1111")
        if self.init_image is None and (self.mask is not None or self.strength is not None):
            raise InputError("a mask or a strength needs an input picture")

    def resolved(self, info: ModelInfo) -> Settings:
        """Fill in the model's defaults, and refuse a size that it can't take."""
        height, width = self.height or info.defaults.size, self.width or info.defaults.size
        strength = self.strength
        if self.init_image is not None:
            width, height = working_size(self.init_image.size, self.width, self.height, info)
            strength = (0.8 if self.mask is None else 1.0) if strength is None else strength
        for name, side in (("height", height), ("width", width)):
            if side % info.factor:
                nearest = math.ceil(side / info.factor) * info.factor
                raise InputError(f"the {name} must be a multiple of {info.factor}, not {side}; try {nearest}")
        sampler = self.sampler or info.defaults.sampler
        return replace(self, height=height, width=width, sampler=sampler, strength=strength)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, once resolved."""
        assert self.width and self.height
        return self.width, self.height


@dataclass(frozen=True)
class Request:
    items: tuple[Item, ...]
    settings: Settings
    batch_size: int = 0  # fewer items are padded to this, so that they reuse its graph
    # With (seed, n), the noise is the nth batch drawn from one generator; else each item has its own.
    stream: tuple[int, int] | None = None
    loras: tuple[tuple[str, float], ...] = ()  # for this request only

    def __post_init__(self) -> None:
        check_range("the batch size", max(len(self.items), self.batch_size), 1, LARGEST_BATCH)

    def resolved(self, info: ModelInfo) -> Request:
        items = tuple(
            replace(
                item,
                prompt=info.defaults.prompt if item.prompt is None else item.prompt,
                scale=info.defaults.scale if item.scale is None else float(item.scale),
            )
            for item in self.items
        )
        return replace(
            self, items=items, settings=self.settings.resolved(info), batch_size=max(self.batch_size, len(items))
        )
