"""Builds each UNet call's `Conditioning`: prompts, guidance scale, ControlNet hints and IP-Adapter pictures."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sdgraph.api.request import ImageCondition, Item
from sdgraph.models.model import Model

from .denoising_pass import DenoisingPass
from .hints import hint_pixels, union_type
from .pixels import NotFiniteError, require_finite
from .prompts import Prompts
from .stages import Stages
from .step import AddOnInput, Conditioning
from .vocabulary import Vocabulary

# Outside the balanced mode, A1111 scales each of a ControlNet's residuals by this, relative to the next deeper one.
# It counts from SD 1.5's middle block, which is residual 12, for every model.
_LAYER_DECAY, _DEEPEST_LAYER = 0.825, 12


class PassConditioning:
    """The conditioning for one denoising pass. The constructor runs the text, hint and picture encoders."""

    def __init__(
        self, items: Sequence[Item], denoising: DenoisingPass, model: Model, stages: Stages, embeddings_dir: str | None
    ) -> None:
        self._denoising, self._model, self._stages, self._batch = denoising, model, stages, len(items)
        self._prompts: dict[bool, Prompts] = {}  # by whether they are the refiner's
        for is_refined in sorted(set(map(denoising.is_refined, range(len(denoising.steps))))):
            active_model = model.refiner if is_refined and model.refiner else model
            skip = None if is_refined else denoising.settings.clip_skip
            encode = functools.partial(stages.encode_text, for_refiner=is_refined, clip_skip=skip)
            vocabulary, calls = Vocabulary(active_model, embeddings_dir), len(denoising.steps)
            prompts = Prompts(
                items, denoising.settings, active_model.spec, vocabulary, encode, calls, denoising.timeline
            )
            if not prompts.are_finite():
                raise NotFiniteError
            self._prompts[is_refined] = prompts
        self._controls, self._adapters = (denoising.settings.image_conditions(kind) for kind in ("control", "ip"))
        self._hints = {n: self._hint(n, condition) for n, condition in enumerate(self._controls) if condition}
        self._tokens = {
            n: self._picture_tokens(n, condition) for n, condition in enumerate(self._adapters) if condition
        }
        self.inpainting: dict[str, Tensor] = {}  # the inpainting fields of Conditioning, which the sampling loop sets
        self._latest: tuple[Any, Conditioning] | None = None

    def embeddings(self, picture: int) -> set[Path]:
        return {name for prompts in self._prompts.values() for name in prompts.embeddings(picture)}

    def at(self, call: int) -> Conditioning:
        """Return a call's conditioning, on the CPU. Consecutive calls get the same object if nothing differs."""
        denoising, is_refined = self._denoising, self._denoising.is_refined(call)
        prompts = self._prompts[is_refined]
        is_guided = denoising.spans(call, *denoising.settings.guidance_interval or (0, 1))
        controls, adapters = (
            [
                condition.scale if condition and denoising.spans(call, condition.start, condition.end) else None
                for condition in conditions
            ]
            for conditions in (self._controls, self._adapters)
        )
        key = (is_refined, prompts.texts(call), is_guided, controls, adapters)
        if self._latest is None or self._latest[0] != key:
            conditioning = prompts.at(call, is_guided)._replace(**self.inpainting)  # type: ignore[arg-type]
            self._latest = key, conditioning if is_refined else self._with_add_ons(conditioning, controls, adapters)
        return self._latest[1]

    def _with_add_ons(
        self, conditioning: Conditioning, controls: list[float | None], adapters: list[float | None]
    ) -> Conditioning:
        total, negatives = len(conditioning.context), 0 if conditioning.scale is None else self._batch

        def hint(index: int, scale: float) -> AddOnInput:
            scales, condition = torch.full((total, 1, 1, 1), float(scale)), self._controls[index]
            if self._model.controlnets[index].pools or (condition and condition.options.mode == "control"):
                scales[:negatives] = 0
            return self._hints[index]._replace(scale=scales)

        def picture(index: int, scale: float | None) -> AddOnInput:
            """Outside its range of steps an IP-Adapter gets strength 0, which is cheaper than another graph."""
            tokens = self._tokens[index][[0] * negatives + [1] * (total - negatives)]
            return AddOnInput(tokens, torch.tensor([float(scale or 0)]))

        hints = tuple(None if scale is None else hint(index, scale) for index, scale in enumerate(controls))
        pictures = tuple(picture(n, scale) if n in self._tokens else None for n, scale in enumerate(adapters))
        return conditioning._replace(hints=hints if any(hints) else (), pictures=pictures if any(pictures) else ())

    def _hint(self, index: int, condition: ImageCondition) -> AddOnInput:
        """Return a ControlNet's inputs at strength 1."""
        controlnet = self._model.controlnets[index]
        kind, pixels = (
            union_type(condition.options, controlnet),
            hint_pixels(condition, self._denoising.settings, controlnet),
        )
        values, embedding, layer_scales = require_finite(self._stages.run("control_hint", pixels, index)), None, None
        if controlnet.union:
            values, embedding = controlnet.union(values, kind)
        if condition.options.mode != "balanced":
            layers = torch.arange(len(controlnet.network.controlnet_down_blocks) + 1)
            layer_scales = _LAYER_DECAY ** (_DEEPEST_LAYER - layers).clamp(min=0)
        return AddOnInput(values, torch.ones(1), layer_scales, embedding)

    def _picture_tokens(self, index: int, condition: ImageCondition) -> Tensor:
        pixels = self._model.image_adapters[index].tokens.encoder.pixels(condition.picture)
        return require_finite(self._stages.run("image_encoder", pixels, index))
