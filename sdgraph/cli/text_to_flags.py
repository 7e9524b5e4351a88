"""Translates the fields of a picture's parameters text to flags, and notes those that can't be followed."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

from sdgraph._errors import InputError
from sdgraph.api import a1111_names, control
from sdgraph.api.fields import declarations
from sdgraph.api.infotext_reading import Parameters, pairs
from sdgraph.api.infotext_versions import current_fields, differences_in_noise, is_img2img
from sdgraph.api.request import Settings
from sdgraph.api.upscalers import find_upscaler, upscaler_folders
from sdgraph.formats.locate import locate
from sdgraph.formats.lora_folder import LoraFolders
from sdgraph.host.paths import user_path

from .flags import Flags, was_typed

log = logging.getLogger("sdgraph")

_NUMBERS: dict[str, tuple[str, type]] = {
    "Steps": ("steps", int),
    "CFG scale": ("scale", float),
    "Seed": ("seed", int),
    "Clip skip": ("clip_skip", int),
    "Variation seed": ("variation_seed", int),
    "Variation seed strength": ("variation_strength", float),
}
_DECLARED = {declared.png: declared for _, declared in declarations(Settings) if declared.png}
_NAMED_FILES = {"VAE": "vae", "Refiner": "refiner", "Embeddings": "embeddings_dir", "TI hashes": "embeddings_dir"}
_IMAGE_ADD_ONS = {"ControlNet": ("controlnet", "control"), "IP-Adapter": ("ip_adapter", "ip")}
_PRECISIONS = {"float32": "full", "mixed": "mixed", "float16": "fp16", "bfloat16": "bf16"}
COMPARED_AFTER_RUN = ("Model hash", "File hashes", "Input hashes", "Precision")
_IGNORED = {"Model", "Version", "sdgraph format", "Lora hashes", "VAE hash", "Hashes", "User", "Batch size"}
_IGNORED |= {"Batch pos"}
# A ControlNet unit's fields that change nothing at these values.
_IDLE_IN_UNITS = {"Low Vram": "False", "Save Detected Map": "True", "Hr Option": "Both"}


class TextToFlags:
    """Collects the flags in `found`, and a description of each setting that can't be followed in `unsupported`."""

    def __init__(self, text: Parameters, flags: Flags) -> None:
        self._flags, self._fields, self._is_ours = flags, text.fields, "sdgraph format" in text.fields
        self.unsupported: list[str] = []
        self.found: Flags = {"prompt": text.prompt, "negative_prompt": text.negative_prompt}
        self.found |= {"n_samples": 1, "n_iter": 1, "skip_grid": not flags["compare"]}
        if not self._is_ours:
            self.found["prompt_syntax"] = "a1111"
            self.found |= {"img2img_steps": "a1111"} if is_img2img(text.fields) else {}
            self.unsupported += differences_in_noise(text.fields)
        fields = current_fields(text.fields)
        for key in sorted(fields, key=lambda key: key == "Distilled CFG Scale"):  # that one overrides "CFG scale"
            value = fields[key]
            try:
                self.found |= self._read(key, value)
            except (ValueError, LookupError) as error:
                self.unsupported.append(
                    f"{key}: {value:.80}" + (f" ({error})" if isinstance(error, InputError) else "")
                )

    def _read(self, key: str, value: str) -> Flags:
        """Return the flags for one field of the text. Raise ValueError or LookupError if it can't be followed."""
        readers: dict[str, Callable[[str], Flags]] = {
            "Sampler": self._sampler,
            "Schedule type": self._schedule,
            "Sigmas": lambda sigmas: {"schedule": sigmas},
            "Size": lambda size: dict(zip("WH", map(int, size.split("x")), strict=True)),
            "Hires resize": self._hires_size,
            "Hires upscale": lambda scale: {"hires_scale": float(scale)},
            "Hires upscaler": self._upscaler,
            "Distilled CFG Scale": self._distilled_scale,
            "Discard penultimate sigma": lambda yes: {"penultimate_sigma": {"True": "discard", "False": "auto"}[yes]},
            "Denoising strength": lambda x: {"strength" if is_img2img(self._fields) else "hires_strength": float(x)},
            "Noise Schedule": lambda name: {"zero_snr": {"Zero Terminal SNR": True, "Default": False}[name]},
            "Precision": self._precision,
            "Backend": self._backend,
            "Seed stream": self._stream,
            "Loras": functools.partial(self._loras, "lora"),
            "Refiner loras": functools.partial(self._loras, "refiner_lora"),
        }
        if key in readers:
            return readers[key](value)
        if (key, value) == ("RNG", "CPU"):  # sdgraph has no other source of noise
            return {}
        if key == "Input hashes":
            for flag in re.findall(r"(reference|control_mask):", value):
                self._require_flag(flag)
        if key in _NUMBERS:
            return {_NUMBERS[key][0]: _NUMBERS[key][1](value)}
        if key in _DECLARED and (key != "Refiner switch at" or self._flags["refiner"]):
            return {_DECLARED[key].flag_name: _DECLARED[key].kind(value)}
        if key in _NAMED_FILES:
            return self._require_flag(_NAMED_FILES[key])
        if (kind := key.rpartition(" ")[0]) in _IMAGE_ADD_ONS:
            return self._image_add_on(*_IMAGE_ADD_ONS[kind], pairs(value))
        if key not in (*COMPARED_AFTER_RUN, *_IGNORED):
            raise LookupError
        return {}

    def _require_flag(self, flag: str) -> Flags:
        if not self._flags[flag]:
            raise InputError(f"pass it with --{flag}")
        return {}

    def _sampler(self, label: str) -> Flags:
        # A diffusers scheduler's class name, which the model's folder decides.
        if self._is_ours and label.endswith("Scheduler"):
            return {}
        name, schedule = _known(a1111_names.sampler_named(label))
        if schedule and not self._is_ours:
            schedule = a1111_names.sampling(label, "")[1]
        return {"sampler": name} | ({"schedule": schedule} if schedule else {})

    def _schedule(self, label: str) -> Flags:
        if self._is_ours:
            return {"schedule": _known(a1111_names.schedule_named(label))}
        sampler = self._fields["Sampler"] if "sampler" in self.found else "Euler"
        return {"schedule": a1111_names.sampling(sampler, label)[1]}

    def _hires_size(self, text: str) -> Flags:
        width, height = map(int, text.split("x"))
        return {"hires_size": f"{height},{width}", "hires_scale": 1.0}

    def _upscaler(self, name: str) -> Flags:
        if was_typed("hires_upscaler"):
            return {}
        flags = self._flags
        checkpoint = user_path(flags["ckpt"]) if flags["ckpt"] else None
        folders = upscaler_folders(flags["upscaler_dir"], flags["models_dir"], checkpoint)
        return {"hires_upscaler": a1111_names.upscaler_named(name) or find_upscaler(name, folders)}

    def _distilled_scale(self, scale: str) -> Flags:
        """Forge's name for FLUX's guidance scale. Its CFG scale is then 1, unless there is a negative prompt too."""
        if float(self._fields["CFG scale"]) != 1:
            raise LookupError
        return {"scale": float(scale)}

    def _precision(self, text: str) -> Flags:
        """A text such as "mixed int16" also turns on graphs, since eager mode has no 16-bit integer products."""
        return {"precision": _PRECISIONS[text.split()[0]]} | ({"use_graph": True} if " " in text else {})

    def _backend(self, name: str) -> Flags:
        if name != "eager":
            raise LookupError
        return {} if was_typed("use_graph") else {"backend": name}

    def _stream(self, text: str) -> Flags:
        """With `--seed_mode stream` all of a run's noise came from one generator, so the run must be repeated."""
        batch, size, index = map(int, re.findall(r"\d+", text))
        log.info("that picture was number %d of a seed stream, so those before it are made too", batch * size + index)
        return {"seed_mode": "stream", "n_samples": size, "n_iter": batch + 1}

    def _loras(self, flag: str, text: str) -> Flags:
        if self._flags[flag]:
            return {}
        folders = LoraFolders.around(locate(self._flags["ckpt"], None).path, self._flags["lora_dir"])
        named = re.findall(r"(.+?):([-+.\de]+)(?:, |$)", text)
        return {flag: [f"{folders.find(name)}:{strength}" for name, strength in named]}

    def _image_add_on(self, flag: str, kind: str, fields: dict[str, str]) -> Flags:
        self._require_flag(flag)
        numbers = {"scale": "Weight", "start": "Guidance Start", "end": "Guidance End"}
        fields = {"Weight": "1", "Guidance Start": "0", "Guidance End": "1"} | fields  # early versions leave some out
        values: Flags = {part: float(fields[key]) for part, key in numbers.items()}
        if kind == "control":
            values |= self._control_options(fields)
        owner = "a ControlNet" if kind == "control" else "an IP-Adapter"
        known = {"Model", *numbers.values(), *control.TEXT_KEYS}
        others = {key: value for key, value in fields.items() if key not in known and _IDLE_IN_UNITS.get(key) != value}
        self.unsupported += [f"{owner}'s {key:.80}: {value:.80}" for key, value in others.items()]
        return {f"{kind}_{part}": [*self.found.get(f"{kind}_{part}", []), value] for part, value in values.items()}

    def _control_options(self, fields: dict[str, str]) -> Flags:
        unit = {name: read(fields[key]) for key, (name, read) in control.TEXT_KEYS.items() if key in fields}
        try:
            options = control.from_a1111(unit)._asdict()
        except InputError as error:  # with default options, later units keep their places in the flags' lists
            self.unsupported.append(f"a ControlNet's {error}")
            options = control.ControlOptions()._asdict()
        del options["mask"]
        return options


def _known(found: Any) -> Any:
    if found is None:
        raise LookupError
    return found
