"""What a pipeline can do. Callers ask this, and never which kind of pipeline runs the model. It imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sdgraph._errors import InputError
from sdgraph.formats.families import family_of
from sdgraph.formats.locate import Located
from sdgraph.host.memory_plan import REMEDIES, STREAM_BLOCKS, MemoryPlan, StageRole
from sdgraph.sampling.samplers import SAMPLERS

from .number_lists import A1111_UNIFORM

_FOR_SEPARATE_FILES = frozenset({"text_encoders", "tokenizer", "audio_vae"})
# "All" settings or add-ons doesn't include these.
_ONLY_WHERE_LISTED = _FOR_SEPARATE_FILES | {"reference", "frames", "fps", "shift", "refiner_loras"}


@dataclass(frozen=True)
class Capabilities:
    """The defaults describe sdgraph's own pipeline, which takes all that Stable Diffusion can do."""

    title: str = "sdgraph's own pipeline"  # how error messages name the pipeline
    # The request settings that it takes, or None for all. Beside the fields of `Settings`, these are
    # "negative_prompt", "scale", "variation" and "stream".
    settings: frozenset[str] | None = None
    add_ons: frozenset[str] | None = None  # the add-on fields of `ModelOptions` that it takes, or None for all
    samplers: tuple[str, ...] = tuple(SAMPLERS)
    scheduler: str | None = None  # the class of its diffusers scheduler, if it has one
    schedules: tuple[str, ...] = ()  # the named schedules that such a scheduler can follow
    edits_input: bool = False  # img2img without a mask edits the picture by the prompt, and has no strength
    needs_picture: bool = False  # it only edits or animates pictures, and draws nothing from a prompt alone
    frame_counts: tuple[int, int] = (1, 0)  # a video has a multiple of the first number of frames, plus the second
    fewest_frames: int = 1
    has_fixed_fps: bool = False
    follows_markup: bool = True  # prompt weights, edits, AND and BREAK
    suits_a1111_defaults: bool = True  # False if a request that omits the scale or sampler should get the model's own
    swaps_weights: bool = True  # whether `load_weights` can put another checkpoint into the loaded networks
    memory_remedies: frozenset[str] = REMEDIES
    # Each stage's role, by its name. This is empty until the model is loaded.
    stage_roles: Mapping[str, StageRole] = field(default_factory=dict, hash=False)

    def takes(self, setting: str, value: Any = None) -> bool:
        if setting == "sampler":
            return value in self.samplers
        if setting == "schedule" and self.scheduler and not isinstance(value, tuple):
            return value in (A1111_UNIFORM, "normal", *self.schedules)  # the first two keep the scheduler's timesteps
        return setting not in _ONLY_WHERE_LISTED if self.settings is None else setting in self.settings

    def takes_add_on(self, option: str) -> bool:
        return option not in _ONLY_WHERE_LISTED if self.add_ons is None else option in self.add_ons

    def unsupported(self, flag: str) -> InputError:
        scheduler = f", with its {self.scheduler}," if self.scheduler else ""
        return InputError(f"{self.title}{scheduler} has no {flag}; leave it out")

    def is_denoiser(self, stage: str) -> bool:
        return self.stage_roles.get(stage) is StageRole.DENOISER

    def next_memory_plan(
        self, plan: MemoryPlan, stage: str, batch: int, on_host: bool
    ) -> tuple[MemoryPlan, str] | None:
        """Return the plan to try after `stage` ran out of memory, with a description; or None if nothing can help."""
        if stage == "loading":
            return None
        return plan.next(self.stage_roles.get(stage, StageRole.OTHER), batch, on_host, self.memory_remedies)


# What holds for all of diffusers' own pipelines. A loaded one adds its settings, its scheduler and its stages.
DIFFUSERS = Capabilities(
    title="diffusers' own pipeline",
    settings=frozenset({"prompt_syntax"}),
    add_ons=frozenset({"text_device", "vae_device", "max_memory"}),
    samplers=("euler",),
    follows_markup=False,
    suits_a1111_defaults=False,
    swaps_weights=False,
    memory_remedies=REMEDIES - {"slice attention"} | {STREAM_BLOCKS},
)


def capabilities_of(located: Located) -> Capabilities:
    """Return what is known of a model's pipeline before the model is loaded."""
    if located.transformer:
        family = family_of(located.transformer)
        add_ons = {
            "vae",
            *(("refiner", "refiner_loras") if family.takes_second_expert else ()),
            *(DIFFUSERS.add_ons or ()),
        }
        edits = family.edits or bool(family.defaults.frames)
        return replace(DIFFUSERS, add_ons=_FOR_SEPARATE_FILES | add_ons, edits_input=edits)
    return Capabilities() if located.is_native else DIFFUSERS
