"""Runs one batch through the sampling loop. Nothing in the loop waits for the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from sdgraph.api.request import Request
from sdgraph.models.model import Model
from sdgraph.reporting.events import Events, Previewed, StepsDone
from sdgraph.sampling.samplers import SAMPLERS

from .course import Course, plan_courses
from .finite import require_finite
from .guidance import Guidance
from .noise import Draw, NoiseSource
from .pixels import input_pixels, to_picture, to_tensor
from .preview import Previewer
from .stages import Stages
from .step import ForecastStep, State, advance

_LATENT_UPSCALERS = {"latent": "bilinear", "latent_nearest": "nearest-exact", "latent_bicubic": "bicubic"}


class SamplingLoop:
    def __init__(self, model: Model, stages: Stages, events: Events, embeddings_dir: str | None) -> None:
        self._model, self._stages, self._events, self._embeddings_dir = model, stages, events, embeddings_dir
        self._noises = NoiseSource(), NoiseSource()  # a hires pass starts from the same seeds again
        self.embeddings: list[set[Path]] = []  # those that each picture of the last batch used
        self._previewer = Previewer(model.spec.vae.latent_channels)
        self._previewed: Sequence[int] = ()  # the places of this batch, if its request wants previews

    def latents(self, request: Request, places: Sequence[int]) -> Tensor:
        """Return the final latents for these places of a resolved request, on the host."""
        items, spec = [request.items[place] for place in places], self._model.spec
        self.embeddings = [set() for _ in items]
        self._previewed, x = places if request.previews else (), None
        for course, source in zip(plan_courses(request.settings, self._model), self._noises, strict=False):
            guidance = Guidance(items, course, self._model, self._stages, self._embeddings_dir)
            if self._embeddings_dir:
                self.embeddings = [used | guidance.embeddings(n) for n, used in enumerate(self.embeddings)]
            width, height = (side // spec.vae.factor for side in course.settings.size)
            draw = source.start(request, places, (spec.vae.latent_channels, height, width), self._draws(course, x))
            x = self._first_latent(course, guidance, draw, None if x is None else self._enlarged(x, course, draw))
            if rows := course.rows:
                if course.noise_scale is None:  # the noise may be a step ahead of the first row; keep its variance
                    x = x * (math.hypot(1, rows[0].sigma) / math.hypot(1, course.start_sigma))
                x = require_finite(self.sample(course, guidance, x, draw)) / math.hypot(1, rows[-1].sigma_next)
        assert x is not None
        return x

    def decode(self, latents: Tensor) -> list[Image.Image]:
        pictures = []
        for latent in latents:
            decoded = self._stages.run("vae_decode", latent[None] / self._model.spec.scale_factor)[0]
            pictures.append(to_picture(decoded))
            if self._previewed:
                self._previewer.learn(latent, decoded)
        return pictures

    def _draws(self, course: Course, earlier: Tensor | None) -> int:
        """How many noises a batch takes from a seed stream."""
        settings = course.settings
        is_enlarged = earlier is not None and settings.hires_upscaler not in _LATENT_UPSCALERS
        always = SAMPLERS[str(settings.sampler)].draws_every_step
        first = 1 + (settings.init_image is not None or is_enlarged) + self._model.spec.inpainting
        return first + sum(always or row.noise > 0 for row in course.rows)

    def _enlarged(self, x: Tensor, course: Course, draw: Draw) -> Tensor:
        """To cover the course's size, and cropped to it."""
        upscaler, factor = course.settings.hires_upscaler, self._model.spec.vae.factor
        width, height = (side // factor for side in course.settings.size)
        zoom = max(height / x.shape[2], width / x.shape[3])
        tall, wide = (round(zoom * side) for side in x.shape[2:]) if course.settings.hires_size else (height, width)
        top, left = (tall - height) // 2, (wide - width) // 2
        if upscaler in _LATENT_UPSCALERS:
            x = nn.functional.interpolate(x, (tall, wide), mode=_LATENT_UPSCALERS[upscaler])
            return x[..., top : top + height, left : left + width]
        size, resampling = (wide * factor, tall * factor), Image.Resampling[upscaler.upper()]
        pixels = torch.cat([to_tensor(picture, size, resampling) for picture in self.decode(x)])
        pixels = pixels.narrow(2, top * factor, height * factor).narrow(3, left * factor, width * factor)
        return self._encode(pixels * 2 - 1, draw())

    def _first_latent(self, course: Course, guidance: Guidance, draw: Draw, known: Tensor | None) -> Tensor:
        """Also give the guidance what inpainting needs."""
        settings, spec = course.settings, self._model.spec
        pixels, mask = input_pixels(settings)
        if settings.init_image is not None:
            known = self._encode(pixels, draw())
        noise = draw()
        small_mask = mask[..., :: spec.vae.factor, :: spec.vae.factor].repeat(len(noise), 1, 1, 1)
        if spec.inpainting:
            channels = torch.cat([small_mask, self._encode(pixels * (1 - mask), draw())], 1)
            guidance.inpainting = {"extra_channels": channels}
        elif known is not None and settings.mask is not None:
            guidance.inpainting = {"keep": 1 - small_mask, "known": known, "known_noise": noise}
        if course.noise_scale is not None or known is None:
            return noise * (course.noise_scale or 1)
        return known + course.start_sigma * noise

    def _encode(self, pixels: Tensor, noise: Tensor) -> Tensor:
        mean, log_variance = require_finite(self._stages.run_singly("vae_encode", pixels)).chunk(2, 1)
        return (mean + (log_variance.clamp(-30, 20) / 2).exp() * noise) * self._model.spec.scale_factor

    def sample(self, course: Course, guidance: Guidance, x: Tensor, draw: Draw) -> Tensor:
        """Take a latent on the host from the first row's noise level to the last one's."""
        stages, rows = self._stages, course.rows
        upload, on_host = stages.device("unet_step").upload, stages.solves_on_host
        place: Callable[[Tensor], Tensor] = Tensor.contiguous if on_host else lambda tensor: upload(tensor.contiguous())
        forecast: Callable[..., State] = ForecastStep()
        if not on_host and any(row.forecast is not None for row in rows):
            forecast = stages.enter("forecast_step")
        # Uploaded one by one: on a lazy device, each new index into a table would compile again.
        table = [place(self._coefficients(course, call)) for call in range(len(rows))]
        x, history, silence = place(x), place(torch.zeros(3, *x.shape)), place(torch.zeros(x.shape))
        total, host_held, estimates = course.rows_before + len(rows) + course.rows_after, None, list[Tensor]()
        groups = itertools.groupby(range(len(rows)), lambda n: (course.is_refined(n), bool(guidance.at(n).hints)))
        for (is_refined, has_hints), calls in groups:
            if host_held and is_refined:  # so that the refiner isn't blamed for the first model's overflow
                require_finite(x.cpu())
            step = stages.enter("refiner_step" if is_refined else "unet_step", has_hints)
            with step.unchanging():
                for call in calls:
                    if (wanted := guidance.at(call)) is not host_held:
                        host_held, held = wanted, wanted.mapped(lambda _, tensor: upload(tensor.contiguous()))
                    self._events.send(StepsDone(course.rows_before + call, total))
                    state = (x, history, place(draw()) if rows[call].noise else silence, table[call])
                    if rows[call].forecast is not None:
                        x, history, _ = forecast(wanted if on_host else held, *state, *estimates)
                        continue
                    if on_host:
                        x, history, clean = advance(wanted, *state, step(held, upload(x), upload(table[call])).cpu())
                    else:
                        x, history, clean = step(held, *state)
                    estimates = [*estimates[-1:], clean]
                    if self._previewed and self._previewer.is_due():
                        shown = zip(self._previewed, self._previewer.pictures(clean.cpu()), strict=True)
                        self._events.send(Previewed(dict(shown)))
        self._events.send(StepsDone(course.rows_before + len(rows), total))
        return x.cpu()

    def _coefficients(self, course: Course, call: int) -> Tensor:
        model = self._model.refiner if self._model.refiner and course.is_refined(call) else self._model
        return torch.tensor(course.rows[call].coefficients(model.spec.prediction), dtype=torch.float32)
