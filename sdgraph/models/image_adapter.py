"""Loads an IP-Adapter: a picture becomes a few tokens, which every cross-attention layer also attends to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sdgraph._errors import InputError
from sdgraph.formats.spec import ModelSpec

from .checkpoint import count_numbered, read_weights, under
from .filling import Dtypes, Storage, fill, mismatch
from .image_encoder import ImageEncoder
from .kinds import family_of_width, wrong_kind


class ImageTokens(nn.Module):
    def __init__(self, encoder: ImageEncoder, projection: nn.Module, by_patch: bool) -> None:
        super().__init__()
        self.encoder, self.projection, self.by_patch = encoder, projection, by_patch

    def forward(self, pixels: Tensor) -> Tensor:
        """Return a batch of two: the unconditional tokens, then this picture's."""
        if self.by_patch:
            features = self.encoder(torch.cat([torch.zeros_like(pixels), pixels]), True)
        else:
            features = self.encoder(pixels, False)
            features = torch.cat([torch.zeros_like(features), features])
        return self.projection(features).float()


@dataclass
class ImageAdapter:
    tokens: ImageTokens
    layers: nn.ModuleList  # for each of `cross_attentions`, a key's and a value's projection


def cross_attentions(network: Any) -> list[Any]:
    """Return the cross-attention layers in the order in which IP-Adapters number them: down, up, middle."""
    blocks = [*network.down_blocks, *getattr(network, "up_blocks", ()), *filter(None, [network.mid_block])]
    return [module.attn2 for block in blocks for module in block.modules() if hasattr(module, "attn2")]


def load_image_adapter(
    path: Path, model: ModelSpec, unet: Any, encoder: Callable[[], ImageEncoder], types: Dtypes
) -> ImageAdapter:
    state_dict, fix = read_weights(path), f"Pass an IP-Adapter for {model.label}"
    projection, weights = under(state_dict, "image_proj."), under(state_dict, "ip_adapter.")
    if not projection or "1.to_k_ip.weight" not in weights:
        raise wrong_kind(path, state_dict, "an IP-Adapter")
    if any("lora" in key for key in weights) or not {"proj.weight", "proj.3.weight", "latents"} & projection.keys():
        raise InputError(f"{path} is a FaceID adapter, which needs a face model and is not supported")
    if (width := weights["1.to_k_ip.weight"].shape[-1]) != model.unet.context_dim:
        raise InputError(f"{path} is an IP-Adapter for {family_of_width(width)}, and the model is {model.label}. {fix}")
    attentions = cross_attentions(unet)
    if count_numbered(weights, "") != 2 * len(attentions):
        raise mismatch(path, f"it is not for {len(attentions)} cross-attention layers", fix)
    with torch.device("meta"):
        layers = nn.ModuleList(
            nn.ModuleList(nn.Linear(width, attention.inner_dim, bias=False) for _ in "kv") for attention in attentions
        )
    names = {
        f"{layer}.{index}.weight": f"{2 * layer + 1}.to_{part}_ip.weight"
        for layer in range(len(layers))
        for index, part in enumerate("kv")
    }
    fill(layers, {key: (name, weights.get(name)) for key, name in names.items()}, types.unet, path, fix)
    return ImageAdapter(_tokens(path, projection, unet, encoder(), types.text), layers)


def _tokens(path: Path, weights: dict[str, Tensor], unet: Any, encoder: ImageEncoder, storage: Storage) -> ImageTokens:
    try:
        projection = unet._convert_ip_adapter_image_proj_to_diffusers(weights, low_cpu_mem_usage=False)
    except (LookupError, RuntimeError) as error:
        raise InputError(f"{path} is an IP-Adapter whose image projection is not supported") from error
    by_patch = "proj.weight" not in weights
    wanted = next(weights[key] for key in ("proj.weight", "proj_in.weight", "proj.0.weight") if key in weights).shape[1]
    if (width := encoder.projection.in_features if by_patch else encoder.projection.out_features) != wanted:
        detail = f"it takes image features {wanted} wide, and the image encoder's are {width}"
        raise mismatch(path, detail, "Pass its image encoder with --image_encoder: ViT-H for most, else ViT-bigG")
    return ImageTokens(encoder, projection.to(storage.dtype), by_patch).eval().requires_grad_(False)
