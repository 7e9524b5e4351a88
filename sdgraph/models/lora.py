"""Merges LoRAs into the weights in place, so that captured graphs keep their shapes and addresses."""

from __future__ import annotations

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from sdgraph._errors import InputError
from sdgraph.formats.weight_files import sniff

from . import keymap
from .checkpoint import Weights, read_weights
from .mapped_layers import widen_before_edit
from .model import Model

log = logging.getLogger("sdgraph")

_ROLE = re.compile(
    r"(.+?)[._](?:lora_?(?P<peft>[AB])(?:\.\w+)??|(?:lora|lora_linear_layer)[._](?P<side>down|up|mid))\.weight"
    r"|(.+)\.(?P<other>alpha|dora_scale|lora_magnitude_vector.*)"
)
_PREFIXES = (
    (r"(lora_)?(unet|(model_)?diffusion_model)_", "unet "),
    (r"(lora_te2|text_encoder_2)_", "text1 "),
    (r"(lora_te1?|text_encoder)_", "text0 "),
)
_TEXT_LAYER = re.compile(r"text(\d) layers_(\d+)_")


@dataclass(frozen=True)
class _Update:
    layer: nn.Module
    up: Tensor
    down: Tensor
    factor: float


class Loras:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._originals: dict[nn.Module, Tensor] = {}
        self.active: list[tuple[Path, float]] = []

    def set(self, loras: Sequence[tuple[Path, float]]) -> list[str]:
        """Replace the active LoRAs, and return the keys that weren't applied. A bad file changes nothing."""
        layers, unused = _layers(self._model), list[str]()
        updates: defaultdict[nn.Module, list[_Update]] = defaultdict(list)
        for path, strength in loras:
            found, left = self._read(path, strength, layers)
            unused += left
            for update in found:
                updates[update.layer].append(update)
        for layer in [*updates, *(layer for layer in self._originals if layer not in updates)]:
            self._merge(layer, updates.get(layer, []))
        self.active = list(loras)
        return unused

    def forget(self) -> None:
        """The weights were replaced, so the kept originals no longer apply."""
        self._originals.clear()
        self.active = []

    @torch.no_grad()
    def _merge(self, layer: nn.Module, updates: list[_Update]) -> None:
        weight = layer.get_parameter("weight")
        if not updates:
            weight.copy_(self._originals.pop(layer))
            return
        if layer not in self._originals:
            widen_before_edit(weight)
            self._originals[layer] = weight.detach().to("cpu", copy=True)
        merged = self._originals[layer].to(torch.float32, copy=True)
        for update in updates:
            merged.view(len(merged), -1).addmm_(update.up, update.down, alpha=update.factor)
        weight.copy_(merged)

    def _read(self, path: Path, strength: float, layers: dict[str, nn.Module]) -> tuple[list[_Update], list[str]]:
        weights = read_weights(path)
        groups, unused = _group(weights)
        updates, settings = [], _peft_settings(path)
        for name, keys in groups.items():
            if name not in layers and self._is_skipped_text_layer(name):
                continue
            if name not in layers or not {"up", "down"} <= keys.keys() <= {"up", "down", "alpha"}:
                unused += keys.values()
                continue
            up, down = (weights[keys[side]].float() for side in ("up", "down"))
            shape, rank = layers[name].get_parameter("weight").shape, down.shape[0] if down.ndim > 1 else 0
            if not rank or up.shape[:2] != (shape[0], rank) or up.numel() * down.numel() != shape.numel() * rank**2:
                raise InputError(f"{path} is a LoRA for another model: {keys['down']} doesn't fit {list(shape)}")
            scale = float(weights[keys["alpha"]]) / rank if "alpha" in keys else _peft_scale(settings, name, rank)
            if not (math.isfinite(scale) and up.isfinite().all() and down.isfinite().all()):
                raise InputError(f"{path} holds NaN or infinity in {keys['down']}; download it again")
            updates.append(_Update(layers[name], up.flatten(1), down.flatten(1), strength * scale))
        if not updates:
            raise InputError(f"{path} has no LoRA weights that fit this model (LoHa, LoKr and DoRA are not supported)")
        if unused:
            shown = ", ".join(sorted(unused)[:5])
            log.warning("%s: %d of %d keys were not applied: %s", path.name, len(unused), len(weights), shown)
        return updates, unused

    def _is_skipped_text_layer(self, name: str) -> bool:
        match, encoders = _TEXT_LAYER.match(name), self._model.text_encoders
        return bool(match and int(match[1]) < len(encoders) and int(match[2]) == len(encoders[int(match[1])].layers))


def _group(weights: Weights) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Sort keys by layer and role, whichever tool named them."""
    groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
    unknown = []
    for key in weights:
        if match := _ROLE.fullmatch(key):
            role = match["side"] or match["other"] or {"A": "down", "B": "up"}[match["peft"]]
            groups[_normalise(match[1] or match[4])][role] = key
        else:
            unknown.append(key)
    return groups, unknown


def _normalise(path: str) -> str:
    name = path.replace(".", "_").removeprefix("base_model_model_").replace("_processor_", "_")
    name = re.sub(r"_to_out$", "_to_out_0", name)
    for pattern, owner in _PREFIXES:
        if match := re.match(pattern, name):
            rest = name[match.end() :].removeprefix("text_model_").removeprefix("encoder_")
            return owner + re.sub(r"self_attn_to_([qkv]|out)(_0)?$", r"self_attn_\1_proj", rest)
    return f"unet {name}"


def _layers(model: Model) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module] = {}
    for path, layer in model.unet.named_modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)):
            original = keymap.unet_key(f"{path}.weight", model.spec.unet).removesuffix(".weight")
            layers |= {f"unet {name}".replace(".", "_"): layer for name in (path, original)}
    for index, encoder in enumerate(model.text_encoders):
        linears = [(path, layer) for path, layer in encoder.named_modules() if isinstance(layer, nn.Linear)]
        layers |= {f"text{index} {path}".replace(".", "_"): layer for path, layer in linears}
    return layers


def _peft_settings(path: Path) -> dict[str, Any]:
    """PEFT keeps alpha outside the tensors: diffusers in the file's metadata, PEFT itself in a file beside it."""
    beside = path.with_name("adapter_config.json")
    try:
        if path.stem == "adapter_model" and beside.is_file():
            return {f"unet.{key}": value for key, value in json.loads(beside.read_bytes()).items()}
        if sniff(path) != "safetensors":
            return {}
        with safetensors.safe_open(path, "pt") as file:
            return dict(json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}")))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"the adapter settings of {path} are damaged; download it again") from error


def _peft_scale(settings: dict[str, Any], name: str, rank: int) -> float:
    owner = {"unet": "unet", "text0": "text_encoder", "text1": "text_encoder_2"}[name.partition(" ")[0]]
    alpha = settings.get(f"{owner}.lora_alpha")
    if alpha is None:
        return 1.0
    for ending, special in (settings.get(f"{owner}.alpha_pattern") or {}).items():
        if name.endswith(_normalise(f"{owner}.{ending}").partition(" ")[2]):
            alpha = special
    return float(alpha) / (math.sqrt(rank) if settings.get(f"{owner}.use_rslora") else rank)
