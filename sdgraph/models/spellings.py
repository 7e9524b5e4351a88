"""Renames a checkpoint's keys to the original (CompVis) layout, whichever trainer or converter saved it."""

from __future__ import annotations

import re
from collections import defaultdict

import torch

from . import keymap
from .checkpoint import Weights, count_numbered, under
from .infer import context_width
from .keymap import UNET_PREFIX, VAE_PREFIX

_ATTENTION = re.compile(r"(.*\.(?:attn_1|attn\.\d+|attentions\.\d+))\.(.+)\.(weight|bias)")
_ATTENTION_PARTS = {"query": "q", "key": "k", "value": "v", "proj_attn": "proj_out", **keymap.VAE_PARTS}
_INNER_QUANT = re.compile(r"^(?:en|de)coder\.(?=(?:post_)?quant_conv\.)")
_OPEN_CLIP_WIDTHS = (1024, 1280)  # SD 2.x and the refiner


def original_names(weights: Weights) -> Weights:
    weights = {key.removeprefix("module."): value for key, value in weights.items()}  # from training on several cards
    for prefix in ("vae.", VAE_PREFIX):
        vae = original_vae(under(weights, prefix))
        weights = _without(weights, prefix) | {VAE_PREFIX + key: value for key, value in vae.items()}
    for outer in _open_clip_prefixes(weights):
        if converted := _as_open_clip(under(weights, f"{outer}transformer.")):
            weights = _without(weights, f"{outer}transformer.")
            weights |= {f"{outer}model.{key}": value for key, value in converted.items()}
        if (projection := weights.pop(f"{outer}model.text_projection.weight", None)) is not None:
            weights.setdefault(f"{outer}model.text_projection", projection.T)
    return weights


def original_vae(weights: Weights) -> Weights:
    levels, renamed = count_numbered(weights, "decoder.up_blocks."), {}
    for key, value in weights.items():
        if match := _ATTENTION.fullmatch(key):
            key = f"{match[1]}.{_ATTENTION_PARTS.get(match[2], match[2])}.{match[3]}"
        renamed[keymap.vae_key(_INNER_QUANT.sub("", key), levels)] = value
    return renamed


def _without(weights: Weights, prefix: str) -> Weights:
    return {key: value for key, value in weights.items() if not key.startswith(prefix)}


def _open_clip_prefixes(weights: Weights) -> list[str]:
    """Return the prefixes that may hold an OpenCLIP encoder.

    Its own keys can't show this, since some tools save it under CLIP's names. The UNet's context width does.
    """
    if any(key.startswith("conditioner.embedders.1.") for key in weights):
        return ["conditioner.embedders.1."]
    if context_width(under(weights, UNET_PREFIX)) in _OPEN_CLIP_WIDTHS:
        return ["cond_stage_model.", "conditioner.embedders.0."]
    return []


def _as_open_clip(weights: Weights) -> Weights:
    thirds: defaultdict[str, dict[int, torch.Tensor]] = defaultdict(dict)
    for key, value in weights.items():
        key = key.removeprefix("text_model.")
        if key == "text_projection.weight":
            thirds[key][0] = value
        elif key.startswith(("encoder.layers.", "final_layer_norm.")) or key.endswith("_embedding.weight"):
            name, third = keymap.open_clip_key(key)
            thirds[name][third or 0] = value
    joined = {name: [parts[third] for third in sorted(parts)] for name, parts in thirds.items()}
    return {name: torch.cat(parts) if len(parts) > 1 else parts[0] for name, parts in joined.items()}
