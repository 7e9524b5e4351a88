"""A1111's options, which clients set for all requests, or override in one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sdgraph.api.fields import check_range
from sdgraph.formats.weight_files import sniff

from .a1111_fields import check_fixed
from .model_store import Model, ModelStore, named

# These would change the picture at any other value.
_ONLY: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("eta_noise_seed_delta", "eta_ddim", "s_churn", "s_min_uncond", "token_merging_ratio"), (0,)),
    **dict.fromkeys(("sigma_min", "sigma_max", "rho"), (0,)),
    **dict.fromkeys(("eta_ancestral", "s_noise", "inpainting_mask_weight", "initial_noise_multiplier"), (1,)),
    **dict.fromkeys(("tiling", "face_restoration", "img2img_fix_steps", "sgm_noise_multiplier"), (False,)),
    "always_discard_next_to_last_sigma": (False,),
    "randn_source": ("CPU",),
    "emphasis": ("Original",),
    "sd_noise_schedule": ("Default",),
    "samples_format": ("png",),
}


@dataclass(frozen=True)
class Options:
    model: Model
    vae: str | None
    clip_skip: int | None = None  # None is the one that the server was started with
    corrects_colours: bool = False

    def changed(self, given: dict[str, Any], store: ModelStore) -> Options:
        given, changes = {key: value for key, value in given.items() if value not in (None, "")}, dict[str, Any]()
        if "sd_model_checkpoint" in given:
            changes["model"] = store.find(given.pop("sd_model_checkpoint"), "sd_model_checkpoint")
        if "sd_vae" in given:
            changes["vae"] = _vae(given.pop("sd_vae"), store)
        if "CLIP_stop_at_last_layers" in given:
            changes["clip_skip"] = skip = given.pop("CLIP_stop_at_last_layers")
            check_range("CLIP_stop_at_last_layers", skip, 1, 64)
        if "img2img_color_correction" in given:
            changes["corrects_colours"] = bool(given.pop("img2img_color_correction"))
        check_fixed(given, _ONLY)
        return replace(self, **changes)

    def as_json(self) -> dict[str, Any]:
        return {
            "sd_model_checkpoint": self.model.path.name,
            "sd_vae": Path(self.vae).name if self.vae else "Automatic",
            "CLIP_stop_at_last_layers": self.clip_skip or self.model.options.clip_skip or 1,
            "img2img_color_correction": self.corrects_colours,
            **{name: values[0] for name, values in _ONLY.items()},
        }


def _vae(name: object, store: ModelStore) -> str | None:
    if name in ("Automatic", "auto", "None"):
        return None if name == "None" else store.first.options.vae
    sniff(path := named(name, store.vaes(), "sd_vae", "VAE"))
    return str(path)
