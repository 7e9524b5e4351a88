"""`--from-png`: turns the parameters text stored in a picture into flags."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

from sdgraph._errors import InputError
from sdgraph.api import a1111_names
from sdgraph.api.fields import declarations
from sdgraph.api.infotext import FORMAT
from sdgraph.api.infotext_reading import Parameters, pairs, parse
from sdgraph.api.input_pictures import parameters_in
from sdgraph.api.request import Settings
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
}
_DECLARED = {declared.png: declared for _, declared in declarations(Settings) if declared.png}
_NAMED_FILES = {"VAE": "vae", "Refiner": "refiner", "Embeddings": "embeddings_dir", "TI hashes": "embeddings_dir"}
_IMAGE_ADD_ONS = {"ControlNet": ("controlnet", "control"), "IP-Adapter": ("ip_adapter", "ip")}
_PRECISIONS = {"float32": "full", "mixed": "mixed", "float16": "fp16", "bfloat16": "bf16"}
_COMPARED_AFTER_RUN = ("Model hash", "File hashes", "Input hashes", "Precision")
_IGNORED = ("Model", "Version", "sdgraph format", "Lora hashes", "VAE hash", "Hashes", "User", "Batch size")


def fill_flags(command: str, flags: Flags) -> Parameters:
    """Set the flags that the user didn't type from the picture's text, and return the parsed text.

    A setting that can't be followed is an error in sdgraph's own text, and a warning in A1111's.
    """
    path = user_path(flags["from_png"])
    text = parse(parameters_in(path))
    if not text.fields:
        raise InputError(f"{path} holds no parameters text; an editor or a web site may have removed it")
    version, model = text.fields.get("sdgraph format"), text.fields.get("Model", "another model")
    if version not in (None, *map(str, range(1, FORMAT + 1))):
        raise InputError(f"{path} has text of format {version:.20}, from a newer sdgraph")
    if not flags["ckpt"] and model != "demo":
        raise InputError(f"{path} was made with {model:.200}; pass that model with --ckpt")
    made = "vid" if "Frames" in text.fields else "img"
    if command.startswith("txt") and _is_img2img(text.fields):
        raise InputError(f"{path} was made from another picture; use img2{made}, and pass that one with --init-img")
    if not command.endswith(made):
        raise InputError(f"{path} is a {'video' if made == 'vid' else 'picture'}; use {command[:4]}{made}")
    parsed = _TextToFlags(text, flags)
    for name, value in parsed.found.items():
        if not was_typed(name) and not (name == "schedule" and flags["karras"]):
            flags[name] = value
    if parsed.unsupported:
        message = f"can't follow these settings of {path}: {'; '.join(parsed.unsupported)}"
        # Only sdgraph's text has a version; A1111's nearly always has some unsupported setting.
        if flags["strict"] or version:
            raise InputError(message)
        log.warning("%s", message)
    may_have_markup = re.search(r"[(\[<]|BREAK", text.prompt + text.negative_prompt)
    if version == "1" and may_have_markup and not was_typed("prompt_syntax"):
        message = f"the text of {path} doesn't say whether it had --prompt_syntax plain or a1111"
        if flags["strict"]:
            raise InputError(message)
        log.warning("%s; using plain, which was the default", message)
    return text


def compare(wanted: Parameters, made: str) -> None:
    """Warn if the new picture's text, `made`, shows other files or another precision than the original's."""
    fields = parse(made).fields
    for key in _COMPARED_AFTER_RUN:
        if (before := wanted.fields.get(key)) and before != fields.get(key):
            log.warning(
                "the picture may differ: it had %s: %.200s, and now has %s", key, before, fields.get(key, "none")
            )
    if "Tiled VAE" in fields and "Tiled VAE" not in wanted.fields:
        log.warning("the picture may differ: the VAE now ran in tiles, which the text didn't ask for")


def _is_img2img(fields: dict[str, str]) -> bool:
    starts_from_picture = "Denoising strength" in fields or "init_img:" in fields.get("Input hashes", "")
    return starts_from_picture and not any(key.startswith("Hires") for key in fields)


class _TextToFlags:
    """Collects the flags in `found`, and a description of each setting that can't be followed in `unsupported`."""

    def __init__(self, text: Parameters, flags: Flags) -> None:
        self._flags, self._fields, self._is_ours = flags, text.fields, "sdgraph format" in text.fields
        self.unsupported: list[str] = []
        self.found: Flags = {"prompt": text.prompt, "negative_prompt": text.negative_prompt}
        self.found |= {"n_samples": 1, "n_iter": 1, "skip_grid": not flags["compare"]}
        if not self._is_ours:
            self.found["prompt_syntax"] = "a1111"
            self.found |= {"img2img_steps": "a1111"} if _is_img2img(text.fields) else {}
            self.unsupported += (
                [] if "RNG" in text.fields else ["its noise came from a GPU, and sdgraph draws noise on the CPU"]
            )
        if text.fields.get("sdgraph format") in ("1", "2"):  # these versions name the syntax only if it isn't plain
            self.found["prompt_syntax"] = "plain"
        for key, value in text.fields.items():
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
            "Hires resize": lambda size: {"hires_size": ",".join(size.split("x")[::-1]), "hires_scale": 1.0},
            "Hires upscaler": lambda name: {"hires_upscaler": _known(a1111_names.upscaler_named(name))},
            "Denoising strength": lambda x: {"strength" if _is_img2img(self._fields) else "hires_strength": float(x)},
            "Noise Schedule": lambda name: {"zero_snr": {"Zero Terminal SNR": True, "Default": False}[name]},
            "RNG": lambda source: {"CPU": dict[str, Any]()}[source],
            "Precision": self._precision,
            "Backend": self._backend,
            "Seed stream": self._stream,
            "Loras": functools.partial(self._loras, "lora"),
            "Refiner loras": functools.partial(self._loras, "refiner_lora"),
        }
        if key in readers:
            return readers[key](value)
        if key == "Input hashes" and "reference:" in value:
            return self._require_flag("reference")
        if key in _NUMBERS:
            return {_NUMBERS[key][0]: _NUMBERS[key][1](value)}
        if key in _DECLARED and (key != "Refiner switch at" or self._flags["refiner"]):
            return {_DECLARED[key].flag_name: _DECLARED[key].kind(value)}
        if key in _NAMED_FILES:
            return self._require_flag(_NAMED_FILES[key])
        if (kind := key.rpartition(" ")[0]) in _IMAGE_ADD_ONS:
            return self._image_add_on(*_IMAGE_ADD_ONS[kind], pairs(value))
        if key not in (*_COMPARED_AFTER_RUN, *_IGNORED):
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

    def _precision(self, text: str) -> Flags:
        """A text such as "mixed int16" also turns on graphs, since only they multiply in 16 bits."""
        return {"precision": _PRECISIONS[text.split()[0]]} | ({"use_graph": True} if " " in text else {})

    def _backend(self, name: str) -> Flags:
        if name != "eager":
            raise LookupError
        return {} if was_typed("use_graph") else {"backend": name}

    def _stream(self, text: str) -> Flags:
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
        earlier = {part: self.found.get(f"{kind}_{part}", []) for part in numbers}
        return {f"{kind}_{part}": [*earlier[part], float(fields[key])] for part, key in numbers.items()}


def _known(found: Any) -> Any:
    if found is None:
        raise LookupError
    return found
