"""The way from noise to a picture, planned on the host: one course, or two with a hires fix."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sdgraph.api.prompt_editing import Timeline
from sdgraph.api.request import MOST_STEPS, Settings
from sdgraph.models.model import Model
from sdgraph.sampling.forecast import with_forecasts
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import Grid, Schedule
from sdgraph.sampling.solvers import SolverStep


@dataclass(frozen=True)
class Course:
    settings: Settings  # with this course's size
    rows: list[SolverStep]  # one for each UNet call
    start_sigma: float  # the first latent's noise level,
    noise_scale: float | None  # and its scale, if it is pure noise
    timeline: Timeline
    refined: int = 0  # how many of the last rows are the refiner's
    rows_before: int = 0  # these two are for the progress
    rows_after: int = 0

    def spans(self, call: int, start: float, end: float) -> bool:
        """Whether a call lies wholly within these fractions of the course."""
        return start <= call / len(self.rows) and (call + 1) / len(self.rows) <= end

    def is_refined(self, call: int) -> bool:
        return call >= len(self.rows) - self.refined


def plan_courses(settings: Settings, model: Model) -> list[Course]:
    schedule = Schedule(model.schedule, is_sdxl=model.spec.family == "sdxl")
    courses = [_first(settings, schedule)]
    if settings.hires_scale:
        first = courses[0]
        second = _hires(settings, schedule, model.spec.vae.factor, first.timeline.steps)
        courses = [replace(first, rows_after=len(second.rows)), replace(second, rows_before=len(first.rows))]
    if settings.refiner_start is not None:
        cutoff = round(model.spec.timesteps * (1 - settings.refiner_start))
        courses[-1] = replace(courses[-1], refined=sum(row.timestep < cutoff for row in courses[-1].rows))
    return courses


def _first(settings: Settings, schedule: Schedule) -> Course:
    sampler = SAMPLERS[str(settings.sampler)]
    whole = sampler.grid(schedule, settings.steps, settings.schedule)
    timeline = Timeline(settings.steps * sampler.calls_per_step)
    as_a1111 = settings.img2img_steps == "a1111"
    if settings.strength is None or (settings.strength == 1 and settings.mask is not None and not as_a1111):
        return replace(_along(whole, settings, timeline), noise_scale=whole.noise_scale)
    taken = int(settings.strength * settings.steps)
    if as_a1111:  # only its k-diffusion samplers take the extra step
        share = int(min(settings.strength, 0.999) * settings.steps)
        taken = share + 1 if sampler.takes_karras and settings.sampler != "unipc" else max(share, 1)
    grid = whole.last(taken)
    course = _along(grid, settings, timeline)
    if course.rows and sampler.overshoots and settings.schedule is None:
        return replace(course, start_sigma=float(whole.last(len(grid.timesteps) + 1).sigmas[0]))
    return course


def _hires(settings: Settings, schedule: Schedule, factor: int, steps_before: int) -> Course:
    """As in A1111, it takes all of its steps, as the end of a longer schedule."""
    sampler, strength = SAMPLERS[str(settings.sampler)], settings.hires_strength
    steps = settings.hires_steps or settings.steps
    longer = int(steps / min(strength, 0.999)) if steps < strength * MOST_STEPS else MOST_STEPS
    whole = sampler.grid(schedule, longer, settings.schedule)
    taken = steps if steps < strength * MOST_STEPS else int(strength * longer)
    if isinstance(settings.schedule, tuple):  # a list can't be made longer
        taken = int(strength * len(settings.schedule))
    width, height = settings.final_size(factor)
    timeline = Timeline(steps * sampler.calls_per_step, steps_before)
    return _along(whole.last(taken), replace(settings, width=width, height=height), timeline)


def _along(grid: Grid, settings: Settings, timeline: Timeline) -> Course:
    sampler = SAMPLERS[str(settings.sampler)]
    rows = list(sampler.solver(grid, sampler.fixed_eta or settings.eta))
    start_sigma = float(grid.sigmas[0]) if rows else 0.0
    return Course(settings, with_forecasts(rows) if settings.fast else rows, start_sigma, None, timeline)
