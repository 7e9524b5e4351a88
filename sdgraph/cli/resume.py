"""Finds the run that `--resume` means, and restores its flags."""

from __future__ import annotations

import logging
import os
from typing import Any

from sdgraph._errors import InputError
from sdgraph.api.fields import declarations
from sdgraph.api.request import Settings
from sdgraph.api.upscalers import UPSCALERS
from sdgraph.jobs.record import Record, RunFolder

from .flags import Flags, split_lora, was_typed

log = logging.getLogger("sdgraph")

_NOT_RECORDED = ("outdir", "resume", "report", "debug")
# These flags choose how the run executes and not what it draws, so a resumed run may change them.
_CHANGEABLE = (
    *("device", "devices", "ray", "text_device", "vae_device", "solver_device", "backend", "use_graph", "strict"),
    *("precision", "bf16", "softmax_flavor", "capture_timeout", "step_timeout", "laion400m", "torchscript", "ipex"),
    "max_memory",
)
_PICTURES = [declared.flag_name for _, declared in declarations(Settings) if declared.open]
_ADD_ONS = ("controlnet", "ip_adapter", "image_encoder", "refiner", "embeddings_dir", "text_encoder", "tokenizer")
_PATHS = (
    "ckpt",
    "config",
    "vae",
    "audio_vae",
    "lora_dir",
    "upscaler_dir",
    "models_dir",
    "from_file",
    "from_png",
    *_ADD_ONS,
    *_PICTURES,
)


def flags_to_record(flags: Flags) -> Flags:
    """Return the flags to store in the run's record. Paths become absolute, so that it resumes from any folder."""

    def absolute(name: str | None) -> str | None:
        return os.path.abspath(path) if name and os.path.exists(path := os.path.expanduser(name)) else name

    def stored(name: str, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [stored(name, one) for one in value]
        return absolute(value) if name in _PATHS else value

    kept = {name: stored(name, value) for name, value in flags.items()}
    if flags.get("hires_upscaler") not in (None, *UPSCALERS):
        kept["hires_upscaler"] = absolute(flags["hires_upscaler"])
    for flag in ("lora", "refiner_lora"):
        kept[flag] = [f"{absolute(name)}:{strength}" for name, strength in map(split_lora, flags[flag])]
    return {name: value for name, value in kept.items() if name not in _NOT_RECORDED}


def run_to_resume(command: str, flags: Flags, folder: RunFolder) -> Record | None:
    """Return the newest run that agrees with the flags given, unfinished if possible, and fill in its other flags."""
    given = {name: value for name, value in flags_to_record(flags).items() if was_typed(name)}

    def conflicts(record: Record) -> list[str]:
        return [name for name, value in given.items() if name not in _CHANGEABLE and record.flags.get(name) != value]

    records = sorted((record for record in folder.records() if record.command == command), key=lambda r: r.finished)
    if found := next((record for record in records if not conflicts(record)), None):
        flags.update({name: value for name, value in found.flags.items() if name not in given})
        return found
    if records and not records[0].finished:
        name = conflicts(records[0])[0]
        raise InputError(
            f"the unfinished run in {folder.outdir} had --{name} {records[0].flags.get(name)!r}; "
            "leave that flag out to resume it, or leave --resume out to start another"
        )
    if given.keys() <= set(_CHANGEABLE):
        raise InputError(f"there is no {command} run to resume in {folder.outdir}; check --outdir")
    log.info("there is no such run in %s yet, so it starts now", folder.outdir)
    return None
