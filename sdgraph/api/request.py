"""One batch of pictures to make, and the limits on it. It imports no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from sdgraph._errors import InputError
from sdgraph.sampling.samplers import SAMPLERS, TAKE_KARRAS

from .fields import check_range, declarations, declare
from .input_pictures import open_mask, open_picture, working_size
from .options import ModelInfo

LARGEST_SIDE = 4096
MOST_STEPS = 1000
LARGEST_BATCH = 64
LONGEST_PROMPT = 10_000
SEED_MODES = ("image", "stream")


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

    steps: int = declare(
        50, "the step count", "--steps", "--ddim_steps", help="Sampling steps.", kind=int, limits=(1, MOST_STEPS)
    )
    sampler: str | None = declare(
        None, "sampler", "--sampler", help="[default: ddim; SDXL euler]", choices=tuple(SAMPLERS)
    )
    karras: bool = declare(False, "karras", "--karras", help="Use the Karras noise levels.", kind=bool)
    eta: float = declare(
        0.0, "eta", "--ddim_eta", help="Noise added by DDIM at each step.", kind=float, limits=(0, 1), png="Eta DDIM"
    )
    height: int | None = declare(
        None, "the height", "--H", kind=int, limits=(1, LARGEST_SIDE),
        help="Height in pixels.  [default: 512; SDXL 1024; or the input's]",
    )  # fmt: skip
    width: int | None = declare(None, "the width", "--W", help="Width in pixels.", kind=int, limits=(1, LARGEST_SIDE))
    fast: bool = declare(
        False, "fast", "--fast", kind=bool, png="Fast",
        help="Skip most UNet calls and extrapolate. Changes the picture a little.",
    )  # fmt: skip
    prompt_syntax: str = declare(
        "plain", "prompt syntax", "--prompt_syntax", choices=("plain", "a1111"),
        help="a1111 adds (word:1.2) weights, <lora:name:0.8>, and prompts past 75 tokens.",
    )  # fmt: skip
    init_image: Image.Image | None = declare(
        None, "a picture", "--init-img", "--init_img", open=open_picture, needs_picture=True,
        help="The picture to start from.",
    )  # fmt: skip
    mask: Image.Image | None = declare(
        None, "a mask", "--mask", open=open_mask, needs_picture=True,
        help="Inpaint: repaint where this picture is white.",
    )  # fmt: skip
    strength: float | None = declare(
        None, "the strength", "--strength", kind=float, limits=(0, 1), needs_picture=True, png="Denoising strength",
        help="0 keeps the picture, 1 forgets it.  [default: 0.8; with --mask 1]",
    )  # fmt: skip
    original_size: tuple[int, int] | None = declare(None)  # SDXL's conditioning, height first
    crop_top_left: tuple[int, int] = declare((0, 0))
    target_size: tuple[int, int] | None = declare(None)

    def __post_init__(self) -> None:
        for field, declared in declarations(self):
            if (value := getattr(self, field.name)) is not field.default:
                declared.check(value)
                if declared.needs_picture and self.init_image is None:
                    raise InputError(f"{declared.noun} needs an input picture")
        sampler = SAMPLERS.get(str(self.sampler))
        if sampler and self.karras and sampler.own_grid:
            raise InputError(f"--karras needs --sampler {', '.join(TAKE_KARRAS)}; {self.sampler} has its own grid")
        if sampler and self.eta and not sampler.takes_eta:
            raise InputError(f"--ddim_eta is for the ddim sampler, not {self.sampler}; euler_a also adds noise")

    @classmethod
    def given(cls, **values: Any) -> Settings:
        """From values as a user gives them: a picture may be a file's name."""
        for field, declared in declarations(cls):
            if declared.open and values.get(field.name) is not None:
                values[field.name] = declared.open(values[field.name])
        return cls(**values)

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
