"""One text encoder for every family, made of transformers' CLIP layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sdgraph._errors import InputError
from sdgraph.formats.spec import TextSpec

from .tokenizer import CONTEXT_LENGTH, END


def build_clip(width: int, layers: int, hidden: int, vocabulary: int, quick_gelu: bool) -> Any:
    from transformers.models.clip import modeling_clip

    config = modeling_clip.CLIPTextConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=max(width // 64, 1),
        hidden_act="quick_gelu" if quick_gelu else "gelu",
    )
    return modeling_clip.CLIPTextModel(config)


def layers_used(spec: TextSpec, stored: int, clip_skip: int | None) -> int:
    """How many layers give the context. `clip_skip` 1 is the last layer, 2 the one before."""
    # Pruned files drop the unused last layer: SD2's 24th, or the 12th of SDXL's CLIP.
    whole = 24 if spec.kind == "open_clip" and stored == 23 else max(stored, (spec.layer or 0) + 1)
    used = whole - spec.skip if spec.layer is None else spec.layer
    if clip_skip is not None:
        used = whole + 1 - clip_skip
        if not 0 < used <= stored:
            raise InputError(f"--clip_skip must be from {whole + 1 - stored} to {whole} for this model")
    return used


class TextEncoder(nn.Module):
    """CLIPTextModel's own forward always runs every layer and an argmax, which cuts a lazy graph."""

    causal_mask: Tensor

    def __init__(self, clip: Any, spec: TextSpec, used: int, projection: Tensor | None) -> None:
        super().__init__()
        self.used = used
        self.padding = END if spec.kind == "clip" else 0
        self.token_embedding = clip.embeddings.token_embedding
        self.position_embedding = clip.embeddings.position_embedding
        self.layers = clip.encoder.layers if spec.pooled else clip.encoder.layers[:used]
        self.final_layer_norm = clip.final_layer_norm if spec.final_norm or spec.pooled else None
        self.projection = None if projection is None else nn.Parameter(projection, requires_grad=False)
        dtype = self.token_embedding.weight.dtype
        mask = torch.full((1, 1, CONTEXT_LENGTH, CONTEXT_LENGTH), -torch.inf, dtype=dtype).triu(1)
        self.register_buffer("causal_mask", mask, persistent=False)

    def forward(
        self, tokens: Tensor, at_end: Tensor, inserted: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the context and the pooled vector.

        `at_end` is 1 at the end token and 0 elsewhere. `inserted` has embeddings' vectors, and 1 where there is none.
        """
        words = self.token_embedding(tokens)
        if inserted is not None:
            words = inserted[0].to(words.dtype) + inserted[1].to(words.dtype) * words
        hidden = context = words + self.position_embedding.weight
        for count, layer in enumerate(self.layers, 1):
            hidden = layer(hidden, self.causal_mask)
            if count == self.used:
                context = hidden
        if self.final_layer_norm is None:
            return context, None
        if self.projection is None:
            return self.final_layer_norm(context), None
        ending = (self.final_layer_norm(hidden) * at_end.to(hidden.dtype).unsqueeze(-1)).sum(1)
        return context, ending @ self.projection
