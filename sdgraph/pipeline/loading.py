"""From options to a model on the CPU, in the types that its devices will use."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

import torch

from sdgraph.api.options import ModelOptions
from sdgraph.formats.locate import locate
from sdgraph.formats.spec import ModelSpec, Prediction
from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.host.files import file_identity
from sdgraph.models.diffusers_folder import load_folder
from sdgraph.models.loader import Dtypes, Storage, load_checkpoint, load_vae
from sdgraph.models.model import Model
from sdgraph.models.prediction import observed_prediction
from sdgraph.runtime.core.device import Device
from sdgraph.runtime.rungs import HOST

log = logging.getLogger("sdgraph")

_NAMED = {
    "full": torch.float32,
    "mixed": torch.float32,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
_YAMLS = {"v": "configs/stable-diffusion/v2-inference-v.yaml", "eps": "configs/stable-diffusion/v2-inference.yaml"}


def load_model(options: ModelOptions, devices: dict[str, Device]) -> Model:
    def dtypes(spec: ModelSpec) -> Dtypes:
        types = {part: _dtype(options, device) for part, device in devices.items()}
        if spec.family == "sdxl" and types["vae"] == torch.float16:  # its activations pass 65,504
            types["vae"] = torch.bfloat16 if devices["vae"].has_bfloat16 else torch.float32
        may_map = options.backend in ("auto", "fx") or options.max_memory is not None
        mapped = {part: may_map and devices[part].is_host and types[part] == torch.float32 for part in types}
        return Dtypes(**{part: Storage(types[part], mapped[part]) for part in types})

    located = locate(options.ckpt, options.config)
    if located.path.is_dir():
        model = load_folder(located.path, dtypes, options.clip_skip)
    else:
        model = load_checkpoint(located.path, located.spec, dtypes, options.clip_skip)
    if options.vae:
        model.vae = load_vae(Path(options.vae), model.spec.vae, dtypes(model.spec).vae)
    if model.spec.family == "sd2":
        _check_prediction(model)
    return model


def _dtype(options: ModelOptions, device: Device) -> torch.dtype:
    # The originals' `autocast` is for accelerators: a stage that was put on the CPU beside one stays float32.
    if options.precision == "autocast" and (not device.is_host or options.device == HOST):
        return device.half_dtype
    return _NAMED.get(options.precision, device.default_dtype)


def _remembered_prediction(model: Model) -> Prediction | None:
    """Observing it takes seconds."""
    if not model.path.is_file():
        return observed_prediction(model)
    cache, key = DiskCache(), digest(file_identity(model.path), model.spec)
    known = cache.read_json("prediction", key, list)
    if known is None:
        known = [observed_prediction(model)]
        cache.write_json("prediction", key, known, model.path.name)
    return known[0]


def _check_prediction(model: Model) -> None:
    observed, stated = _remembered_prediction(model), model.spec.prediction
    if model.prediction_is_assumed:
        chosen = observed or stated
        model.spec = replace(model.spec, prediction=chosen)
        log.warning(
            "an SD2 checkpoint doesn't say whether it predicts v or eps; assumed %s%s. "
            "To change that, pass --config %s",
            chosen,
            ", as it behaves" if observed else "",
            _YAMLS["eps" if chosen == "v" else "v"],
        )
    elif observed not in (None, stated):
        log.warning(
            "%s looks like a%s-prediction model, but the yaml says %s, so the pictures will be ruined. "
            "Set `parameterization: %s` in the yaml, as in %s",
            model.path.name,
            " v" if observed == "v" else "n eps",
            stated,
            observed,
            _YAMLS[str(observed)],
        )
