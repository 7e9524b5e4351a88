"""Runs one batch through the sampling loop. Nothing in the loop waits for the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sdgraph.api.request import Request, Settings
from sdgraph.models.model import Model
from sdgraph.reporting.events import Events, StepsDone
from sdgraph.sampling.forecast import with_forecasts
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import Schedule
from sdgraph.sampling.solvers import Row

from .conditioning import condition
from .noise import Draw, NoiseSource
from .stages import Stages
from .step import Conditioning, ForecastStep, State, advance


class NotFiniteError(ArithmeticError):
    """The stage that ran last gave NaN or infinity."""


def require_finite(tensor: Tensor) -> Tensor:
    if not bool(tensor.isfinite().all()):
        raise NotFiniteError
    return tensor


class SamplingLoop:
    def __init__(self, model: Model, stages: Stages, events: Events) -> None:
        self._model, self._stages, self._events = model, stages, events
        self._noise = NoiseSource()

    def latents(self, request: Request, places: Sequence[int]) -> Tensor:
        """Return the final latents for these places of a resolved request, on the host."""
        settings, spec = request.settings, self._model.spec
        held = condition([request.items[place] for place in places], settings, spec, self._stages.encode_text)
        require_finite(held.context)
        rows, start_sigma, noise_scale = self._plan(settings)
        always_draws = SAMPLERS[str(settings.sampler)].draws_every_step
        first_draws = 1 + (settings.init_image is not None) + spec.inpainting
        shape = (spec.vae.latent_channels, settings.size[1] // spec.vae.factor, settings.size[0] // spec.vae.factor)
        draw = self._noise.start(request, places, shape, first_draws + always_draws * len(rows))
        x, held = self._first_latent(settings, held, draw, start_sigma, noise_scale)
        if not rows:
            return x
        if noise_scale is None:  # the noise may be a step ahead of the first row; keep its variance
            x = x * (math.hypot(1, rows[0].sigma) / math.hypot(1, start_sigma))
        x = self.sample(rows, held, x, draw)
        return require_finite(x) / math.hypot(1, rows[-1].sigma_next)

    def _plan(self, settings: Settings) -> tuple[list[Row], float, float | None]:
        """Return the rows, the first latent's noise level, and its scale if it is pure noise."""
        sampler = SAMPLERS[str(settings.sampler)]
        schedule = Schedule(self._model.alphas_cumprod, whole_timesteps=self._model.spec.family == "sdxl")
        grid = whole = sampler.grid(schedule, settings.steps, settings.karras)
        from_noise = settings.strength is None or (settings.strength == 1 and settings.mask is not None)
        if not from_noise:
            grid = whole.last(int((settings.strength or 0) * settings.steps))
        rows = list(sampler.rows(grid, sampler.fixed_eta or settings.eta))
        start_sigma = float(grid.sigmas[0]) if rows else 0.0
        if rows and not from_noise and sampler.overshoots:
            start_sigma = float(whole.last(len(grid.timesteps) + 1).sigmas[0])
        return with_forecasts(rows) if settings.fast else rows, start_sigma, whole.noise_scale if from_noise else None

    def _first_latent(
        self, settings: Settings, held: Conditioning, draw: Draw, sigma: float, noise_scale: float | None
    ) -> tuple[Tensor, Conditioning]:
        """Also return the conditioning with what inpainting needs."""
        spec = self._model.spec
        pixels, mask = _pixels(settings)
        known = self._encode(pixels, draw()) if settings.init_image is not None else None
        noise = draw()
        small_mask = mask[..., :: spec.vae.factor, :: spec.vae.factor].repeat(len(noise), 1, 1, 1)
        if spec.inpainting:
            held = held._replace(extra_channels=torch.cat([small_mask, self._encode(pixels * (1 - mask), draw())], 1))
        elif known is not None and settings.mask is not None:
            held = held._replace(keep=1 - small_mask, known=known, known_noise=noise)
        if noise_scale is not None or known is None:
            return noise * (noise_scale or 1), held
        return known + sigma * noise, held

    def _encode(self, pixels: Tensor, noise: Tensor) -> Tensor:
        mean, log_variance = require_finite(self._stages.run_singly("vae_encode", pixels)).chunk(2, 1)
        return (mean + (log_variance.clamp(-30, 20) / 2).exp() * noise) * self._model.spec.scale_factor

    def sample(self, rows: list[Row], host_held: Conditioning, x: Tensor, draw: Draw) -> Tensor:
        """Take a latent on the host from the first row's noise level to the last one's."""
        stages = self._stages
        upload, on_host = stages.device("unet_step").upload, stages.solves_on_host
        place: Callable[[Tensor], Tensor] = Tensor.contiguous if on_host else lambda tensor: upload(tensor.contiguous())
        forecast: Callable[..., State] = ForecastStep()
        if not on_host and any(row.forecast is not None for row in rows):
            forecast = stages.enter("forecast_step")
        step = stages.enter("unet_step")
        held = Conditioning._make(None if tensor is None else upload(tensor.contiguous()) for tensor in host_held)
        solver_held = host_held if on_host else held
        # Uploaded one by one: on a lazy device, each new index into a table would compile again.
        table = [
            place(torch.tensor(row.coefficients(self._model.spec.prediction), dtype=torch.float32)) for row in rows
        ]
        x, history, silence = place(x), place(torch.zeros(3, *x.shape)), place(torch.zeros(x.shape))
        estimates: list[Tensor] = []
        with step.unchanging():
            for done, (row, coefficients) in enumerate(zip(rows, table, strict=True)):
                self._events.send(StepsDone(done, len(rows)))
                state = (x, history, place(draw()) if row.noise else silence, coefficients)
                if row.forecast is not None:
                    x, history, _ = forecast(solver_held, *state, *estimates)
                    continue
                if on_host:
                    x, history, clean = advance(host_held, *state, step(held, upload(x), upload(coefficients)).cpu())
                else:
                    x, history, clean = step(held, *state)
                estimates = [*estimates[-1:], clean]
        self._events.send(StepsDone(len(rows), len(rows)))
        return x.cpu()


def _pixels(settings: Settings) -> tuple[Tensor, Tensor]:
    """The input picture in [-1, 1], and 1 where it is repainted. Without them: grey, and everywhere."""
    width, height = settings.size
    pixels, mask = torch.zeros(1, 1, 1, 1).expand(1, 3, height, width), torch.ones(1, 1, height, width)
    if settings.init_image is not None:
        levels = np.array(settings.init_image.resize(settings.size, Image.Resampling.LANCZOS))
        pixels = torch.from_numpy(levels).permute(2, 0, 1)[None] / 255 * 2 - 1
    if settings.mask is not None:
        mask = torch.from_numpy(np.array(settings.mask.resize(settings.size)) >= 128).float()[None, None]
    return pixels, mask
