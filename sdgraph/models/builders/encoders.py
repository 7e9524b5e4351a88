"""Builders of the text encoders, and of the image encoder."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import transformers
from torch import nn

from sdgraph.models.checkpoint import Weights, count_numbered

from .keys import Builder, Built, Settings, renamed

_LANGUAGE_HEAD, _CLIP_HEAD, _VISION_HEADS = 128, 64, 16
# The layers of Qwen3-VL's vision tower that feed its language model, by the tower's depth.
_DEEPSTACK_LAYERS = {24: [5, 11, 17], 27: [8, 16, 24]}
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
_LANGUAGE_NAMES = {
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
_GEMMA_NAMES = {
    r"post_attention_norm": "post_attention_layernorm",
    r"ffn_norm": "pre_feedforward_layernorm",
    r"post_ffw_norm": "post_feedforward_layernorm",
} | {pattern: name for pattern, name in _LANGUAGE_NAMES.items() if pattern != "ffn_norm"}
_NOT_LANGUAGE = (
    r"^(lm_head|output|rope_freqs|vision_model|vision_tower|multi_modal_projector|spiece_model|tekken_model)\b"
)


def _clip(weights: Weights, settings: Settings) -> Built:
    state = renamed(weights, {}, "position_ids|text_projection|logit_scale")
    words, width = state["embeddings.token_embedding.weight"].shape
    config = transformers.CLIPTextConfig(
        vocab_size=words,
        hidden_size=width,
        projection_dim=width,
        intermediate_size=len(state["encoder.layers.0.mlp.fc1.weight"]),
        num_hidden_layers=count_numbered(state, "encoder.layers."),
        num_attention_heads=width // _CLIP_HEAD,
        hidden_act="gelu" if settings.get("is_g") else "quick_gelu",
    )
    if not settings.get("projects"):
        return state, functools.partial(transformers.CLIPTextModel, config)
    # SD 3 doesn't project CLIP-L's pooled output, though diffusers' pipeline needs a layer in that place.
    projection = weights["text_projection.weight"] if settings.get("is_g") else torch.eye(width)
    state = renamed(state, {"^": "text_model."}) | {"text_projection.weight": projection}
    return state, functools.partial(transformers.CLIPTextModelWithProjection, config)


def _clip_vision(weights: Weights, settings: Settings) -> Built:
    state = renamed(weights, {}, "position_ids|visual_projection")
    width, _, patch, _ = state["embeddings.patch_embedding.weight"].shape
    config = transformers.CLIPVisionConfig(
        hidden_size=width,
        intermediate_size=len(state["encoder.layers.0.mlp.fc1.weight"]),
        num_hidden_layers=count_numbered(state, "encoder.layers."),
        num_attention_heads=_VISION_HEADS,
        patch_size=patch,
        image_size=patch * math.isqrt(len(state["embeddings.position_embedding.weight"])),
        hidden_act="gelu",
    )
    return state, functools.partial(transformers.CLIPVisionModel, config)


def _t5(name: str, weights: Weights, settings: Settings) -> Built:
    state = renamed(weights, _T5_NAMES, r"^(decoder|dec|lm_head|output|spiece_model)\b")
    table = state["shared.weight" if "shared.weight" in state else "encoder.embed_tokens.weight"]
    state |= {"shared.weight": table, "encoder.embed_tokens.weight": table}
    layer = "encoder.block.0.layer"
    buckets, heads = state[f"{layer}.0.SelfAttention.relative_attention_bias.weight"].shape
    config = getattr(transformers, f"{name}Config")(
        vocab_size=len(table),
        d_model=table.shape[1],
        d_kv=len(state[f"{layer}.0.SelfAttention.q.weight"]) // heads,
        d_ff=len(state[f"{layer}.1.DenseReluDense.wi_0.weight"]),
        num_layers=count_numbered(state, "encoder.block."),
        num_heads=heads,
        relative_attention_num_buckets=buckets,
        feed_forward_proj="gated-gelu",
    )
    return state, functools.partial(getattr(transformers, f"{name}EncoderModel"), config)


def _language_sizes(state: Weights, theta: float) -> dict[str, Any]:
    words, width = state["embed_tokens.weight"].shape
    norm = state.get("layers.0.self_attn.q_norm.weight")
    head = _LANGUAGE_HEAD if norm is None else len(norm)
    return {
        "vocab_size": words,
        "hidden_size": width,
        "intermediate_size": len(state["layers.0.mlp.up_proj.weight"]),
        "num_hidden_layers": count_numbered(state, "layers."),
        "num_attention_heads": len(state["layers.0.self_attn.q_proj.weight"]) // head,
        "num_key_value_heads": len(state["layers.0.self_attn.k_proj.weight"]) // head,
        "head_dim": head,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "use_cache": False,
    }


def _qwen3(weights: Weights, settings: Settings) -> Built:
    state = renamed(weights, _LANGUAGE_NAMES, _NOT_LANGUAGE)
    return state, functools.partial(transformers.Qwen3Model, transformers.Qwen3Config(**_language_sizes(state, 1e6)))


def _mistral(weights: Weights, settings: Settings) -> Built:
    """FLUX.2 reads the outputs of some layers, and never the final norm's. Its file may end with the last of them."""
    state = renamed(weights, _LANGUAGE_NAMES, _NOT_LANGUAGE + r"|^(output_)?norm\.")
    if "token_embd.weight" in weights:  # llama.cpp interleaves the two halves of each head of Q and K
        for key in [key for key in state if key.endswith(("q_proj.weight", "k_proj.weight"))]:
            rows = torch.arange(len(state[key])).view(-1, _LANGUAGE_HEAD // 2, 2).transpose(1, 2).flatten()
            state[key] = state[key].index_select(0, rows)
    config = transformers.MistralConfig(**_language_sizes(state, 1e9), rms_norm_eps=1e-5, sliding_window=None)

    def make() -> Any:
        network: Any = transformers.MistralModel(config)
        network.norm = nn.Identity()
        return network

    return state, make


def _gemma3(weights: Weights, settings: Settings) -> Built:
    state = renamed(weights, _GEMMA_NAMES, _NOT_LANGUAGE)
    if "token_embd.weight" in weights:  # llama.cpp stores a norm's factor, and transformers that factor less 1
        state |= {key: value - 1 for key, value in state.items() if key.endswith("norm.weight")}
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    }
    config = transformers.Gemma3TextConfig(**_language_sizes(state, 0) | {"rope_parameters": rope}, sliding_window=1024)
    return state, functools.partial(transformers.Gemma3TextModel, config)


def _qwen_vl(name: str, weights: Weights, settings: Settings) -> Built:
    """The network gets no head for predicting tokens. It lacks its vision tower or its final norm if the file does."""
    state = renamed(weights, _LANGUAGE_NAMES, _NOT_LANGUAGE + r"|^visual\.")
    tower = {key: value for key, value in weights.items() if key.startswith("visual.")}
    text, is_third = _language_sizes(state, 5e6 if name == "Qwen3VL" else 1e6), name == "Qwen3VL"
    text["rope_parameters"]["mrope_section"] = [24, 20, 20] if is_third else [16, 24, 24]
    vision = _vision_sizes(tower, is_third) if tower else {"depth": 0}
    config = getattr(transformers, f"{name}Config")(
        text_config=text | {"rms_norm_eps": 1e-6}, vision_config=vision | {"out_hidden_size": text["hidden_size"]}
    )
    has_norm = "norm.weight" in state

    def make() -> Any:
        network = getattr(transformers, f"{name}ForConditionalGeneration")(config)
        network.lm_head = nn.Identity()
        if not tower:
            network.model.visual = None
        if not has_norm:
            network.model.language_model.norm = nn.Identity()
        return network

    return renamed(state, {"^": "model.language_model."}) | renamed(tower, {"^": "model."}), make


def _vision_sizes(tower: Weights, is_third: bool) -> dict[str, Any]:
    depth = count_numbered(tower, "visual.blocks.")
    hidden, width = tower[f"visual.blocks.0.mlp.{'linear_fc1' if is_third else 'up_proj'}.weight"].shape
    sizes = {"depth": depth, "hidden_size": width, "intermediate_size": hidden, "num_heads": _VISION_HEADS}
    if not is_third:
        return sizes
    positions = len(tower["visual.pos_embed.weight"])
    return sizes | {"num_position_embeddings": positions, "deepstack_visual_indexes": _DEEPSTACK_LAYERS[depth]}


BUILDERS: dict[str, Builder] = {
    "clip": _clip,
    "clip_vision": _clip_vision,
    "t5": functools.partial(_t5, "T5"),
    "umt5": functools.partial(_t5, "UMT5"),
    "qwen3": _qwen3,
    "qwen2_vl": functools.partial(_qwen_vl, "Qwen2_5_VL"),
    "qwen3_vl": functools.partial(_qwen_vl, "Qwen3VL"),
    "gemma3": _gemma3,
    "mistral": _mistral,
}
