"""What to load and how to run it. It imports no torch."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError
from sdgraph.formats.companions import FOLDERS, find_companions, second_expert
from sdgraph.formats.contents import Part
from sdgraph.formats.locate import fetch, files_of, locate
from sdgraph.formats.spec import Defaults, ModelSpec
from sdgraph.formats.weight_files import sniff
from sdgraph.host.paths import user_path
from sdgraph.runtime.policy import check_capture_mode
from sdgraph.runtime.targets.platforms import check_backend_name, parse_device

from .capabilities import Capabilities, capabilities_of
from .fields import check_range, declarations, declare
from .upscalers import upscaler_folders

PRECISIONS = ("auto", "full", "mixed", "autocast", "fp32", "fp16", "bf16")


def _option(default: Any, flag: str, help: str, **details: Any) -> Any:
    return declare(default, flag, flag, help=help, **details)


def _add_on(default: Any, flag: str, help: str, **details: Any) -> Any:
    return _option(default, flag, help, is_add_on=True, **details)


@dataclass(frozen=True)
class ModelOptions:
    """The command line makes its model flags from these declarations."""

    ckpt: str | None = _option(
        None,
        "--ckpt",
        "A checkpoint, a transformer's file, a diffusers folder, or hf:owner/repo[/file].  [default: the demo model]",
    )
    config: str | None = _option(
        None, "--config", "The model's yaml.  [default: one beside the checkpoint, else read from its shapes]"
    )
    vae: str | None = _add_on(None, "--vae", "Use this VAE instead of the checkpoint's.", metavar="FILE")
    audio_vae: str | None = _add_on(None, "--audio_vae", "A video model's VAE for sound.", metavar="FILE")
    text_encoders: tuple[str, ...] = _add_on(
        (), "--text_encoder", "A transformer's text encoder. Repeatable, in any order.", metavar="FILE", multiple=True
    )
    tokenizer: str | None = _add_on(
        None,
        "--tokenizer",
        "The text encoder's tokenizer.  [default: its file's, else the public one]",
        metavar="FOLDER",
    )
    models_dir: str | None = _option(
        None,
        "--models_dir",
        "ComfyUI's models folder, where --ckpt and a transformer's other files are looked up.",
        metavar="FOLDER",
    )
    loras: tuple[tuple[str, float], ...] = _option(
        (), "--lora", "Apply a LoRA. Repeatable.", metavar="FILE[:STRENGTH]", multiple=True
    )
    lora_dir: str | None = _option(
        None, "--lora_dir", "Where <lora:name:strength> in a prompt is looked up.", metavar="FOLDER"
    )
    embeddings_dir: str | None = _add_on(
        None, "--embeddings_dir", "Textual inversions, which prompts use by file name.", metavar="FOLDER"
    )
    upscaler_dir: str | None = _option(
        None, "--upscaler_dir", "Where an upscaler network such as ESRGAN is looked up by name.", metavar="FOLDER"
    )
    controlnets: tuple[str, ...] = _add_on(
        (), "--controlnet", "A ControlNet's file or folder. Repeatable.", metavar="PATH", multiple=True
    )
    ip_adapters: tuple[str, ...] = _add_on(
        (), "--ip_adapter", "An IP-Adapter. Repeatable.", metavar="FILE", multiple=True
    )
    image_encoders: tuple[str, ...] = _option(  # one for all IP-Adapters, or one for each
        (), "--image_encoder", "The CLIP vision model of Wan 2.1, or of the IP-Adapters.  "
        "[default: the folder image_encoder beside each IP-Adapter]",
        metavar="PATH", multiple=True,
    )  # fmt: skip
    refiner: str | None = _add_on(
        None, "--refiner", "A second model for the last steps, such as Wan 2.2's low-noise expert.", metavar="PATH"
    )
    refiner_loras: tuple[tuple[str, float], ...] = _add_on(
        (), "--refiner_lora", "A LoRA for Wan 2.2's low-noise expert; --lora is for the other. Repeatable.",
        metavar="FILE[:STRENGTH]", multiple=True,
    )  # fmt: skip
    zero_snr: bool = _add_on(
        False, "--zero_snr", "The model was trained with zero terminal SNR, and its file doesn't say so.", kind=bool
    )
    clip_skip: int | None = _add_on(None, "--clip_skip", "Take the text encoder's Nth layer from the end.", kind=int)
    backend: str = _option(  # "eager" captures no graphs
        "auto", "--backend", "The first backend of the fallback chain; any but auto and eager implies --use_graph."
    )
    device: str = _option("auto", "--device", "auto, cpu, cuda[:N], hpu, xpu, mps, lazy, xla or tt.")
    text_device: str | None = _add_on(None, "--text_device", "Run the text encoder elsewhere, such as cpu.")
    vae_device: str | None = _add_on(None, "--vae_device", "Run the VAE elsewhere.")
    solver_device: str | None = _add_on(None, "--solver_device", "cpu runs the sampler's update on the host.")
    precision: str = _option(
        "auto", "--precision", "mixed multiplies float32 tensors in 16 bits. auto is half, but on a CPU it is mixed "
        "with graphs and full without. autocast is the device's half type.", choices=PRECISIONS,
    )  # fmt: skip
    max_memory: float | None = _add_on(
        None, "--max_memory", "Plan each worker's memory to stay under this.", metavar="GB", kind=float
    )
    softmax_flavor: str = _option("1", "--softmax_flavor", "On Gaudi: 0 exact, 1 fast.", choices=("0", "1"))
    strict: bool = _option(False, "--strict", "Stop with an error instead of falling back.", kind=bool)
    capture: str = declare("blocking")
    auto_is_mixed: bool = declare(True)  # False when resuming a run that was recorded before mixed precision existed

    @property
    def graph_precision(self) -> str:
        """Return "mixed" if a CPU's float32 graphs multiply in 16 bits, else "full"."""
        is_mixed = self.precision == "mixed" or (self.precision == "auto" and self.auto_is_mixed)
        return "mixed" if is_mixed else "full"

    def files(self) -> list[Path]:
        """Return the files that a pipeline loads when it starts, except for the LoRAs."""
        located = locate(self.ckpt, self.config)
        found = located.files() + (locate(self.refiner, None).files() if self.refiner else [])
        if located.transformer:
            found += [part.path for part in self.companions(located.transformer).values()]
            found += [Path(path) for path, _ in self.refiner_loras]
            return list(dict.fromkeys([*found, *(files_of(Path(self.tokenizer)) if self.tokenizer else ())]))
        default_encoders = [Path(adapter).with_name("image_encoder") for adapter in self.ip_adapters]
        others = [self.vae, *self.controlnets, *self.ip_adapters, *(self.image_encoders or default_encoders)]
        return found + [file for name in others if name for file in files_of(Path(name))]

    def companions(self, transformer: Part) -> dict[str, Part]:
        """The other networks of a transformer that comes as a file, by their names in diffusers' pipeline."""
        given = [Path(name) for name in (*self.text_encoders, *self.image_encoders, self.vae, self.audio_vae) if name]
        found = find_companions(transformer, given, Path(self.models_dir) if self.models_dir else None)
        return found | second_expert(transformer, Path(self.refiner) if self.refiner else None)

    def checked(self) -> ModelOptions:
        """Check all that needs no loaded model, download `hf:` names, and return a copy with absolute paths."""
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
        if self.refiner_loras and not self.refiner:
            raise InputError("--refiner_lora needs --refiner")
        models_dir = checked_folder("--models_dir", self.models_dir)
        located = locate(self.ckpt and _looked_up(self.ckpt, models_dir, "denoiser"), self.config)
        adapters = 1 if located.transformer else len(self.ip_adapters)
        if len(self.image_encoders) not in (0, min(adapters, 1), adapters):
            raise InputError("give --image_encoder once, or once for each --ip_adapter")
        capabilities = capabilities_of(located)
        for field, declared in declarations(self):
            if declared.is_add_on and getattr(self, field.name) and not capabilities.takes_add_on(field.name):
                flag = declared.flags[0]
                raise InputError(f"{self.ckpt} runs in {capabilities.title}, which has no {flag}; leave it out")
        refiner = locate(_looked_up(self.refiner, models_dir, "denoiser"), None) if self.refiner else None
        if refiner and located.is_native and not refiner.is_native:
            raise InputError(f"--refiner {self.refiner} is not an SD 1.x, SD 2.x or SDXL model")
        checked = replace(
            self,
            models_dir=models_dir,
            text_encoders=tuple(
                str(weights_file(_looked_up(name, models_dir, "text encoder"))) for name in self.text_encoders
            ),
            tokenizer=checked_folder("--tokenizer", self.tokenizer),
            ckpt=self.ckpt and str(located.path.absolute()),
            config=str(located.yaml.absolute()) if self.config and located.yaml else None,
            vae=self.vae and str(weights_file(_looked_up(self.vae, models_dir, "VAE"))),
            loras=tuple((str(path), strength) for path, strength in checked_loras(self.loras)),
            audio_vae=self.audio_vae and str(weights_file(_looked_up(self.audio_vae, models_dir, "audio VAE"))),
            refiner_loras=tuple((str(path), strength) for path, strength in checked_loras(self.refiner_loras)),
            lora_dir=checked_folder("--lora_dir", self.lora_dir),
            upscaler_dir=checked_folder("--upscaler_dir", self.upscaler_dir),
            controlnets=tuple(map(_file_or_folder, self.controlnets)),
            ip_adapters=tuple(str(weights_file(name)) for name in self.ip_adapters),
            image_encoders=tuple(
                _file_or_folder(_looked_up(name, models_dir, "image encoder")) for name in self.image_encoders
            ),
            refiner=str(refiner.path.absolute()) if refiner else None,
            embeddings_dir=checked_folder("--embeddings_dir", self.embeddings_dir),
        )
        if located.transformer:
            checked.companions(located.transformer)  # raises if one is missing
        return checked


def _looked_up(name: str, models_dir: str | None, role: str) -> str:
    """A name that is no file here may be that of a file in ComfyUI's folders for this role."""
    if not models_dir or user_path(name).exists():
        return name
    return next((str(path) for folder in FOLDERS[role] if (path := Path(models_dir, folder, name)).is_file()), name)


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
    """Return (path, strength) pairs. Each of `loras` is such a pair, or a path alone for strength 1."""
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
class ModelInfo:
    """What a caller needs to know of a loaded model to make requests, and to label the pictures."""

    name: str
    family: str
    defaults: Defaults
    factor: int  # pixels per latent, along each side
    latent_channels: int
    clip_skip: int | None = None
    loras: tuple[tuple[str, float], ...] = ()
    precision: str | None = None  # the precision that the UNet was loaded in
    controlnets: tuple[str, ...] = ()  # names, not paths; so are `ip_adapters`, `refiner` and `vae`
    ip_adapters: tuple[str, ...] = ()
    refiner: str | None = None
    zero_snr: bool = False
    capabilities: Capabilities = Capabilities()
    vae: str | None = None
    path: str = ""
    refiner_loras: tuple[tuple[str, float], ...] = ()
    upscaler_folders: tuple[str, ...] = ()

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
            upscaler_folders=upscaler_folders(options.upscaler_dir, options.models_dir, path),
        )


def short_name(file: str) -> str:
    """Return the name to show for a model file, which is usually its stem.

    diffusers gives all weight files one name, so their folder's name is used. A download has its repository's name.
    """
    path = Path(file)
    if path.name.startswith("diffusion_pytorch_model"):
        path = path.parent
    if path.parent.name == "snapshots":
        return path.parents[1].name.rpartition("--")[2]
    return path.name if path.is_dir() else path.stem
