"""A1111's request fields: which are used, which change nothing, and which are refused."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

from .errors import Refusal, unsupported
from .model_store import Model, ModelStore

# Each of these acts only together with a field that is refused, or not on the picture at all.
_INERT = frozenset(
    {"subseed", "s_tmin", "s_tmax", "script_args", "refiner_switch_at", "image_cfg_scale", "force_task_id", "comments"}
    | {"do_not_save_samples", "do_not_save_grid", "override_settings_restore_afterwards"}
)
_INERT_PREFIXES = ("hr_", "firstphase_")
_EMPTY: tuple[Any, ...] = (None, False, "", [], {})  # False is also 0
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "seed_resize_from_h": (*_EMPTY, -1),
    "seed_resize_from_w": (*_EMPTY, -1),
    "s_noise": (None, 1),
    "initial_noise_multiplier": (None, 1),
    "mask_round": (None, True),
    "refiner_checkpoint": (*_EMPTY, "None", "none"),
}
SCHEDULERS = {"automatic": "Automatic", **SCHEDULES}


class Txt2Img(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    prompt: str = ""
    negative_prompt: str | None = ""
    seed: int | None = -1
    steps: int | None = None
    cfg_scale: float = 7.0
    width: int | None = None
    height: int | None = None
    batch_size: int = Field(1, ge=1)
    n_iter: int = Field(1, ge=1)
    sampler_name: str | None = None
    sampler_index: str | None = "Euler"
    scheduler: str | None = None
    eta: float | None = None
    denoising_strength: float | None = None
    override_settings: dict[str, Any] | None = None
    send_images: bool = True


class Img2Img(Txt2Img):
    init_images: list[str] = Field(min_length=1, max_length=1)
    denoising_strength: float | None = 0.75
    resize_mode: int = 0
    mask: str | None = None
    mask_blur: int = Field(4, ge=0, le=256)
    inpainting_fill: int = 0
    inpainting_mask_invert: bool = False
    inpaint_full_res: bool = True
    inpaint_full_res_padding: int = Field(0, ge=0)
    include_init_images: bool = False


def refuse_unsupported(body: Txt2Img) -> None:
    for field, value in (body.model_extra or {}).items():
        if field not in _INERT and not field.startswith(_INERT_PREFIXES) and value not in _NEUTRAL.get(field, _EMPTY):
            raise unsupported(field)


def fixed_options(store: ModelStore) -> dict[str, Any]:
    """The options that are set when the server starts."""
    options = store.first.options
    return {
        "CLIP_stop_at_last_layers": options.clip_skip or 1,
        "sd_vae": "Automatic",
        "eta_noise_seed_delta": 0,
        "randn_source": "CPU",
        "samples_format": "png",
    }


def refuse_other_options(given: dict[str, Any], store: ModelStore) -> None:
    fixed = fixed_options(store)
    for name, value in given.items():
        if name != "sd_model_checkpoint" and (name not in fixed or value not in (None, fixed[name])):
            raise unsupported(name, f"on this server it is {fixed[name]}" if name in fixed else "leave it out")


def sampling(body: Txt2Img, model: Model) -> dict[str, Any]:
    """The sampler, its schedule and DDIM's eta, as our settings."""
    given = body.sampler_name or body.sampler_index or "Euler"
    label = given.lower().removesuffix(" karras")
    name = next((name for name, s in SAMPLERS.items() if label in (name, f"k_{name}", s.label.lower())), None)
    if name is None:
        labels = ", ".join(sampler.label for sampler in SAMPLERS.values())
        raise unsupported("sampler_name", f"choose from {labels}, not {given[:100]!r}")
    sampler = SAMPLERS[name]
    schedule = "karras" if label != given.lower() else _schedule(body.scheduler or "automatic")
    if schedule == "karras" and not sampler.takes_karras:
        raise Refusal(f"scheduler: {sampler.label} has its own noise levels, and can't take Karras's", "scheduler")
    if schedule == "uniform" and not sampler.takes_karras:  # its own are uniform too
        schedule = None
    if sampler.fixed_eta is not None and body.eta not in (None, sampler.fixed_eta):
        raise unsupported("eta", f"with {sampler.label} it is always {sampler.fixed_eta:g}")
    if not (model.is_native or {"sampler_name", "sampler_index"} & body.model_fields_set):
        return {"schedule": schedule}
    return {"sampler": name, "schedule": schedule, "eta": body.eta or 0.0 if sampler.takes_eta else 0.0}


def _schedule(given: str) -> str | None:
    for name, label in SCHEDULERS.items():
        if given.lower().replace("_", " ") in (name, label.lower()):
            return None if name == "automatic" else name
    raise unsupported("scheduler", f"choose from {', '.join(SCHEDULERS.values())}, not {given[:100]!r}")
