"""The libraries' networks, built to a spec."""

from __future__ import annotations

import importlib
from typing import Any

from torch import nn

from sdgraph.formats.spec import UNetSpec, VaeSpec


def import_libraries() -> None:
    """Import diffusers and transformers now, so that their seconds are reported as import time and not as loading."""
    for name in ("diffusers.models.unets.unet_2d_condition", "transformers.models.clip.modeling_clip"):
        importlib.import_module(name)


def build_unet(spec: UNetSpec) -> nn.Module:
    from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel

    return UNet2DConditionModel(
        out_channels=spec.out_channels,
        up_block_types=[f"{'CrossAttn' * bool(depth)}UpBlock2D" for depth in reversed(spec.depths)],
        time_cond_proj_dim=spec.guidance_dim,
        **_encoder_options(spec),
    )


def build_controlnet(spec: UNetSpec, hint_channels: int, hint_widths: tuple[int, ...], pools: bool) -> Any:
    from diffusers.models.controlnets.controlnet import ControlNetModel

    return ControlNetModel(
        conditioning_channels=hint_channels,
        conditioning_embedding_out_channels=hint_widths,
        global_pool_conditions=pools,
        **_encoder_options(spec),
    )


def _encoder_options(spec: UNetSpec) -> dict[str, Any]:
    """Return the constructor arguments for the down and middle blocks, which a UNet and a ControlNet share."""
    # The middle block takes the last entry, whether or not that level has attention.
    depths = [*spec.depths[:-1], max(spec.depths[-1], spec.middle_depth)]
    options: dict[str, Any] = {
        "in_channels": spec.in_channels,
        "block_out_channels": spec.widths,
        # Parts of diffusers take only a single number here.
        "layers_per_block": spec.res_blocks if len(set(spec.res_blocks)) > 1 else spec.res_blocks[0],
        "down_block_types": [f"{'CrossAttn' * bool(depth)}DownBlock2D" for depth in spec.depths],
        "transformer_layers_per_block": [max(depth, 1) for depth in depths],
        "attention_head_dim": spec.heads,  # diffusers' name for the number of heads
        "cross_attention_dim": spec.context_dim,
        "use_linear_projection": spec.linear_projection,
    }
    if spec.vector_dim:
        options |= {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": spec.vector_dim,
        }
    return options


def build_vae(spec: VaeSpec) -> nn.Module:
    from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL

    prefixes = ["Attn" if level in spec.attention_levels else "" for level in range(len(spec.widths))]
    options: dict[str, Any] = {
        "down_block_types": [f"{prefix}DownEncoderBlock2D" for prefix in prefixes],
        "up_block_types": [f"{prefix}UpDecoderBlock2D" for prefix in reversed(prefixes)],
        "block_out_channels": spec.widths,
        "layers_per_block": spec.res_blocks,
        "latent_channels": spec.latent_channels,
    }
    return AutoencoderKL(**options)
