"""From prompts to the tensors that the UNet is conditioned on."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdgraph.api.prompt_syntax import CHUNK_TOKENS, Chunk, weighted_chunks, without_lora_tags
from sdgraph.api.request import Item, Settings
from sdgraph.formats.spec import ModelSpec
from sdgraph.models import tokenizer

from .step import Conditioning

log = logging.getLogger("sdgraph")

Encode = Callable[[list[int]], tuple[list[Tensor], Any]]  # token ids to each encoder's context, and a pooled vector


@functools.lru_cache(maxsize=256)  # it also keeps a warning from repeating for every batch
def prompt_chunks(prompt: str, syntax: str) -> list[Chunk]:
    if syntax == "a1111":
        return weighted_chunks(without_lora_tags(prompt), tokenizer.encode)
    ids = tokenizer.encode(prompt)
    if len(ids) > CHUNK_TOKENS:
        log.warning(
            "the prompt %r was cut from %d to 75 tokens; --prompt_syntax a1111 uses all of it", prompt[:40], len(ids)
        )
    return [[(token, 1.0) for token in ids[:CHUNK_TOKENS]]]


def condition(items: Sequence[Item], settings: Settings, spec: ModelSpec, encode: Encode) -> Conditioning:
    """Return the prompts' part of it, on the host."""
    guided = any(item.scale != 1 for item in items)
    embed = functools.cache(lambda prompt: _embed(prompt_chunks(prompt, settings.prompt_syntax), encode))
    pairs = [embed(item.prompt) for item in items]
    scale = vector = None
    if guided:
        # SDXL was trained with zeros for "no prompt".
        zeros = (torch.zeros_like(pairs[0][0]), torch.zeros_like(pairs[0][1])) if spec.family == "sdxl" else None
        pairs = [zeros if zeros and not item.negative_prompt else embed(item.negative_prompt) for item in items] + pairs
        scale = torch.tensor([item.scale for item in items]).view(-1, 1, 1, 1)
    # Attention over a repeated context gives the same result, so repeating evens out the lengths exactly.
    length = math.lcm(*(context.shape[1] for context, _ in pairs))
    context = torch.cat([context.repeat(1, length // context.shape[1], 1) for context, _ in pairs])
    if spec.unet.vector_dim:
        sizes = _embed_sizes(settings, spec.size_embedding_dim)
        vector = torch.cat([torch.cat([pooled, sizes], 1) for _, pooled in pairs])
    return Conditioning(context, scale, vector)


def _embed(chunks: list[Chunk], encode: Encode) -> tuple[Tensor, Any]:
    contexts, pooled = [], []
    for chunk in chunks:
        parts, vector = encode([token for token, _ in chunk])
        weights = torch.ones(tokenizer.CONTEXT_LENGTH, 1)
        weights[1 : len(chunk) + 1, 0] = torch.tensor([weight for _, weight in chunk])
        contexts.append(torch.cat([_emphasise(part, weights) for part in parts], -1))
        pooled.append(vector)
    return torch.cat(contexts, 1), pooled[0]


def _emphasise(context: Tensor, weights: Tensor) -> Tensor:
    """Scale the tokens, then restore the mean, as A1111 does."""
    if bool((weights == 1).all()):
        return context
    weighted = context * weights
    return weighted * (context.mean() / weighted.mean())


def _embed_sizes(settings: Settings, width: int) -> Tensor:
    own = settings.size[::-1]
    values = torch.tensor([*(settings.original_size or own), *settings.crop_top_left, *(settings.target_size or own)])
    angles = values[:, None] * torch.exp(-math.log(10_000) * torch.arange(width // 2) / (width // 2))
    return torch.cat([angles.cos(), angles.sin()], 1).reshape(1, -1)
