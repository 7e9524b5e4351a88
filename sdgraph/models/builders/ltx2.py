"""Builders of the networks of LTX-2 and LTX-2.3. One file usually holds them all."""

from __future__ import annotations

import functools
from typing import Any

import diffusers
from diffusers.loaders import single_file_utils as conversions
from diffusers.pipelines import ltx2

from sdgraph.models.checkpoint import Weights, count_numbered

from .keys import Builder, Built, Settings, converted, renamed

_HEADS = 32
_TEXT_LAYERS = 49  # the connectors take this many of Gemma's hidden states, side by side
_CONNECTOR_NAMES = {
    r"_embeddings_connector": "_connector",
    r"transformer_1d_blocks": "transformer_blocks",
    r"text_embedding_projection\.(\w*)aggregate_embed": r"\1text_proj_in",
    r"([qk])_norm": r"norm_\1",
}
_VOCODER_NAMES = {
    r"\bups\b": "upsamplers",
    r"resblocks": "resnets",
    r"_pre\b": "_in",
    r"_post\b": "_out",
    r"downsample\.lowpass": "downsample",
}


def _transformer(weights: Weights, settings: Settings) -> Built:
    weights = renamed(weights, {"prompt_adaln_single": "prompt_adaln"})
    state = converted(conversions.convert_ltx2_transformer_to_diffusers, weights)
    width, channels = state["proj_in.weight"].shape
    audio_width, audio_channels = state["audio_proj_in.weight"].shape
    captions = state.get("caption_projection.linear_1.weight")  # LTX-2.3 has this projection in its connectors
    later = ("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod", "perturbed_attn")
    return state, functools.partial(
        diffusers.LTX2VideoTransformer3DModel,
        num_layers=count_numbered(state, "transformer_blocks."),
        in_channels=channels,
        out_channels=channels,
        attention_head_dim=width // _HEADS,
        cross_attention_dim=width,
        audio_in_channels=audio_channels,
        audio_out_channels=audio_channels,
        audio_attention_head_dim=audio_width // _HEADS,
        audio_cross_attention_dim=audio_width,
        rope_type="split",
        use_prompt_embeddings=captions is not None,
        **dict.fromkeys(later, True) if captions is None else {"caption_channels": captions.shape[1]},
    )


def _connectors(weights: Weights, settings: Settings) -> Built:
    state = renamed(weights, _CONNECTOR_NAMES, r"^(?!(video|audio)_embeddings_connector|text_embedding_projection)")
    is_later = "video_text_proj_in.weight" in state
    sizes: dict[str, Any] = {}
    for side in ("video", "audio"):
        registers, width = state[f"{side}_connector.learnable_registers"].shape
        heads = _HEADS if is_later else width // 128
        sizes |= {
            f"{side}_connector_num_attention_heads": heads,
            f"{side}_connector_attention_head_dim": width // heads,
        }
        sizes[f"{side}_connector_num_layers"] = count_numbered(state, f"{side}_connector.transformer_blocks.")
        sizes[f"{side}_connector_num_learnable_registers"] = registers
        sizes |= {f"{side}_gated_attn": is_later, f"{side}_hidden_dim": width}
    return state, functools.partial(
        ltx2.LTX2TextConnectors,
        caption_channels=state[f"{'video_' * is_later}text_proj_in.weight"].shape[1] // _TEXT_LAYERS,
        rope_type="split",
        per_modality_projections=is_later,
        proj_bias=is_later,
        **sizes,
    )


def _video_vae(weights: Weights, settings: Settings) -> Built:
    state = renamed(
        converted(conversions.convert_ltx2_vae_to_diffusers, weights),
        {r"up_blocks\.7": "up_blocks.3.upsamplers.0", r"up_blocks\.8": "up_blocks.3"},
        "^per_channel_statistics",
    )
    unit, is_later = len(state["encoder.conv_in.conv.weight"]), count_numbered(state, "decoder.up_blocks.") == 4
    later = {
        "layers_per_block": (4, 6, 4, 2, 2),
        "decoder_layers_per_block": (4, 6, 4, 2, 2),
        "decoder_spatio_temporal_scaling": (True,) * 4,
        "decoder_inject_noise": (False,) * 5,
        "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
        "upsample_residual": (False,) * 4,
        "upsample_factor": (2, 2, 1, 2),
        "decoder_spatial_padding_mode": "zeros",
    }
    return state, functools.partial(
        diffusers.AutoencoderKLLTX2Video,
        latent_channels=len(state["latents_mean"]),
        block_out_channels=[unit * times for times in (2, 4, 8, 8 if is_later else 16)],
        decoder_block_out_channels=[unit * times for times in ((2, 4, 4, 8) if is_later else (2, 4, 8))],
        decoder_causal=False,
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
        **later if is_later else {},
    )


def _audio_vae(weights: Weights, settings: Settings) -> Built:
    state = renamed(converted(conversions.convert_ltx2_audio_vae_to_diffusers, weights), {}, "^per_channel_statistics")
    return state, functools.partial(
        diffusers.AutoencoderKLLTX2Audio,
        base_channels=len(state["encoder.conv_in.conv.weight"]),
        latent_channels=state["decoder.conv_in.conv.weight"].shape[1],
    )


def _vocoder(weights: Weights, settings: Settings) -> Built:
    state = renamed(weights, _VOCODER_NAMES)
    if "conv_in.weight" in state:
        return state, functools.partial(ltx2.LTX2Vocoder, hidden_channels=len(state["conv_in.weight"]))
    return state, functools.partial(
        ltx2.LTX2VocoderWithBWE,
        hidden_channels=len(state["vocoder.conv_in.weight"]),
        bwe_hidden_channels=len(state["bwe_generator.conv_in.weight"]),
    )


BUILDERS: dict[str, Builder] = {
    "ltx2": _transformer,
    "ltx2_connectors": _connectors,
    "ltx2_vae": _video_vae,
    "ltx2_audio_vae": _audio_vae,
    "ltx2_vocoder": _vocoder,
}
