"""For each kind of network in `formats/contents.py`: its weights under the library's names, and its constructor.

Sizes come from the weights' shapes. The settings that shapes don't show are those of the published models.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders import single_file_utils as conversions

from . import keymap
from .checkpoint import Weights, count_numbered
from .infer import infer_vae
from .spellings import original_vae

# Takes a network's weights, and the family's settings for it. Returns the renamed weights and a constructor.
Builder = Callable[[Weights, Mapping[str, Any]], tuple[Weights, Callable[[], Any]]]

_QWEN_HEAD, _CLIP_HEAD = 128, 64
# llama.cpp's names for the parts of a layer, in the GGUF files of text encoders.
_T5_NAMES = {
    r"^token_embd": "shared",
    r"^enc\.output_norm": "encoder.final_layer_norm",
    r"^enc\.blk": "encoder.block",
    r"attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
    r"attn_([qkvo])\.": r"layer.0.SelfAttention.\1.",
    r"attn_norm": "layer.0.layer_norm",
    r"ffn_norm": "layer.1.layer_norm",
    r"ffn_gate": "layer.1.DenseReluDense.wi_0",
    r"ffn_up": "layer.1.DenseReluDense.wi_1",
    r"ffn_down": "layer.1.DenseReluDense.wo",
}
_QWEN_NAMES = {
    r"^token_embd": "embed_tokens",
    r"^output_norm": "norm",
    r"^blk": "layers",
    r"attn_([qk])_norm": r"self_attn.\1_norm",
    r"attn_([qkv])\.": r"self_attn.\1_proj.",
    r"attn_output": "self_attn.o_proj",
    r"attn_norm": "input_layernorm",
    r"ffn_norm": "post_attention_layernorm",
    r"ffn_(gate|up|down)": r"mlp.\1_proj",
}


def _renamed(weights: Weights, names: dict[str, str], unused: str) -> Weights:
    def rename(key: str) -> str:
        for pattern, replacement in names.items():
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key): value for key, value in weights.items() if not re.search(unused, key)}


def _converted(convert: Callable[[Weights], Weights], weights: Weights) -> Weights:
    """diffusers' conversions take the keys that they know out of their argument. Others stay, and are refused later."""
    return convert(weights := dict(weights)) | weights


def _flux(weights: Weights, settings: Mapping[str, Any]) -> tuple[Weights, Callable[[], Any]]:
    weights = _renamed(weights, {r"(query|key)_norm\.weight$": r"\1_norm.scale"}, "^$")  # newer ComfyUI saves `weight`
    state = _converted(conversions.convert_flux_transformer_checkpoint_to_diffusers, weights)
    return state, functools.partial(
        diffusers.FluxTransformer2DModel,
        num_layers=count_numbered(state, "transformer_blocks."),
        num_single_layers=count_numbered(state, "single_transformer_blocks."),
        joint_attention_dim=state["context_embedder.weight"].shape[1],
        guidance_embeds="guidance_in.in_layer.weight" in weights,
    )


def _flux2_klein(weights: Weights, settings: Mapping[str, Any]) -> tuple[Weights, Callable[[], Any]]:
    state = _converted(conversions.convert_flux2_transformer_checkpoint_to_diffusers, weights)
    width, text_width = state["context_embedder.weight"].shape
    return state, functools.partial(
        diffusers.Flux2Transformer2DModel,
        num_layers=count_numbered(state, "transformer_blocks."),
        num_single_layers=count_numbered(state, "single_transformer_blocks."),
        num_attention_heads=width // len(state["transformer_blocks.0.attn.norm_q.weight"]),
        joint_attention_dim=text_width,
        guidance_embeds=False,
    )


def _z_image(weights: Weights, settings: Mapping[str, Any]) -> tuple[Weights, Callable[[], Any]]:
    state = _converted(conversions.convert_z_image_transformer_checkpoint_to_diffusers, weights)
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


def _qwen_image(weights: Weights, settings: Mapping[str, Any]) -> tuple[Weights, Callable[[], Any]]:
    width, text_width = weights["txt_in.weight"].shape
    return weights, functools.partial(
        diffusers.QwenImageTransformer2DModel,
        num_layers=count_numbered(weights, "transformer_blocks."),
        num_attention_heads=width // len(weights["transformer_blocks.0.attn.norm_q.weight"]),
        joint_attention_dim=text_width,
    )


def _clip(weights: Weights, settings: Mapping[str, Any]) -> tuple[Weights, Callable[[], Any]]:
    state = _renamed(weights, {}, "position_ids|text_projection|logit_scale")
    words, width = state["embeddings.token_embedding.weight"].shape
    config = transformers.CLIPTextConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=len(state["encoder.layers.0.mlp.fc1.weight"]),
        num_hidden_layers=count_numbered(state, "encoder.layers."),
        num_attention_heads=width // _CLIP_HEAD,
    )
    return state, functools.partial(transformers.CLIPTextModel, config)


def _t5(weights: Weights, settings: Mapping[str, Any]) -> tuple[Weights, Callable[[], Any]]:
    state = _renamed(weights, _T5_NAMES, r"^(decoder|dec|lm_head|output|spiece_model)\b")
    table = state["shared.weight" if "shared.weight" in state else "encoder.embed_tokens.weight"]
    state |= {"shared.weight": table, "encoder.embed_tokens.weight": table}
    layer = "encoder.block.0.layer"
    buckets, heads = state[f"{layer}.0.SelfAttention.relative_attention_bias.weight"].shape
    config = transformers.T5Config(
        vocab_size=len(table),
        d_model=table.shape[1],
        d_kv=len(state[f"{layer}.0.SelfAttention.q.weight"]) // heads,
        d_ff=len(state[f"{layer}.1.DenseReluDense.wi_0.weight"]),
        num_layers=count_numbered(state, "encoder.block."),
        num_heads=heads,
        relative_attention_num_buckets=buckets,
        feed_forward_proj="gated-gelu",
    )
    return state, functools.partial(transformers.T5EncoderModel, config)


def _qwen(name: str, weights: Weights, settings: Mapping[str, Any]) -> tuple[Weights, Callable[[], Any]]:
    """Only the language model is built, without its head. On text alone, Qwen2.5-VL's is a plain Qwen2."""
    state = _renamed(weights, _QWEN_NAMES, r"^(lm_head|output|visual)\.")
    words, width = state["embed_tokens.weight"].shape
    config = getattr(transformers, f"{name}Config")(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=len(state["layers.0.mlp.up_proj.weight"]),
        num_hidden_layers=count_numbered(state, "layers."),
        num_attention_heads=len(state["layers.0.self_attn.q_proj.weight"]) // _QWEN_HEAD,
        num_key_value_heads=len(state["layers.0.self_attn.k_proj.weight"]) // _QWEN_HEAD,
        head_dim=_QWEN_HEAD,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        use_cache=False,
    )
    return state, functools.partial(getattr(transformers, f"{name}Model"), config)


def _vae(name: str, weights: Weights, settings: Mapping[str, Any]) -> tuple[Weights, Callable[[], Any]]:
    """The file may have the original keys or diffusers'."""
    weights = original_vae(weights)
    spec = infer_vae(weights)
    make = functools.partial(
        getattr(diffusers, name),
        down_block_types=["DownEncoderBlock2D"] * len(spec.widths),
        up_block_types=["UpDecoderBlock2D"] * len(spec.widths),
        block_out_channels=spec.widths,
        layers_per_block=spec.res_blocks,
        latent_channels=spec.latent_channels,
        use_quant_conv="quant_conv.weight" in weights,
        use_post_quant_conv="post_quant_conv.weight" in weights,
        sample_size=1024,
        **settings,
    )
    with torch.device("meta"):
        names = {keymap.vae_key(key, len(spec.widths)): key for key in make().state_dict()}
    return {names.get(key, key): value for key, value in weights.items()}, make


def _wan_vae(weights: Weights, settings: Mapping[str, Any]) -> tuple[Weights, Callable[[], Any]]:
    state = conversions.convert_wan_vae_to_diffusers(dict(weights))
    return state, functools.partial(diffusers.AutoencoderKLQwenImage, base_dim=len(state["encoder.conv_in.weight"]))


BUILDERS: dict[str, Builder] = {
    "flux": _flux,
    "flux2_klein": _flux2_klein,
    "z_image": _z_image,
    "qwen_image": _qwen_image,
    "clip": _clip,
    "t5": _t5,
    "qwen3": functools.partial(_qwen, "Qwen3"),
    "qwen2_vl": functools.partial(_qwen, "Qwen2"),
    "vae": functools.partial(_vae, "AutoencoderKL"),
    "flux2_vae": functools.partial(_vae, "AutoencoderKLFlux2"),
    "wan_vae": _wan_vae,
}
