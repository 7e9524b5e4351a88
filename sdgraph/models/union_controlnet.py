"""The layers that a union ControlNet has beyond an ordinary one. They tell it which type of hint it is given."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn

from .checkpoint import Weights, count_numbered
from .filling import Storage, fill, missing

_SIZED_BY = ("task_embedding", "control_add_embedding.linear_1.weight")


class UnionLayers(nn.Module):
    """The attributes are named as in the files, misspelling included.

    diffusers runs these layers at every step, on two tokens: the hint's and the latent's. But its attention takes the
    batch for the sequence, so the hint's token sees only copies of itself. The results therefore depend on nothing but
    the hint and its type, and are computed once here, on the CPU.
    """

    def __init__(self, types: int, width: int, layers: int, type_dim: int, time_dim: int) -> None:
        from diffusers.models.controlnets.controlnet_union import ResidualAttentionBlock
        from diffusers.models.embeddings import TimestepEmbedding, Timesteps

        super().__init__()
        self.task_embedding = nn.Parameter(torch.empty(types, width))
        # With one token, the number of heads makes no difference.
        self.transformer_layes = nn.Sequential(*(ResidualAttentionBlock(width, 1) for _ in range(layers)))
        self.spatial_ch_projs = nn.Linear(width, width)
        self.control_type_proj = Timesteps(type_dim, flip_sin_to_cos=True, downscale_freq_shift=0)
        self.control_add_embedding = TimestepEmbedding(types * type_dim, time_dim)

    def forward(self, hint: Tensor, kind: int | None) -> tuple[Tensor, Tensor]:
        """Return the encoded hint, shifted for its type, and the type's embedding. Without a type there is no shift."""
        one_hot = torch.zeros(len(self.task_embedding))
        if kind is not None:
            one_hot[kind] = 1
            token = hint.mean((2, 3)) + self.task_embedding[kind]
            hint = hint + self.spatial_ch_projs(self.transformer_layes(token[None]))[0, ..., None, None]
        return hint, self.control_add_embedding(self.control_type_proj(one_hot).reshape(1, -1))


def load_union_layers(weights: Weights, path: Path, fix: str) -> UnionLayers:
    if absent := [key for key in _SIZED_BY if key not in weights or weights[key].ndim != 2]:
        raise missing(path, absent, fix)
    (types, width), (time_dim, all_types_dim) = (weights[key].shape for key in _SIZED_BY)
    with torch.device("meta"):
        layers = UnionLayers(
            types, width, count_numbered(weights, "transformer_layes."), all_types_dim // types, time_dim
        )
    fill(layers, {key: (key, weights.get(key)) for key in layers.state_dict()}, Storage(), path, fix)
    return layers
