"""Tells which networks a weights file holds, from its keys and shapes. It reads the header, without torch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from .weight_files import sniff, tensor_entries

Role = Literal["denoiser", "text encoder", "VAE"]


class Mark(NamedTuple):
    """Keys by which a kind of network is known. In a file, they may all have one more prefix."""

    keys: tuple[str, ...]  # the last axis of the first one is the network's `width`
    absent: tuple[str, ...] = ()  # these show a relative that computes otherwise


@dataclass(frozen=True)
class Kind:
    label: str
    role: Role
    marks: tuple[Mark, ...]  # one for each naming of its keys


def _marks(*keys: str, absent: tuple[str, ...] = ()) -> tuple[Mark, ...]:
    return (Mark(keys, absent),)


# A denoiser's width is that of the text embeddings that it takes. A VAE's is its number of latent channels.
KINDS = {
    "flux": Kind(
        "a FLUX.1 transformer",
        "denoiser",
        _marks("txt_in.weight", "vector_in.in_layer.weight", "double_blocks.0.img_mod.lin.weight"),
    ),
    "flux2_klein": Kind(
        "a FLUX.2 klein transformer",
        "denoiser",
        _marks("txt_in.weight", "double_stream_modulation_img.lin.weight", absent=("guidance_in.in_layer.weight",)),
    ),
    "z_image": Kind("a Z-Image transformer", "denoiser", _marks("cap_embedder.0.weight", "cap_pad_token")),
    "qwen_image": Kind(
        "a Qwen-Image transformer", "denoiser", _marks("txt_norm.weight", "transformer_blocks.0.img_mod.1.weight")
    ),
    "unet": Kind(
        "a Stable Diffusion UNet", "denoiser", _marks("input_blocks.0.0.weight", "output_blocks.0.0.in_layers.0.weight")
    ),
    "clip": Kind(
        "a CLIP text encoder", "text encoder", _marks("final_layer_norm.weight", "embeddings.token_embedding.weight")
    ),
    "t5": Kind(
        "a T5 text encoder",
        "text encoder",
        (
            Mark(
                ("encoder.final_layer_norm.weight", "encoder.block.0.layer.1.DenseReluDense.wi_0.weight"),
                absent=("encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight",),  # UMT5
            ),
            Mark(("enc.output_norm.weight", "enc.blk.0.ffn_gate.weight"), absent=("enc.blk.1.attn_rel_b.weight",)),
        ),
    ),
    "qwen3": Kind(
        "a Qwen3 text encoder",
        "text encoder",
        (
            Mark(
                ("norm.weight", "layers.0.self_attn.q_norm.weight"),
                absent=("layers.0.pre_feedforward_layernorm.weight",),
            ),
            Mark(("output_norm.weight", "blk.0.attn_q_norm.weight"), absent=("blk.0.post_ffw_norm.weight",)),  # Gemma 3
        ),
    ),
    "qwen2_vl": Kind(
        "a Qwen2.5-VL text encoder",
        "text encoder",
        (
            Mark(("norm.weight", "layers.0.self_attn.q_proj.bias", "embed_tokens.weight")),
            Mark(("output_norm.weight", "blk.0.attn_q.bias")),
        ),
    ),
    "vae": Kind("a VAE", "VAE", _marks("decoder.conv_in.weight", absent=("bn.running_mean",))),
    "flux2_vae": Kind("a FLUX.2 VAE", "VAE", _marks("decoder.conv_in.weight", "bn.running_mean")),
    "wan_vae": Kind(
        "a Qwen-Image or Wan VAE", "VAE", _marks("decoder.conv1.weight", "decoder.middle.0.residual.0.gamma")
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
    return [part for part in found if not (part.kind == "qwen3" and _is_qwen3_vl(path, entries))]


def _is_qwen3_vl(path: Path, keys: Iterable[str]) -> bool:
    """Its language model has Qwen3's keys, and other position embeddings."""
    if sniff(path) == "gguf":
        from .gguf_header import read_header

        return "vl" in str(read_header(path).values.get("general.architecture"))
    return any("visual." in key for key in keys)
