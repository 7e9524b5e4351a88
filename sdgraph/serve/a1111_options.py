"""A1111's options, which clients set for all requests, or override in one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sdgraph.api.fields import check_range
from sdgraph.formats.weight_files import sniff

from .a1111_fields import check_fixed
from .errors import unsupported
from .model_store import ListedModel, ModelStore

# Options that we support at these values only. Any other value would change the picture, and is refused.
_FIXED_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("eta_noise_seed_delta", "eta_ddim", "s_churn", "s_min_uncond", "token_merging_ratio"), (0,)),
    **dict.fromkeys(("sigma_min", "sigma_max", "rho"), (0,)),
    **dict.fromkeys(("eta_ancestral", "s_noise", "inpainting_mask_weight", "initial_noise_multiplier"), (1,)),
    **dict.fromkeys(("tiling", "face_restoration", "img2img_fix_steps", "sgm_noise_multiplier"), (False,)),
    **dict.fromkeys(("token_merging_ratio_img2img", "token_merging_ratio_hr", "img2img_extra_noise"), (0,)),
    **dict.fromkeys(("skip_early_cond", "sdxl_crop_top", "sdxl_crop_left"), (0,)),
    **dict.fromkeys(("always_discard_next_to_last_sigma", "enable_quantization", "use_downcasted_alpha_bar"), (False,)),
    **dict.fromkeys(("use_old_emphasis_implementation", "use_old_karras_scheduler_sigmas"), (False,)),
    **dict.fromkeys(("use_old_hires_fix_width_height", "use_old_scheduling"), (False,)),
    **dict.fromkeys(("refiner_switch_by_sample_steps", "hires_fix_use_firstpass_conds"), (False,)),
    **dict.fromkeys(("sd_vae_encode_method", "sd_vae_decode_method"), ("Full",)),
    **dict.fromkeys(("sd_hypernetwork", "sd_lora"), ("None",)),
    "comma_padding_backtrack": (20,),
    "sdxl_refiner_low_aesthetic_score": (2.5,),
    "sdxl_refiner_high_aesthetic_score": (6,),
    "img2img_background_color": ("#ffffff", "#FFFFFF"),
    "overlay_inpaint": (True,),
    "randn_source": ("CPU",),
    "emphasis": ("Original",),
    "sd_noise_schedule": ("Default",),
    "samples_format": ("png",),
}


@dataclass(frozen=True)
class Options:
    model: ListedModel
    vae: str | None
    clip_skip: int | None = None  # None selects the server's --clip_skip
    corrects_colours: bool = False

    def changed(self, given: dict[str, Any], store: ModelStore) -> Options:
        given, changes = {key: value for key, value in given.items() if value not in (None, "")}, dict[str, Any]()
        if "sd_model_checkpoint" in given:
            changes["model"] = store.find(given.pop("sd_model_checkpoint"), "sd_model_checkpoint")
        if (modules := given.pop("forge_additional_modules", None)) and "sd_vae" not in given:
            raise unsupported("forge_additional_modules", modules, "empty; name a VAE in sd_vae")
        if "sd_vae" in given:
            changes["vae"] = _vae(given.pop("sd_vae"), store)
        if "CLIP_stop_at_last_layers" in given:
            changes["clip_skip"] = skip = given.pop("CLIP_stop_at_last_layers")
            check_range("CLIP_stop_at_last_layers", skip, 1, 64)
        if "img2img_color_correction" in given:
            changes["corrects_colours"] = bool(given.pop("img2img_color_correction"))
        check_fixed(given, _FIXED_VALUES)
        return replace(self, **changes)

    def as_json(self, store: ModelStore) -> dict[str, Any]:
        model, vae = self.model.path, Path(self.vae) if self.vae else None
        return {
            "sd_model_checkpoint": store.models().name_of(model, model.name),
            "sd_vae": store.vaes().name_of(vae, vae.name) if vae else "Automatic",
            "CLIP_stop_at_last_layers": self.clip_skip or self.model.options.clip_skip or 1,
            "img2img_color_correction": self.corrects_colours,
            **{name: values[0] for name, values in _FIXED_VALUES.items()},
        }


def _vae(name: object, store: ModelStore) -> str | None:
    if name in ("Automatic", "auto", "None"):
        return None if name == "None" else store.initial.options.vae
    sniff(path := store.vaes().find(name, "sd_vae"))
    return str(path)
