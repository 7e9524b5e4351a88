"""Settings that differ within a run: by a prompt file's line, or along an axis of a comparison."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from sdgraph._errors import InputError
from sdgraph.api import a1111_names
from sdgraph.api.fields import declarations
from sdgraph.api.other_names import right_name
from sdgraph.api.request import Item, Settings
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

_ITEM_FIELDS: dict[str, type] = {"prompt": str, "negative_prompt": str, "seed": int, "scale": float}
_ITEM_FIELDS |= {"variation_seed": int, "variation_strength": float}
_SETTING_FIELDS = {field.name: declared for field, declared in declarations(Settings) if not declared.open}
_A1111_ONLY = ("sampler_name", "scheduler", "denoising_strength")  # their meaning depends on other settings
_ALIASES = {
    **{flag[2:]: name for name, declared in _SETTING_FIELDS.items() for flag in declared.flags},
    **{"cfg_scale": "scale", "sampler_index": "sampler_name"},
    **{"subseed": "variation_seed", "subseed_strength": "variation_strength"},
}
NAMES = frozenset({*_ITEM_FIELDS, *_SETTING_FIELDS, *_A1111_ONLY, *_ALIASES})


@dataclasses.dataclass(frozen=True)
class Changes:
    """Overrides of the run's settings: per-picture fields in `item`, and per-batch fields in `settings`."""

    item: dict[str, Any] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # `applied` translates A1111's names
    lora_strength: float | None = None

    @classmethod
    def read(cls, given: dict[str, Any]) -> Changes:
        """Parse settings that have sdgraph's names or A1111's. Numbers may be given as strings."""
        item, settings = {}, dict[str, Any]()
        given = {key.replace("-", "_"): value for key, value in given.items()}
        for key, value in given.items():
            name = _name_of(key, value)
            if name in _ITEM_FIELDS:
                item[name] = _convert(value, _ITEM_FIELDS[name])
            elif name in _SETTING_FIELDS:
                declared = _SETTING_FIELDS[name]
                settings[name] = None if value is None else declared.read(_convert(value, declared.kind))
            elif name == "denoising_strength":
                settings[name] = _convert(value, float)
            elif name in _A1111_ONLY:
                # A1111 reads sampler_index only if there is no sampler_name.
                if value != "" and not (key == "sampler_index" and given.get("sampler_name")):
                    settings[name] = str(value)
            else:
                advice = f"use {right}" if (right := right_name(key, NAMES)) else "see the manual's page on batch work"
                raise InputError(f"there is no setting named {key!r:.60}; {advice}")
        for name in ("seed", "variation_seed"):
            if item.get(name) == -1:  # A1111's value for a random seed; the run's seed is used
                del item[name]
        return cls(item, settings)

    def __or__(self, other: Changes) -> Changes:
        strength = self.lora_strength if other.lora_strength is None else other.lora_strength
        return Changes(self.item | other.item, self.settings | other.settings, strength)

    def names(self) -> set[str]:
        """Our names for the settings that this changes."""
        ours = {"sampler_name": "sampler", "scheduler": "schedule", "denoising_strength": "strength"}
        names = {ours.get(name, name) for name in (*self.item, *self.settings)}
        return names if self.lora_strength is None else names | {"lora"}

    def applied(self, item: Item, settings: Settings) -> tuple[Item, Settings]:
        ours = {name: value for name, value in self.settings.items() if name not in _A1111_ONLY}
        values = self._from_a1111(settings) | ours
        if "schedule" in values:
            values.setdefault("karras", False)
        return dataclasses.replace(item, **self.item), dataclasses.replace(settings, **values) if values else settings

    def _from_a1111(self, run: Settings) -> dict[str, Any]:
        """Translate the settings that have A1111's names. The run's settings fill in what they leave open."""
        given, values = self.settings, dict[str, Any]()
        if "denoising_strength" in given:
            values |= a1111_names.denoising(given["denoising_strength"], is_img2img=run.init_image is not None)
        if "sampler_name" in given or "scheduler" in given:
            label = str(given.get("sampler_name") or given.get("sampler") or run.sampler or "Euler")
            sampler, schedule = a1111_names.sampling(label, given.get("scheduler", ""))
            if "sampler_name" in given:
                values["sampler"] = sampler
            names_schedule = "scheduler" in given or a1111_names.sampler_named(label) != (sampler, None)
            if names_schedule or not (run.schedule or run.karras or given.get("karras")):
                values["schedule"] = schedule
        return values


def _name_of(key: str, value: Any) -> str:
    """A value that only A1111 uses, such as "DPM++ 2M" or "Uniform", has A1111's meaning under our key too."""
    name, text = _ALIASES.get(key, key), str(value)
    if name == "sampler" and text not in SAMPLERS and a1111_names.sampler_named(text):
        return "sampler_name"
    if name == "schedule" and text not in SCHEDULES and a1111_names.schedule_named(text):
        return "scheduler"
    return name


def _convert(value: Any, kind: type) -> Any:
    """Convert a string to `kind`. If that fails, return it unchanged: the setting's own validation will refuse it."""
    if isinstance(value, str) and kind is bool:
        return {"true": True, "false": False}.get(value.lower(), value)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return kind(value)
    return value
