"""Builders of the VAEs. Those of LTX-2 and MiniMax H3 are in their families' modules."""

from __future__ import annotations

import functools

import diffusers
import torch
from diffusers.loaders import single_file_utils as conversions

from sdgraph.models import keymap
from sdgraph.models.checkpoint import Weights, count_numbered
from sdgraph.models.infer import infer_vae
from sdgraph.models.spellings import original_vae

from .keys import Builder, Built, Settings, renamed

# The VAEs of Wan 2.2 and Qwen-Image 2.1 group their layers by resolution. diffusers converts their other keys.
_GROUPED_NAMES = {
    r"^(\w+)\.(down|up)samples\.(\d)\.\w+\.\d\.(resample|time_conv)": r"\1.\2_blocks.\3.\2sampler.\4",
    r"^(\w+)\.(down|up)samples\.(\d)\.\w+\.(\d)\.shortcut": r"\1.\2_blocks.\3.resnets.\4.conv_shortcut",
    r"^(\w+)\.(down|up)samples\.(\d)\.\w+\.(\d)\.residual": r"\1.\2_blocks.\3.resnets.\4.",
    **{rf"\.\.{number}\.": f".{name}." for number, name in ((0, "norm1"), (2, "conv1"), (3, "norm2"), (6, "conv2"))},
}
# The mean and the deviation of each latent channel of Wan 2.2's VAE, as its authors publish them.
_WAN22_MEAN = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891, 0.157,
    -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502, -0.2055, -0.0322,
    0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.123, -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.052,
    0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)  # fmt: skip
_WAN22_STD = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.499, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901, 0.6885, 0.6165,
    0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659, 0.7069, 0.5338, 0.4889, 0.4917,
    0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.06,
    0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
)  # fmt: skip


def _vae(name: str, weights: Weights, settings: Settings) -> Built:
    """The file may have the original keys or diffusers'."""
    weights = original_vae(weights)
    spec = infer_vae(weights)
    encoding = tuple(len(weights[f"encoder.down.{level}.block.0.conv2.weight"]) for level in range(len(spec.widths)))
    narrower = {} if encoding == spec.widths else {"decoder_block_out_channels": spec.widths}  # FLUX.2's small decoder
    make = functools.partial(
        getattr(diffusers, name),
        down_block_types=["DownEncoderBlock2D"] * len(spec.widths),
        up_block_types=["UpDecoderBlock2D"] * len(spec.widths),
        block_out_channels=encoding,
        layers_per_block=spec.res_blocks,
        latent_channels=spec.latent_channels,
        use_quant_conv="quant_conv.weight" in weights,
        use_post_quant_conv="post_quant_conv.weight" in weights,
        sample_size=1024,
        **narrower,
        **settings,
    )
    with torch.device("meta"):
        names = {keymap.vae_key(key, len(spec.widths)): key for key in make().state_dict()}
    return {names.get(key, key): value for key, value in weights.items()}, make


def _wan_vae(weights: Weights, settings: Settings) -> Built:
    """Qwen-Image's VAEs are Wan's, trained on single frames."""
    is_grouped = count_numbered(weights, "decoder.upsamples.0.upsamples.") > 0
    state = conversions.convert_wan_vae_to_diffusers(renamed(weights, _GROUPED_NAMES if is_grouped else {}))
    sizes = {"base_dim": len(state["encoder.conv_in.weight"])}
    if not is_grouped:
        kind = diffusers.AutoencoderKLQwenImage if settings.get("for_pictures") else diffusers.AutoencoderKLWan
        return state, functools.partial(kind, **sizes)
    sizes["decoder_base_dim"] = state["decoder.conv_out.weight"].shape[1]
    if settings.get("for_pictures"):
        return state, functools.partial(diffusers.AutoencoderKLQwenImage21, **sizes)
    patches = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    latents = {"z_dim": 48, "latents_mean": _WAN22_MEAN, "latents_std": _WAN22_STD}
    return state, functools.partial(diffusers.AutoencoderKLWan, is_residual=True, **sizes | patches | latents)


BUILDERS: dict[str, Builder] = {
    "vae": functools.partial(_vae, "AutoencoderKL"),
    "flux2_vae": functools.partial(_vae, "AutoencoderKLFlux2"),
    "wan_vae": _wan_vae,
}
