"""Loads a model and its add-ons onto the CPU, in the dtypes that their devices will use."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

import torch

from sdgraph._errors import InputError
from sdgraph.api.options import ModelOptions
from sdgraph.formats.header_marks import HeaderMarks, header_marks
from sdgraph.formats.locate import locate
from sdgraph.formats.spec import ModelSpec
from sdgraph.models.controlnet import ControlNet, load_controlnet
from sdgraph.models.diffusers_folder import load_folder
from sdgraph.models.filling import Dtypes, Storage
from sdgraph.models.image_adapter import ImageAdapter, load_image_adapter
from sdgraph.models.image_encoder import ImageEncoder, load_image_encoder
from sdgraph.models.loader import VaeFile, load_checkpoint, load_vae
from sdgraph.models.model import Model
from sdgraph.models.spellings import original_vae
from sdgraph.runtime.device import Device
from sdgraph.runtime.policy import HOST

from .prediction_choice import chosen_prediction

_DTYPE_OF_PRECISION = {
    "full": torch.float32,
    "mixed": torch.float32,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


def load_model(options: ModelOptions, devices: dict[str, Device], vae: VaeFile | None = None) -> Model:
    dtypes, located = functools.partial(_dtypes, options, devices), locate(options.ckpt, options.config)
    if not located.is_native:
        raise InputError(f"{located.path} has another architecture than Stable Diffusion's; load it with sdgraph.load")
    vae = vae or (VaeFile.read(Path(options.vae)) if options.vae else None)
    is_folder = located.path.is_dir()
    marks = HeaderMarks() if is_folder else header_marks(located.path)
    if is_folder:
        model = load_folder(located.path, dtypes, options.clip_skip)
        model.vae = load_vae(vae, model.spec.vae, dtypes(model.spec).vae) if vae else model.vae
    else:
        model = load_checkpoint(located.path, located.spec, dtypes, options.clip_skip, vae)
    if options.zero_snr or marks.zero_snr:
        model.spec = model.spec.with_zero_snr()
    prediction = chosen_prediction(model, is_folder or located.spec is not None, marks.prediction)
    model.spec = replace(model.spec, prediction=prediction)
    return model


def load_controlnets(model: Model, options: ModelOptions, devices: dict[str, Device]) -> list[ControlNet]:
    storage = _dtypes(options, devices, model.spec).unet
    return [load_controlnet(Path(path), model.spec, storage) for path in options.controlnets]


def load_image_adapters(model: Model, options: ModelOptions, devices: dict[str, Device]) -> list[ImageAdapter]:
    types = _dtypes(options, devices, model.spec)
    encoder_at = functools.cache(lambda path: load_image_encoder(path, types.text))

    def encoder(number: int) -> ImageEncoder:
        given, beside = options.image_encoders, Path(options.ip_adapters[number]).with_name("image_encoder")
        if not (given or beside.is_dir()):
            raise InputError(f"there is no {beside}; name the IP-Adapter's CLIP vision model with --image_encoder")
        return encoder_at(Path(given[number % len(given)]) if given else beside)

    return [
        load_image_adapter(Path(path), model.spec, model.unet, functools.partial(encoder, number), types)
        for number, path in enumerate(options.ip_adapters)
    ]


def load_refiner(model: Model, options: ModelOptions, devices: dict[str, Device]) -> Model | None:
    if not options.refiner:
        return None
    vae = VaeFile(model.path, original_vae(model.vae.state_dict()))  # the refiner's own VAE would never run
    refiner = load_model(replace(options, ckpt=options.refiner, config=None, clip_skip=None), devices, vae)
    if (refiner.spec.family == "sdxl") != (model.spec.family == "sdxl"):
        raise InputError(f"--refiner {refiner.path} is {refiner.spec.label}, and can't refine {model.spec.label}")
    if refiner.spec.inpainting != model.spec.inpainting:
        raise InputError("the model and its refiner must both be inpainting models, or neither")
    return refiner


def _dtypes(options: ModelOptions, devices: dict[str, Device], spec: ModelSpec) -> Dtypes:
    types = {part: chosen_dtype(options, device) for part, device in devices.items()}
    if spec.family == "sdxl" and types["vae"] == torch.float16:  # this VAE's activations overflow float16
        types["vae"] = torch.bfloat16 if devices["vae"].has_bfloat16 else torch.float32
    may_map = options.backend in ("auto", "fx") or options.max_memory is not None
    mapped = {part: may_map and devices[part].is_host and types[part] == torch.float32 for part in types}
    return Dtypes(**{part: Storage(types[part], mapped[part]) for part in types})


def chosen_dtype(options: ModelOptions, device: Device) -> torch.dtype:
    # `autocast` is meant for the main device. A stage that was moved from an accelerator to the CPU stays float32.
    if options.precision == "autocast" and (not device.is_host or options.device == HOST):
        return device.half_dtype
    return _DTYPE_OF_PRECISION.get(options.precision, device.default_dtype)
