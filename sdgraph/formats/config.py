"""From a LatentDiffusion (ldm) or DiffusionEngine (sgm) yaml to a ModelSpec. It imports no torch."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from sdgraph._errors import InputError

from .spec import Defaults, Family, ModelSpec, Prediction, TextSpec, UNetSpec, VaeSpec, family_defaults
from .yaml_file import Section, read_yaml

_SCALINGS: dict[str, Prediction] = {"EpsScaling": "eps", "VScaling": "v"}
_SIZE_EMBEDDER = "ConcatTimestepEmbedderND"
_UNET_SWITCHES = {"use_scale_shift_norm": False, "resblock_updown": False, "conv_resample": True}
_MOST_LEVELS, _MOST_BLOCKS = 8, 64


def read_config(path: Path) -> ModelSpec:
    root = read_yaml(path)
    model = root.section("model")
    if model.target() in ("LatentDiffusion", "LatentInpaintDiffusion"):
        spec = _ldm(model.section("params"))
    elif model.target() == "DiffusionEngine":
        spec = _sgm(model.section("params"))
    else:
        raise _unsupported(model, f"the model class {model.target()}")
    if spec.unet.out_channels != spec.vae.latent_channels or not (
        spec.inpainting or spec.unet.in_channels == spec.vae.latent_channels
    ):
        raise _unsupported(model, f"a UNet with {spec.unet.in_channels} in and {spec.unet.out_channels} out channels")
    spec = replace(spec, defaults=_defaults(root.section("sdgraph", optional=True), family_defaults(spec.family)))
    return spec.with_zero_snr() if model.section("params").flag("rescale_betas_zero_snr", False) else spec


def _unsupported(section: Section, what: str) -> InputError:
    return InputError(f"{section.file}: {what} is not supported; sdgraph runs SD 1.x, SD 2.x and SDXL")


def _ldm(params: Section) -> ModelSpec:
    prediction = str(params.value("parameterization", "eps")).strip().lower()
    if prediction not in ("eps", "v"):
        raise _unsupported(params, f"parameterization {prediction}")
    for key, known in (("conditioning_key", ("crossattn", "hybrid")), ("beta_schedule", ("linear",))):
        if params.value(key, known[0]) not in known:
            raise _unsupported(params, f"{key} {params.value(key)}")
    text = _text(params.section("cond_stage_config"), sgm=False)
    return ModelSpec(
        "sd1" if text.kind == "clip" else "sd2",
        _unet(params.section("unet_config")),
        _vae(params.section("first_stage_config")),
        (text,),
        "v" if prediction == "v" else "eps",
        params.number("scale_factor", 1.0),
        (params.number("linear_start", 1e-4, below=1), params.number("linear_end", 2e-2, below=1)),
        params.integer("timesteps", 1000, low=2),
        use_ema=params.flag("use_ema", True),
    )


def _sgm(params: Section) -> ModelSpec:
    denoiser = params.section("denoiser_config").section("params")
    scaling, schedule = denoiser.section("scaling_config"), denoiser.section("discretization_config")
    if scaling.target() not in _SCALINGS or schedule.target() != "LegacyDDPMDiscretization":
        raise _unsupported(params, f"{scaling.target()} with {schedule.target()}")
    embedders = params.section("conditioner_config").section("params").sections("emb_models")
    sizes = [embedder for embedder in embedders if embedder.target() == _SIZE_EMBEDDER]
    text = tuple(_text(embedder, sgm=True) for embedder in embedders if embedder not in sizes)
    families: dict[tuple[object, ...], Family] = {("clip", 0): "sd1", ("open_clip", 0): "sd2"}
    families["clip", "open_clip", 3] = families["open_clip", 3] = "sdxl"
    family = families.get((*(encoder.kind for encoder in text), len(sizes)))
    unet = _unet(params.section("network_config"))
    if family is None or (family == "sdxl") != (unet.vector_dim is not None and text[-1].pooled):
        raise _unsupported(params, "this set of conditioners")
    betas = schedule.section("params", optional=True)
    return ModelSpec(
        family,
        unet,
        _vae(params.section("first_stage_config")),
        text,
        _SCALINGS[scaling.target()],
        params.number("scale_factor", 1.0),
        (betas.number("linear_start", 0.00085, below=1), betas.number("linear_end", 0.012, below=1)),
        denoiser.integer("num_idx", 1000, low=2),
        sizes[0].section("params").integer("outdim") if sizes else 256,
    )


def _text(section: Section, sgm: bool) -> TextSpec:
    params, target = section.section("params", optional=True), section.target()
    layer = params.value("layer", "last")
    if target == "FrozenCLIPEmbedder" and layer == "last":
        return TextSpec("clip")
    if target == "FrozenCLIPEmbedder" and layer == "hidden":
        index = params.integer("layer_idx", low=-_MOST_BLOCKS, high=_MOST_BLOCKS)
        return TextSpec("clip", max(-index - 1, 0), index if index >= 0 else None, final_norm=False)
    if target in ("FrozenOpenCLIPEmbedder", "FrozenOpenCLIPEmbedder2") and layer in ("last", "penultimate"):
        modern = sgm and target.endswith("2") and not params.flag("legacy", True)
        pooled = modern and params.flag("always_return_pooled", False)
        return TextSpec("open_clip", int(layer == "penultimate"), final_norm=not modern, pooled=pooled)
    raise _unsupported(section, f"the text encoder {target}" + (f" with layer {layer}" if "layer" in params else ""))


def _widths(params: Section, base: str, multipliers: str) -> tuple[int, ...]:
    widths = tuple(params.integer(base) * factor for factor in params.integers(multipliers, high=64))
    if not 0 < len(widths) <= _MOST_LEVELS:
        raise params.invalid(multipliers, f"a list of 1 to {_MOST_LEVELS} numbers")
    if any(width % 32 for width in widths):
        raise params.invalid(base, "a multiple of 32")
    if widths[0] != params.integer(base):
        raise _unsupported(params, f"a {multipliers} that doesn't start with 1")
    return widths


def _unet(section: Section) -> UNetSpec:
    if section.target() != "UNetModel":
        raise _unsupported(section, f"the denoiser {section.target()}")
    params = section.section("params")
    for key, usual in _UNET_SWITCHES.items():
        if params.flag(key, usual) != usual:
            raise _unsupported(params, f"{key}: {not usual}")
    if params.value("num_classes", "sequential") != "sequential" or "disable_self_attentions" in params:
        raise _unsupported(params, "a UNet with class labels or without self-attention")
    widths = _widths(params, "model_channels", "channel_mult")
    levels, attended = len(widths), params.integers("attention_resolutions")
    blocks = params.integers("num_res_blocks", high=_MOST_BLOCKS, each=levels)
    depths = params.integers("transformer_depth", 1, low=0, high=_MOST_BLOCKS, each=levels)
    for key, values in (("num_res_blocks", blocks), ("transformer_depth", depths)):
        if len(values) != levels:
            raise params.invalid(key, f"one number, or {levels}")
    middle = params.integer("transformer_depth_middle", depths[-1] or 1, high=_MOST_BLOCKS)
    depths = [depth if 1 << level in attended else 0 for level, depth in enumerate(depths)]
    if depths[-1] not in (0, middle):
        raise _unsupported(params, "a middle block whose depth differs from the last level's")
    head_width = params.integer("num_head_channels", -1, low=-1)
    heads = tuple(width // head_width if head_width > 0 else params.integer("num_heads") for width in widths)
    used = zip(widths, heads, [*depths[:-1], middle], strict=True)
    if any(depth and (not count or width % count) for width, count, depth in used):
        raise params.invalid("num_head_channels" if head_width > 0 else "num_heads", "a divisor of each level's width")
    return UNetSpec(
        widths,
        tuple(blocks),
        tuple(depths),
        tuple(max(count, 1) for count in heads),
        middle,
        (params.integers("context_dim") or [0])[0],
        params.flag("use_linear_in_transformer", False),
        params.integer("in_channels"),
        params.integer("out_channels"),
        params.integer("adm_in_channels") if "num_classes" in params else None,
    )


def _vae(section: Section) -> VaeSpec:
    if section.target() not in ("AutoencoderKL", "AutoencoderKLInferenceWrapper"):
        raise _unsupported(section, f"the autoencoder {section.target()}")
    params = section.section("params")
    shape = params.section("ddconfig")
    if params.integer("embed_dim") != shape.integer("z_channels"):
        raise _unsupported(params, "an embed_dim that differs from z_channels")
    widths, resolution = _widths(shape, "ch", "ch_mult"), shape.integer("resolution", 256)
    attended = shape.integers("attn_resolutions", [])
    return VaeSpec(
        widths,
        shape.integer("num_res_blocks", low=0, high=_MOST_BLOCKS),
        shape.integer("z_channels"),
        tuple(level for level in range(len(widths)) if resolution >> level in attended),
    )


def _defaults(section: Section, usual: Defaults) -> Defaults:
    return Defaults(
        section.integer("size", usual.size),
        section.number("scale", usual.scale),
        str(section.value("sampler", usual.sampler)),
        str(section.value("prompt", usual.prompt)),
        tuple(str(section.value("vocabulary", "")).split()),
        note=str(section.value("note", "")),
    )
