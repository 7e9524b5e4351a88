"""Plans a request's denoising passes on the CPU. A pass is one run of the sampler; a hires fix adds a second."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from sdgraph.api.prompt_editing import Timeline
from sdgraph.api.request import MOST_STEPS, Settings
from sdgraph.models.model import Model
from sdgraph.sampling.forecast import with_forecasts
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import Grid, Schedule
from sdgraph.sampling.solvers import SolverStep


@dataclass(frozen=True)
class DenoisingPass:
    settings: Settings  # with this pass's size
    steps: list[SolverStep]  # the step coefficients for each UNet call
    start_sigma: float  # the first latent's noise level
    noise_scale: float | None  # the first latent's standard deviation, if it is pure noise
    timeline: Timeline
    sigma_range: tuple[float, float]  # the lowest and highest level of the full schedule, which Brownian noise spans
    refiner_steps: int = 0  # the refiner takes this many of the last calls
    steps_before: int = 0  # the calls in earlier and in later passes, for reporting progress
    steps_after: int = 0

    def spans(self, call: int, start: float, end: float) -> bool:
        """Whether a call lies wholly within these fractions of the pass."""
        return start <= call / len(self.steps) and (call + 1) / len(self.steps) <= end

    @property
    def has_brownian_noise(self) -> bool:
        return SAMPLERS[str(self.settings.sampler)].is_brownian and self.settings.sde_noise == "brownian"

    def is_refined(self, call: int) -> bool:
        return call >= len(self.steps) - self.refiner_steps


def plan_passes(settings: Settings, model: Model) -> list[DenoisingPass]:
    schedule = Schedule(model.schedule, is_sdxl=model.spec.family == "sdxl")
    passes = [_first_pass(settings, schedule)]
    if settings.hires_scale:
        first = passes[0]
        second = _hires_pass(settings, schedule, model.spec.vae.factor, first.timeline.steps)
        passes = [replace(first, steps_after=len(second.steps)), replace(second, steps_before=len(first.steps))]
    if settings.refiner_start is not None:
        cutoff = round(model.spec.timesteps * (1 - settings.refiner_start))
        # The refiner stays once it has taken over, even if Restart goes back to a higher timestep.
        before = itertools.takewhile(lambda step: step.timestep >= cutoff, passes[-1].steps)
        passes[-1] = replace(passes[-1], refiner_steps=len(passes[-1].steps) - len(list(before)))
    return passes


def _first_pass(settings: Settings, schedule: Schedule) -> DenoisingPass:
    sampler = SAMPLERS[str(settings.sampler)]
    full_schedule = sampler.grid(schedule, settings.step_count, settings.schedule, settings.penultimate_sigma)
    timeline = Timeline(settings.step_count * sampler.calls_per_step)
    as_a1111 = settings.img2img_steps == "a1111"
    if settings.strength is None or (settings.strength == 1 and settings.mask is not None and not as_a1111):
        denoising = _pass_over(full_schedule, len(full_schedule.timesteps), settings, timeline)
        return replace(denoising, noise_scale=full_schedule.noise_scale)
    taken = int(settings.strength * settings.step_count)
    if as_a1111:  # A1111's k-diffusion samplers take one step more than its others
        share = int(min(settings.strength, 0.999) * settings.step_count)
        taken = share + 1 if sampler.takes_karras and settings.sampler != "unipc" else max(share, 1)
    denoising = _pass_over(full_schedule, taken, settings, timeline)
    if denoising.steps and sampler.overshoots and settings.schedule is None:
        return replace(denoising, start_sigma=float(full_schedule.last(taken + 1).sigmas[0]))
    return denoising


def _hires_pass(settings: Settings, schedule: Schedule, factor: int, earlier_steps: int) -> DenoisingPass:
    """As in A1111, a hires pass runs its full number of steps, which are the last ones of a longer schedule."""
    sampler, strength = SAMPLERS[str(settings.sampler)], settings.hires_strength
    steps = settings.hires_steps or settings.step_count
    longer = int(steps / min(strength, 0.999)) if steps < strength * MOST_STEPS else MOST_STEPS
    full_schedule = sampler.grid(schedule, longer, settings.schedule, settings.penultimate_sigma)
    taken = steps if steps < strength * MOST_STEPS else int(strength * longer)
    if isinstance(settings.schedule, tuple):  # a list of sigmas can't be made longer
        taken = int(strength * len(settings.schedule))
    width, height = settings.final_size(factor)
    timeline = Timeline(steps * sampler.calls_per_step, earlier_steps)
    return _pass_over(full_schedule, taken, replace(settings, width=width, height=height), timeline)


def _pass_over(full_schedule: Grid, taken: int, settings: Settings, timeline: Timeline) -> DenoisingPass:
    """Plan a pass over the schedule's last `taken` steps."""
    sampler, grid = SAMPLERS[str(settings.sampler)], full_schedule.last(taken)
    steps = list(sampler.solver(grid, sampler.fixed_eta or settings.eta))
    start_sigma = float(grid.sigmas[0]) if steps else 0.0
    steps = with_forecasts(steps) if settings.fast else steps
    sigma_range = float(full_schedule.sigmas[-2]), float(full_schedule.sigmas[0])
    return DenoisingPass(settings, steps, start_sigma, None, timeline, sigma_range)
