"""The samplers. Each is an entry here, and a function in solvers.py, multistep.py or midpoint.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from . import midpoint, multistep, solvers
from .schedule import Grid, Schedule


@dataclass(frozen=True)
class Sampler:
    label: str  # what A1111 calls it, in PNG text and in its API
    solver: Callable[[Grid, float], Iterator[solvers.SolverStep]]  # takes a grid and eta
    own_grid: Callable[[Schedule, int], Grid] | None = None  # used if no schedule is named; None means uniform
    takes_karras: bool = True  # whether `--karras` is allowed; `--schedule karras` always is
    takes_eta: bool = False
    fixed_eta: float | None = None
    calls_per_step: int = 1
    # Draws noise even if it is unused, as the original does, so that a seed stream stays in step.
    draws_every_step: bool = False
    overshoots: bool = False  # in img2img, the original adds one step's worth more noise
    a1111_schedule: str | None = None  # what A1111 means by Automatic, if it isn't our default
    is_brownian: bool = False  # its noise comes from a Brownian tree, as in k-diffusion
    discards_penultimate: bool = False  # as in A1111, it plans one more step, and leaves out the last sigma above 0

    def grid(
        self, schedule: Schedule, steps: int, chosen: str | tuple[float, ...] | None, penultimate: str = "auto"
    ) -> Grid:
        """`chosen` is a name from SCHEDULES, or sigmas. `penultimate` is the setting `penultimate_sigma`."""
        if isinstance(chosen, tuple):
            grid = schedule.listed(chosen)
        else:
            plan = getattr(Schedule, chosen) if chosen else self.own_grid or Schedule.uniform
            discards = self.discards_penultimate if penultimate == "auto" else penultimate == "discard"
            grid = plan(schedule, steps + 1).without_penultimate_sigma() if discards else plan(schedule, steps)
        # The samplers with a grid of their own were defined on latents of unit variance.
        return replace(grid.with_unit_variance() if self.own_grid else grid, schedule=schedule)


_TWO_CALLS: dict[str, Any] = {"calls_per_step": 2, "a1111_schedule": "karras"}
_MULTISTEP_SDE: dict[str, Any] = {"fixed_eta": 1.0, "is_brownian": True, "a1111_schedule": "exponential"}


SAMPLERS = {
    "ddim": Sampler(
        "DDIM", solvers.euler, Schedule.strided, False, takes_eta=True, draws_every_step=True, overshoots=True
    ),
    "plms": Sampler("PLMS", solvers.plms, Schedule.strided, False, draws_every_step=True),
    "dpm": Sampler("DPM-Solver++", multistep.dpm_solver, Schedule.continuous, False),
    "dpmpp_2m": Sampler("DPM++ 2M", multistep.dpmpp_2m, a1111_schedule="karras"),
    "dpmpp_2m_sde": Sampler("DPM++ 2M SDE", multistep.dpmpp_2m_sde, **_MULTISTEP_SDE),
    "dpmpp_2m_sde_heun": Sampler("DPM++ 2M SDE Heun", multistep.dpmpp_2m_sde_heun, **_MULTISTEP_SDE),
    "dpmpp_3m_sde": Sampler("DPM++ 3M SDE", multistep.dpmpp_3m_sde, discards_penultimate=True, **_MULTISTEP_SDE),
    "dpmpp_sde": Sampler("DPM++ SDE", midpoint.dpmpp_sde, fixed_eta=1.0, is_brownian=True, **_TWO_CALLS),
    "dpmpp_2s_a": Sampler("DPM++ 2S a", midpoint.dpmpp_2s_ancestral, fixed_eta=1.0, **_TWO_CALLS),
    "dpm2": Sampler("DPM2", midpoint.dpm2, discards_penultimate=True, **_TWO_CALLS),
    "dpm2_a": Sampler("DPM2 a", midpoint.dpm2, fixed_eta=1.0, discards_penultimate=True, **_TWO_CALLS),
    "er_sde": Sampler("ER SDE", multistep.er_sde, fixed_eta=1.0),
    "euler": Sampler("Euler", solvers.euler),
    "euler_a": Sampler("Euler a", solvers.euler, fixed_eta=1.0, draws_every_step=True),
    "heun": Sampler("Heun", solvers.heun, calls_per_step=2),
    "lcm": Sampler("LCM", solvers.lcm, Schedule.distilled),
    "lms": Sampler("LMS", solvers.lms),
    "res_multistep": Sampler("Res Multistep", multistep.res_multistep),
    "restart": Sampler("Restart", solvers.restart, **_TWO_CALLS),
    "unipc": Sampler("UniPC", multistep.unipc, Schedule.rounded),
}
TAKE_KARRAS = [name for name, sampler in SAMPLERS.items() if sampler.takes_karras]
