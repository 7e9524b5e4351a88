"""A1111's names for samplers, schedules and upscalers, as ours. Each function returns None for one that we lack."""

from __future__ import annotations

from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

from .request import UPSCALERS

AUTOMATIC = "automatic"

# These give the same levels, to within one timestep.
_SAME_SCHEDULES = {
    "normal": "uniform",
    "simple": "trailing",
    "sgmuniform": "trailing",
    "polyexponential": "exponential",
}
_SCHEDULES = {AUTOMATIC: AUTOMATIC, **_SAME_SCHEDULES} | {
    text: name for name, label in SCHEDULES.items() for text in (name, label.lower())
}
_SAMPLERS = {"k_euler_ancestral": "euler_a"} | {
    text: name for name, sampler in SAMPLERS.items() for text in (name, f"k_{name}", sampler.label.lower())
}
_UPSCALERS = {"latent (antialiased)": "latent", "none": "lanczos"} | {
    label.lower(): name for name, label in UPSCALERS.items()
}


def sampler_named(label: str) -> tuple[str, str | None] | None:
    """The sampler, and the schedule that older names end in, as "DPM++ 2M Karras" does."""
    label = label.strip().lower()
    for ending, schedule in [("", None), *((f" {text}", name) for text, name in _SCHEDULES.items())]:
        if label.endswith(ending) and (name := _SAMPLERS.get(label.removesuffix(ending))):
            return name, schedule
    return None


def schedule_named(label: str) -> str | None:
    return _SCHEDULES.get(label.strip().lower().replace("_", " "))


def schedule_for(sampler: str, schedule: str) -> str | None:
    """Our setting. A sampler with timesteps of its own keeps them, unless another spacing is asked for."""
    if schedule == AUTOMATIC:
        return SAMPLERS[sampler].a1111_schedule
    return None if schedule == "uniform" and sampler != "lcm" else schedule


def upscaler_named(label: str) -> str | None:
    return _UPSCALERS.get(label.strip().lower())
