"""A1111's request fields: which are used, which change nothing, and which are refused."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from .errors import log_unknown_field, unsupported

Int64 = Annotated[int, Field(ge=-(2**63), le=2**63)]
Blur = Annotated[int, Field(ge=0, le=256)]

# These fields don't affect the picture, or affect it only together with a field that is refused.
_IGNORED = frozenset(
    {"s_tmin", "s_tmax", "script_args", "image_cfg_scale", "force_task_id", "comments"}
    | {"do_not_save_samples", "do_not_save_grid", "hr_distilled_cfg"}
)
# Fields that we support at these values only. Errors suggest the first value. False and 0 compare equal.
_FIXED_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tiling", "restore_faces", "disable_extra_networks"), (False,)),
    **dict.fromkeys(("s_churn", "s_min_uncond"), (0,)),
    **dict.fromkeys(("seed_resize_from_h", "seed_resize_from_w"), (-1, 0)),
    **dict.fromkeys(("s_noise", "initial_noise_multiplier"), (1,)),
    **dict.fromkeys(("script_name", "infotext", "firstpass_image", "latent_mask"), ("",)),
    "styles": ([], [""], ["None"]),
}
_FIXED_HIRES_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("firstphase_width", "firstphase_height"), (0,)),
    "hr_checkpoint_name": ("", "Use same checkpoint"),
    "hr_additional_modules": (["Use same choices"], []),
}


class RequestBody(BaseModel):
    """A request body that keeps unknown fields, and reads null as the default."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Txt2Img(RequestBody):
    prompt: str = ""
    negative_prompt: str = ""
    seed: Int64 = -1
    subseed: Int64 = -1
    subseed_strength: float = Field(0.0, ge=0, le=1)
    steps: Int64 | None = None
    cfg_scale: float = 7.0
    distilled_cfg_scale: float | None = None  # Forge's name for FLUX's guidance scale
    width: Int64 | None = None
    height: Int64 | None = None
    frames: Int64 | None = None  # this and `fps` are sdgraph's own fields, for video models
    fps: float | None = None
    batch_size: int = Field(1, ge=1, le=2**31)
    n_iter: int = Field(1, ge=1, le=2**31)
    sampler_name: str = ""
    sampler_index: str = ""
    scheduler: str = ""
    eta: float | None = None
    clip_skip: Int64 = 1
    denoising_strength: float = 0.75
    enable_hr: bool = False
    hr_scale: float = 2.0
    hr_resize_x: Int64 = 0
    hr_resize_y: Int64 = 0
    hr_upscaler: str = ""
    hr_second_pass_steps: Int64 = 0
    hr_cfg: float | None = None  # Forge's guidance scale for the second pass
    refiner_checkpoint: str = ""
    refiner_switch_at: float | None = None
    override_settings: dict[str, Any] = {}
    override_settings_restore_afterwards: bool = True
    alwayson_scripts: dict[str, Any] = {}
    send_images: bool = True
    save_images: bool = False


class Img2Img(Txt2Img):
    init_images: list[str] = Field(min_length=1, max_length=1)
    resize_mode: Int64 = 0
    mask: str | None = None
    mask_blur: Blur | None = None
    mask_blur_x: Blur = 4
    mask_blur_y: Blur = 4
    mask_round: bool = True
    inpainting_fill: Int64 = 0
    inpainting_mask_invert: bool = False
    inpaint_full_res: bool = True
    inpaint_full_res_padding: int = Field(0, ge=0, le=2**31)
    include_init_images: bool = False


def check_other_fields(body: Txt2Img) -> None:
    """Check the fields that `Txt2Img` and `Img2Img` don't declare."""
    fixed = dict(_FIXED_VALUES)
    if body.enable_hr:
        same = {"hr_prompt": body.prompt, "hr_negative_prompt": body.negative_prompt}
        fixed |= _FIXED_HIRES_VALUES | {field: ("", text) for field, text in same.items()}
        fixed["hr_sampler_name"] = ("", "Use same sampler", body.sampler_name or body.sampler_index)
        fixed["hr_scheduler"] = ("", "Use same scheduler", body.scheduler)
    others = {field: value for field, value in (body.model_extra or {}).items() if field not in _IGNORED}
    if not body.enable_hr:
        others = {field: value for field, value in others.items() if not field.startswith(("hr_", "firstphase_"))}
    check_fixed(others, fixed)


def check_fixed(given: Mapping[str, Any], fixed: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuse a field whose value is not among its `fixed` values, and log the fields that `fixed` doesn't list."""
    for field, value in given.items():
        if field not in fixed:
            log_unknown_field(field)
        elif value is not None and value not in fixed[field]:
            raise unsupported(field, value, json.dumps(fixed[field][0]))
