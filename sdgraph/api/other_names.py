"""What diffusers, A1111, ComfyUI and other programs call our settings, for the error when such a name is used here."""

from __future__ import annotations

import difflib
from collections.abc import Collection

# Each group lists names for one setting: our keyword and our flags, and then those of other programs.
_SYNONYMS = (
    "width W w",
    "height H h",
    "scale cfg_scale cfg guidance_scale guidance",
    "steps num_inference_steps num_steps sampling_steps inference_steps",
    "negative_prompt negative neg neg_prompt",
    "prompt positive positive_prompt text p",
    "seed generator noise_seed",
    "sampler sampler_name sampling_method",
    "schedule scheduler schedule_type sigmas",
    "n_samples batch_size num_images_per_prompt num_images batch n",
    "n_iter batch_count iterations",
    "eta ddim_eta",
    "init_image init_img image input input_image init_images i",
    "mask mask_image",
    "strength denoising_strength denoise",
    "control_scale controlnet_conditioning_scale control_strength control_weight",
    "control_start control_guidance_start",
    "control_end control_guidance_end",
    "control_preprocessor preprocessor module",
    "ip_image ip_adapter_image",
    "hires_scale hr_scale",
    "hires_upscaler hr_upscaler upscaler upscale_model",
    "hires_steps hr_second_pass_steps",
    "hires_guidance hr_cfg",
    "variation_seed subseed",
    "variation_strength subseed_strength",
    "refiner_start refiner_switch_at",
    "frames num_frames length",
    "tiled_vae vae_tiling",
    "progress callback callback_on_step_end",
    "ckpt model checkpoint model_path m",
    "upscaler model",
    "outdir output output_dir out out_dir o",
    "from_file prompt_file prompts",
    "controlnet control_net",
    "use_graph compile",
    "max_memory lowvram medvram",
)


def right_name(wrong: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that `wrong` is another program's word for, or else a likely misspelling of."""
    for group in map(str.split, _SYNONYMS):
        if wrong in group and (found := next((name for name in group if name in names), None)):
            return found
    return next(iter(difflib.get_close_matches(wrong, names, n=1, cutoff=0.75)), None)
