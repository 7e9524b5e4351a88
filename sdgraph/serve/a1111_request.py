"""Translates the body of an A1111 request into a `GenerationRequest`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sdgraph.api import a1111_names
from sdgraph.api.fields import check_range
from sdgraph.api.request import Item, Settings
from sdgraph.formats.spec import Defaults
from sdgraph.sampling.samplers import SAMPLERS

from .a1111_controlnet import parse_units
from .a1111_fields import Img2Img, Txt2Img, check_other_fields
from .a1111_img2img import prepare_input
from .a1111_options import Options
from .a1111_upscaling import upscaler_setting
from .errors import unsupported
from .limits import Limits
from .model_store import ListedModel, ModelStore
from .task import GenerationRequest, chosen_seed

_USUAL_FACTOR = 8  # the VAE's downscaling, assumed until a model without a yaml is loaded
_DISTILLED_SCALE = 3.5  # the default of both Forge and diffusers' FLUX pipeline


def has_pictures(body: Txt2Img) -> bool:
    return isinstance(body, Img2Img) or bool(body.alwayson_scripts)


def parse_request(body: Txt2Img, options: Options, store: ModelStore, limits: Limits) -> GenerationRequest:
    check_other_fields(body)
    if body.clip_skip > 1:
        options = options.changed({"CLIP_stop_at_last_layers": body.clip_skip}, store)
    options = options.changed(body.override_settings, store)
    model = options.model
    limits.check_size(body.width, body.height)
    shape, factor = (model.defaults or Defaults()).shape, model.info.factor if model.info else _USUAL_FACTOR
    width, height = (max(side // factor, 1) * factor for side in (body.width or shape[0], body.height or shape[1]))
    values: dict[str, Any] = {"width": width, "height": height, "steps": limits.checked_steps(body.steps)}
    limits.check("frames", "frames", body.frames)
    values |= _sampling(body, model) | {"frames": body.frames, "fps": body.fps}
    img2img, final_size = None, (width, height)
    if isinstance(body, Img2Img):
        check_range("denoising_strength", body.denoising_strength, 0, 1, integer=False)
        img2img = replace(prepare_input(body, final_size, limits.side), corrects_colours=options.corrects_colours)
        values |= {"init_image": img2img.picture, "mask": img2img.mask}
        values |= _strength(body, model, has_mask=img2img.mask is not None)
    elif body.enable_hr:
        values |= _hires(body, width, height, store, limits)
        final_size = Settings(**values).final_size(factor)
    # Clients send a clip skip of 1 to every model. That is SD 1.x's default, and A1111 ignores it for the others.
    is_sd1 = model.info is not None and model.info.family == "sd1"
    if options.clip_skip and (options.clip_skip > 1 or (is_sd1 and model.options.clip_skip)):
        values["clip_skip"] = options.clip_skip
    controlnets, conditions = parse_units(body, final_size, img2img, store)
    refiner = model.options.refiner
    if body.refiner_checkpoint.lower() == "none":
        refiner = None
    elif body.refiner_checkpoint:
        refiner = str(store.refiners().find(body.refiner_checkpoint, "refiner_checkpoint"))
        values["refiner_start"] = body.refiner_switch_at
    elif refiner and body.refiner_switch_at:  # clients that name no refiner may send 0
        values["refiner_start"] = body.refiner_switch_at
    suits_defaults = model.capabilities.suits_a1111_defaults
    scale = body.cfg_scale if suits_defaults or "cfg_scale" in body.model_fields_set else None
    if not suits_defaults and body.distilled_cfg_scale not in (None, _DISTILLED_SCALE if scale is None else scale):
        raise unsupported("distilled_cfg_scale", body.distilled_cfg_scale, "left out; cfg_scale sets the guidance")
    first = Item(body.prompt, chosen_seed(body.seed), body.negative_prompt, scale)
    if body.subseed_strength:
        first = replace(first, variation_seed=chosen_seed(body.subseed), variation_strength=body.subseed_strength)
    settings = Settings(prompt_syntax="a1111", **values, **conditions)
    request = GenerationRequest(
        model, settings, first, body.batch_size * body.n_iter, options.vae, refiner, controlnets
    )
    return replace(request, postprocess=img2img.postprocess) if img2img else request


def _strength(body: Img2Img, model: ListedModel, has_mask: bool) -> dict[str, Any]:
    """Clients send a strength with every picture, though a model that edits or animates its picture has none."""
    capabilities = model.info.capabilities if model.info else model.capabilities
    if capabilities.takes("img2img_steps"):
        return a1111_names.denoising(body.denoising_strength, is_img2img=True)
    return {} if capabilities.edits_input and not has_mask else {"strength": body.denoising_strength}


def _sampling(body: Txt2Img, model: ListedModel) -> dict[str, Any]:
    given = body.sampler_name or body.sampler_index
    name, schedule = a1111_names.sampling(given or "Euler", body.scheduler)
    sampler = SAMPLERS[name]
    if sampler.fixed_eta is not None and body.eta not in (None, sampler.fixed_eta):
        raise unsupported("eta", body.eta, f"{sampler.fixed_eta:g} with {sampler.label}")
    return {
        "sampler": name if given or model.capabilities.suits_a1111_defaults else None,
        "schedule": schedule,
        "eta": body.eta or 0.0 if sampler.takes_eta else 0.0,
    }


def _hires(body: Txt2Img, width: int, height: int, store: ModelStore, limits: Limits) -> dict[str, Any]:
    upscaler = upscaler_setting(body.hr_upscaler or "Latent", "hr_upscaler", store)
    check_range("denoising_strength", body.denoising_strength, 0, 1, integer=False)
    values = {"hires_upscaler": upscaler, "hires_scale": 1.0}
    values |= a1111_names.denoising(body.denoising_strength, is_img2img=False)
    if body.hr_cfg not in (None, body.cfg_scale):
        values["hires_guidance"] = body.hr_cfg
    if body.hr_second_pass_steps:
        values["hires_steps"] = limits.checked_steps(body.hr_second_pass_steps, "hr_second_pass_steps")
    if body.hr_resize_x or body.hr_resize_y:
        final_width = body.hr_resize_x or body.hr_resize_y * width // height
        final_height = body.hr_resize_y or body.hr_resize_x * height // width
        for field, side in (("hr_resize_x", final_width), ("hr_resize_y", final_height)):
            limits.check("side", field, side)
        return values | {"hires_size": (final_height, final_width)}
    check_range("hr_scale", body.hr_scale, 1, min(round(limits.side / max(width, height), 2), 8), integer=False)
    return values | {"hires_scale": body.hr_scale}
