"""Reads a model's architecture from the shapes of its weights."""

from __future__ import annotations

from pathlib import Path

from sdgraph._errors import InputError
from sdgraph.formats.spec import Family, ModelSpec, TextSpec, UNetSpec, VaeSpec, family_defaults

from .checkpoint import Weights, count_numbered, under
from .filling import missing
from .keymap import UNET_PREFIX, VAE_PREFIX
from .kinds import wrong_kind

_XL_TEXT = (TextSpec("clip", layer=11, final_norm=False), TextSpec("open_clip", 1, final_norm=False, pooled=True))
_TEXT = {"sd1": (TextSpec("clip"),), "sd2": (TextSpec("open_clip", skip=1),)}


def text_weights(weights: Weights, kind: str) -> Weights:
    """One text encoder's weights, wherever this family keeps them, without their prefix."""
    inner = "transformer." if kind == "clip" else "model."
    for outer in ("cond_stage_model.", "conditioner.embedders.0.", "conditioner.embedders.1."):
        found = {key.removeprefix("text_model."): value for key, value in under(weights, outer + inner).items()}
        if any(key.startswith(("encoder.layers.", "transformer.resblocks.")) for key in found):
            return found
    return {}


def context_width(weights: Weights) -> int | None:
    """Return the cross-attention dimension of a UNet or ControlNet, in either key layout."""
    return next((v.shape[1] for key, v in weights.items() if key.endswith(".attn2.to_k.weight") and v.ndim == 2), None)


def identify(weights: Weights, path: Path) -> Family:
    """Return the family, or raise InputError that says what the file is instead."""
    unet = under(weights, UNET_PREFIX)
    if not count_numbered(unet, "input_blocks."):
        raise wrong_kind(path, weights, "a checkpoint")
    has_clip, has_open_clip = (bool(text_weights(weights, kind)) for kind in ("clip", "open_clip"))
    if not (has_clip or has_open_clip):
        raise InputError(f"{path} is not supported: it has a UNet, but no CLIP text encoder. Pass a full checkpoint")
    has_vector = "label_emb.0.0.weight" in unet
    if "label_emb.weight" in unet or any(key.startswith("embedder.") for key in weights):
        raise InputError(f"{path} is not supported: it is an upscaler or an unCLIP model")
    if (has_vector and not has_open_clip) or (has_clip and has_open_clip and not has_vector):
        raise InputError(f"{path} is not supported: its text encoders are not those of its UNet's family")
    if marker := next((key for key in weights if key.startswith("edm_")), None):
        raise InputError(f"{path} is marked {marker}, a noise schedule that is not supported; use another checkpoint")
    return "sdxl" if has_vector else "sd1" if has_clip else "sd2"


def infer_spec(weights: Weights, family: Family, path: Path) -> ModelSpec:
    text = _TEXT.get(family) or (_XL_TEXT if text_weights(weights, "clip") else _XL_TEXT[1:])
    try:
        unet, vae = _unet(under(weights, UNET_PREFIX), family), infer_vae(under(weights, VAE_PREFIX))
        size_dim = 256
        if unet.vector_dim:
            pooled = text_weights(weights, "open_clip")["text_projection"].shape[1]
            size_dim = (unet.vector_dim - pooled) // (6 if len(text) == 2 else 5)
    except LookupError as error:
        raise missing(path, [str(error)]) from error
    spec = ModelSpec(
        family,
        unet,
        vae,
        text,
        "v" if family == "sd2" and unet.in_channels == unet.out_channels else "eps",
        0.13025 if family == "sdxl" else 0.18215,
        size_embedding_dim=size_dim,
        defaults=family_defaults(family),
    )
    check_channels(spec, path)
    return spec


def check_channels(spec: ModelSpec, path: Path) -> None:
    unet, latents = spec.unet, spec.vae.latent_channels
    if unet.out_channels != latents:
        raise InputError(f"{path} makes latents of {unet.out_channels} channels, and the VAE takes {latents}")
    if not (spec.inpainting or unet.in_channels == latents):
        raise InputError(f"{path} is not supported: its UNet takes {unet.in_channels} channels, not 4 or 9")


def _unet(weights: Weights, family: Family) -> UNetSpec:
    levels: list[list[int]] = [[]]
    for block in range(1, count_numbered(weights, "input_blocks.")):
        if f"input_blocks.{block}.0.op.weight" in weights:
            levels.append([])
        else:
            levels[-1].append(block)
    widths = tuple(weights[f"input_blocks.{level[0]}.0.out_layers.3.weight"].shape[0] for level in levels)
    depths, end = [], count_numbered(weights, "output_blocks.")
    for level in levels:  # take the level's largest depth, since its blocks differ in a pruned model
        outputs, end = range(end - len(level) - 1, end), end - len(level) - 1
        blocks = [*(f"input_blocks.{n}" for n in level), *(f"output_blocks.{n}" for n in outputs)]
        depths.append(max(count_numbered(weights, f"{block}.1.transformer_blocks.") for block in blocks))
    return UNetSpec(
        widths,
        tuple(map(len, levels)),
        tuple(depths),
        # The shapes don't show the number of heads, so use the family's usual number.
        tuple(8 if family == "sd1" else max(width // 64, 1) for width in widths),
        count_numbered(weights, "middle_block.1.transformer_blocks.") or 1,
        context_width(weights) or 0,
        any(key.endswith(".proj_in.weight") and value.ndim == 2 for key, value in weights.items()),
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
