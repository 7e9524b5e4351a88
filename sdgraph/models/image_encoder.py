"""CLIP's vision model, which turns an IP-Adapter's picture into features."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from .checkpoint import count_numbered, read_network
from .filling import Storage, fill, missing
from .kinds import wrong_kind

_MEAN, _DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_OPEN_CLIP_WIDTHS = (1280, 1664)  # ViT-H and ViT-bigG, which have 16 heads and the exact GELU
_FIX = "Pass the CLIP vision model that the IP-Adapter names"


class ImageEncoder(nn.Module):
    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.vision, self.projection = clip.vision_model, clip.visual_projection
        self.side = clip.config.image_size

    def pixels(self, picture: Image.Image) -> Tensor:
        """Preprocess a picture as CLIP expects: resize, crop the centre, and normalise."""
        side, shorter = self.side, min(picture.size)
        width, height = (int(length * side / shorter) for length in picture.size)
        left, top = (width - side) // 2, (height - side) // 2
        square = picture.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))
        values = (np.asarray(square) / 255 - _MEAN) / _DEVIATION
        return torch.from_numpy(values).float().permute(2, 0, 1)[None].contiguous()

    def forward(self, pixels: Tensor, by_patch: bool) -> Tensor:
        """Return the penultimate layer's features for each patch if `by_patch`, and otherwise the pooled embedding."""
        vision = self.vision
        hidden = vision.pre_layrnorm(vision.embeddings(pixels))
        for layer in list(vision.encoder.layers)[: -1 if by_patch else None]:
            hidden = layer(hidden, None)
        return hidden if by_patch else self.projection(vision.post_layernorm(hidden[:, 0]))


def load_image_encoder(path: Path, storage: Storage) -> ImageEncoder:
    from transformers.models.clip import modeling_clip

    weights, given = read_network(path)
    if (patches := weights.get("vision_model.embeddings.patch_embedding.weight")) is None:
        raise wrong_kind(path, weights, "an image encoder")
    width, patch, given = len(patches), patches.shape[-1], given.get("vision_config", given)
    is_open_clip = width in _OPEN_CLIP_WIDTHS
    try:
        config = modeling_clip.CLIPVisionConfig(
            hidden_size=width,
            intermediate_size=len(weights["vision_model.encoder.layers.0.mlp.fc1.weight"]),
            projection_dim=len(weights["visual_projection.weight"]),
            num_hidden_layers=count_numbered(weights, "vision_model.encoder.layers."),
            num_attention_heads=given.get("num_attention_heads", 16 if is_open_clip else max(width // 64, 1)),
            image_size=patch * math.isqrt(len(weights["vision_model.embeddings.position_embedding.weight"])),
            patch_size=patch,
            hidden_act=given.get("hidden_act", "gelu" if is_open_clip else "quick_gelu"),
        )
    except KeyError as error:
        raise missing(path, [str(error)], _FIX) from error
    with torch.device("meta"):
        clip = modeling_clip.CLIPVisionModelWithProjection(config)
    fill(clip, {key: (key, weights.get(key)) for key in clip.state_dict()}, storage, path, _FIX)
    embeddings = clip.vision_model.embeddings
    embeddings.position_ids = torch.arange(embeddings.num_positions)[None]
    return ImageEncoder(clip).eval()
