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
    total = 24 if spec.kind == "open_clip" and stored == 23 else max(stored, (spec.layer or 0) + 1)
    used = total - spec.skip if spec.layer is None else spec.layer
    if clip_skip is not None:
        used = total + 1 - clip_skip
        if not 0 < used <= stored:
            raise InputError(f"--clip_skip must be from {total + 1 - stored} to {total} for this model")
    return used


def layers_kept(spec: TextSpec, stored: int, clip_skip: int | None) -> int:
    """How many layers to load. Never fewer than the model's default, since a request may lower `clip_skip` to that."""
    return max(layers_used(spec, stored, clip_skip), layers_used(spec, stored, None), stored * spec.pooled)


class TextEncoder(nn.Module):
    """Used instead of CLIPTextModel.forward, which always runs every layer, and whose argmax splits a lazy graph."""

    causal_mask: Tensor

    def __init__(self, clip: Any, spec: TextSpec, stored: int, skip: int | None, projection: Tensor | None) -> None:
        super().__init__()
        self.spec, self.stored, self.used = spec, stored, layers_used(spec, stored, skip)
        self.padding = END if spec.kind == "clip" else 0
        self.token_embedding = clip.embeddings.token_embedding
        self.position_embedding = clip.embeddings.position_embedding
        self.layers = clip.encoder.layers[: layers_kept(spec, stored, skip)]
        self.final_layer_norm = clip.final_layer_norm if spec.final_norm or spec.pooled else None
        self.projection = None if projection is None else nn.Parameter(projection, requires_grad=False)
        dtype = self.token_embedding.weight.dtype
        mask = torch.full((1, 1, CONTEXT_LENGTH, CONTEXT_LENGTH), -torch.inf, dtype=dtype).triu(1)
        self.register_buffer("causal_mask", mask, persistent=False)

    def layers_for(self, clip_skip: int | None) -> int:
        used = self.used if clip_skip is None else layers_used(self.spec, self.stored, clip_skip)
        if used > len(self.layers):
            raise InputError(f"clip_skip {clip_skip} needs a layer that wasn't loaded; load the model with it")
        return used

    def forward(
        self, tokens: Tensor, at_end: Tensor, inserted: tuple[Tensor, Tensor] | None = None, used: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        """Return the context and the pooled vector.

        `at_end` is 1 at the end token and 0 elsewhere. `inserted` holds textual inversions: their vectors, and a
        mask that is 1 for ordinary tokens. `used` overrides the number of layers that give the context.
        """
        words = self.token_embedding(tokens)
        if inserted is not None:
            words = inserted[0].to(words.dtype) + inserted[1].to(words.dtype) * words
        hidden = context = words + self.position_embedding.weight
        used = used or self.used
        for count, layer in enumerate(list(self.layers)[: used if self.projection is None else None], 1):
            hidden = layer(hidden, self.causal_mask)
            if count == used:
                context = hidden
        if self.final_layer_norm is None:
            return context, None
        if self.projection is None:
            return self.final_layer_norm(context), None
        ending = (self.final_layer_norm(hidden) * at_end.to(hidden.dtype).unsqueeze(-1)).sum(1)
        return context, ending @ self.projection
