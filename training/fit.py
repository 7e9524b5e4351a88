"""Runs the phases, resuming each from its last Lightning checkpoint."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from sdgraph.formats.spec import ModelSpec

from . import scenes
from .phases import Autoencoder, Denoiser, Phase

SAVE_EVERY = 100  # steps


def fit(phase: Phase, folder: Path) -> None:
    name = type(phase).__name__.lower()
    saved = folder / f"{name}.ckpt"
    saver = ModelCheckpoint(
        folder, name, every_n_train_steps=min(SAVE_EVERY, phase.steps), enable_version_counter=False
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=phase.steps,
        gradient_clip_val=1.0,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    ticks = DataLoader(TensorDataset(torch.arange(phase.steps)))
    trainer.fit(phase, ticks, ckpt_path=saved if saved.exists() else None)


@torch.no_grad()
def encode_scenes(vae: Any, count: int, size: int, seed: int) -> tuple[list[scenes.Scene], Tensor]:
    rng = random.Random(seed)
    drawn = [scenes.random_scene(rng) for _ in range(count)]
    batches = (scenes.pixels(drawn[start : start + 16], size) for start in range(0, count, 16))
    return drawn, torch.cat([vae.encode(batch).latent_dist.mean for batch in batches])


@torch.no_grad()
def normalise_latents(vae: Any, latents: Tensor, scale_factor: float) -> Tensor:
    """Rescale the 1x1 convolutions round the latent space, so that scaled latents are standard."""
    channels = latents.shape[1]
    mean, gain = latents.mean((0, 2, 3)), 1 / (latents.std((0, 2, 3)) * scale_factor)
    into, out_of = vae.quant_conv, vae.post_quant_conv
    into.weight[:channels] *= gain.view(-1, 1, 1, 1)
    into.bias[:channels] = (into.bias[:channels] - mean) * gain
    into.bias[channels:] += 2 * gain.log()
    out_of.bias += out_of.weight[:, :, 0, 0] @ mean
    out_of.weight /= gain.view(1, -1, 1, 1)
    return (latents - mean.view(-1, 1, 1)) * gain.view(-1, 1, 1) * scale_factor


def train(
    spec: ModelSpec, folder: Path, seed: int, vae_steps: int, unet_steps: int, scene_count: int
) -> tuple[Autoencoder, Denoiser]:
    torch.set_flush_denormal(True)
    autoencoder = Autoencoder(spec, vae_steps, seed)
    fit(autoencoder, folder)
    drawn, latents = encode_scenes(autoencoder.vae, scene_count, spec.defaults.size, seed)
    latents = normalise_latents(autoencoder.vae, latents, spec.scale_factor)
    denoiser = Denoiser(spec, unet_steps, seed, (drawn, latents))
    fit(denoiser, folder)
    return autoencoder, denoiser
