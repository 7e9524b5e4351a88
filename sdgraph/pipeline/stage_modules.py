"""The stages around the sampling loop, as pure modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .step import attention_scope


class TextStage(nn.Module):
    def __init__(self, encoders: Sequence[nn.Module]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)

    def forward(
        self, tokens: list[Tensor], at_end: Tensor, inserted: list[tuple[Tensor, Tensor]] | None, layers: list[int]
    ) -> tuple[list[Tensor], Tensor | None]:
        results = [
            encoder(tokens[n], at_end, inserted[n] if inserted else None, layers[n])
            for n, encoder in enumerate(self.encoders)
        ]
        pooled = results[-1][1]
        return [context.float() for context, _ in results], None if pooled is None else pooled.float()


class PictureStage(nn.Module):
    """The encoders of the ControlNets' hints, or of the IP-Adapters' pictures."""

    def __init__(self, encoders: Sequence[nn.Module]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)

    def forward(self, pixels: Tensor, number: int) -> Tensor:
        return self.encoders[number](pixels.to(next(self.parameters()).dtype)).float()


class _VaeStage(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae
        self.slices_attention = False


class DecodeStage(_VaeStage):
    def forward(self, latents: Tensor) -> Tensor:
        with attention_scope(self.slices_attention):
            return self.vae.decode(latents.to(self.vae.decoder.conv_in.weight.dtype)).sample.float()


class EncodeStage(_VaeStage):
    def forward(self, pixels: Tensor) -> Tensor:
        """Return the posterior's mean and log-variance, joined along the channels."""
        with attention_scope(self.slices_attention):
            return self.vae.encode(pixels.to(self.vae.encoder.conv_in.weight.dtype)).latent_dist.parameters.float()
