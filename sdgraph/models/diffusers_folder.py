"""Loads a folder in the diffusers layout."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError
from sdgraph.formats.spec import Family, ModelSpec, TextSpec, UNetSpec, VaeSpec, family_defaults

from .loader import Dtypes, Storage
from .mapped_layers import keep_mapped
from .model import Model, alphas_cumprod
from .text_encoder import TextEncoder, layers_used


def load_folder(folder: Path, dtypes: Callable[[ModelSpec], Dtypes], clip_skip: int | None) -> Model:
    import diffusers
    import transformers

    try:
        spec = _spec(folder)
        types = dtypes(spec)
        unet = _load(diffusers.UNet2DConditionModel, folder / "unet", types.unet)
        vae = _load(diffusers.AutoencoderKL, folder / "vae", types.vae)
        encoders = []
        for name, text in zip(("text_encoder", "text_encoder_2"), spec.text, strict=False):
            kind = transformers.CLIPTextModelWithProjection if text.pooled else transformers.CLIPTextModel
            loaded = _load(kind, folder / name, types.text)
            clip = getattr(loaded, "text_model", loaded)
            projection = loaded.text_projection.weight.T.contiguous() if text.pooled else None
            used = layers_used(text, len(clip.encoder.layers), clip_skip)
            encoders.append(TextEncoder(clip, text, used, projection).eval())
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{folder} is not a whole SD 1.x, SD 2.x or SDXL diffusers folder: {reason}") from error
    return Model(spec, folder, unet, vae, encoders, alphas_cumprod(spec))


def _load(kind: Any, folder: Path, storage: Storage) -> Any:
    names = [file.name for file in folder.iterdir() if ".safetensors" in file.name or ".bin" in file.name]
    variant = "fp16" if names and all(".fp16" in name for name in names) else None
    module, found = kind.from_pretrained(
        str(folder), torch_dtype=storage.dtype, variant=variant, local_files_only=True, output_loading_info=True
    )
    if missing := sorted(found["missing_keys"]):
        raise InputError(f"{folder} is missing {len(missing)} weight(s), such as {missing[0]}; download it again")
    if storage.is_mapped:
        keep_mapped(module, dict(module.state_dict()))
    return module.eval().requires_grad_(False)


def _spec(folder: Path) -> ModelSpec:
    def read(name: str) -> dict[str, Any]:
        return dict(json.loads((folder / name).read_text(encoding="utf-8-sig")))

    unet, vae, scheduler = read("unet/config.json"), read("vae/config.json"), read("scheduler/scheduler_config.json")
    clip, prediction = read("text_encoder/config.json"), scheduler.get("prediction_type", "epsilon")
    if prediction not in ("epsilon", "v_prediction") or scheduler.get("beta_schedule") != "scaled_linear":
        raise ValueError(f"{prediction} with a {scheduler.get('beta_schedule')} schedule is not supported")
    if scheduler.get("rescale_betas_zero_snr") or unet.get("time_cond_proj_dim") or unet.get("class_embed_type"):
        raise ValueError("zero-SNR, LCM and unCLIP models are not supported")
    family: Family = "sd1" if clip.get("hidden_act", "quick_gelu") == "quick_gelu" else "sd2"
    # diffusers stores SD2's encoder without its unused last layer.
    text: tuple[TextSpec, ...] = (
        TextSpec("clip") if family == "sd1" else TextSpec("open_clip", int(clip["num_hidden_layers"] == 23)),
    )
    if unet.get("addition_embed_type") == "text_time":
        family = "sdxl"
        text = (TextSpec("clip", 1, final_norm=False), TextSpec("open_clip", 1, final_norm=False, pooled=True))
    return ModelSpec(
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


def _unet_spec(config: dict[str, Any]) -> UNetSpec:
    widths = tuple(config["block_out_channels"])

    def per_level(key: str) -> tuple[int, ...]:
        value = config.get(key, 1)
        return tuple(value) if isinstance(value, list) else (value,) * len(widths)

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
