"""Settings that differ within a run: by a prompt file's line, or along an axis of a comparison."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from sdgraph._errors import InputError
from sdgraph.api import a1111_names
from sdgraph.api.fields import Declaration, declarations
from sdgraph.api.request import Item, Settings

_OF_ITEM: dict[str, type] = {"prompt": str, "negative_prompt": str, "seed": int, "scale": float}
_OF_SETTINGS = {field.name: declared for field, declared in declarations(Settings) if not declared.open}
_OTHER_NAMES = {
    **{flag[2:]: name for name, declared in _OF_SETTINGS.items() for flag in declared.flags},
    **{"cfg_scale": "scale", "sampler_name": "sampler", "sampler_index": "sampler", "scheduler": "schedule"},
    "denoising_strength": "strength",
}
NAMES = frozenset({*_OF_ITEM, *_OF_SETTINGS, *_OTHER_NAMES})


@dataclasses.dataclass(frozen=True)
class Changes:
    item: dict[str, Any] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    lora_strength: float | None = None

    @classmethod
    def read(cls, given: dict[str, Any]) -> Changes:
        """By our names or A1111's. A number may be text."""
        item, settings = {}, dict[str, Any]()
        for key, value in given.items():
            name = _OTHER_NAMES.get(key, key)
            if name in _OF_ITEM:
                item[name] = _typed(value, _OF_ITEM[name])
            elif name in _OF_SETTINGS:
                found = _setting(name, _OF_SETTINGS[name], value, is_a1111s=key.startswith("sampler_"))
                settings = found | settings if name == "sampler" else settings | found  # a named schedule wins
            else:
                raise InputError(f"there is no setting named {key!r:.60}; see the manual's page on batch work")
        if item.get("seed") == -1:  # A1111's "any"
            del item["seed"]
        return cls(item, settings)

    def __or__(self, other: Changes) -> Changes:
        strength = self.lora_strength if other.lora_strength is None else other.lora_strength
        return Changes(self.item | other.item, self.settings | other.settings, strength)

    def applied(self, item: Item, settings: Settings) -> tuple[Item, Settings]:
        unset: dict[str, Any] = {"karras": False} if "schedule" in self.settings else {}
        changed = dataclasses.replace(settings, **unset | self.settings) if self.settings else settings
        return dataclasses.replace(item, **self.item), changed


def _setting(name: str, declared: Declaration, value: Any, is_a1111s: bool) -> dict[str, Any]:
    if name == "sampler" and (found := a1111_names.sampler_named(str(value))):
        schedule = found[1] or (a1111_names.schedule_for(found[0], a1111_names.AUTOMATIC) if is_a1111s else None)
        return {"sampler": found[0]} | ({"schedule": schedule} if schedule else {})
    if name == "schedule" and (known := a1111_names.schedule_named(str(value))):
        return {} if known == a1111_names.AUTOMATIC else {"schedule": known}
    return {name: None if value is None else declared.read(_typed(value, declared.kind))}


def _typed(value: Any, kind: type) -> Any:
    """What won't convert stays as it is, for the setting's own check to refuse."""
    if isinstance(value, str) and kind is bool:
        return {"true": True, "false": False}.get(value.lower(), value)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return kind(value)
    return value
