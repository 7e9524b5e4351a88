"""Writes the trained networks as an ordinary SD2 checkpoint, in the original key layout."""

from __future__ import annotations

from pathlib import Path

from safetensors.torch import save

from sdgraph.models import keymap

from .phases import Autoencoder, Denoiser


def export(autoencoder: Autoencoder, denoiser: Denoiser, path: Path) -> None:
    spec = denoiser.spec
    text = denoiser.text.state_dict()
    text["token_embedding.weight"] = text["token_embedding.weight"][denoiser.row_of_token]
    weights = {f"cond_stage_model.model.{key}": value for key, value in text.items()}
    for key, value in denoiser.unet.state_dict().items():
        weights[keymap.UNET_PREFIX + keymap.unet_key(key, spec.unet)] = value
    for key, value in autoencoder.vae.state_dict().items():
        is_projection = value.ndim == 2  # the original's attention uses 1x1 convolutions
        weights[keymap.VAE_PREFIX + keymap.vae_key(key, len(spec.vae.widths))] = (
            value[..., None, None] if is_projection else value
        )
    path.write_bytes(save({key: value.half().contiguous() for key, value in weights.items()}))
