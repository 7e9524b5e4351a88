"""Maps the state-dict keys of diffusers' and transformers' networks to those in an original (CompVis) checkpoint."""

from __future__ import annotations

import re

from sdgraph.formats.spec import UNetSpec

UNET_PREFIX, VAE_PREFIX = "model.diffusion_model.", "first_stage_model."

_UNET_ENDS = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "time_embedding.cond_proj": "time_embed.cond_proj",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
VAE_PARTS = {
    "conv_shortcut": "nin_shortcut",
    "group_norm": "norm",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "proj_out",
}
_OPEN_CLIP_PARTS = {
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
    "self_attn.out_proj": "attn.out_proj",
}
_OPEN_CLIP_ENDS = {
    "embeddings.token_embedding.weight": "token_embedding.weight",
    "embeddings.position_embedding.weight": "positional_embedding",
    "final_layer_norm.weight": "ln_final.weight",
    "final_layer_norm.bias": "ln_final.bias",
}
_BLOCK = re.compile(r"(down|up|mid)_blocks?\.(?:(\d+)\.)?(resnets|attentions|downsamplers|upsamplers)\.(\d+)\.(.+)")


def unet_key(key: str, spec: UNetSpec) -> str:
    module, _, parameter = key.rpartition(".")
    match = _BLOCK.fullmatch(module)
    if not match:
        return f"{_UNET_ENDS[module]}.{parameter}"
    side, block, kind, index, part = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    if kind == "resnets":
        part = _RESNET[part]
    slot = int(kind == "attentions")
    if side == "mid":
        return f"middle_block.{2 * index + slot}.{part}.{parameter}"
    counts = spec.res_blocks if side == "down" else spec.res_blocks[::-1]
    first = sum(count + 1 for count in counts[:block]) + (side == "down")
    if kind == "downsamplers":
        index, part = counts[block], "op"
    elif kind == "upsamplers":
        index, slot = counts[block], 2 if spec.depths[::-1][block] else 1
    return f"{'input' if side == 'down' else 'output'}_blocks.{first + index}.{slot}.{part}.{parameter}"


def controlnet_key(key: str, spec: UNetSpec, hint_blocks: int) -> str:
    """`hint_blocks` counts the convolutions between the hint encoder's first and last."""
    module, _, parameter = key.rpartition(".")
    owner, _, part = module.partition(".")
    if owner == "controlnet_cond_embedding":
        index = 0 if part == "conv_in" else hint_blocks + 1 if part == "conv_out" else int(part.partition(".")[2]) + 1
        return f"input_hint_block.{2 * index}.{parameter}"
    if owner == "controlnet_down_blocks":
        return f"zero_convs.{part}.0.{parameter}"
    return f"middle_block_out.0.{parameter}" if owner == "controlnet_mid_block" else unet_key(key, spec)


def vae_key(key: str, levels: int) -> str:
    module, _, parameter = key.rpartition(".")
    half, _, rest = module.partition(".")
    match = _BLOCK.fullmatch(rest)
    if not match:
        return key.replace("conv_norm_out", "norm_out")
    side, block, kind, index, part = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    name = "block" if kind == "resnets" else "attn"
    if side == "mid":
        prefix = f"mid.{name}_{index + 1}"
    else:
        level = block if side == "down" else levels - 1 - block
        prefix = f"{side}.{level}.{side}sample" if kind.endswith("samplers") else f"{side}.{level}.{name}.{index}"
    return f"{half}.{prefix}.{VAE_PARTS.get(part, part)}.{parameter}"


def open_clip_key(key: str) -> tuple[str, int | None]:
    """Return the OpenCLIP key of a CLIPTextModel weight, and for Q, K or V its index in the fused projection."""
    if key in _OPEN_CLIP_ENDS:
        return _OPEN_CLIP_ENDS[key], None
    _, _, layer, rest = key.split(".", 3)
    part, _, parameter = rest.rpartition(".")
    if part in _OPEN_CLIP_PARTS:
        return f"transformer.resblocks.{layer}.{_OPEN_CLIP_PARTS[part]}.{parameter}", None
    return f"transformer.resblocks.{layer}.attn.in_proj_{parameter}", "qkv".index(part.removeprefix("self_attn.")[0])
