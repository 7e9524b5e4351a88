"""Reads LoRA files as updates to a model's weights. A file is applied completely, or refused."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from torch import nn

from sdgraph._errors import InputError
from sdgraph.formats.lora_folder import LoraUse

from .checkpoint import Weights, read_weights
from .kinds import wrong_kind
from .lora_keys import group_keys, peft_scale, peft_settings, targets_by_name
from .lora_math import Parts, Rows, Update, fits, is_complete, rank_of
from .lora_merging import MergedWeights, Target, Updates
from .model import Model

_TEXT_LAYER = re.compile(r"text(\d) layers_(\d+)_")
_KEYS_SHOWN = 12


class Loras:
    """The LoRAs of sdgraph's own pipeline."""

    def __init__(self, model: Model) -> None:
        self._model, self.merged = model, MergedWeights()

    def set(self, loras: Sequence[LoraUse]) -> None:
        self.merged.write(self.read(loras))

    def snapshot(self) -> Callable[[], None]:
        return self.merged.snapshot()

    def read(self, loras: Collection[LoraUse]) -> Updates:
        targets = targets_by_name(self._model) if loras else {}
        updates: Updates = {}
        for lora in loras:
            weights = read_weights(lora.path)
            groups, unknown = group_keys(weights)
            if not groups:
                raise wrong_kind(lora.path, weights, "a LoRA")
            groups = {name: keys for name, keys in groups.items() if not self._never_runs(name)}
            if not groups.keys() & targets.keys():
                raise InputError(f"{lora.path} has no LoRA weights that fit this model: {list_keys(weights)}")
            if unknown := unknown + add_updates(updates, lora, weights, groups, targets):
                raise not_applicable(lora.path, unknown)
        return updates

    def _never_runs(self, name: str) -> bool:
        """Whether the name is in a text encoder's last layer, and the model doesn't use that layer."""
        match, encoders = _TEXT_LAYER.match(name), self._model.text_encoders
        return bool(match and int(match[1]) < len(encoders) and int(match[2]) == len(encoders[int(match[1])].layers))


def not_applicable(path: Path, keys: Collection[str]) -> InputError:
    return InputError(
        f"{path} can't be applied in full, so none of it is: {len(keys)} key(s) match no layer of this model, or are "
        f"of a kind that is not supported: {list_keys(keys)}. "
        "To use the rest, save a copy of the file without those keys"
    )


def list_keys(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:_KEYS_SHOWN]) + (f" and {len(names) - _KEYS_SHOWN} more" if names[_KEYS_SHOWN:] else "")


def add_updates(
    updates: Updates,
    lora: LoraUse,
    weights: Weights,
    groups: Mapping[str, Mapping[str, str]],
    targets: Mapping[str, Sequence[Target]],
    rows: Mapping[str, Sequence[Rows]] = {},
) -> list[str]:
    """Add each group of keys to `updates`, and return the keys that can't be applied.

    A name with several targets is a fused projection, such as to_qkv: its rows are split among them in order, unless
    `rows` says which of them each target has.
    """
    unknown, settings = list[str](), peft_settings(lora.path)
    for name, keys in groups.items():
        # Copies, so that a change can be undone even if the mapped file has been overwritten by then.
        parts = {role: weights[key].clone() for role, key in keys.items()}
        bias, found = parts.pop("diff_b", None), targets.get(name, ())
        layer_has_bias = len(found) == 1 and isinstance(getattr(found[0][0], "bias", None), nn.Parameter)
        if not found or (parts and not is_complete(parts)) or (bias is not None and not layer_has_bias):
            unknown += keys.values()
            continue
        for key in keys.values():
            if not weights[key].float().isfinite().all():
                raise InputError(f"{lora.path} holds NaN or infinity in {key}; download it again")
        strength = lora.strength if name.startswith("unet") else lora.text_strength
        changes = [(found, parts)] if parts else []
        changes += [] if bias is None else [([(found[0][0], "bias")], {"diff": bias})]
        for changed, factors in changes:
            shapes = [_shape(target) for target in changed]
            trained_shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
            if (
                name in ("unet conv_in", "unet input_blocks_0_0")
                and trained_shape[1:2] == (9,)
                and not fits(factors, trained_shape)
            ):
                trained_shape = (
                    trained_shape[0],
                    4,
                    *trained_shape[2:],
                )  # an inpainting model's first four channels are the latent's
            is_rearranged = len(changed) > 1 or any(len(taken) > 1 for taken in rows.get(name, ()))
            is_split_dora = is_rearranged and bool({"dora_scale", "magnitude"} & factors.keys())
            if (
                is_split_dora
                or not fits(factors, trained_shape)
                or ("alpha" in factors and factors["alpha"].numel() != 1)
            ):
                key = max(keys.values())
                raise InputError(f"{lora.path} is a LoRA for another model: {key} doesn't fit {list(trained_shape)}")
            scale = 1.0
            if rank := rank_of(factors):
                scale = float(factors["alpha"]) / rank if "alpha" in factors else peft_scale(settings, name, rank)
            if not math.isfinite(scale):
                raise InputError(f"the adapter settings of {lora.path} hold NaN or infinity; download it again")
            ends = list(itertools.accumulate(shape[0] for shape in shapes))
            in_order = [((end - shape[0], shape[0]),) for end, shape in zip(ends, shapes, strict=True)]
            for target, taken in zip(changed, rows.get(name, in_order), strict=True):
                kept = _truncate_rank(factors, lora.rank)
                updates.setdefault(target, []).append(
                    Update(kept, scale, strength, trained_shape, taken, _is_transposed(target))
                )
    return unknown


def _is_transposed(target: Target) -> bool:
    return target[1] == "projection"  # TextEncoder keeps it as (inputs, outputs)


def _shape(target: Target) -> tuple[int, ...]:
    shape = tuple(target[0].get_parameter(target[1]).shape)
    return shape[::-1] if _is_transposed(target) else shape


def _truncate_rank(parts: Parts, rank: int | None) -> Parts:
    if "up" not in parts or "mid" in parts:
        return parts
    return parts | {"up": parts["up"][:, :rank], "down": parts["down"][:rank]}
