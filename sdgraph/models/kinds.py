"""Identifies what a weights file holds, for the error when it is passed to the wrong flag."""

from __future__ import annotations

import re
from pathlib import Path

from sdgraph._errors import InputError

from .checkpoint import Weights

# The first pattern that matches any key decides.
_KINDS = (
    (r"^lora_controlnet|^lllite_|^(adapter\.)?body\.", "a Control-LoRA, LLLite or T2I-Adapter, which is not supported"),
    (r"^image_proj\.", "an IP-Adapter; pass it to --ip_adapter"),
    (r"lora|hada_|lokr_", "a LoRA; pass it to --lora"),
    (
        r"double_blocks\.|joint_blocks\.|noise_refiner\.|\.cross_attn\.k\.|^(model\.diffusion_model\.)?transformer_blocks\.",
        "part of a transformer model, or one of a family that doesn't load from a single GGUF or safetensors file. "
        "docs/models.md lists those that do. For any other, pass its diffusers folder",
    ),
    (
        r"^(enc\.)?blk\.|^encoder\.block\.|^(model\.)?layers\.0\.self_attn\.|^text_model\.encoder\.",
        "a text encoder; pass it to --text_encoder",
    ),
    (r"input_hint_block\.|^controlnet_cond_embedding\.", "a ControlNet; pass it to --controlnet"),
    (r"^model\.diffusion_model\.input_blocks\.", "a checkpoint; pass it to --ckpt"),
    (r"^(first_stage_model\.)?decoder\.", "a VAE; pass it to --vae"),
    (r"^down_blocks\.", "one part of a diffusers model; pass the folder that holds model_index.json"),
    (r"^input_blocks\.", "a UNet without its text encoder; pass a full checkpoint"),
    (r"^string_to_param\.|^emb_params$|^clip_[lg]$", "an embedding; put it in the folder given as --embeddings_dir"),
    (r"embeddings\.patch_embedding\.", "an image encoder; pass it to --image_encoder"),
)


def wrong_kind(path: Path, weights: Weights, wanted: str) -> InputError:
    for pattern, kind in _KINDS:
        if any(map(re.compile(pattern).search, weights)) and not kind.startswith(wanted):
            return InputError(f"{path} is not {wanted}, but {kind}")
    return InputError(f"{path} is not {wanted} of a kind that sdgraph knows, so it is not supported")


def kind_of(weights: Weights) -> str | None:
    return next((kind for pattern, kind in _KINDS if any(map(re.compile(pattern).search, weights))), None)


def family_of_width(width: int) -> str:
    """Name the model family that has this cross-attention dimension."""
    names = {768: "SD 1.x", 1024: "SD 2.x", 1280: "the SDXL refiner", 2048: "SDXL"}
    return names.get(width, f"a model whose prompts are {width} wide")
