"""The samplers. Each is an entry here, and a function in solvers.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from . import solvers
from .schedule import Grid, Schedule


@dataclass(frozen=True)
class Sampler:
    label: str  # what A1111 calls it, in PNG text and in its API
    rows: Callable[[Grid, float], Iterator[solvers.Row]]  # from a grid and eta
    own_grid: Callable[[Schedule, int], Grid] | None = None  # without one, it can take Karras's
    takes_eta: bool = False
    fixed_eta: float | None = None
    draws_every_step: bool = False  # used or not, as the original does, which moves a seed stream on
    overshoots: bool = False  # in img2img, the original adds one step's worth more noise
    karras_is_assumed: bool = False  # by A1111, when the PNG text names no schedule

    def grid(self, schedule: Schedule, steps: int, karras: bool) -> Grid:
        if self.own_grid:
            return self.own_grid(schedule, steps)
        return schedule.karras(steps) if karras else schedule.uniform(steps)


SAMPLERS = {
    "ddim": Sampler("DDIM", solvers.euler, Schedule.strided, takes_eta=True, draws_every_step=True, overshoots=True),
    "plms": Sampler("PLMS", solvers.plms, Schedule.strided, draws_every_step=True),
    "dpm": Sampler("DPM-Solver++", solvers.dpm_solver, Schedule.continuous),
    "dpmpp_2m": Sampler("DPM++ 2M", solvers.dpmpp_2m, karras_is_assumed=True),
    "euler": Sampler("Euler", solvers.euler),
    "euler_a": Sampler("Euler a", solvers.euler, fixed_eta=1.0, draws_every_step=True),
    "lms": Sampler("LMS", solvers.lms),
}
TAKE_KARRAS = [name for name, sampler in SAMPLERS.items() if not sampler.own_grid]
