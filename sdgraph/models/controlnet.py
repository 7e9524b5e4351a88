"""Loads a ControlNet from a diffusers folder, or from a file in either key layout."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sdgraph._errors import InputError
from sdgraph.formats.spec import ModelSpec, UNetSpec
from sdgraph.formats.yaml_file import read_yaml

from . import keymap
from .checkpoint import Weights, count_numbered, read_network, under
from .filling import Storage, fill, mismatch, missing, prune, refuse_unused
from .infer import context_width
from .kinds import family_of_width, wrong_kind
from .networks import build_controlnet
from .union_controlnet import UnionLayers, load_union_layers

_MIDDLE_ATTENTION = "mid_block.attentions.0"


@dataclass
class ControlNet:
    network: Any  # it takes the output of `hint_encoder`, and not the raw hint
    hint_encoder: Any
    is_bgr: bool
    name: str
    union: UnionLayers | None = None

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
    if "difference" in state_dict or "difference" in weights:
        raise InputError(f"{path} is a difference ControlNet, which is not supported; pass an ordinary one")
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
    spec = replace(_with_configured_heads(model.unet, config), depths=depths, middle_depth=depth(_MIDDLE_ATTENTION))
    with torch.device("meta"):
        network = build_controlnet(
            replace(spec, in_channels=model.vae.latent_channels),
            weights[hint_names[0]].shape[1],
            tuple(len(weights[key]) for key in hint_names),
            _pools(path, config),
        )
    if not spec.middle_depth:  # the small SDXL models keep this attention's norm and projections, but no block
        del network.get_submodule(_MIDDLE_ATTENTION).transformer_blocks[:]
    prune(network, [key for key in network.state_dict() if name(key) in weights])
    names = {key: name(key) for key in network.state_dict()}
    fill(network, {key: (stored, weights.get(stored)) for key, stored in names.items()}, storage, path, fix)
    union = load_union_layers(weights, path, fix) if "task_embedding" in weights else None
    refuse_unused(weights, [*names.values(), *(union.state_dict() if union else ())], ("",), path, fix)
    if union:
        network.class_embedding = nn.Identity().eval()  # diffusers then adds `class_labels` to the timestep's embedding
    encoder, network.controlnet_cond_embedding = network.controlnet_cond_embedding, nn.Identity().eval()
    if encoder.conv_in.in_channels not in (1, 3):
        raise InputError(f"{path} takes a hint of {encoder.conv_in.in_channels} channels, which is not supported")
    return ControlNet(network, encoder, config.get("controlnet_conditioning_channel_order") == "bgr", path.name, union)


def _pools(path: Path, config: dict[str, Any]) -> bool:
    """No weight marks the shuffle model. diffusers' config does, or ControlNet 1.1's yaml, or else the file's name."""
    if "global_pool_conditions" in config:
        return bool(config["global_pool_conditions"])
    is_named = "shuffle" in path.name.lower()  # A1111's extension goes by this
    for file in (path.with_suffix(".yaml"), path.with_suffix(".yml")):
        if file.is_file():
            params = read_yaml(file).section("model", optional=True).section("params", optional=True)
            return params.flag("global_average_pooling", is_named)
    return is_named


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
