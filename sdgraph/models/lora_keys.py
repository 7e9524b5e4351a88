"""Parses a LoRA's keys, as any trainer names them, into a layer and a role (such as "up", "down" or "alpha")."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from sdgraph._errors import InputError
from sdgraph.formats.weight_files import metadata

from . import keymap
from .lora_merging import Target
from .model import Model

_ROLE = re.compile(
    r"(.+?)[._](?:lora_?(?P<peft>[AB])(?:\.\w+)??|(?:lora|lora_linear_layer)[._](?P<side>down|up|mid))\.weight"
    r"|(.+)\.(?:(?P<other>alpha|dora_scale|diff|diff_b|[wb]_norm|(?:hada|lokr)_\w+)"
    r"|lora_(?P<peft_dora>magnitude)_vector.*)"
)
_SAME_ROLE = {"w_norm": "diff", "b_norm": "diff_b"}  # LyCORIS's names for a norm layer's differences
_FUSED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")}
_LAYERS = (nn.Linear, nn.Conv2d, nn.Embedding, nn.GroupNorm, nn.LayerNorm)
_LANGUAGE_LAYER = re.compile(r"^(model\.)?(language_model\.)?layers\.")
_PREFIXES = (
    (r"(lora_)?(unet|(model_)?diffusion_model)_|lycoris_", "unet "),
    (r"(lora_te3|text_encoder_3|text_encoders_t5xxl_transformer)_", "text2 "),
    (r"(lora_te2|text_encoder_2)_", "text1 "),
    (r"(lora_te1?|text_encoder)_", "text0 "),
)


def group_keys(keys: Iterable[str]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Return {layer name: {role: key}}, and the keys that can't be parsed."""
    groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
    unknown = []
    for key in keys:
        if match := _ROLE.fullmatch(key):
            role = match["side"] or match["other"] or match["peft_dora"] or {"A": "down", "B": "up"}[match["peft"]]
            group = groups[normalised(match[1] or match[4])]
            if group.setdefault(_SAME_ROLE.get(role, role), key) != key:  # the same layer under two names
                unknown.append(key)
        else:
            unknown.append(key)
    return groups, unknown


def normalised(path: str) -> str:
    """The name that `group_keys` gives to a layer's path, which is the same for every trainer's spelling of it."""
    name = path.replace(".", "_").removeprefix("base_model_model_").replace("_processor_", "_")
    name = re.sub(r"_to_out$", "_to_out_0", name)
    for pattern, owner in _PREFIXES:
        if match := re.match(pattern, name):
            rest = name[match.end() :].removeprefix("text_model_").removeprefix("encoder_")
            return owner + re.sub(r"self_attn_to_([qkv]|out)(_0)?$", r"self_attn_\1_proj", rest)
    return f"unet {name}"


def targets_by_name(model: Model) -> dict[str, list[Target]]:
    """The weights of sdgraph's own pipeline, under the names that `group_keys` gives."""
    targets: dict[str, list[Target]] = {}
    for path, layer in _layers(model.unet):
        original = keymap.unet_key(f"{path}.weight", model.spec.unet).removesuffix(".weight")
        targets |= {f"unet {name}".replace(".", "_"): [(layer, "weight")] for name in (path, original)}
    for index, encoder in enumerate(model.text_encoders):
        for path, layer in _layers(encoder):
            name = f"embeddings.{path}" if isinstance(layer, nn.Embedding) else path
            targets[f"text{index} {name}".replace(".", "_")] = [(layer, "weight")]
        if encoder.projection is not None:
            targets[f"text{index} text_projection"] = [(encoder, "projection")]
    return targets


def diffusers_targets_by_name(networks: Mapping[str, nn.Module]) -> dict[str, list[Target]]:
    """The weights of a diffusers pipeline's components, under the names that `group_keys` gives."""
    targets: dict[str, list[Target]] = {}
    for component, network in networks.items():
        prefixes = [component, "lora_te3"] if "T5" in type(network).__name__ else [component]
        if component == "transformer":
            prefixes += ["lora_transformer", "diffusion_model"]
        elif not component.startswith(("unet", "text_encoder")):
            continue
        found: dict[str, list[nn.Module]] = {path: [layer] for path, layer in _layers(network)}
        for (path, _), (fused, names) in itertools.product(network.named_modules(), _FUSED.items()):
            if all(f"{path}.{name}" in found for name in names):
                found.setdefault(f"{path}.{fused}", [found[f"{path}.{name}"][0] for name in names])
        for path in [path for path in found if component != "transformer" and _LANGUAGE_LAYER.match(path)]:
            for parent in ("", "model.", "model.language_model."):  # a trainer may have loaded another class
                found.setdefault(_LANGUAGE_LAYER.sub(f"{parent}layers.", path), found[path])
        for prefix, (path, layers) in itertools.product(prefixes, found.items()):
            targets[normalised(f"{prefix}.{path}")] = [(layer, "weight") for layer in layers]
    return targets


def _layers(network: nn.Module) -> list[tuple[str, nn.Module]]:
    modules = network.named_modules()
    return [(path, layer) for path, layer in modules if isinstance(layer, _LAYERS) and layer.weight is not None]


def peft_settings(path: Path) -> dict[str, Any]:
    """PEFT keeps alpha outside the tensors: diffusers in the file's metadata, PEFT itself in a file beside it."""
    beside = path.with_name("adapter_config.json")
    try:
        if path.stem == "adapter_model" and beside.is_file():
            return {f"unet.{key}": value for key, value in json.loads(beside.read_bytes()).items()}
        return dict(json.loads(metadata(path).get("lora_adapter_metadata", "{}")))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"the adapter settings of {path} are damaged; download it again") from error


def peft_scale(settings: dict[str, Any], name: str, rank: int) -> float:
    owners = {"unet": "unet", "text0": "text_encoder", "text1": "text_encoder_2", "text2": "text_encoder_3"}
    owner = owners[name.partition(" ")[0]]
    if owner == "unet" and any(key.startswith("transformer.") for key in settings):
        settings = {key.replace("transformer.", "unet.", 1): value for key, value in settings.items()}
    alpha = settings.get(f"{owner}.lora_alpha", settings.get(f"{owner}.alpha"))
    if alpha is None:
        return 1.0
    for ending, special in (settings.get(f"{owner}.alpha_pattern") or {}).items():
        if name.endswith(normalised(f"{owner}.{ending}").partition(" ")[2]):
            alpha = special
    return float(alpha) / (math.sqrt(rank) if settings.get(f"{owner}.use_rslora") else rank)
