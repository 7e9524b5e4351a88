"""Translates A1111's samplers, schedulers, upscalers and denoising strength into our settings.

The server, prompt files, `--compare` and `--from-png` share this translation, so that they draw the same picture.
The functions that end in `_named` return None for a name that we lack.
"""

from __future__ import annotations

from typing import Any

from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

from .fields import UnknownNameError
from .number_lists import A1111_UNIFORM
from .upscalers import UPSCALERS

AUTOMATIC = "automatic"

# A1111 schedulers whose noise levels equal those of one of our schedules, to within one timestep.
_SAME_SCHEDULES = {
    "sgmuniform": "trailing",
    "polyexponential": "exponential",
}
_SCHEDULES = {AUTOMATIC: AUTOMATIC, **_SAME_SCHEDULES} | {
    text: name for name, label in SCHEDULES.items() for text in (name.replace("_", " "), label.lower())
}
# A1111's other names for our samplers, and ComfyUI's.
_OTHER_SAMPLER_NAMES = {
    **dict.fromkeys(("k_euler_ancestral", "euler_ancestral"), "euler_a"),
    **dict.fromkeys(("k_dpm_2", "dpm_2"), "dpm2"),
    **dict.fromkeys(("k_dpm_2_a", "dpm_2_ancestral"), "dpm2_a"),
    "dpmpp_2s_ancestral": "dpmpp_2s_a",
    "uni_pc": "unipc",
}
_SAMPLERS = _OTHER_SAMPLER_NAMES | {
    text: name for name, sampler in SAMPLERS.items() for text in (name, f"k_{name}", sampler.label.lower())
}
_UPSCALERS = {"latent (antialiased)": "latent", "none": "lanczos"} | {
    label.lower(): name for name, label in UPSCALERS.items()
}


def sampling(sampler_name: str, scheduler: str) -> tuple[str, str | None]:
    """Return our `sampler` and `schedule` settings for A1111's pair of names. An empty scheduler is Automatic.

    As in A1111, a schedule at the end of the sampler's name, as in "DPM++ 2M Karras", overrides the scheduler.
    """
    if (found := sampler_named(sampler_name)) is None:
        raise UnknownNameError("sampler_name", sampler_name, [sampler.label for sampler in SAMPLERS.values()])
    sampler, schedule = found
    if (schedule := schedule or schedule_named(scheduler or AUTOMATIC)) is None:
        raise UnknownNameError("scheduler", scheduler, ["Automatic", *SCHEDULES.values()])
    return sampler, schedule_for(sampler, schedule)


def denoising(strength: Any, is_img2img: bool) -> dict[str, Any]:
    """Return our settings for A1111's denoising strength, which in txt2img is the strength of the hires fix."""
    return {"strength": strength, "img2img_steps": "a1111"} if is_img2img else {"hires_strength": strength}


def sampler_named(label: str) -> tuple[str, str | None] | None:
    """Return our sampler, and the schedule if the label ends in one, as "DPM++ 2M Karras" does."""
    label = label.strip().lower()
    for suffix, schedule in [("", None), *((f" {text}", name) for text, name in _SCHEDULES.items())]:
        if label.endswith(suffix) and (name := _SAMPLERS.get(label.removesuffix(suffix))):
            return name, schedule
    return None


def schedule_named(label: str) -> str | None:
    return _SCHEDULES.get(label.strip().lower().replace("_", " "))


def schedule_for(sampler: str, schedule: str) -> str | None:
    """Return our `schedule` setting for this sampler. None leaves the choice to the model and the sampler."""
    if schedule == AUTOMATIC:
        return SAMPLERS[sampler].a1111_schedule
    # A1111's DDIM, PLMS and UniPC ignore the scheduler, and some clients send Normal as their default.
    is_default = schedule == "uniform" or (schedule == "normal" and SAMPLERS[sampler].own_grid is not None)
    return A1111_UNIFORM if is_default and sampler != "lcm" else schedule


def upscaler_named(label: str) -> str | None:
    return _UPSCALERS.get(label.strip().lower())
