"""The two Lightning modules: first the autoencoder, then the text tower and the UNet together.

A batch is a function of the seed and the step number, so a resumed run sees the same data.
"""

from __future__ import annotations

import random
from typing import Any

import open_clip
import pytorch_lightning as pl
import torch
from open_clip.transformer import TextTransformer
from torch import Tensor
from torch.nn import functional

from sdgraph.formats.spec import ModelSpec
from sdgraph.models.networks import build_unet, build_vae

from . import scenes
from .optimizer import MuonAdam

UNKNOWN_WORD = "photo"  # stands for every word that the model doesn't know
TEXT_LAYERS = 3


class Phase(pl.LightningModule):
    peak_rate: float

    def __init__(self, spec: ModelSpec, steps: int, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.spec, self.steps, self.seed = spec, steps, seed

    def seed_step(self) -> random.Random:
        seed = self.seed * 1_000_003 + self.global_step
        torch.manual_seed(seed)
        return random.Random(seed)

    def configure_optimizers(self) -> Any:
        optimizer = MuonAdam((p for p in self.parameters() if p.requires_grad), self.peak_rate)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 50, 1.0, (1 - step / self.steps) / 0.7)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def report(self, loss: Tensor) -> Tensor:
        if self.global_step % 100 == 0:
            print(f"{type(self).__name__} {self.global_step}/{self.steps}: loss {loss.item():.4f}", flush=True)
        return loss


class Autoencoder(Phase):
    peak_rate = 4e-3

    def __init__(self, spec: ModelSpec, steps: int, seed: int) -> None:
        super().__init__(spec, steps, seed)
        self.vae: Any = build_vae(spec.vae)
        self.vae.to(memory_format=torch.channels_last)

    def training_step(self, _: Tensor) -> Tensor:
        rng = self.seed_step()
        # Edges are learnt at half size, for a quarter of the work.
        small = self.global_step < 0.6 * self.steps
        size, batch = (self.spec.defaults.size // 2, 8) if small else (self.spec.defaults.size, 4)
        target = scenes.pixels([scenes.random_scene(rng) for _ in range(batch)], size)
        posterior = self.vae.encode(target).latent_dist
        # The extra noise teaches the decoder to forgive the UNet's small errors.
        latents = posterior.sample() + 0.1 * posterior.mean.detach().std() * torch.randn_like(posterior.mean)
        error = self.vae.decode(latents).sample - target
        # Pixels are clamped when saved, so a little overshoot past black or white is nearly free.
        error = torch.where((target.abs() == 1) & (error * target > 0), 0.05 * error, error)
        divergence = posterior.kl().mean() / posterior.mean[0].numel()
        return self.report(error.abs().mean() + 2 * error.square().mean() + 3e-4 * divergence)


class Denoiser(Phase):
    peak_rate = 2.5e-3
    batch = 32

    def __init__(self, spec: ModelSpec, steps: int, seed: int, data: tuple[list[scenes.Scene], Tensor]) -> None:
        super().__init__(spec, steps, seed)
        self.scenes, self.latents = data
        self.tokenizer = open_clip.SimpleTokenizer()
        words = " ".join([UNKNOWN_WORD, "a on background", *spec.defaults.vocabulary])
        known = self.tokenizer([words])[0].unique()
        # Only these rows of the 49,408-row embedding are trained; all others share one.
        unknown_row = known.tolist().index(self.tokenizer.encode(UNKNOWN_WORD)[0])
        self.row_of_token = torch.full((self.tokenizer.vocab_size,), unknown_row)
        self.row_of_token[known] = torch.arange(len(known))
        width = spec.unet.context_dim
        self.text = TextTransformer(
            vocab_size=len(known), width=width, heads=width // 64, layers=TEXT_LAYERS, output_dim=width
        )
        torch.nn.init.normal_(self.text.token_embedding.weight, std=0.5)
        self.unet: Any = build_unet(spec.unet)
        self.unet.to(memory_format=torch.channels_last)
        first, last = spec.beta_range
        self.kept = (1 - torch.linspace(first**0.5, last**0.5, spec.timesteps) ** 2).cumprod(0)

    def encode(self, captions: list[str]) -> Tensor:
        rows, inverse = self.row_of_token[self.tokenizer(captions)].unique(dim=0, return_inverse=True)
        x = self.text.token_embedding(rows) + self.text.positional_embedding
        for block in self.text.transformer.resblocks[:-1]:
            x = block(x, attn_mask=self.text.attn_mask)
        return self.text.ln_final(x)[inverse]

    def training_step(self, _: Tensor) -> Tensor:
        rng = self.seed_step()
        chosen = rng.sample(range(len(self.scenes)), self.batch)
        clean = self.latents[chosen]
        context = self.encode([scenes.caption(self.scenes[i], rng, UNKNOWN_WORD) for i in chosen])
        # Shape and place are settled at high noise, so those timesteps are drawn more often.
        t = (torch.rand(self.batch) ** 0.7 * self.spec.timesteps).long().clamp(max=self.spec.timesteps - 1)
        kept = self.kept[t].view(-1, 1, 1, 1)
        signal, spread, noise = kept.sqrt(), (1 - kept).sqrt(), torch.randn_like(clean)
        predicted = self.unet(signal * clean + spread * noise, t, context).sample
        return self.report(functional.mse_loss(predicted, signal * noise - spread * clean))
