"""What each UNet call of a course is conditioned on: its prompts, its guidance, and the hints and pictures in range."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sdgraph.api.request import ImageCondition, Item
from sdgraph.models.model import Model

from .conditioning import Prompts
from .course import Course
from .finite import NotFiniteError, require_finite
from .pixels import to_tensor
from .stages import Stages
from .step import Conditioning, Steering
from .vocabulary import Vocabulary


class Guidance:
    """Every encoder runs here, before the first step."""

    def __init__(
        self, items: Sequence[Item], course: Course, model: Model, stages: Stages, embeddings_dir: str | None
    ) -> None:
        self._course, self._model, self._stages, self._batch = course, model, stages, len(items)
        self._prompts: dict[bool, Prompts] = {}  # by whether they are the refiner's
        for is_refined in sorted(set(map(course.is_refined, range(len(course.rows))))):
            reader = model.refiner if is_refined and model.refiner else model
            skip = None if is_refined else course.settings.clip_skip
            encode = functools.partial(stages.encode_text, for_refiner=is_refined, clip_skip=skip)
            vocabulary, calls = Vocabulary(reader, embeddings_dir), len(course.rows)
            prompts = Prompts(items, course.settings, reader.spec, vocabulary, encode, calls, course.timeline)
            if not prompts.are_finite():
                raise NotFiniteError
            self._prompts[is_refined] = prompts
        self._controls, self._adapters = (course.settings.image_conditions(kind) for kind in ("control", "ip"))
        self._hints = {n: self._hint(n, guide) for n, guide in enumerate(self._controls) if guide}
        self._tokens = {n: self._picture_tokens(n, guide) for n, guide in enumerate(self._adapters) if guide}
        self.inpainting: dict[str, Tensor] = {}  # fields of Conditioning
        self._latest: tuple[Any, Conditioning] | None = None

    def embeddings(self, picture: int) -> set[Path]:
        return {name for prompts in self._prompts.values() for name in prompts.embeddings(picture)}

    def at(self, call: int) -> Conditioning:
        """On the host. It is the same object for as long as nothing changes."""
        course, is_refined = self._course, self._course.is_refined(call)
        prompts, is_guided = self._prompts[is_refined], course.spans(call, *course.settings.guidance_interval or (0, 1))
        controls, adapters = (
            [guide.scale if guide and course.spans(call, guide.start, guide.end) else None for guide in guides]
            for guides in (self._controls, self._adapters)
        )
        key = (is_refined, prompts.texts(call), is_guided, controls, adapters)
        if self._latest is None or self._latest[0] != key:
            held = prompts.at(call, is_guided)._replace(**self.inpainting)  # type: ignore[arg-type]
            self._latest = key, held if is_refined else self._steered(held, controls, adapters)
        return self._latest[1]

    def _steered(self, held: Conditioning, controls: list[float | None], adapters: list[float | None]) -> Conditioning:
        rows, negatives = len(held.context), 0 if held.scale is None else self._batch

        def hint(number: int, scale: float) -> Steering:
            scales = torch.full((rows, 1, 1, 1), float(scale))
            if self._model.controlnets[number].pools:
                scales[:negatives] = 0
            return Steering(self._hints[number], scales)

        def picture(number: int, scale: float | None) -> Steering:
            """Outside its range it has no strength, which is cheaper than another graph."""
            tokens = self._tokens[number][[0] * negatives + [1] * (rows - negatives)]
            return Steering(tokens, torch.tensor([float(scale or 0)]))

        hints = tuple(None if scale is None else hint(number, scale) for number, scale in enumerate(controls))
        pictures = tuple(picture(n, scale) if n in self._tokens else None for n, scale in enumerate(adapters))
        return held._replace(hints=hints if any(hints) else (), pictures=pictures if any(pictures) else ())

    def _hint(self, number: int, guide: ImageCondition) -> Tensor:
        controlnet = self._model.controlnets[number]
        picture = guide.picture.convert("L") if controlnet.hint_encoder.conv_in.in_channels == 1 else guide.picture
        pixels = to_tensor(picture, self._course.settings.size)
        return require_finite(self._stages.run("control_hint", pixels.flip(1) if controlnet.is_bgr else pixels, number))

    def _picture_tokens(self, number: int, guide: ImageCondition) -> Tensor:
        pixels = self._model.image_adapters[number].tokens.encoder.pixels(guide.picture)
        return require_finite(self._stages.run("image_encoder", pixels, number))
