"""Tells which networks a weights file holds, from its keys and shapes. It reads the header, without torch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from .weight_files import sniff, tensor_entries

Role = Literal["denoiser", "text encoder", "image encoder", "VAE", "audio VAE"]


class Mark(NamedTuple):
    """Keys by which a kind of network is known. In a file, they may all have one more prefix."""

    keys: tuple[str, ...]  # the first one's number of inputs is the network's `width`
    absent: tuple[str, ...] = ()  # these show a relative that computes otherwise


@dataclass(frozen=True)
class Kind:
    label: str
    role: Role
    marks: tuple[Mark, ...]  # one for each naming of its keys
    beside: tuple[str, ...] = ()  # its keys that begin like this may lie outside the prefix of the others


def _marks(*keys: str, absent: tuple[str, ...] = ()) -> tuple[Mark, ...]:
    return (Mark(keys, absent),)


def _language_model(*keys: str, absent: tuple[str, ...] = ()) -> Mark:
    """`keys` and `absent` name weights of the first layer. A file may lack the final norm, which is often unused."""
    first = ("layers.0.input_layernorm.weight", "embed_tokens.weight")
    return Mark((*first, *(f"layers.0.{key}" for key in keys)), tuple(f"layers.0.{key}" for key in absent))


def _gguf_language_model(*keys: str, absent: tuple[str, ...] = ()) -> Mark:
    first = ("blk.0.attn_norm.weight", "token_embd.weight")
    return Mark((*first, *(f"blk.0.{key}" for key in keys)), tuple(f"blk.0.{key}" for key in absent))


_T5 = "encoder.final_layer_norm.weight", "encoder.block.0.layer.1.DenseReluDense.wi_0.weight"
_GGUF_T5 = "enc.output_norm.weight", "enc.blk.0.ffn_gate.weight"
# UMT5 differs from T5 in that every layer has position biases, and not only the first.
_UMT5, _GGUF_UMT5 = (
    ("encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight",),
    ("enc.blk.1.attn_rel_b.weight",),
)
_QWEN3 = (
    _language_model("self_attn.q_norm.weight", absent=("pre_feedforward_layernorm.weight",)),
    _gguf_language_model("attn_q_norm.weight", absent=("post_ffw_norm.weight",)),
)

# A denoiser's width is that of the text embeddings that it takes. A VAE's is its number of latent channels.
KINDS = {
    "flux": Kind(
        "a FLUX.1 transformer",
        "denoiser",
        _marks("txt_in.weight", "vector_in.in_layer.weight", "double_blocks.0.img_mod.lin.weight"),
    ),
    "flux2": Kind(
        "a FLUX.2 transformer", "denoiser", _marks("txt_in.weight", "double_stream_modulation_img.lin.weight")
    ),
    "flux3": Kind("a FLUX 3 transformer", "denoiser", _marks("txt_in.weight", "emb_in.image.weight")),
    "z_image": Kind("a Z-Image transformer", "denoiser", _marks("cap_embedder.0.weight", "cap_pad_token")),
    "qwen_image": Kind(
        "a Qwen-Image transformer", "denoiser", _marks("txt_norm.weight", "transformer_blocks.0.img_mod.1.weight")
    ),
    "qwen_image21": Kind(
        "a Qwen-Image 2.1 transformer", "denoiser", _marks("txt_in.text_norm.weight", "modulation.1.weight")
    ),
    "krea2": Kind("a Krea 2 transformer", "denoiser", _marks("txtmlp.0.scale", "txtfusion.projector.weight")),
    "sd3": Kind(
        "an SD 3 transformer", "denoiser", _marks("context_embedder.weight", "joint_blocks.0.x_block.attn.qkv.weight")
    ),
    "wan": Kind(
        "a Wan transformer", "denoiser", _marks("text_embedding.0.weight", "patch_embedding.weight", "head.head.weight")
    ),
    "ltx2": Kind("an LTX-2 transformer", "denoiser", _marks("patchify_proj.weight", "audio_patchify_proj.weight")),
    "h3": Kind("a MiniMax H3 transformer", "denoiser", _marks("condition_proj.weight", "video_patch_proj.weight")),
    "unet": Kind(
        "a Stable Diffusion UNet", "denoiser", _marks("input_blocks.0.0.weight", "output_blocks.0.0.in_layers.0.weight")
    ),
    "clip": Kind(
        "a CLIP text encoder",
        "text encoder",
        _marks("final_layer_norm.weight", "embeddings.token_embedding.weight"),
        beside=("text_projection.",),
    ),
    "t5": Kind("a T5 text encoder", "text encoder", (Mark(_T5, _UMT5), Mark(_GGUF_T5, _GGUF_UMT5))),
    "umt5": Kind("a UMT5 text encoder", "text encoder", (Mark(_T5 + _UMT5), Mark(_GGUF_T5 + _GGUF_UMT5))),
    "qwen3": Kind("a Qwen3 text encoder", "text encoder", _QWEN3),
    "qwen3_vl": Kind("a Qwen3-VL text encoder", "text encoder", _QWEN3, beside=("visual.",)),
    "qwen2_vl": Kind(
        "a Qwen2.5-VL text encoder",
        "text encoder",
        (_language_model("self_attn.q_proj.bias"), _gguf_language_model("attn_q.bias")),
        beside=("visual.",),
    ),
    "gemma3": Kind(
        "a Gemma 3 text encoder",
        "text encoder",
        (
            _language_model("self_attn.q_norm.weight", "pre_feedforward_layernorm.weight", absent=("layer_scalar",)),
            _gguf_language_model("attn_q_norm.weight", "post_ffw_norm.weight", absent=("layer_output_scale.weight",)),
        ),
    ),
    "mistral": Kind(
        "a Mistral text encoder",
        "text encoder",
        (
            _language_model(
                "self_attn.q_proj.weight",
                absent=("self_attn.q_norm.weight", "self_attn.q_proj.bias", "pre_feedforward_layernorm.weight"),
            ),
            _gguf_language_model("attn_q.weight", absent=("attn_q_norm.weight", "attn_q.bias", "post_ffw_norm.weight")),
        ),
    ),
    "ltx2_connectors": Kind(
        "LTX-2's text connectors",
        "text encoder",
        _marks("video_embeddings_connector.learnable_registers"),
        beside=("text_embedding_projection.",),
    ),
    "clip_vision": Kind(
        "a CLIP vision model", "image encoder", _marks("pre_layrnorm.weight", "embeddings.patch_embedding.weight")
    ),
    "vae": Kind("a VAE", "VAE", _marks("decoder.conv_in.weight", absent=("bn.running_mean",))),
    "flux2_vae": Kind("a FLUX.2 VAE", "VAE", _marks("decoder.conv_in.weight", "bn.running_mean")),
    "wan_vae": Kind(
        "a Qwen-Image or Wan VAE", "VAE", _marks("decoder.conv1.weight", "decoder.middle.0.residual.0.gamma")
    ),
    "ltx2_vae": Kind(
        "an LTX-2 video VAE",
        "VAE",
        _marks("decoder.conv_in.conv.weight", "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight"),
    ),
    "h3_vae": Kind(
        "a MiniMax H3 video VAE", "VAE", _marks("post_quant_conv.weight", "decoder.transformer_blocks.0.scale1")
    ),
    "ltx2_audio_vae": Kind(
        "an LTX-2 audio VAE",
        "audio VAE",
        _marks("decoder.conv_in.conv.weight", "decoder.mid.block_1.conv1.conv.weight"),
    ),
    "ltx2_vocoder": Kind(
        "LTX-2's vocoder",
        "audio VAE",
        (
            Mark(("vocoder.conv_pre.weight", "bwe_generator.conv_pre.weight")),
            Mark(
                ("conv_pre.weight", "resblocks.0.convs1.0.weight"),
                absent=("act_post.act.alpha", "activation_post.act.alpha"),
            ),
        ),
    ),
    "h3_audio_vae": Kind(
        "a MiniMax H3 audio VAE", "audio VAE", _marks("dec_in_proj.weight", "pre_block.attn.zero_k_bias")
    ),
}


class Part(NamedTuple):
    """One network in a file."""

    kind: str  # a key of KINDS
    width: int
    path: Path
    prefix: str  # of its keys
    nbytes: int
    types: tuple[str, ...]  # as the file names them, with the one that has the most bytes first

    @property
    def role(self) -> Role:
        return KINDS[self.kind].role


def parts_in(path: Path) -> list[Part]:
    """The known networks in a safetensors or GGUF file. Another kind of file has none."""
    entries = tensor_entries(path) if sniff(path) in ("safetensors", "gguf") else {}
    found = []
    for name, kind in KINDS.items():
        for (first, *others), absent in kind.marks:
            for prefix in (key.removesuffix(first) for key in entries if f".{key}".endswith(f".{first}")):
                if all(prefix + key in entries for key in others) and not any(
                    prefix + key in entries for key in absent
                ):
                    sizes = Counter[str]()
                    for entry in (entry for key, entry in entries.items() if key.startswith(prefix)):
                        sizes[entry.type] += entry.nbytes
                    shape = entries[prefix + first].shape or (0,)
                    width = shape[1] if len(shape) > 1 else math.prod(shape)
                    found.append(Part(name, width, path, prefix, sizes.total(), tuple(dict(sizes.most_common()))))
    if any(part.kind == "qwen3" for part in found):
        other = "qwen3" if _is_qwen3_vl(path, entries) else "qwen3_vl"
        found = [part for part in found if part.kind != other]
    return found


def _is_qwen3_vl(path: Path, keys: Iterable[str]) -> bool:
    """Its language model has Qwen3's keys, and other position embeddings."""
    if sniff(path) == "gguf":
        from .gguf_header import read_header

        return "vl" in str(read_header(path).values.get("general.architecture"))
    return any("visual." in key for key in keys)
