"""Gives one of diffusers' flow pipelines the scheduler for a request's sampler, schedule and shift."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import FlowMatchEulerDiscreteSchedulerOutput
from torch import Tensor

from sdgraph.api.request import Settings
from sdgraph.sampling.flow import FLOW_SOLVERS
from sdgraph.sampling.schedule import Grid, beta_fractions

_FLOW, _H3, _UNIPC = "FlowMatchEulerDiscreteScheduler", "MiniMaxH3Scheduler", "UniPCMultistepScheduler"
_NAMES = ("scheduler", "audio_scheduler")
_NOISE_SEED_OFFSET = 1  # on a CPU, ComfyUI draws the noise that a sampler adds from the picture's seed plus this


class Schedulers:
    """Holds the schedulers that a pipeline came with, and replaces them for each request."""

    def __init__(self, pipeline: Any, distilled_sigmas: Sequence[float] = ()) -> None:
        self._own = {name: getattr(pipeline, name) for name in _NAMES if hasattr(pipeline, name)}
        self._distilled_sigmas, first = distilled_sigmas, pipeline.scheduler
        self.kind = type(first).__name__
        self.is_flow = self.kind in (_FLOW, _H3) or (self.kind == _UNIPC and first.config.use_flow_sigmas)
        self.takes_schedules = self.is_flow and self.kind != _H3
        self._has_unipc = self.is_flow and type(pipeline).__name__.startswith("Wan")
        self._takes_samplers = self.is_flow and getattr(pipeline, "takes_samplers", True)

    @property
    def samplers(self) -> tuple[str, ...]:
        """The first is the one that the pipeline's own scheduler is."""
        if not self._takes_samplers:
            return ("euler",) if self.kind.endswith("EulerDiscreteScheduler") else ()
        own = "unipc" if self.kind == _UNIPC else "euler"
        return tuple(dict.fromkeys([own, "euler", *FLOW_SOLVERS, *["unipc"] * self._has_unipc]))

    def install(self, pipeline: Any, settings: Settings, seeds: Sequence[int]) -> None:
        if not self.is_flow:
            return
        sigmas, shift = _chosen_sigmas(settings), settings.shift
        if sigmas is None and shift is None and settings.step_count == len(self._distilled_sigmas):
            sigmas, shift = list(self._distilled_sigmas), 1.0
        generators = [torch.Generator().manual_seed(seed + _NOISE_SEED_OFFSET) for seed in seeds]

        def noise(like: Tensor) -> Tensor:
            rows = like.chunk(len(generators))  # one for each picture
            drawn = [torch.randn(one.shape, generator=source) for one, source in zip(rows, generators, strict=True)]
            return torch.cat(drawn).to(like.device)

        for name, own in self._own.items():
            kind, config = self._converted(own, str(settings.sampler), shift if name == "scheduler" else None)
            if solver := FLOW_SOLVERS.get(str(settings.sampler)):
                kind = _with_solver(kind, solver, noise)
            # Wan's pipeline passes no noise levels, and the Euler scheduler's own would be shifted twice at the end.
            if self.takes_schedules and (sigmas or (self._has_unipc and settings.sampler != "unipc")):
                kind = _with_sigmas(kind, sigmas or _evenly_spaced(settings.step_count))
            setattr(pipeline, name, kind.from_config(config))

    def _converted(self, own: Any, sampler: str, shift: float | None) -> tuple[Any, dict[str, Any]]:
        """Return the class of diffusers' scheduler to start from, and its configuration."""
        config = {key: value for key, value in own.config.items() if not key.startswith("_")}
        if self.kind == _H3:
            return type(own), config | {"shift": shift or config["shift"]}
        fixed = shift or config["flow_shift" if self.kind == _UNIPC else "shift"]
        if sampler == "unipc":
            flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": fixed}
            return getattr(diffusers, _UNIPC), (config if self.kind == _UNIPC else {}) | flow
        if shift or self.kind == _UNIPC:  # a fixed shift also replaces one that depends on the picture's size
            return getattr(diffusers, _FLOW), {"shift": fixed, "num_train_timesteps": config["num_train_timesteps"]}
        return type(own), config


def _evenly_spaced(steps: int) -> list[float]:
    return np.linspace(1, 1 / steps, steps).tolist()


def _chosen_sigmas(settings: Settings) -> list[float] | None:
    """The noise levels before the scheduler shifts them. Evenly spaced ones are ComfyUI's "simple" schedule."""
    if settings.schedule is None:
        return None
    if isinstance(settings.schedule, tuple):
        return list(settings.schedule)
    steps = settings.step_count
    return beta_fractions(steps).tolist() if settings.schedule == "beta" else _evenly_spaced(steps)


def _with_sigmas(kind: Any, chosen: list[float]) -> Any:
    """Some pipelines, such as Wan's, have no keyword for the noise levels. So the scheduler is given them here."""

    def set_timesteps(
        self: Any, num_inference_steps: Any = None, device: Any = None, sigmas: Any = None, mu: Any = None
    ) -> None:
        kind.set_timesteps(self, device=device, sigmas=np.array(chosen), mu=mu)

    return type(kind.__name__, (kind,), {"set_timesteps": set_timesteps, "__module__": kind.__module__})


def _with_solver(kind: Any, solver: Callable[..., Any], noise: Callable[[Tensor], Tensor]) -> Any:
    """Keep the scheduler's noise levels and its count of steps, and replace its Euler update."""
    towards_clean = 1 if kind.__name__ == _H3 else -1  # H3 predicts the velocity with the other sign

    def step(self: Any, model_output: Tensor, timestep: Any, sample: Tensor, *args: Any, **options: Any) -> Any:
        euler = kind.step(self, model_output, timestep, sample, *args, **options)[0]
        if "_remaining" not in vars(self):  # the first step, which in img2img is not that of the first noise level
            sigmas = self.sigmas[self.step_index - 1 :].cpu().double().numpy()
            grid = Grid(timesteps=sigmas[:-1], sigmas=sigmas, noise_scale=1.0)
            self._remaining, self._estimates = list(solver(grid, eta=0.0)), []
        # A row has the weights of the latent (`x`), of fresh noise, and of the estimates, newest first (`history`).
        row, latent = self._remaining.pop(0), sample.float()
        clean = latent + towards_clean * float(self.sigmas[self.step_index - 1]) * model_output.float()
        self._estimates = [clean, *self._estimates[:2]]
        result = float(row.x) * latent + (float(row.noise) * noise(latent) if row.noise else 0)
        for weight, estimate in zip(row.history, self._estimates, strict=False):
            result += float(weight) * estimate
        result = result.to(euler.dtype)
        return FlowMatchEulerDiscreteSchedulerOutput(result) if options.get("return_dict", True) else (result,)

    return type(kind.__name__, (kind,), {"step": step, "__module__": kind.__module__})
