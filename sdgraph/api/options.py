"""What to load and how to run it. It imports no torch."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError
from sdgraph.formats.locate import fetch, locate
from sdgraph.formats.spec import Defaults, ModelSpec
from sdgraph.formats.weight_files import sniff
from sdgraph.runtime.rungs import check_capture_mode
from sdgraph.runtime.targets.platforms import check_backend_name, parse_device

PRECISIONS = ("auto", "full", "mixed", "autocast", "fp32", "fp16", "bf16")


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
    auto_is_mixed: bool = True  # not in a run that began before there was mixed precision

    @property
    def graph_precision(self) -> str:
        """How a CPU's float32 graphs multiply."""
        is_mixed = self.precision == "mixed" or (self.precision == "auto" and self.auto_is_mixed)
        return "mixed" if is_mixed else "full"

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
        if self.clip_skip is not None and self.clip_skip < 1:
            raise InputError("--clip_skip must be at least 1")
        if self.lora_dir and not Path(self.lora_dir).is_dir():
            raise InputError(f"--lora_dir {self.lora_dir} is not a folder")
        located = locate(self.ckpt, self.config)
        return replace(
            self,
            ckpt=self.ckpt and str(located.path.absolute()),
            config=str(Path(self.config).absolute()) if self.config and Path(self.config).exists() else self.config,
            vae=self.vae and str(weights_file(self.vae)),
            loras=tuple((str(path), strength) for path, strength in checked_loras(self.loras)),
            lora_dir=self.lora_dir and str(Path(self.lora_dir).absolute()),
        )


def weights_file(name: str) -> Path:
    path = fetch(name)
    sniff(path)
    return path.absolute()


def checked_loras(loras: Iterable[Any]) -> list[tuple[Path, float]]:
    """Each is a path, or a path and a strength."""
    checked = []
    for lora in loras:
        name, strength = lora if isinstance(lora, (tuple, list)) and len(lora) == 2 else (lora, 1.0)
        if not isinstance(strength, (int, float)) or not math.isfinite(strength):
            raise InputError(f"the strength of {name} must be a finite number")
        checked.append((weights_file(str(name)), float(strength)))
    return checked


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

    @classmethod
    def of(cls, spec: ModelSpec, path: Path, options: ModelOptions) -> ModelInfo:
        vae = spec.vae
        return cls(
            path.stem, spec.family, spec.defaults, vae.factor, vae.latent_channels, options.clip_skip, options.loras
        )
