"""Loads a ControlNet from a diffusers folder, or from a file in either key layout."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sdgraph._errors import InputError
from sdgraph.formats.spec import ModelSpec, UNetSpec

from . import keymap
from .checkpoint import Weights, count_numbered, read_network, under
from .filling import Storage, fill, mismatch, missing, prune, refuse_unused
from .infer import context_width
from .kinds import family_of_width, wrong_kind
from .networks import build_controlnet

_UNSUPPORTED = {"task_embedding": "a union ControlNet", "difference": "a difference ControlNet"}


@dataclass
class ControlNet:
    network: Any  # it takes the output of `hint_encoder`, and not the raw hint
    hint_encoder: Any
    is_bgr: bool

    @property
    def pools(self) -> bool:
        """Whether its residuals are averaged per channel and skip the unconditional half, as the shuffle model's do."""
        return bool(self.network.config.global_pool_conditions)


def load_controlnet(path: Path, model: ModelSpec, storage: Storage) -> ControlNet:
    state_dict, config = read_network(path)
    weights, fix = under(state_dict, "control_model.") or state_dict, f"Pass a ControlNet for {model.label}"
    is_original = "input_hint_block.0.weight" in weights
    if "lora_controlnet" in state_dict or not (is_original or "controlnet_cond_embedding.conv_in.weight" in weights):
        raise wrong_kind(path, state_dict, "a ControlNet")
    if kind := next((kind for key, kind in _UNSUPPORTED.items() if key in state_dict or key in weights), None):
        raise InputError(f"{path} is {kind}, which is not supported; pass an ordinary one")
    _check_family(path, weights, model, fix)
    if is_original:
        hint_blocks = count_numbered(weights, "input_hint_block.") // 2 - 1
    else:
        hint_blocks = count_numbered(weights, "controlnet_cond_embedding.blocks.")
    if 1 << max(hint_blocks // 2, 0) != model.vae.factor:
        raise mismatch(path, f"it doesn't shrink its hint {model.vae.factor} times, as the VAE does", fix)

    def name(key: str) -> str:
        return keymap.controlnet_key(key, model.unet, hint_blocks) if is_original else key

    def depth(attention: str) -> int:
        return count_numbered(weights, name(f"{attention}.norm.weight").replace("norm.weight", "transformer_blocks."))

    convolutions = ["conv_in", *(f"blocks.{n}" for n in range(1, hint_blocks, 2))]
    hint_names = [name(f"controlnet_cond_embedding.{part}.weight") for part in convolutions]
    if absent := [key for key in hint_names if key not in weights]:
        raise missing(path, absent, fix)
    depths = tuple(depth(f"down_blocks.{level}.attentions.0") for level in range(len(model.unet.widths)))
    spec = replace(
        _with_configured_heads(model.unet, config), depths=depths, middle_depth=depth("mid_block.attentions.0")
    )
    # Nothing in a single file marks the shuffle model; ComfyUI goes by its name too.
    pools = config.get("global_pool_conditions", path.stem.removesuffix("_fp16").endswith("_shuffle"))
    with torch.device("meta"):
        network = build_controlnet(
            replace(spec, in_channels=model.vae.latent_channels),
            weights[hint_names[0]].shape[1],
            tuple(len(weights[key]) for key in hint_names),
            bool(pools),
        )
    prune(network, [key for key in network.state_dict() if name(key) in weights])
    names = {key: name(key) for key in network.state_dict()}
    fill(network, {key: (stored, weights.get(stored)) for key, stored in names.items()}, storage, path, fix)
    refuse_unused(weights, names.values(), ("",), path, fix)
    encoder, network.controlnet_cond_embedding = network.controlnet_cond_embedding, nn.Identity().eval()
    if encoder.conv_in.in_channels not in (1, 3):
        raise InputError(f"{path} takes a hint of {encoder.conv_in.in_channels} channels, which is not supported")
    return ControlNet(network, encoder, config.get("controlnet_conditioning_channel_order") == "bgr")


def _check_family(path: Path, weights: Weights, model: ModelSpec, fix: str) -> None:
    is_xl = any(key.startswith(("label_emb.", "add_embedding.")) for key in weights)
    width = context_width(weights)
    if is_xl != (model.family == "sdxl") or width not in (None, model.unet.context_dim):
        family = "SDXL" if is_xl and model.family != "sdxl" else family_of_width(width or 768)
        raise InputError(f"{path} is a ControlNet for {family}, and the model is {model.label}. {fix}")


def _with_configured_heads(spec: UNetSpec, config: dict[str, Any]) -> UNetSpec:
    heads = config.get("num_attention_heads") or config.get("attention_head_dim") or spec.heads
    heads = (heads,) * len(spec.widths) if isinstance(heads, int) else tuple(heads)
    return replace(spec, heads=heads) if len(heads) == len(spec.widths) else spec
