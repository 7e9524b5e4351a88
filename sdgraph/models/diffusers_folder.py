"""Loads a diffusers folder: as networks for sdgraph's pipeline, or as a diffusers pipeline such as SD3's or FLUX's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sdgraph._errors import InputError
from sdgraph.diagnosis.matcher import is_out_of_memory
from sdgraph.formats.diffusers_index import INDEX, components, read_json, weights_variant
from sdgraph.formats.spec import Family, ModelSpec, TextSpec, UNetSpec, VaeSpec, family_defaults
from sdgraph.formats.weight_files import can_map

from .filling import Dtypes, Storage, missing
from .infer import check_channels
from .mapped_layers import keep_mapped
from .model import Model, alphas_cumprod
from .text_encoder import TextEncoder

_VIDEO_PIPELINES = ("WanPipeline", "WanImageToVideoPipeline", "LTX2Pipeline", "LTX2ImageToVideoPipeline")


def load_folder(folder: Path, dtypes: Callable[[ModelSpec], Dtypes], clip_skip: int | None) -> Model:
    import diffusers
    import transformers

    try:
        spec = _spec(folder)
        check_channels(spec, folder)
        types = dtypes(spec)
        unet = load_part(diffusers.UNet2DConditionModel, folder / "unet", types.unet)
        vae = load_part(diffusers.AutoencoderKL, folder / "vae", types.vae)
        encoders = []
        for text in spec.text:
            name = "text_encoder_2" if text.pooled else "text_encoder"
            kind = transformers.CLIPTextModelWithProjection if text.pooled else transformers.CLIPTextModel
            loaded = load_part(kind, folder / name, types.text)
            clip = getattr(loaded, "text_model", loaded)
            projection = loaded.text_projection.weight.T.contiguous() if text.pooled else None
            encoders.append(TextEncoder(clip, text, len(clip.encoder.layers), clip_skip, projection).eval())
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{folder} is not a complete SD 1.x, SD 2.x or SDXL diffusers folder: {reason}") from error
    return Model(spec, folder, unet, vae, encoders, alphas_cumprod(spec))


def load_diffusers_pipeline(folder: Path, dtype: torch.dtype) -> Any:
    import diffusers
    import transformers

    index = read_json(folder / INDEX)
    kind = getattr(diffusers, name := index.get("_class_name", ""), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline)):
        raise InputError(f"{folder} is for {name!r:.80}, which diffusers {diffusers.__version__} doesn't have")
    keywords = inspect.signature(kind.__call__).parameters
    draws = {"prompt", "height", "width"} <= keywords.keys() and not {"num_frames", "strength"} & keywords.keys()
    if not (draws or name in _VIDEO_PIPELINES):
        raise InputError(f"{folder} is a {name}, not a text-to-image pipeline; use it through sdgraph.accelerate")
    parts: dict[str, Any] = {part: None for part, value in index.items() if value == [None, None]}
    try:
        # Load each network separately, because the pipeline's loader would fill missing weights with random numbers.
        for part, (library, class_name) in components(index).items():
            network = getattr({"diffusers": diffusers, "transformers": transformers}.get(library), class_name, None)
            if isinstance(network, type) and issubclass(network, nn.Module):
                parts[part] = load_part(network, folder / part, Storage(dtype))
        return diffusers.DiffusionPipeline.from_pretrained(
            str(folder), torch_dtype=dtype, local_files_only=True, **parts
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ImportError, RuntimeError) as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"diffusers can't load {folder}: {' '.join(str(error).split())[:300]}") from error


def load_part(kind: Any, folder: Path, storage: Storage) -> Any:
    variant = weights_variant(folder)
    if any(file.is_file() and file.stat().st_size and not can_map(file) for file in folder.glob("*.safetensors")):
        # Even with `disable_mmap`, diffusers has safetensors map each file to read its header.
        raise InputError(
            f"{folder} is on a file system that can't map files into memory, which diffusers needs. "
            "Copy the model to a local disk, or use its single-file checkpoint"
        )
    module, found = kind.from_pretrained(
        str(folder), torch_dtype=storage.dtype, variant=variant, local_files_only=True, output_loading_info=True
    )
    if absent := sorted(found["missing_keys"]):
        raise missing(folder, absent, "Check its config.json")
    if storage.is_mapped:
        keep_mapped(module, dict(module.state_dict()))
    return module.eval().requires_grad_(False)


def _spec(folder: Path) -> ModelSpec:
    unet, vae = (read_json(folder / part / "config.json") for part in ("unet", "vae"))
    scheduler = read_json(folder / "scheduler" / "scheduler_config.json")
    prediction = scheduler.get("prediction_type", "epsilon")
    if prediction not in ("epsilon", "v_prediction") or scheduler.get("beta_schedule") != "scaled_linear":
        raise ValueError(f"{prediction} with a {scheduler.get('beta_schedule')} schedule is not supported")
    if unet.get("class_embed_type") or unet.get("num_class_embeds"):
        raise ValueError("upscalers and unCLIP models are not supported")
    family, text = _text(folder, is_xl=unet.get("addition_embed_type") == "text_time")
    spec = ModelSpec(
        family,
        _unet_spec(unet),
        VaeSpec(tuple(vae["block_out_channels"]), vae["layers_per_block"], vae["latent_channels"]),
        text,
        "v" if prediction == "v_prediction" else "eps",
        vae.get("scaling_factor", 0.18215),
        (scheduler["beta_start"], scheduler["beta_end"]),
        scheduler["num_train_timesteps"],
        unet.get("addition_time_embed_dim") or 256,
        defaults=family_defaults(family),
    )
    if unet.get("time_cond_proj_dim"):
        spec = spec.with_guidance_input(unet["time_cond_proj_dim"])
    return spec.with_zero_snr() if scheduler.get("rescale_betas_zero_snr") else spec


def _text(folder: Path, is_xl: bool) -> tuple[Family, tuple[TextSpec, ...]]:
    if is_xl:
        text = (TextSpec("clip", 1, final_norm=False), TextSpec("open_clip", 1, final_norm=False, pooled=True))
        return "sdxl", text if "text_encoder" in components(read_json(folder / INDEX)) else text[1:]
    clip = read_json(folder / "text_encoder" / "config.json")
    if clip.get("hidden_act", "quick_gelu") == "quick_gelu":
        return "sd1", (TextSpec("clip"),)
    # diffusers saves SD 2's text encoder without its unused 24th layer.
    return "sd2", (TextSpec("open_clip", int(clip["num_hidden_layers"] == 23)),)


def _unet_spec(config: dict[str, Any]) -> UNetSpec:
    widths = tuple(config["block_out_channels"])

    def per_level(key: str) -> tuple[int, ...]:
        value = config.get(key, 1)
        values = value if isinstance(value, list) else [value] * len(widths)
        return tuple(max(one) if isinstance(one, list) else one for one in values)  # a pruned model has lists

    depths = per_level("transformer_layers_per_block")
    return UNetSpec(
        widths,
        per_level("layers_per_block"),
        tuple(depth * ("CrossAttn" in kind) for depth, kind in zip(depths, config["down_block_types"], strict=True)),
        per_level("attention_head_dim"),
        depths[-1],
        config["cross_attention_dim"],
        config.get("use_linear_projection", False),
        config["in_channels"],
        config["out_channels"],
        config.get("projection_class_embeddings_input_dim"),
    )
