"""Reads a model's architecture from the shapes of its weights."""

from __future__ import annotations

import re
from pathlib import Path

from sdgraph._errors import InputError
from sdgraph.formats.spec import Family, ModelSpec, TextSpec, UNetSpec, VaeSpec, family_defaults

from .checkpoint import Weights
from .keymap import UNET_PREFIX, VAE_PREFIX

_TEXT: dict[Family, tuple[TextSpec, ...]] = {
    "sd1": (TextSpec("clip"),),
    "sd2": (TextSpec("open_clip", skip=1),),
    "sdxl": (TextSpec("clip", layer=11, final_norm=False), TextSpec("open_clip", 1, final_norm=False, pooled=True)),
}


def under(weights: Weights, prefix: str) -> Weights:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def count_numbered(weights: Weights, prefix: str) -> int:
    """One more than the highest N among keys that start with `prefix` + N."""
    pattern = re.compile(re.escape(prefix) + r"(\d{1,3})\.")
    return max((int(match[1]) + 1 for key in weights if (match := pattern.match(key))), default=0)


def text_weights(weights: Weights, kind: str) -> Weights:
    """One text encoder's weights, wherever this family keeps them, without their prefix."""
    inner = "transformer." if kind == "clip" else "model."
    for outer in ("cond_stage_model.", "conditioner.embedders.0.", "conditioner.embedders.1."):
        found = {key.removeprefix("text_model."): value for key, value in under(weights, outer + inner).items()}
        if any(key.startswith(("encoder.layers.", "transformer.resblocks.")) for key in found):
            return found
    return {}


def identify(weights: Weights, path: Path) -> Family:
    """Return the family, or raise InputError that says what the file is instead."""
    if not any(key.startswith(UNET_PREFIX) for key in weights):
        raise InputError(f"{path} {_what_else(weights)}")
    kinds = (bool(text_weights(weights, "clip")), bool(text_weights(weights, "open_clip")))
    families: dict[tuple[bool, bool], Family] = {(True, False): "sd1", (False, True): "sd2", (True, True): "sdxl"}
    has_vector = f"{UNET_PREFIX}label_emb.0.0.weight" in weights or f"{UNET_PREFIX}label_emb.weight" in weights
    is_unet = any(key.startswith(f"{UNET_PREFIX}input_blocks.") for key in weights)
    if kinds not in families or not is_unet or (has_vector and kinds != (True, True)):
        raise InputError(
            f"{path} is not supported: it lacks a CLIP text encoder, or is a refiner, upscaler or transformer model. "
            "Pass a whole SD 1.x, SD 2.x or SDXL base checkpoint"
        )
    if marker := next((key for key in weights if key == "ztsnr" or key.startswith("edm_")), None):
        raise InputError(f"{path} is marked {marker}, a noise schedule that is not supported; use another checkpoint")
    return families[kinds]


def _what_else(weights: Weights) -> str:
    if any("lora" in key or "hada_" in key or "lokr_" in key for key in weights):
        return "is a LoRA, not a model; pass a whole checkpoint to --ckpt, and this file to --lora"
    if any(key.removeprefix(VAE_PREFIX).startswith("decoder.") for key in weights):
        return "is a VAE, not a model; pass a whole checkpoint to --ckpt, and this file to --vae"
    if any(key.startswith("down_blocks.") for key in weights):
        return "is one part of a diffusers model; pass the folder that holds model_index.json"
    return "holds no Stable Diffusion UNet; pass a whole checkpoint"


def infer_spec(weights: Weights, family: Family, path: Path) -> ModelSpec:
    try:
        unet, vae = _unet(under(weights, UNET_PREFIX), family), infer_vae(under(weights, VAE_PREFIX))
        size_dim = 256
        if unet.vector_dim:
            size_dim = (unet.vector_dim - text_weights(weights, "open_clip")["text_projection"].shape[1]) // 6
    except LookupError as error:
        raise InputError(f"{path} is missing the weight {error}; it is incomplete, so download it again") from error
    spec = ModelSpec(
        family,
        unet,
        vae,
        _TEXT[family],
        "v" if family == "sd2" and unet.in_channels == vae.latent_channels else "eps",
        0.13025 if family == "sdxl" else 0.18215,
        size_embedding_dim=size_dim,
        defaults=family_defaults(family),
    )
    if not (spec.inpainting or unet.in_channels == vae.latent_channels):
        raise InputError(f"{path} is not supported: its UNet takes {unet.in_channels} channels, not 4 or 9")
    return spec


def _unet(weights: Weights, family: Family) -> UNetSpec:
    levels: list[list[int]] = [[]]
    for block in range(1, count_numbered(weights, "input_blocks.")):
        if f"input_blocks.{block}.0.op.weight" in weights:
            levels.append([])
        else:
            levels[-1].append(block)
    widths = tuple(weights[f"input_blocks.{level[0]}.0.out_layers.3.weight"].shape[0] for level in levels)
    return UNetSpec(
        widths,
        tuple(map(len, levels)),
        tuple(count_numbered(weights, f"input_blocks.{level[0]}.1.transformer_blocks.") for level in levels),
        # The shapes don't give the number of heads: these are each family's.
        tuple(8 if family == "sd1" else max(width // 64, 1) for width in widths),
        count_numbered(weights, "middle_block.1.transformer_blocks."),
        weights["middle_block.1.transformer_blocks.0.attn2.to_k.weight"].shape[1],
        weights["middle_block.1.proj_in.weight"].ndim == 2,
        weights["input_blocks.0.0.weight"].shape[1],
        weights["out.2.weight"].shape[0],
        weights["label_emb.0.0.weight"].shape[1] if family == "sdxl" else None,
    )


def infer_vae(weights: Weights) -> VaeSpec:
    levels = range(count_numbered(weights, "decoder.up."))
    return VaeSpec(
        tuple(weights[f"decoder.up.{level}.block.0.conv2.weight"].shape[0] for level in levels),
        count_numbered(weights, "decoder.up.0.block.") - 1,
        weights["decoder.conv_in.weight"].shape[1],
        tuple(level for level in levels if f"decoder.up.{level}.attn.0.q.weight" in weights),
    )
