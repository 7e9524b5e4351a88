"""From prompts to the tensors that the UNet is conditioned on."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sdgraph.api.prompt_editing import EditedPrompt, Timeline, weighted_parts
from sdgraph.api.prompt_markup import as_markup
from sdgraph.api.prompt_syntax import CHUNK_TOKENS, Chunk, Vector, chunks_of, weighted_chunks
from sdgraph.api.prompt_tags import without_tags
from sdgraph.api.request import Item, Settings
from sdgraph.formats.spec import ModelSpec
from sdgraph.host.logs import warn_once
from sdgraph.models import tokenizer

from .step import Conditioning
from .vocabulary import Vocabulary

# Takes token ids and the result of `Vocabulary.inserted`. Returns each encoder's hidden states, and a pooled vector.
Encode = Callable[[list[int], Any], tuple[list[Tensor], Any]]

_MASKED = -10_000.0  # added to the attention scores of padding tokens
_AESTHETIC_SCORES = {False: 6.0, True: 2.5}  # a refiner's input, by whether the prompt is the negative one


class _Text(NamedTuple):
    content: str
    is_markup: bool


class _Part(NamedTuple):
    """A prompt, or one of the parts that AND joins."""

    texts: Sequence[_Text | None]  # for each UNet call; None stands for zeros
    weight: float


class Prompts:
    """A batch's prompts as one model reads them, at each UNet call of a pass."""

    def __init__(
        self,
        items: Sequence[Item],
        settings: Settings,
        spec: ModelSpec,
        vocabulary: Vocabulary,
        encode: Encode | None,
        calls: int = 1,
        timeline: Timeline | None = None,
    ) -> None:
        """Without `encode`, the prompts are only parsed, which raises for a bad one."""
        self._settings, self._spec, self._vocabulary = settings, spec, vocabulary
        syntax, timeline = settings.prompt_syntax, timeline or Timeline(calls)

        @functools.cache
        def for_each_call(text: _Text) -> list[_Text]:
            if not text.is_markup:
                return [text] * calls
            return [_Text(version, True) for version in EditedPrompt(text.content).texts(calls, timeline)]

        self._scales = [float(item.scale or 0) for item in items]
        joined = [_prompt_parts(str(item.prompt), syntax) for item in items]
        self._is_composed = any([weight for _, weight in parts] != [1] for parts in joined)
        most = max(map(len, joined))
        filled = [parts + [(parts[0][0], 0.0)] * (most - len(parts)) for parts in joined]
        # The order is every picture's first part, then every picture's second.
        self._parts = [
            _Part(for_each_call(text), weight) for batch in zip(*filled, strict=True) for text, weight in batch
        ]
        self._negatives = []
        if self._needs_negatives(self._scales):
            # SDXL was trained with zeros for an empty negative prompt.
            zeros = _Part([None] * calls, 0) if spec.family == "sdxl" and not spec.is_refiner else None
            texts = [_negative_text(item.negative_prompt, syntax) for item in items]
            self._negatives = [zeros if zeros and not text.content else _Part(for_each_call(text), 0) for text in texts]
        elif any(item.negative_prompt for item in items):
            warn_once("the negative prompt does nothing at scale 1, or with an LCM")
        used = dict.fromkeys(text for part in (*self._parts, *self._negatives) for text in part.texts)
        self._chunks = {text: self._read(text) for text in used if text is not None}
        self._embedded = {text: self._embed(chunks, encode) for text, chunks in self._chunks.items() if encode}

    def are_finite(self) -> bool:
        return all(context.isfinite().all() for context, _ in self._embedded.values())

    def embeddings(self, picture: int) -> set[Path]:
        parts = (*self._parts, *self._negatives)[picture :: len(self._scales)]
        chunks = (chunk for part in parts for text in set(part.texts) if text for chunk in self._chunks[text])
        names = {token.name for chunk in chunks for token, _ in chunk if isinstance(token, Vector)}
        return {self._vocabulary.files[name] for name in names}

    def texts(self, call: int) -> tuple[_Text | None, ...]:
        return tuple(part.texts[call] for part in (*self._negatives, *self._parts))

    def at(self, call: int, is_guided: bool = True) -> Conditioning:
        """Return a call's `Conditioning` on the CPU, with only the prompts' and the guidance's fields set."""
        scales = self._scales if is_guided else [1.0] * len(self._scales)
        negatives = len(self._negatives) if self._needs_negatives(scales) else 0
        texts = self.texts(call)[len(self._negatives) - negatives :]
        conditioning = self._joined(
            [self._embedded[text] if text is not None else self._zeros for text in texts], negatives
        )
        if width := self._spec.unet.guidance_dim:
            angles = 1000 * (torch.tensor(scales)[:, None] - 1) * _frequencies(width // 2, width // 2 - 1)
            conditioning, scales = (
                conditioning._replace(embedded_scale=torch.cat([angles.sin(), angles.cos()], 1)),
                [1.0] * len(scales),
            )
        if negatives:
            weighted = [part.weight * scales[index % len(scales)] for index, part in enumerate(self._parts)]
            conditioning = conditioning._replace(scale=torch.tensor(weighted).view(-1, 1, 1, 1))
            if rescale := float(self._settings.guidance_rescale):
                conditioning = conditioning._replace(rescale=torch.tensor([rescale]))
        return conditioning

    def _needs_negatives(self, scales: list[float]) -> bool:
        return self._is_composed or (not self._spec.unet.guidance_dim and any(scale != 1 for scale in scales))

    @property
    def _zeros(self) -> tuple[Tensor, Any]:
        context, pooled = next(iter(self._embedded.values()))
        return torch.zeros_like(context[:, : tokenizer.CONTEXT_LENGTH]), torch.zeros_like(pooled)

    def _joined(self, pairs: list[tuple[Tensor, Any]], negatives: int) -> Conditioning:
        length = max(context.shape[1] for context, _ in self._embedded.values())
        contexts, padding, vector = [context for context, _ in pairs], None, None
        if length <= 2 * tokenizer.CONTEXT_LENGTH:  # attention over a repeated context is the same, and needs no mask
            contexts = [context.repeat(1, length // context.shape[1], 1) for context in contexts]
        else:
            lengths = torch.tensor([context.shape[1] for context in contexts]).view(-1, 1, 1, 1)
            padding = (torch.arange(length) >= lengths) * _MASKED
            contexts = [nn.functional.pad(context, (0, 0, 0, length - context.shape[1])) for context in contexts]
        if self._spec.unet.vector_dim:
            vectors = [
                torch.cat([pooled, self._sizes(index < negatives)], 1) for index, (_, pooled) in enumerate(pairs)
            ]
            vector = torch.cat(vectors)
        return Conditioning(torch.cat(contexts), vector=vector, padding=padding)

    def _sizes(self, is_negative: bool) -> Tensor:
        settings, half = self._settings, self._spec.size_embedding_dim // 2
        size = settings.size[::-1]
        ending = [_AESTHETIC_SCORES[is_negative]] if self._spec.is_refiner else settings.target_size or size
        values = torch.tensor([*(settings.original_size or size), *(settings.crop_top_left or (0, 0)), *ending])
        angles = values[:, None] * _frequencies(half, half)
        return torch.cat([angles.cos(), angles.sin()], 1).reshape(1, -1)

    def _read(self, text: _Text) -> list[Chunk]:
        if text.is_markup:
            return weighted_chunks(text.content, self._vocabulary.encode)
        if self._settings.prompt_syntax != "plain":
            return chunks_of([(text.content, 1.0)], self._vocabulary.encode)
        tokens = self._vocabulary.encode(text.content)
        if len(tokens) > CHUNK_TOKENS:
            fix = "without --prompt_syntax plain, all of it is used"
            warn_once(f"the prompt {text.content[:40]!r} was cut from {len(tokens)} to 75 tokens; {fix}")
        return [[(token, 1.0) for token in tokens[:CHUNK_TOKENS]]]

    def _embed(self, chunks: list[Chunk], encode: Encode) -> tuple[Tensor, Any]:
        contexts, pooled = [], []
        for chunk in chunks:
            tokens = [token for token, _ in chunk]
            ids = [0 if isinstance(token, Vector) else token for token in tokens]
            parts, vector = encode(ids, self._vocabulary.inserted(tokens))
            weights = torch.ones(tokenizer.CONTEXT_LENGTH, 1)
            weights[1 : len(chunk) + 1, 0] = torch.tensor([weight for _, weight in chunk])
            contexts.append(torch.cat([_emphasise(part, weights) for part in parts], -1))
            pooled.append(vector)
        return torch.cat(contexts, 1), pooled[0]


def _prompt_parts(prompt: str, syntax: str) -> list[tuple[_Text, float]]:
    if (marked := as_markup(prompt, syntax)) is None:
        return [(_Text(prompt, False), 1.0)]
    return [(_Text(text, True), weight) for text, weight in weighted_parts(marked)]


def _negative_text(prompt: str, syntax: str) -> _Text:
    marked = as_markup(prompt, syntax)
    return _Text(prompt, False) if marked is None else _Text(without_tags(marked), True)


def is_short_prose(item: Item, vocabulary: Vocabulary) -> bool:
    """Whether the `auto` syntax reads the item's prompt and negative prompt just as `plain` does."""
    lengths = (len(vocabulary.encode(text)) for text in (str(item.prompt), item.negative_prompt))
    return not any(item.markup("auto")) and max(lengths) <= CHUNK_TOKENS


def _emphasise(context: Tensor, weights: Tensor) -> Tensor:
    """Scale the tokens, then restore the mean, as A1111 does."""
    if bool((weights == 1).all()):
        return context
    weighted = context * weights
    return weighted * (context.mean() / weighted.mean())


def _frequencies(count: int, span: int) -> Tensor:
    return torch.exp(-math.log(10_000) * torch.arange(count) / span)
