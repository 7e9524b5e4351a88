"""Which layer each of a LoRA's weights belongs to and what it is, whichever tool named it."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from sdgraph._errors import InputError
from sdgraph.formats.weight_files import metadata

from . import keymap
from .model import Model

_ROLE = re.compile(
    r"(.+?)[._](?:lora_?(?P<peft>[AB])(?:\.\w+)??|(?:lora|lora_linear_layer)[._](?P<side>down|up|mid))\.weight"
    r"|(.+)\.(?:(?P<other>alpha|dora_scale|(?:hada|lokr)_\w+)|lora_(?P<peft_dora>magnitude)_vector.*)"
)
_PREFIXES = (
    (r"(lora_)?(unet|(model_)?diffusion_model)_|lycoris_", "unet "),
    (r"(lora_te2|text_encoder_2)_", "text1 "),
    (r"(lora_te1?|text_encoder)_", "text0 "),
)


def group_keys(keys: Iterable[str]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The keys by layer and role, and those that have neither."""
    groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
    unknown = []
    for key in keys:
        if match := _ROLE.fullmatch(key):
            role = match["side"] or match["other"] or match["peft_dora"] or {"A": "down", "B": "up"}[match["peft"]]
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


def layers_by_name(model: Model) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module] = {}
    for path, layer in model.unet.named_modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)):
            original = keymap.unet_key(f"{path}.weight", model.spec.unet).removesuffix(".weight")
            layers |= {f"unet {name}".replace(".", "_"): layer for name in (path, original)}
    for index, encoder in enumerate(model.text_encoders):
        linears = [(path, layer) for path, layer in encoder.named_modules() if isinstance(layer, nn.Linear)]
        layers |= {f"text{index} {path}".replace(".", "_"): layer for path, layer in linears}
    return layers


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
    owner = {"unet": "unet", "text0": "text_encoder", "text1": "text_encoder_2"}[name.partition(" ")[0]]
    alpha = settings.get(f"{owner}.lora_alpha", settings.get(f"{owner}.alpha"))
    if alpha is None:
        return 1.0
    for ending, special in (settings.get(f"{owner}.alpha_pattern") or {}).items():
        if name.endswith(_normalise(f"{owner}.{ending}").partition(" ")[2]):
            alpha = special
    return float(alpha) / (math.sqrt(rank) if settings.get(f"{owner}.use_rslora") else rank)
