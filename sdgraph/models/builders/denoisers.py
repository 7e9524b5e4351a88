"""Builders of the diffusion transformers. LTX-2 and MiniMax H3 have modules of their own."""

from __future__ import annotations

import functools
import math
from typing import Any

import diffusers
import torch
from diffusers.loaders import single_file_utils as conversions

from sdgraph.models.checkpoint import Weights, count_numbered

from .keys import Builder, Built, Settings, converted, renamed

_NORM_SCALES = {r"(query|key)_norm\.weight$": r"\1_norm.scale"}  # newer versions of ComfyUI save these as `weight`
_HEAD, _SD3_HEAD = 128, 64  # the width of one attention head


def _flux(weights: Weights, settings: Settings) -> Built:
    weights = renamed(weights, _NORM_SCALES)
    state = converted(conversions.convert_flux_transformer_checkpoint_to_diffusers, weights)
    return state, functools.partial(
        diffusers.FluxTransformer2DModel,
        num_layers=count_numbered(state, "transformer_blocks."),
        num_single_layers=count_numbered(state, "single_transformer_blocks."),
        joint_attention_dim=state["context_embedder.weight"].shape[1],
        guidance_embeds="guidance_in.in_layer.weight" in weights,
    )


def _flux2(weights: Weights, settings: Settings) -> Built:
    state = converted(conversions.convert_flux2_transformer_checkpoint_to_diffusers, renamed(weights, _NORM_SCALES))
    width, text_width = state["context_embedder.weight"].shape
    return state, functools.partial(
        diffusers.Flux2Transformer2DModel,
        num_layers=count_numbered(state, "transformer_blocks."),
        num_single_layers=count_numbered(state, "single_transformer_blocks."),
        num_attention_heads=width // len(state["transformer_blocks.0.attn.norm_q.weight"]),
        joint_attention_dim=text_width,
        guidance_embeds="guidance_in.in_layer.weight" in weights,
    )


def _z_image(weights: Weights, settings: Settings) -> Built:
    state = converted(conversions.convert_z_image_transformer_checkpoint_to_diffusers, weights)
    width, text_width = state["cap_embedder.1.weight"].shape
    heads = width // len(state["layers.0.attention.norm_q.weight"])
    return state, functools.partial(
        diffusers.ZImageTransformer2DModel,
        dim=width,
        n_layers=count_numbered(state, "layers."),
        n_refiner_layers=count_numbered(state, "noise_refiner."),
        n_heads=heads,
        n_kv_heads=heads,
        cap_feat_dim=text_width,
        axes_lens=[1536, 512, 512],
    )


def _qwen_image(weights: Weights, settings: Settings) -> Built:
    width, text_width = weights["txt_in.weight"].shape
    return renamed(weights, {}, "^__index_timestep_zero__$"), functools.partial(
        diffusers.QwenImageTransformer2DModel,
        num_layers=count_numbered(weights, "transformer_blocks."),
        num_attention_heads=width // len(weights["transformer_blocks.0.attn.norm_q.weight"]),
        joint_attention_dim=text_width,
        zero_cond_t="__index_timestep_zero__" in weights,
    )


def _qwen_image21(weights: Weights, settings: Settings) -> Built:
    state = converted(conversions.convert_qwen_image21_transformer_checkpoint_to_diffusers, weights)
    return state, functools.partial(
        diffusers.QwenImage21Transformer2DModel,
        num_layers=count_numbered(state, "transformer_blocks."),
        num_attention_heads=len(state["img_in.weight"]) // _HEAD,
        context_in_dim=len(state["txt_in.text_norm.weight"]),
    )


def _flux3(weights: Weights, settings: Settings) -> Built:
    weights = renamed(weights, _NORM_SCALES)
    for key in [key for key in weights if key.endswith(".qkv.weight")]:  # some files join the three
        thirds = zip("qkv", weights.pop(key).chunk(3), strict=True)
        weights |= {key.replace("qkv", f"{letter}_proj"): third for letter, third in thirds}
    state = converted(conversions.convert_flux3_transformer_checkpoint_to_diffusers, weights)
    width, text_width = state["context_embedder.weight"].shape
    return state, functools.partial(
        diffusers.Flux3Transformer2DModel,
        num_layers=count_numbered(state, "txt_mode_blocks."),
        num_single_layers=count_numbered(state, "single_transformer_blocks."),
        num_attention_heads=width // _HEAD,
        joint_attention_dim=text_width,
        flow_map="ref_time_in.in_layer.weight" in weights,
    )


def _krea2(weights: Weights, settings: Settings) -> Built:
    state = converted(conversions.convert_krea2_transformer_checkpoint_to_diffusers, weights)
    sizes = {}
    for prefix, block in (("", "transformer_blocks.0"), ("text_", "text_fusion.refiner_blocks.0")):
        head = len(state[f"{block}.attn.norm_q.weight"])
        sizes[f"{prefix}num_attention_heads"] = len(state[f"{block}.attn.to_q.weight"]) // head
        sizes[f"{prefix}num_key_value_heads"] = len(state[f"{block}.attn.to_k.weight"]) // head
        sizes[f"{prefix}intermediate_size"] = len(state[f"{block}.ff.up.weight"])
    return state, functools.partial(
        diffusers.Krea2Transformer2DModel,
        num_layers=count_numbered(state, "transformer_blocks."),
        text_hidden_dim=len(state["txt_in.norm.weight"]),
        **sizes,
    )


def _sd3(weights: Weights, settings: Settings) -> Built:
    state = converted(conversions.convert_sd3_transformer_checkpoint_to_diffusers, weights)
    (width, text_width), depth = state["context_embedder.weight"].shape, count_numbered(state, "transformer_blocks.")

    def make() -> Any:
        with torch.device("meta"):  # it would compute its table of positions, in gigabytes; the file has that table
            return diffusers.SD3Transformer2DModel(
                num_layers=depth,
                num_attention_heads=width // _SD3_HEAD,
                joint_attention_dim=text_width,
                caption_projection_dim=width,
                pooled_projection_dim=state["time_text_embed.text_embedder.linear_1.weight"].shape[1],
                pos_embed_max_size=math.isqrt(state["pos_embed.pos_embed"].shape[-2]),
                dual_attention_layers=[n for n in range(depth) if f"transformer_blocks.{n}.attn2.to_q.weight" in state],
                qk_norm="rms_norm" if "transformer_blocks.0.attn.norm_q.weight" in state else None,
            )

    return state, make


def _wan(weights: Weights, settings: Settings) -> Built:
    state = converted(conversions.convert_wan_transformer_to_diffusers, weights)
    width, channels = state["patch_embedding.weight"].shape[:2]
    picture = state.get("condition_embedder.image_embedder.norm1.weight")
    return state, functools.partial(
        diffusers.WanTransformer3DModel,
        num_layers=count_numbered(state, "blocks."),
        num_attention_heads=width // _HEAD,
        in_channels=channels,
        out_channels=16 if channels == 36 else channels,  # the other 20 hold the first frame, and a mask
        text_dim=state["condition_embedder.text_embedder.linear_1.weight"].shape[1],
        ffn_dim=len(state["blocks.0.ffn.net.0.proj.weight"]),
        image_dim=None if picture is None else len(picture),
        added_kv_proj_dim=None if picture is None else width,
    )


BUILDERS: dict[str, Builder] = {
    "flux": _flux,
    "flux2": _flux2,
    "flux3": _flux3,
    "z_image": _z_image,
    "qwen_image": _qwen_image,
    "qwen_image21": _qwen_image21,
    "krea2": _krea2,
    "sd3": _sd3,
    "wan": _wan,
}
