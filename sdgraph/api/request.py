"""One batch of pictures to make, and the limits on it. It imports no torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from PIL import Image

from sdgraph._errors import InputError
from sdgraph.sampling.samplers import SAMPLERS, TAKE_KARRAS
from sdgraph.sampling.schedule import SCHEDULES

from .control import MODES, RESIZES, RESOLUTIONS, UNION_TYPES, ControlOptions, chosen_preprocessors, parse_preprocessor
from .fields import check_range, declarations, declare
from .input_pictures import open_hint, open_mask, open_picture, working_size
from .number_lists import A1111_UNIFORM, parse_interval, parse_pair, parse_schedule
from .options import ModelInfo
from .other_names import right_name
from .prompt_editing import plain_words
from .prompt_markup import as_markup
from .upscalers import UPSCALERS, find_upscaler, parse_upscaler

LARGEST_SIDE = 4096
MOST_STEPS = 1000
MOST_FRAMES = 2000
LARGEST_BATCH = 64
LONGEST_PROMPT = 10_000
SEED_MODES = ("image", "stream")
# The keywords of a pipeline's call that aren't fields of `Settings`.
_OTHER_KEYWORDS = ("negative_prompt", "scale", "seed", "variation_seed", "variation_strength", "n_samples", "progress")


@dataclass(frozen=True)
class Item:
    """What may differ between the pictures of one batch. None takes the model's default."""

    prompt: str | None
    seed: int
    negative_prompt: str = ""
    scale: float | None = None
    variation_seed: int | None = None
    variation_strength: float | None = None  # how far the first noise is turned towards the variation seed's

    def __post_init__(self) -> None:
        for text in (self.prompt or "", self.negative_prompt):
            if not isinstance(text, str):
                raise InputError(f"a prompt must be text, not a {type(text).__name__}")
            if len(text) > LONGEST_PROMPT:
                raise InputError(f"a prompt of {len(text):,} characters passes the limit of {LONGEST_PROMPT:,}")
        check_range("the seed", self.seed, 0, 2**63 - 1)
        if self.scale is not None:
            check_range("the scale", self.scale, -100, 100, integer=False)
        if self.variation_seed is not None:
            check_range("the variation seed", self.variation_seed, 0, 2**63 - 1)
        if self.variation_strength is not None:
            check_range("the variation strength", self.variation_strength, 0, 1, integer=False)

    @property
    def second_seed(self) -> int:
        """The variation seed, which is the seed plus one unless it was given."""
        return self.seed + 1 if self.variation_seed is None else self.variation_seed

    @property
    def counted_seed(self) -> str:
        """The field that counts up from picture to picture. As in A1111, variations all keep the same seed."""
        return "variation_seed" if self.variation_strength else "seed"

    def later(self, pictures: int) -> Item:
        """Return the item that comes this many pictures after this one."""
        if self.variation_strength:
            return replace(self, variation_seed=self.second_seed + pictures)
        return replace(self, seed=self.seed + pictures)

    def markup(self, syntax: str) -> tuple[str, str]:
        """Return the prompt and the negative prompt for the A1111 parsers, with "" for one that is plain words."""
        return as_markup(self.prompt or "", syntax) or "", as_markup(self.negative_prompt, syntax) or ""


class UnknownSettingError(InputError, TypeError):
    pass


class ImageCondition(NamedTuple):
    """A picture for a ControlNet or an IP-Adapter, its strength, and the fractions of the steps that use it."""

    picture: Image.Image
    scale: float
    start: float
    end: float
    options: ControlOptions = ControlOptions()  # only a ControlNet has these


def condition_settings(kind: str, conditions: Sequence[ImageCondition | None]) -> dict[str, Any]:
    """Return the fields of `Settings` for these conditions. This is the inverse of `Settings.image_conditions`."""
    if not any(conditions):
        return {}
    unused = (None, 1.0, 0.0, 1.0, ControlOptions())  # no picture, with numbers that pass the settings' checks
    *columns, options = zip(*(condition or unused for condition in conditions), strict=True)
    parts = dict(zip(("image", "scale", "start", "end"), columns, strict=True))
    if kind == "control":
        for (part, default), column in zip(ControlOptions()._asdict().items(), zip(*options, strict=True), strict=True):
            parts[part] = None if all(value == default for value in column) else column  # type: ignore[assignment]
    return {f"{kind}_{part}": column for part, column in parts.items()}


def _control_field(part: str, help: str, **details: Any) -> Any:
    flag = f"--control_{part}"
    return declare(None, flag, flag, multiple=True, needs="control_image", help=help, **details)


def _condition_field(kind: str, part: str, limits: tuple[float, float], help: str) -> Any:
    flag = f"--{kind}_{part}"
    return declare(None, flag, flag, kind=float, limits=limits, multiple=True, needs=f"{kind}_image", help=help)


def _sdxl_size_field(name: str, png: str) -> Any:
    return declare(
        None, name, f"--{name}", parse=parse_pair, png=png, help="SDXL's size or crop conditioning, as HEIGHT,WIDTH."
    )


@dataclass(frozen=True)
class Settings:
    """What the pictures of one batch share. None takes the model's default."""

    steps: int | None = declare(
        None, "the step count", "--steps", "--ddim_steps", kind=int, limits=(1, MOST_STEPS),
        help="Sampling steps.  [default: 50, or that of a transformer's family]",
    )  # fmt: skip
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
    frames: int | None = declare(
        None, "the frame count", "--frames", kind=int, limits=(1, MOST_FRAMES), is_for_video=True, png="Frames",
        help="The video's length.  [default: the model's]",
    )  # fmt: skip
    fps: float | None = declare(
        None, "the frame rate", "--fps", kind=float, limits=(1, 120), is_for_video=True, png="FPS",
        help="Frames per second.  [default: the model's]",
    )  # fmt: skip
    shift: float | None = declare(
        None, "the shift", "--shift", kind=float, limits=(0.01, 100), png="Shift",
        help="For a flow model such as FLUX: a larger shift spends more steps at high noise.  [default: the model's]",
    )  # fmt: skip
    fast: bool = declare(
        False, "fast", "--fast", kind=bool, png="Fast",
        help="Skip most UNet calls and extrapolate. Changes the picture a little.",
    )  # fmt: skip
    prompt_syntax: str = declare(
        "auto", "prompt syntax", "--prompt_syntax", choices=("auto", "plain", "a1111"), png="Prompt syntax",
        help="auto uses the whole prompt, and follows clear markup such as (word:1.2) and <lora:name:0.8>. plain reads "
        "75 tokens as words, like the original code. a1111 reads every bracket as markup.",
    )  # fmt: skip
    init_image: Image.Image | None = declare(
        None, "a picture", "--init-img", "--init_img", open=open_picture, needs_picture=True,
        help="The picture to start from, or a folder of them.",
    )  # fmt: skip
    mask: Image.Image | None = declare(
        None, "a mask", "--mask", open=open_mask, needs_picture=True,
        help="Inpaint: repaint where this picture is white. A folder has one for each picture.",
    )  # fmt: skip
    strength: float | None = declare(
        None, "the strength", "--strength", kind=float, limits=(0, 1), needs_picture=True, png="Denoising strength",
        help="0 keeps the picture, 1 forgets it.  [default: 0.8; with --mask 1]",
    )  # fmt: skip
    reference: tuple[Image.Image, ...] | None = declare(
        None, "a picture", "--reference", open=open_picture, multiple=True,
        help="A picture for an editing model to work from, such as FLUX.1 Kontext. Repeatable.",
    )  # fmt: skip
    img2img_steps: str = declare(
        "original", "way to count steps", "--img2img_steps", choices=("original", "a1111"), needs_picture=True,
        png="Img2img steps", help="a1111 takes one step more than the strength's share of --steps.",
    )  # fmt: skip
    original_size: tuple[int, int] | None = _sdxl_size_field("original_size", "Original size")
    crop_top_left: tuple[int, int] | None = _sdxl_size_field("crop_top_left", "Crop top left")
    target_size: tuple[int, int] | None = _sdxl_size_field("target_size", "Target size")
    clip_skip: int | None = declare(None, "clip_skip", kind=int, limits=(1, 64))  # overrides the model's option
    schedule: str | tuple[float, ...] | None = declare(
        None, "schedule", "--schedule", parse=parse_schedule,
        help=f"{', '.join(SCHEDULES)}, or sigmas such as 14.6,3.9,1.4.  [default: the sampler's]",
    )  # fmt: skip
    penultimate_sigma: str = declare(
        "auto", "choice for the penultimate sigma", "--penultimate_sigma", choices=("auto", "keep", "discard"),
        png="Penultimate sigma", help="discard plans one more step, and leaves out the last noise level above 0. "
        "auto does so for dpm2, dpm2_a and dpmpp_3m_sde, as A1111 does.",
    )  # fmt: skip
    sde_noise: str = declare(
        "brownian", "SDE noise", "--sde_noise", choices=("brownian", "independent"), png="SDE noise",
        help="For the DPM++ SDE samplers: a Brownian tree, as in A1111, or a new draw for each step.",
    )  # fmt: skip
    guidance_rescale: float = declare(
        0.0, "the guidance rescale", "--guidance_rescale", kind=float, limits=(0, 1), png="Guidance rescale",
        help="Undo this much of the contrast that guidance adds; 0.7 suits zero-SNR models.",
    )  # fmt: skip
    guidance_interval: tuple[float, float] | None = declare(
        None, "the guidance interval", "--guidance_interval", parse=parse_interval, png="Guidance interval",
        help="Guide only these fractions of the steps, such as 0.1,0.7. The others are half the work.",
    )  # fmt: skip
    control_image: tuple[Image.Image | None, ...] | None = declare(
        None,
        "a hint",
        "--control_image",
        open=open_hint,
        multiple=True,
        help="The hint for each --controlnet, or the picture that --control_preprocessor makes the hint from.",
    )
    control_preprocessor: tuple[str, ...] | None = _control_field(
        "preprocessor", "canny[:LOW,HIGH], tile[:RATE], inpaint, invert, none, or one of controlnet_aux's, such as "
        "depth_midas or openpose.  [default: inpaint for an inpaint ControlNet, else none]",
        parse=parse_preprocessor, metavar="NAME",
    )  # fmt: skip
    control_resolution: tuple[int, ...] | None = _control_field(
        "resolution", "The shorter side at which a preprocessor finds edges, depth or poses.  [default: the picture's]",
        kind=int, limits=(0, RESOLUTIONS[1]),
    )  # fmt: skip
    control_mask: tuple[Image.Image | None, ...] | None = _control_field(
        "mask", "For the inpaint preprocessor: white hides the hint.  [default: --mask]", open=open_mask
    )
    control_resize: tuple[str, ...] | None = _control_field(
        "resize", "How the hint gets the picture's proportions.  [default: stretch]", choices=tuple(RESIZES)
    )
    control_mode: tuple[str, ...] | None = _control_field(
        "mode", "As in A1111: which of the two is more important.  [default: balanced]", choices=tuple(MODES)
    )
    control_type: tuple[str, ...] | None = _control_field(
        "type", "The kind of hint, for a union ControlNet.  [default: the preprocessor's]",
        choices=("auto", "none", *UNION_TYPES),
    )  # fmt: skip
    control_scale: tuple[float, ...] | None = _condition_field("control", "scale", (-10, 10), "[default: 1]")
    control_start: tuple[float, ...] | None = _condition_field(
        "control", "start", (0, 1), "As a fraction of the steps."
    )
    control_end: tuple[float, ...] | None = _condition_field("control", "end", (0, 1), "[default: 1]")
    ip_image: tuple[Image.Image | None, ...] | None = declare(
        None, "a picture", "--ip_image", open=open_picture, multiple=True, help="The picture for each --ip_adapter."
    )
    ip_scale: tuple[float, ...] | None = _condition_field("ip", "scale", (-10, 10), "[default: 1]")
    ip_start: tuple[float, ...] | None = _condition_field("ip", "start", (0, 1), "As a fraction of the steps.")
    ip_end: tuple[float, ...] | None = _condition_field("ip", "end", (0, 1), "[default: 1]")
    hires_scale: float | None = declare(
        None, "the hires scale", "--hires_scale", kind=float, limits=(1, 8), png="Hires upscale",
        help="Hires fix: enlarge the picture by this factor, and sample it again.",
    )  # fmt: skip
    hires_size: tuple[int, int] | None = declare(
        None, "the hires size", "--hires_size", parse=parse_pair, needs="hires_scale",
        help="With --hires_scale 1: enlarge it to cover HEIGHT,WIDTH, and crop it to that.",
    )  # fmt: skip
    hires_upscaler: str = declare(
        "latent", "upscaler", "--hires_upscaler", parse=parse_upscaler, needs="hires_scale", metavar="NAME",
        help=f"{', '.join(UPSCALERS)}, or a network such as ESRGAN: its file, or its name in --upscaler_dir.",
    )  # fmt: skip
    hires_steps: int | None = declare(
        None, "the hires step count", "--hires_steps", kind=int, limits=(1, MOST_STEPS), needs="hires_scale",
        png="Hires steps", help="Steps of the second pass.  [default: --steps]",
    )  # fmt: skip
    hires_strength: float = declare(
        0.7, "the hires strength", "--hires_strength", kind=float, limits=(0, 1), needs="hires_scale",
        help="0 keeps the enlarged picture, 1 forgets it.",
    )  # fmt: skip
    hires_guidance: float | None = declare(
        None, "the hires guidance scale", "--hires_guidance", kind=float, limits=(-100, 100), needs="hires_scale",
        png="Hires CFG Scale", help="The guidance scale of the second pass.  [default: --scale]",
    )  # fmt: skip
    refiner_start: float | None = declare(
        None, "the refiner's start", "--refiner_start", kind=float, limits=(0, 1), png="Refiner switch at",
        help="The fraction of the timesteps after which --refiner takes over.  [default: 0.8]",
    )  # fmt: skip
    tiled_vae: bool = declare(
        False, "tiled_vae", "--tiled_vae", kind=bool, png="Tiled VAE",
        help="Run the VAE in tiles, as it does when memory is short. Changes the picture a little.",
    )  # fmt: skip

    def __post_init__(self) -> None:
        for field, declared in declarations(self):
            value = getattr(self, field.name)
            if not (type(value) is type(field.default) and value == field.default):
                declared.check(value)
                if declared.needs_picture and self.init_image is None:
                    raise InputError(f"{declared.noun} needs an input picture")
                if declared.needs and getattr(self, declared.needs) is None and value != field.default:
                    raise InputError(f"{declared.flags[0]} needs --{declared.needs}")
        if self.reference and None in self.reference:
            raise InputError("a reference must be a picture, not None")
        if self.karras and self.schedule not in (None, "karras"):
            raise InputError("--karras and --schedule name two schedules; choose one")
        if self.penultimate_sigma == "discard" and isinstance(self.schedule, tuple):
            raise InputError("--penultimate_sigma discard is for a named schedule; leave that sigma out of the list")
        if self.sampler == "dpmpp_sde" and self.sde_noise != "brownian":
            raise InputError("dpmpp_sde adds overlapping noise twice a step, so it needs --sde_noise brownian")
        if self.hires_scale and self.init_image is not None:
            raise InputError("--hires_scale is for txt2img; to enlarge a picture of your own, give img2img --H and --W")
        for kind in ("control", "ip"):
            self.image_conditions(kind)
        sampler = SAMPLERS.get(str(self.sampler))
        if sampler and self.karras and not sampler.takes_karras:
            raise InputError(f"--karras needs --sampler {', '.join(TAKE_KARRAS)}; {self.sampler} has its own grid")
        if sampler and self.eta and not sampler.takes_eta:
            raise InputError(f"--ddim_eta is for the ddim sampler, not {self.sampler}; euler_a also adds noise")

    @classmethod
    def given(cls, **values: Any) -> Settings:
        """Build settings from values as a user gives them. A picture may be a file name."""
        names = {field.name for field, _ in declarations(cls)}
        if unknown := values.keys() - names:
            right = right_name(min(unknown), {*names, *_OTHER_KEYWORDS})
            raise UnknownSettingError(f"there is no setting named {min(unknown)!r:.80}{f'; use {right}' * bool(right)}")
        for field, declared in declarations(cls):
            if values.get(field.name) is not None:
                values[field.name] = declared.read(values[field.name])
        return cls(**values)

    def image_conditions(self, kind: str) -> list[ImageCondition | None]:
        """Return the condition of each ControlNet (`kind` "control") or IP-Adapter ("ip"), or None for an unused one.

        A scale or any other option that is given once applies to all of them.
        """
        pictures, columns = getattr(self, f"{kind}_image") or (), []
        for part, default in ({"scale": 1.0, "start": 0.0, "end": 1.0} | ControlOptions()._asdict()).items():
            values = tuple(default if one is None else one for one in getattr(self, f"{kind}_{part}", None) or [None])
            if len(values) not in (1, len(pictures)):
                raise InputError(f"give --{kind}_{part} once, or once for each --{kind}_image")
            columns.append(values * len(pictures) if len(values) == 1 else values)
        conditions = [
            ImageCondition(picture, scale, start, end, ControlOptions(*options))
            for picture, scale, start, end, *options in zip(pictures, *columns, strict=True)
        ]
        if any(0 < condition.options.resolution < RESOLUTIONS[0] for condition in conditions):
            raise InputError(f"--control_resolution must be at least {RESOLUTIONS[0]}, or 0 for the picture's size")
        if any(condition.start >= condition.end for condition in conditions):
            raise InputError(f"--{kind}_start must be less than --{kind}_end")
        return [None if condition.picture is None else condition for condition in conditions]

    def resolved(self, info: ModelInfo) -> Settings:
        """Fill in the model's defaults, and refuse what it can't do."""
        if idle := self._idle_choices(info):
            return replace(self, **idle).resolved(info)
        self._check_against(info)
        width, height = self.width or info.defaults.shape[0], self.height or info.defaults.shape[1]
        if picture := self.init_image or next(filter(None, self.control_image or self.reference or ()), None):
            width, height = working_size(picture.size, self.width, self.height, info)
        for name, side in (("height", height), ("width", width)):
            if side % info.factor:
                nearest = math.ceil(side / info.factor) * info.factor
                raise InputError(f"the {name} must be a multiple of {info.factor}, not {side}; try {nearest}")
        if height == width == info.factor:
            raise InputError(f"{width}x{height} is a single latent, which can't be sampled; make it larger")
        filled: dict[str, Any] = {"height": height, "width": width, "sampler": self.sampler or info.defaults.sampler}
        filled["schedule"] = self._schedule_for(info)
        filled["steps"] = len(self.schedule) if isinstance(self.schedule, tuple) else self.steps or info.defaults.steps
        is_edit = info.capabilities.edits_input and self.mask is None
        if self.init_image is not None and self.strength is None and not is_edit:
            filled["strength"] = 0.8 if self.mask is None else 1.0
        if info.refiner and self.refiner_start is None:
            filled["refiner_start"] = info.defaults.refiner_start
        if info.defaults.frames:
            filled |= self._length_for(info)
        filled["hires_upscaler"] = find_upscaler(self.hires_upscaler, info.upscaler_folders)
        options = [condition and condition.options for condition in self.image_conditions("control")]
        filled["control_preprocessor"] = chosen_preprocessors(options, info.controlnets, self.mask is not None)
        settings = replace(self, **filled)
        check_range("the hires picture's side", max(settings.final_size(info.factor)), 1, LARGEST_SIDE)
        return settings

    def _idle_choices(self, info: ModelInfo) -> dict[str, Any]:
        """Return the default for each choice that asks for what this sampler does anyway."""
        sampler, idle = SAMPLERS[self.sampler or info.defaults.sampler or "euler"], {}
        if self.sde_noise == "independent" and not sampler.is_brownian:
            idle["sde_noise"] = "brownian"
        if self.penultimate_sigma == "keep" and not sampler.discards_penultimate:
            idle["penultimate_sigma"] = "auto"
        return idle

    def _length_for(self, info: ModelInfo) -> dict[str, Any]:
        frames, (period, extra) = self.frames or info.defaults.frames or 0, info.capabilities.frame_counts
        if frames % period != extra or frames < info.capabilities.fewest_frames:
            nearest = max(math.ceil((frames - extra) / period) * period + extra, info.capabilities.fewest_frames)
            raise InputError(
                f"this model makes a multiple of {period} frames plus {extra}, not {frames}; try {nearest}"
            )
        if self.fps not in (None, info.defaults.fps) and info.capabilities.has_fixed_fps:
            raise InputError(f"this model's sound fits only --fps {info.defaults.fps:g}")
        return {"frames": frames, "fps": float(self.fps or info.defaults.fps or 0)}

    def _schedule_for(self, info: ModelInfo) -> str | tuple[float, ...] | None:
        """Return the schedule to run on this model. None stands for the sampler's own timesteps."""
        if self.schedule == A1111_UNIFORM:
            # Only a zero-terminal-SNR model has a default schedule. Sampling must start at its noisiest timestep, which
            # the uniform schedule does and DDIM's own timesteps don't.
            return "uniform" if info.defaults.schedule else None
        if self.schedule == "normal" and info.capabilities.scheduler:
            return None
        return "karras" if self.karras else self.schedule or info.defaults.schedule

    def _check_against(self, info: ModelInfo) -> None:
        for field, declared in declarations(self):
            value = getattr(self, field.name)
            if not info.capabilities.takes(field.name, value) and value != field.default:
                shown = f" {value}" if isinstance(value, str) else ""
                raise info.capabilities.unsupported(f"{declared.flags[0] if declared.flags else field.name}{shown}")
        for pictures, files, picture_flag, file_flag in (
            (self.control_image, info.controlnets, "--control_image", "--controlnet"),
            (self.ip_image, info.ip_adapters, "--ip_image", "--ip_adapter"),
        ):
            if pictures and len(pictures) != len(files):
                raise InputError(f"give one {picture_flag} for each {file_flag}, not {len(pictures)} for {len(files)}")
        if self.refiner_start is not None and not info.refiner:
            raise InputError("--refiner_start needs --refiner")

    def final_size(self, factor: int) -> tuple[int, int]:
        """Width and height after any hires fix, rounded down to multiples of the VAE's `factor`."""
        sides = self.hires_size[::-1] if self.hires_size else [side * (self.hires_scale or 1) for side in self.size]
        width, height = (max(int(side) // factor, 1) * factor for side in sides)
        return width, height

    @property
    def step_count(self) -> int:
        """`steps`, once resolved."""
        assert self.steps
        return self.steps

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
    # With (seed, n), the noise is the nth batch drawn from one generator. With None, each item's seed gives its noise.
    stream: tuple[int, int] | None = None
    loras: tuple[tuple[str, float], ...] = ()  # for this request only
    previews: bool = False  # send previews of the unfinished pictures, each of which waits for the device
    waits_for_graphs: bool = False  # never run eagerly while a graph is captured in the background
    is_warm_up: bool = False  # its result is dropped, so a model that needs a picture is given a blank one

    def __post_init__(self) -> None:
        check_range("the batch size", max(len(self.items), self.batch_size), 1, LARGEST_BATCH)

    def resolved(self, info: ModelInfo) -> Request:
        capabilities, is_varied = info.capabilities, any(item.variation_strength for item in self.items)
        if any(item.variation_seed is not None and item.variation_strength is None for item in self.items):
            raise InputError("--variation_seed needs --variation_strength, such as 0.1")
        if is_varied and self.stream:
            raise InputError("--variation_strength varies one picture's seed, so it can't have --seed_mode stream")
        for flag, name, is_used in (
            ("--negative_prompt", "negative_prompt", any(item.negative_prompt for item in self.items)),
            ("--scale", "scale", any(item.scale is not None for item in self.items)),
            ("--seed_mode stream", "stream", self.stream),
            ("--variation_strength", "variation", is_varied),
        ):
            if is_used and not capabilities.takes(name):
                raise capabilities.unsupported(flag)
        if not capabilities.follows_markup:
            for text in {text for item in self.items for text in (item.prompt or "", item.negative_prompt)}:
                plain_words(text, self.settings.prompt_syntax, capabilities.title)  # raises if the text has markup
        items = tuple(
            replace(
                item,
                prompt=info.defaults.prompt if item.prompt is None else item.prompt,
                scale=info.defaults.scale if item.scale is None else float(item.scale),
            )
            for item in self.items
        )
        settings = self.settings.resolved(info)
        if self.is_warm_up and capabilities.needs_picture:
            settings = replace(settings, init_image=Image.new("RGB", settings.size))
        return replace(self, items=items, settings=settings, batch_size=max(self.batch_size, len(items)))
