"""Works out what one of diffusers' pipelines can do, and its defaults, from its networks and its call's keywords."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from sdgraph.api.capabilities import DIFFUSERS, Capabilities
from sdgraph.api.options import ModelInfo, short_name
from sdgraph.formats.spec import Defaults
from sdgraph.host.memory_plan import STREAM_BLOCKS

from .placement import Network
from .schedulers import Schedulers
from .tasks import call_defaults, makes_video
from .video_decoding import time_axis_of

TRUE_SCALE = "true_cfg_scale"
# diffusers' keyword for each of sdgraph's settings.
_KEYWORDS = {
    "steps": "num_inference_steps",
    "crop_top_left": "crops_coords_top_left",
    "scale": "guidance_scale",
    "frames": "num_frames",
    "fps": "frame_rate",
    **{name: name for name in ("height", "width", "eta", "guidance_rescale", "original_size", "target_size")},
    "negative_prompt": "negative_prompt",
}
_USUAL_FRAMES, _USUAL_FPS = 121, 16  # for a video pipeline that has no default of its own


def keywords_and_scale(pipeline: Any, schedulers: Schedulers) -> tuple[dict[str, str], Any]:
    """Return the pipeline's keyword for each setting that it takes, and its default guidance scale."""
    defaults = call_defaults(type(pipeline))
    # A flow scheduler gets its noise levels from `Schedulers`, and any other from the pipeline.
    known = _KEYWORDS if schedulers.is_flow else _KEYWORDS | {"schedule": "sigmas"}
    keywords = {ours: theirs for ours, theirs in known.items() if theirs in defaults}
    scale = defaults.get("guidance_scale")
    if defaults.get(TRUE_SCALE, 1) > 1 or (TRUE_SCALE in defaults and "guidance_scale" not in defaults):
        keywords["scale"], scale = TRUE_SCALE, None  # Qwen-Image uses guidance only if the request gives a scale
    elif TRUE_SCALE in defaults:  # FLUX takes the scale as an input of its network, and would ignore a negative prompt
        keywords.pop("negative_prompt", None)
    return keywords, scale


def can_tile(vae: Any) -> bool:
    return hasattr(vae, "use_tiling") and hasattr(vae, "enable_tiling")


def capabilities_from(
    pipeline: Any, schedulers: Schedulers, settings: set[str], networks: list[Network]
) -> Capabilities:
    settings = settings | {"prompt_syntax"} | ({"tiled_vae"} if can_tile(getattr(pipeline, "vae", None)) else set())
    settings |= ({"shift"} if schedulers.is_flow else set()) | ({"schedule"} if schedulers.takes_schedules else set())
    useless = set() if any(network.can_leave_device for network in networks) else {"offload", STREAM_BLOCKS}
    video: dict[str, Any] = {}
    if makes_video(pipeline):
        axis, has_fixed_fps = time_axis_of(pipeline), hasattr(pipeline, "audio_vae") and "fps" not in settings
        video = {"frame_counts": (axis.frames, axis.extra_frames), "has_fixed_fps": has_fixed_fps}
        video["fewest_frames"] = axis.extra_frames + axis.frames * (axis.extra_latents > 1)
        settings |= {"fps"} | ({"refiner_start"} if getattr(pipeline, "transformer_2", None) else set())
    return replace(
        DIFFUSERS,
        title=f"diffusers' {type(pipeline).__name__}",
        settings=frozenset(settings),
        samplers=schedulers.samplers,
        scheduler=schedulers.kind,
        schedules=("trailing", "simple", "beta") if schedulers.takes_schedules else (),
        memory_remedies=DIFFUSERS.memory_remedies - useless,
        stage_roles={stage: network.role for network in networks for stage in network.stages},
        **video,
    )


def info_from(pipeline: Any, path: Path, capabilities: Capabilities, scale: Any) -> ModelInfo:
    denoiser = getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None)
    config, given = getattr(denoiser, "config", {}), call_defaults(type(pipeline))
    factor = (
        pipeline.vae.spatial_compression_ratio if makes_video(pipeline) else getattr(pipeline, "vae_scale_factor", 1)
    )
    latents = getattr(pipeline, "default_sample_size", None) or config.get("sample_size")
    size = given["height"] or (latents * factor if isinstance(latents, int) else 1024)
    defaults = Defaults(size, scale, next(iter(capabilities.samplers), None))
    if makes_video(pipeline):
        length = {"frames": given["num_frames"] or _USUAL_FRAMES, "fps": given.get("frame_rate", _USUAL_FPS)}
        defaults = replace(defaults, width=given["width"], steps=given["num_inference_steps"], **length)
    patch = config.get("patch_size") or min(config.get("all_patch_size", [1]))
    if makes_video(pipeline):
        factor *= patch if isinstance(patch, int) else patch[-1]
    elif hasattr(pipeline, "_pack_latents") or hasattr(getattr(pipeline, "vae", None), "bn"):  # `bn` marks FLUX.2's VAE
        factor *= 2
    elif isinstance(patch, int):
        factor *= patch
    channels = getattr(getattr(pipeline, "vae", None), "config", {}).get("latent_channels", 0)
    name, family = short_name(str(path)), type(pipeline).__name__
    return ModelInfo(name, family, defaults, factor, channels, capabilities=capabilities, path=str(path))
