"""Builders of MiniMax H3's transformer and its two VAEs."""

from __future__ import annotations

import functools
from typing import Any

import diffusers
import torch
from diffusers.loaders import single_file_utils as conversions
from torch import Tensor, nn

from sdgraph.models.checkpoint import Weights, count_numbered

from .keys import Builder, Built, Settings, converted, renamed

_VAE_HEAD = 64
_VAE_NAMES = {
    r"^encoder\.down\.(\d)\.block": r"encoder.down_blocks.\1.resnets",
    r"^encoder\.down\.(\d)\.downsample": r"encoder.down_blocks.\1.downsamplers.0",
    r"nin_shortcut": "conv_shortcut",
    r"x_embedder": "proj_in",
    r"attn\.to_out": "attn.to_out.0",
    r"ff\.w1": "ff.net.0.proj",
    r"ff\.w2": "ff.net.2",
}
# The mean and the deviation of each of the video VAE's latent channels, as its authors publish them.
_MEAN = (
    0.8580903, -0.9606591, 1.066164, -0.5090325, -0.2727582, -1.3675414, -0.2553255, -0.2690755, -0.5376841,
    -0.0464097, 0.665737, 0.1969013, -0.5460608, -0.4035342, -0.2368302, 0.2592845, -0.3013394, 0.211342,
    -1.1206849, 0.3581933, -0.0422514, 0.260483, 0.2286409, 0.7056032,
)  # fmt: skip
_STD = (
    1.2223774, 1.2767264, 1.6831775, 1.7549455, 1.5636216, 2.1941435, 0.9653138, 1.0569886, 0.8419489, 0.7729953,
    1.8955938, 0.9468418, 0.7996809, 0.449889, 0.71974, 0.6936293, 2.9610951, 2.7694199, 3.0496185, 2.1088054,
    3.2762263, 3.1627357, 2.2816813, 2.6127844,
)  # fmt: skip


class _TimeTable(nn.Module):
    """A pruned model has no network for the time. It interpolates between the rows of a table, for times 0 to 1."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(shape))

    def forward(self, time: Tensor) -> Tensor:
        position = time.clamp(0, 1) * (len(self.table) - 1)
        below = position.floor().clamp(max=len(self.table) - 2)
        return torch.lerp(self.table[below.long()], self.table[below.long() + 1], (position - below)[:, None])


class _TableModulation(nn.Module):
    """The table's rows already include the SiLU that diffusers' modulation layers would apply."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.linear, self.hidden_size = original.linear, original.hidden_size

    def forward(self, time: Tensor) -> tuple[Tensor, ...]:
        return self.linear(time.to(self.linear.bias.dtype)).view(-1, 6 * self.hidden_size).chunk(6, -1)


class _TableNorm(nn.Module):
    """The transformer's last norm, also without the SiLU."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.norm, self.linear = original.norm, original.linear

    def forward(self, tokens: Tensor, time: Tensor, time_of_token: Tensor) -> Tensor:
        shift, scale = self.linear(time.to(self.linear.bias.dtype))[time_of_token].chunk(2, -1)
        return self.norm(tokens) * (1 + scale) + shift


def _transformer(weights: Weights, settings: Settings) -> Built:
    convert = functools.partial(conversions.convert_minimax_h3_transformer_checkpoint_to_diffusers, config={})
    state = converted(convert, renamed(weights, {"^adaln_t_table$": "time_embedder.table"}))
    width, text_width = state["context_embedder.weight"].shape
    block, table = "transformer_blocks.0", state.get("time_embedder.table")

    def make() -> Any:
        network = diffusers.MiniMaxH3Transformer3DModel(
            num_layers=count_numbered(state, "transformer_blocks."),
            num_refiner_layers=count_numbered(state, "token_refiner.refiner_blocks."),
            num_attention_heads=len(state[f"{block}.attn.to_q.weight"]) // len(state[f"{block}.attn.norm_q.weight"]),
            hidden_size=width,
            ffn_dim=state[f"{block}.ff.net.2.weight"].shape[1],
            text_dim=text_width,
            time_embed_hidden_dim=width,
            time_embed_dim=state["norm_out.linear.weight"].shape[1],
        )
        if table is not None:
            network.time_proj, network.time_embedder = nn.Identity(), _TimeTable(table.shape)
            network.norm_out = _TableNorm(network.norm_out)
            for one in network.transformer_blocks:
                one.adaln_proj = _TableModulation(one.adaln_proj)
        return network

    return state, make


def _video_vae(weights: Weights, settings: Settings) -> Built:
    state = renamed(weights, _VAE_NAMES, r"mask_token|^(latents|pixel)_(mean|std)$")
    for key in list(state):
        if ".to_qkv." in key:  # its rows are Q, K and V of the first head, then those of the second, and so on
            thirds = state.pop(key).unflatten(0, (-1, 3, _VAE_HEAD)).unbind(1)
            state |= {key.replace("qkv", name): one.flatten(0, 1) for name, one in zip("qkv", thirds, strict=True)}
        elif ".ff.net.0." in key:  # diffusers has the gate in the second half
            state[key] = torch.cat(state[key].chunk(2)[::-1])
    return state, functools.partial(
        diffusers.AutoencoderKLMiniMaxH3,
        block_out_channels=[len(state[f"encoder.down_blocks.{level}.resnets.0.conv2.weight"]) for level in range(6)],
        decoder_num_layers=count_numbered(state, "decoder.transformer_blocks."),
        decoder_num_attention_heads=len(state["decoder.proj_in.weight"]) // _VAE_HEAD,
        latents_mean=_MEAN,
        latents_std=_STD,
    )


def _audio_vae(weights: Weights, settings: Settings) -> Built:
    """ComfyUI's file has the latents' statistics, and plain convolutions where diffusers has weight-normalised ones."""
    statistics = {name: weights[name].flatten().tolist() for name in ("latents_mean", "latents_std")}
    state = {key: value for key, value in weights.items() if key not in statistics}

    def make() -> Any:
        network = diffusers.AutoencoderKLMiniMaxH3Audio(
            encoder_dim=len(state["encoder.block.0.bias"]),
            latent_dim=len(state["dec_in_proj.weight"]),
            decoder_dim=len(state["decoder.conv_pre.bias"]),
            **statistics,
        )
        for name, layer in network.named_modules():
            if hasattr(layer, "weight_g") and f"{name}.weight" in state:
                nn.utils.remove_weight_norm(layer)
        return network

    return state, make


BUILDERS: dict[str, Builder] = {"h3": _transformer, "h3_vae": _video_vae, "h3_audio_vae": _audio_vae}
