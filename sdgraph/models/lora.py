"""Merges LoRAs into the weights in place, so that captured graphs keep their shapes and addresses."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from sdgraph._errors import InputError
from sdgraph.formats.lora_folder import LoraUse
from sdgraph.host.logs import warn_once

from .checkpoint import read_weights
from .kinds import wrong_kind
from .lora_keys import group_keys, layers_by_name, peft_scale, peft_settings
from .lora_math import Update, fits, is_whole, rank_of
from .mapped_layers import widen_before_edit
from .model import Model

_TEXT_LAYER = re.compile(r"text(\d) layers_(\d+)_")


class Loras:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._originals: dict[nn.Module, Tensor] = {}

    def set(self, loras: Sequence[LoraUse]) -> list[str]:
        """Replace the active LoRAs, and return the keys that weren't applied. A bad file changes nothing."""
        layers, unused = layers_by_name(self._model), list[str]()
        updates: defaultdict[nn.Module, list[Update]] = defaultdict(list)
        for lora in loras:
            found, left = self._read(lora, layers)
            unused += left
            for layer, update in found:
                updates[layer].append(update)
        for layer in [*updates, *(layer for layer in self._originals if layer not in updates)]:
            self._merge(layer, updates.get(layer, []))
        return unused

    def check(self, loras: Collection[LoraUse]) -> None:
        layers = layers_by_name(self._model) if loras else {}
        for lora in loras:
            self._read(lora, layers)

    def forget(self) -> None:
        """The weights were replaced, so the kept originals no longer apply."""
        self._originals.clear()

    @torch.no_grad()
    def _merge(self, layer: nn.Module, updates: list[Update]) -> None:
        weight = layer.get_parameter("weight")
        if not updates:
            weight.copy_(self._originals.pop(layer))
            return
        if layer not in self._originals:
            widen_before_edit(weight)
            self._originals[layer] = weight.detach().to("cpu", copy=True)
        original = self._originals[layer].float()
        weight.copy_(sum((update.change(original) for update in updates), original))

    def _read(self, lora: LoraUse, layers: dict[str, nn.Module]) -> tuple[list[tuple[nn.Module, Update]], list[str]]:
        path, weights = lora.path, read_weights(lora.path)
        groups, unused = group_keys(weights)
        if not groups:
            raise wrong_kind(path, weights, "a LoRA")
        updates, settings = [], peft_settings(path)
        for name, keys in groups.items():
            if name not in layers and self._is_skipped_text_layer(name):
                continue
            if name not in layers or not is_whole(keys):
                unused += keys.values()
                continue
            parts, shape = (
                {role: weights[key] for role, key in keys.items()},
                layers[name].get_parameter("weight").shape,
            )
            if not fits(parts, shape) or ("alpha" in parts and parts["alpha"].numel() != 1):
                raise InputError(f"{path} is a LoRA for another model: {max(keys.values())} doesn't fit {list(shape)}")
            scale = 1.0
            if rank := rank_of(parts):
                scale = float(parts["alpha"]) / rank if "alpha" in parts else peft_scale(settings, name, rank)
            factors = [part for role, part in parts.items() if role != "alpha"]
            if not (math.isfinite(scale) and all(part.float().isfinite().all() for part in factors)):
                raise InputError(f"{path} holds NaN or infinity in {max(keys.values())}; download it again")
            if "up" in parts and "mid" not in parts:
                parts |= {"up": parts["up"][:, : lora.rank], "down": parts["down"][: lora.rank]}
            strength = lora.strength if name.startswith("unet") else lora.text_strength
            updates.append((layers[name], Update(parts, scale, strength)))
        if not updates:
            raise InputError(f"{path} has no LoRA weights that fit this model")
        if unused:
            shown = ", ".join(sorted(unused)[:5])
            warn_once(f"{path.name}: {len(unused)} of {len(weights)} keys were not applied: {shown}")
        return updates, unused

    def _is_skipped_text_layer(self, name: str) -> bool:
        match, encoders = _TEXT_LAYER.match(name), self._model.text_encoders
        return bool(match and int(match[1]) < len(encoders) and int(match[2]) == len(encoders[int(match[1])].layers))
