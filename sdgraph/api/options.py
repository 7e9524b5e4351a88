"""What to load and how to run it. It imports no torch."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError
from sdgraph.formats.locate import fetch, files_of, locate
from sdgraph.formats.spec import Defaults, ModelSpec
from sdgraph.formats.weight_files import sniff
from sdgraph.host.paths import user_path
from sdgraph.runtime.rungs import check_capture_mode
from sdgraph.runtime.targets.platforms import check_backend_name, parse_device

from .fields import check_range
from .number_lists import A1111_UNIFORM

PRECISIONS = ("auto", "full", "mixed", "autocast", "fp32", "fp16", "bf16")
_SAME_AS_FLAGS = ("vae", "clip_skip", "refiner", "embeddings_dir", "zero_snr", "max_memory")
_NATIVE_ONLY = (
    *((name, f"--{name}") for name in (*_SAME_AS_FLAGS, "text_device", "vae_device", "solver_device")),
    ("controlnets", "--controlnet"),
    ("ip_adapters", "--ip_adapter"),
)


@dataclass(frozen=True)
class ModelOptions:
    ckpt: str | None = None  # None is the demo model
    config: str | None = None
    vae: str | None = None
    loras: tuple[tuple[str, float], ...] = ()
    lora_dir: str | None = None  # where <lora:name> in a prompt is looked up
    clip_skip: int | None = None
    device: str = "auto"
    text_device: str | None = None
    vae_device: str | None = None
    solver_device: str | None = None
    backend: str = "auto"  # "eager" is no capture
    precision: str = "auto"
    softmax_flavor: str = "1"
    strict: bool = False
    capture: str = "blocking"
    max_memory: float | None = None  # GB
    controlnets: tuple[str, ...] = ()
    ip_adapters: tuple[str, ...] = ()
    image_encoders: tuple[str, ...] = ()  # one for all IP-Adapters, or one for each
    refiner: str | None = None
    embeddings_dir: str | None = None
    zero_snr: bool = False
    auto_is_mixed: bool = True  # not in a run that began before there was mixed precision

    @property
    def graph_precision(self) -> str:
        """How a CPU's float32 graphs multiply."""
        is_mixed = self.precision == "mixed" or (self.precision == "auto" and self.auto_is_mixed)
        return "mixed" if is_mixed else "full"

    def files(self) -> list[Path]:
        """Those that a pipeline loads at its start, but for the LoRAs."""
        found = locate(self.ckpt, self.config).files() + (locate(self.refiner, None).files() if self.refiner else [])
        beside = [Path(adapter).with_name("image_encoder") for adapter in self.ip_adapters]
        others = [self.vae, *self.controlnets, *self.ip_adapters, *(self.image_encoders or beside)]
        return found + [file for name in others if name for file in files_of(Path(name))]

    def checked(self) -> ModelOptions:
        """Refuse what can be refused at once. Downloads `hf:` names, and returns absolute paths for all."""
        for device in (self.device, self.text_device, self.vae_device, self.solver_device):
            parse_device(device or "auto")
        if self.solver_device not in (None, "cpu", self.device):
            raise InputError("--solver_device must be cpu, or the same as --device")
        check_backend_name(self.backend)
        check_capture_mode(self.capture)
        if self.precision not in PRECISIONS:
            raise InputError(f"unknown precision {self.precision!r}; choose from {', '.join(PRECISIONS)}")
        if self.max_memory is not None and not (
            isinstance(self.max_memory, (int, float)) and 0 < self.max_memory < 1e6
        ):
            raise InputError("--max_memory must be a positive number of gigabytes, such as 4")
        if self.clip_skip is not None:
            check_range("--clip_skip", self.clip_skip, 1, 64)
        if len(self.image_encoders) not in (0, min(len(self.ip_adapters), 1), len(self.ip_adapters)):
            raise InputError("give --image_encoder once, or once for each --ip_adapter")
        located = locate(self.ckpt, self.config)
        if not located.is_native and (flag := next((f for name, f in _NATIVE_ONLY if getattr(self, name)), None)):
            raise InputError(f"{self.ckpt} runs in diffusers' own pipeline, which has no {flag}; leave it out")
        refiner = locate(self.refiner, None) if self.refiner else None
        if refiner and not refiner.is_native:
            raise InputError(f"--refiner {self.refiner} is not an SD 1.x, SD 2.x or SDXL model")
        return replace(
            self,
            ckpt=self.ckpt and str(located.path.absolute()),
            config=str(located.yaml.absolute()) if self.config and located.yaml else None,
            vae=self.vae and str(weights_file(self.vae)),
            loras=tuple((str(path), strength) for path, strength in checked_loras(self.loras)),
            lora_dir=checked_folder("--lora_dir", self.lora_dir),
            controlnets=tuple(map(_file_or_folder, self.controlnets)),
            ip_adapters=tuple(str(weights_file(name)) for name in self.ip_adapters),
            image_encoders=tuple(map(_file_or_folder, self.image_encoders)),
            refiner=str(refiner.path.absolute()) if refiner else None,
            embeddings_dir=checked_folder("--embeddings_dir", self.embeddings_dir),
        )


def checked_folder(flag: str, name: str | None) -> str | None:
    if name and not user_path(name).is_dir():
        raise InputError(f"{flag} {name} is not a folder")
    return name and str(user_path(name).absolute())


def _file_or_folder(name: str) -> str:
    path = fetch(name)
    if not path.is_dir():
        sniff(path)
    return str(path.absolute())


def weights_file(name: str) -> Path:
    path = fetch(name)
    sniff(path)
    return path.absolute()


def checked_loras(loras: Iterable[Any]) -> list[tuple[Path, float]]:
    """Each is a path, or a path and a strength."""
    if isinstance(loras, (str, Path)) or not isinstance(loras, Iterable):
        raise InputError("loras must be a list of paths, or of (path, strength) pairs")
    checked = []
    for lora in loras:
        name, strength = lora if isinstance(lora, (tuple, list)) and len(lora) == 2 else (lora, 1.0)
        if not isinstance(strength, (int, float)) or not math.isfinite(strength):
            raise InputError(f"the strength of {name} must be a finite number")
        checked.append((weights_file(str(name)), float(strength)))
    return checked


@dataclass(frozen=True)
class StockInfo:
    """What one of diffusers' own pipelines can be asked."""

    name: str
    scheduler: str
    keywords: dict[str, str]  # its name for each of our settings that it has
    can_tile_vae: bool = False

    @property
    def sampler(self) -> str | None:
        return "euler" if self.scheduler.endswith("EulerDiscreteScheduler") else None

    def takes(self, name: str, value: Any) -> bool:
        if name == "sampler":
            return value == self.sampler
        if name == "schedule" and not isinstance(value, tuple):
            return value == A1111_UNIFORM  # which keeps the scheduler's own timesteps
        if name == "tiled_vae":
            return self.can_tile_vae
        return name == "prompt_syntax" or name in self.keywords

    def lacks(self, flag: str) -> InputError:
        return InputError(f"diffusers' {self.name}, with its {self.scheduler}, has no {flag}; leave it out")


@dataclass(frozen=True)
class ModelInfo:
    """What a caller needs to know of a loaded model to make requests, and to label the pictures."""

    name: str
    family: str
    defaults: Defaults
    factor: int
    latent_channels: int
    clip_skip: int | None = None
    loras: tuple[tuple[str, float], ...] = ()
    precision: str | None = None  # the UNet's, as loaded
    controlnets: tuple[str, ...] = ()  # these three are names
    ip_adapters: tuple[str, ...] = ()
    refiner: str | None = None
    zero_snr: bool = False
    stock: StockInfo | None = None
    vae: str | None = None
    path: str = ""

    @classmethod
    def of(cls, spec: ModelSpec, path: Path, options: ModelOptions) -> ModelInfo:
        spec = spec.with_zero_snr() if options.zero_snr else spec
        return cls(
            path.stem,
            spec.family,
            spec.defaults,
            spec.vae.factor,
            spec.vae.latent_channels,
            options.clip_skip,
            options.loras,
            controlnets=tuple(map(short_name, options.controlnets)),
            ip_adapters=tuple(map(short_name, options.ip_adapters)),
            refiner=options.refiner and short_name(options.refiner),
            zero_snr=spec.zero_snr,
            vae=options.vae and short_name(options.vae),
            path=str(path),
        )


def short_name(file: str) -> str:
    """A file that diffusers named goes by its folder, and a download by its repository."""
    path = Path(file)
    if path.name.startswith("diffusion_pytorch_model"):
        path = path.parent
    if path.parent.name == "snapshots":
        return path.parents[1].name.rpartition("--")[2]
    return path.name if path.is_dir() else path.stem
