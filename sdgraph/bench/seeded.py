"""Full-size checkpoints with random weights, for timing. They are as slow as trained ones, and draw only noise."""

from __future__ import annotations

import math
from pathlib import Path

import torch
from safetensors.torch import save_file

from sdgraph.formats.config import read_config
from sdgraph.formats.spec import ModelSpec
from sdgraph.host.paths import bundled
from sdgraph.models import keymap
from sdgraph.models.networks import build_unet, build_vae
from sdgraph.models.text_encoder import build_clip
from sdgraph.models.tokenizer import END

# Each model's yaml, and its text encoders' width and depth.
MODELS = {
    "sd15": ("v1-inference.yaml", [(768, 12)]),
    "sd21": ("v2-inference-v.yaml", [(1024, 24)]),
    "sdxl": ("sd_xl_base.yaml", [(768, 12), (1280, 32)]),
}


def config_of(name: str) -> Path:
    return bundled("configs", f"stable-diffusion/{MODELS[name][0]}")


def shapes(spec: ModelSpec, text_sizes: list[tuple[int, int]]) -> dict[str, tuple[int, ...]]:
    """Return the shape of every weight, by its key in the original (CompVis) checkpoint layout."""
    with torch.device("meta"):
        unet, vae = build_unet(spec.unet).state_dict(), build_vae(spec.vae).state_dict()
        clips = [build_clip(width, depth, 4 * width, END + 1, False).state_dict() for width, depth in text_sizes]
    found = {keymap.UNET_PREFIX + keymap.unet_key(key, spec.unet): tuple(t.shape) for key, t in unet.items()}
    for key, tensor in vae.items():
        found[keymap.VAE_PREFIX + keymap.vae_key(key, len(spec.vae.widths))] = (
            *tensor.shape,
            *(1, 1) * (tensor.ndim == 2),
        )
    for index, (text, clip) in enumerate(zip(spec.text, clips, strict=True)):
        prefix = f"conditioner.embedders.{index}." if spec.family == "sdxl" else "cond_stage_model."
        for key, tensor in clip.items():
            if text.kind == "clip":
                found[f"{prefix}transformer.text_model.{key}"] = tuple(tensor.shape)
            else:
                name, third = keymap.open_clip_key(key)
                found[f"{prefix}model.{name}"] = (len(tensor) * (1 if third is None else 3), *tensor.shape[1:])
        if text.pooled:
            found[f"{prefix}model.text_projection"] = (text_sizes[index][0],) * 2
    return found


def drawn(wanted: dict[str, tuple[int, ...]], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Return reproducible random tensors of these shapes, scaled so that the activations stay in range."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for key, shape in wanted.items():
        bound = math.sqrt(3 / math.prod(shape[1:])) if len(shape) > 1 else 0.1
        # A random UNet removes no noise, so the VAE gets very large latents.
        bound *= 0.05 if key.endswith("post_quant_conv.weight") else 1
        mean = float(len(shape) == 1 and key.endswith(".weight"))
        weights[key] = torch.empty(shape).uniform_(mean - bound, mean + bound, generator=generator).to(dtype)
    return weights


def write_seeded(name: str, path: Path) -> None:
    dtype = torch.float16 if name == "sdxl" else torch.float32  # the dtypes of the published checkpoints
    spec = read_config(config_of(name))
    # The loader can't detect v or eps prediction from random weights.
    header = {"modelspec.prediction_type": "v" if spec.prediction == "v" else "epsilon"}
    save_file(drawn(shapes(spec, MODELS[name][1]), dtype), path, header)
