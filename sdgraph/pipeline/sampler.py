"""Runs one batch through the sampling loop. Nothing in the loop waits for the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from sdgraph.api.request import Item, Request
from sdgraph.models.model import Model
from sdgraph.reporting.events import Events, Previewed, StepsDone
from sdgraph.sampling.samplers import SAMPLERS

from .conditioning import PassConditioning
from .denoising_pass import DenoisingPass, plan_passes
from .noise import Draw, NoiseSource, StepNoise, brownian_noise, with_variations
from .pixels import input_pixels, require_finite, to_picture, to_tensor
from .preview import Previewer
from .stages import Stages
from .step import ForecastStep, State, advance
from .upscaling import Upscalers

_LATENT_UPSCALERS = {"latent": "bilinear", "latent_nearest": "nearest-exact", "latent_bicubic": "bicubic"}


class SamplingLoop:
    def __init__(
        self, model: Model, stages: Stages, events: Events, embeddings_dir: str | None, upscalers: Upscalers
    ) -> None:
        self._upscalers = upscalers
        self._model, self._stages, self._events, self._embeddings_dir = model, stages, events, embeddings_dir
        self._noises = NoiseSource(), NoiseSource()  # a hires pass starts from the same seeds again
        self.embeddings: list[set[Path]] = []  # the embedding files that each picture of the last batch used
        self._previewer = Previewer(model)
        self._previewed: Sequence[int] = ()  # the indices of this batch's pictures, if its request wants previews

    def latents(self, request: Request, indices: Sequence[int]) -> Tensor:
        """Return the final latents for the pictures at these indices of a resolved request, on the host."""
        items, spec = [request.items[index] for index in indices], self._model.spec
        self.embeddings = [set() for _ in items]
        self._previewed, x = indices if request.previews else (), None
        for denoising, source in zip(plan_passes(request.settings, self._model), self._noises, strict=False):
            if x is not None and request.settings.hires_guidance is not None:
                items = [replace(item, scale=request.settings.hires_guidance) for item in items]
            inputs = PassConditioning(items, denoising, self._model, self._stages, self._embeddings_dir)
            if self._embeddings_dir:
                self.embeddings = [used | inputs.embeddings(n) for n, used in enumerate(self.embeddings)]
            width, height = (side // spec.vae.factor for side in denoising.settings.size)
            shape = (spec.vae.latent_channels, height, width)
            draw = source.start(request, indices, shape, self._count_draws(denoising, x))
            known = None if x is None else self._upscaled(x, denoising, draw)
            x = self._first_latent(items, denoising, inputs, draw, known)
            if steps := denoising.steps:
                # The input picture may have been noised to an earlier step's level. Rescale it to the first step's.
                if denoising.noise_scale is None:
                    x = x * (math.hypot(1, steps[0].sigma) / math.hypot(1, denoising.start_sigma))
                noise = _step_noise(request, indices, shape, denoising, draw)
                x = require_finite(self.sample(denoising, inputs, x, noise)) / math.hypot(1, steps[-1].sigma_next)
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

    def _count_draws(self, denoising: DenoisingPass, earlier: Tensor | None) -> int:
        """Return how many noise tensors a batch draws from a seed stream in this pass."""
        settings = denoising.settings
        is_upscaled = earlier is not None and settings.hires_upscaler not in _LATENT_UPSCALERS
        always = SAMPLERS[str(settings.sampler)].draws_every_step
        first = 1 + (settings.init_image is not None or is_upscaled) + self._model.spec.inpainting
        if denoising.has_brownian_noise:
            return first
        return first + sum(always or step.noise > 0 for step in denoising.steps)

    def _upscaled(self, x: Tensor, denoising: DenoisingPass, draw: Draw) -> Tensor:
        """Upscale the latents until they cover the pass's size, and crop them to it."""
        upscaler, factor = denoising.settings.hires_upscaler, self._model.spec.vae.factor
        width, height = (side // factor for side in denoising.settings.size)
        zoom = max(height / x.shape[2], width / x.shape[3])
        tall, wide = (round(zoom * side) for side in x.shape[2:]) if denoising.settings.hires_size else (height, width)
        top, left = (tall - height) // 2, (wide - width) // 2
        if upscaler in _LATENT_UPSCALERS:
            x = nn.functional.interpolate(x, (tall, wide), mode=_LATENT_UPSCALERS[upscaler])
            return x[..., top : top + height, left : left + width]
        size, before = (wide * factor, tall * factor), denoising.steps_before

        def between_tiles(*_: int) -> None:  # a request can be cancelled at this event
            self._events.send(StepsDone(before, before + len(denoising.steps)))

        pictures = [self._upscalers.enlarge(picture, size, upscaler, between_tiles) for picture in self.decode(x)]
        pixels = torch.cat([to_tensor(picture, size) for picture in pictures])
        pixels = pixels.narrow(2, top * factor, height * factor).narrow(3, left * factor, width * factor)
        return self._encode(pixels * 2 - 1, draw())

    def _first_latent(
        self, items: list[Item], denoising: DenoisingPass, inputs: PassConditioning, draw: Draw, known: Tensor | None
    ) -> Tensor:
        """Return the latent that the pass starts from, and set `inputs.inpainting`. `known` is an earlier result."""
        settings, spec = denoising.settings, self._model.spec
        pixels, mask = input_pixels(settings)
        if settings.init_image is not None:
            known = self._encode(pixels, draw())
        noise = with_variations(draw(), items)
        small_mask = mask[..., :: spec.vae.factor, :: spec.vae.factor].repeat(len(noise), 1, 1, 1)
        if spec.inpainting:
            channels = torch.cat([small_mask, self._encode(pixels * (1 - mask), draw())], 1)
            inputs.inpainting = {"extra_channels": channels}
        elif known is not None and settings.mask is not None:
            inputs.inpainting = {"keep": 1 - small_mask, "known": known, "known_noise": noise}
        if denoising.noise_scale is not None or known is None:
            return noise * (denoising.noise_scale or 1)
        return known + denoising.start_sigma * noise

    def _encode(self, pixels: Tensor, noise: Tensor) -> Tensor:
        mean, log_variance = require_finite(self._stages.run_singly("vae_encode", pixels)).chunk(2, 1)
        return (mean + (log_variance.clamp(-30, 20) / 2).exp() * noise) * self._model.spec.scale_factor

    def sample(self, denoising: DenoisingPass, inputs: PassConditioning, x: Tensor, noise: StepNoise) -> Tensor:
        """Run all of a pass's steps. The given latent and the returned one are on the CPU."""
        stages, steps = self._stages, denoising.steps
        upload, on_host = stages.device("unet_step").upload, stages.solves_on_host
        to_solver: Callable[[Tensor], Tensor] = (
            Tensor.contiguous if on_host else lambda tensor: upload(tensor.contiguous())
        )
        forecast: Callable[..., State] = ForecastStep()
        if not on_host and any(step.forecast is not None for step in steps):
            forecast = stages.enter("forecast_step")
        # Each step's coefficients are their own tensor: on a lazy device, each new index into one would compile again.
        coefficients = [to_solver(self._coefficients(denoising, call)) for call in range(len(steps))]
        x, history, no_noise = to_solver(x), to_solver(torch.zeros(3, *x.shape)), to_solver(torch.zeros(x.shape))
        total, uploaded, estimates = denoising.steps_before + len(steps) + denoising.steps_after, None, list[Tensor]()
        groups = itertools.groupby(range(len(steps)), lambda n: (denoising.is_refined(n), bool(inputs.at(n).hints)))
        for (is_refined, has_hints), calls in groups:
            if uploaded and is_refined:  # else the base model's overflow would be reported as the refiner's
                require_finite(x.cpu())
            run_step = stages.enter("refiner_step" if is_refined else "unet_step", has_hints)
            with run_step.unchanging():
                for call in calls:
                    if (conditioning := inputs.at(call)) is not uploaded:
                        uploaded = conditioning
                        on_device = conditioning.mapped(lambda _, tensor: upload(tensor.contiguous()))
                    self._events.send(StepsDone(denoising.steps_before + call, total))
                    added = to_solver(noise(steps[call])) if steps[call].noise else no_noise
                    state = (x, history, added, coefficients[call])
                    if steps[call].forecast is not None:
                        x, history, _ = forecast(conditioning if on_host else on_device, *state, *estimates)
                        continue
                    if on_host:
                        out = run_step(on_device, upload(x), upload(coefficients[call])).cpu()
                        x, history, clean = advance(conditioning, *state, out)
                    else:
                        x, history, clean = run_step(on_device, *state)
                    estimates = [*estimates[-1:], clean]
                    if self._previewed and self._previewer.is_due():
                        shown = zip(self._previewed, self._previewer.pictures(clean.cpu()), strict=True)
                        self._events.send(Previewed(dict(shown)))
        self._events.send(StepsDone(denoising.steps_before + len(steps), total))
        return x.cpu()

    def _coefficients(self, denoising: DenoisingPass, call: int) -> Tensor:
        model = self._model.refiner if self._model.refiner and denoising.is_refined(call) else self._model
        return torch.tensor(denoising.steps[call].coefficients(model.spec.prediction), dtype=torch.float32)


def _step_noise(
    request: Request, indices: Sequence[int], shape: tuple[int, ...], denoising: DenoisingPass, draw: Draw
) -> StepNoise:
    if denoising.has_brownian_noise and any(step.noise for step in denoising.steps):
        return brownian_noise(request, indices, shape, denoising.sigma_range)
    return lambda _: draw()
