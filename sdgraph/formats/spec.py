"""A model's architecture as plain, typed data."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

Family = Literal["sd1", "sd2", "sdxl"]
Prediction = Literal["eps", "v"]

FAMILY_NAMES = {"sd1": "SD 1.x", "sd2": "SD 2.x", "sdxl": "SDXL"}


@dataclass(frozen=True)
class UNetSpec:
    """The denoiser. Each tuple has one entry per resolution level, finest first."""

    widths: tuple[int, ...]
    res_blocks: tuple[int, ...]
    depths: tuple[int, ...]  # transformer blocks; 0 where a level has no attention
    heads: tuple[int, ...]
    middle_depth: int
    context_dim: int
    linear_projection: bool
    in_channels: int = 4
    out_channels: int = 4
    vector_dim: int | None = None  # width of SDXL's added conditioning: the pooled text and the size embeddings
    guidance_dim: int | None = None  # width of an LCM's guidance-scale embedding; such a model needs no negative prompt


@dataclass(frozen=True)
class VaeSpec:
    widths: tuple[int, ...]
    res_blocks: int
    latent_channels: int = 4
    attention_levels: tuple[int, ...] = ()

    @property
    def factor(self) -> int:
        return 1 << (len(self.widths) - 1)


@dataclass(frozen=True)
class TextSpec:
    """How a text encoder is used. Its sizes come from the weights."""

    kind: Literal["clip", "open_clip"]
    skip: int = 0  # how many of the last layers are left out
    layer: int | None = None  # if set, the number of layers to run, instead of `skip`
    final_norm: bool = True
    pooled: bool = False


@dataclass(frozen=True)
class Defaults:
    """What a request gets when it doesn't say. A yaml may set these under `sdgraph:`."""

    size: int = 512
    scale: float | None = 9.0
    sampler: str | None = "ddim"
    prompt: str = "a professional photograph of an astronaut riding a triceratops"
    vocabulary: tuple[str, ...] = ()  # all the words that a tiny model such as the demo knows
    schedule: str | None = None
    steps: int = 50
    width: int | None = None  # if the picture isn't square. `size` is then its height.
    frames: int | None = None  # None for a model that makes pictures
    fps: float | None = None
    refiner_start: float = 0.8
    note: str = ""  # the server's page shows this while the model is chosen

    @property
    def shape(self) -> tuple[int, int]:
        """Width and height."""
        return self.width or self.size, self.size


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    unet: UNetSpec
    vae: VaeSpec
    text: tuple[TextSpec, ...]
    prediction: Prediction = "eps"
    scale_factor: float = 0.18215
    beta_range: tuple[float, float] = (0.00085, 0.012)
    timesteps: int = 1000
    size_embedding_dim: int = 256
    use_ema: bool = False
    zero_snr: bool = False  # zero terminal SNR: the noisiest timestep is pure noise
    defaults: Defaults = field(default_factory=Defaults)

    @property
    def inpainting(self) -> bool:
        return self.unet.in_channels == 2 * self.vae.latent_channels + 1

    @property
    def is_refiner(self) -> bool:
        return self.family == "sdxl" and len(self.text) == 1

    @property
    def label(self) -> str:
        return "SDXL refiner" if self.is_refiner else FAMILY_NAMES[self.family]

    def with_zero_snr(self) -> ModelSpec:
        """Also defaults to the trailing schedule: such a model must start at the last timestep, which DDIM's skips."""
        return replace(self, zero_snr=True, defaults=replace(self.defaults, schedule="trailing"))

    def with_guidance_input(self, width: int) -> ModelSpec:
        defaults = replace(self.defaults, sampler="lcm", scale=8.5)
        return replace(self, unet=replace(self.unet, guidance_dim=width), defaults=defaults)


def family_defaults(family: Family) -> Defaults:
    return Defaults(size=1024, scale=5.0, sampler="euler") if family == "sdxl" else Defaults()
