"""One whole sampler step as a pure module: guidance, UNet and solver update. See solvers.py for the row."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sdgraph.sampling.solvers import Coefficients

State = tuple[Tensor, Tensor, Tensor]  # x, history, and the estimate of the clean latent

_QUERIES_PER_SLICE = 512


class Conditioning(NamedTuple):
    """What stays the same for a whole request."""

    context: Tensor
    scale: Tensor | None = None  # with guidance; `context` and `vector` then have the negative prompts first
    vector: Tensor | None = None  # SDXL's pooled prompt and sizes
    extra_channels: Tensor | None = None  # of an inpainting model
    keep: Tensor | None = None  # inpainting on an ordinary model: 1 where `known` and its noise stay
    known: Tensor | None = None
    known_noise: Tensor | None = None


class _SlicedAttention(TorchFunctionMode):
    """Takes the queries a slice at a time, which bounds the memory of any attention kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.scaled_dot_product_attention or kwargs.get("attn_mask") is not None:
            return func(*args, **kwargs)
        starts = range(0, args[0].shape[-2], _QUERIES_PER_SLICE)
        return torch.cat([func(args[0][..., i : i + _QUERIES_PER_SLICE, :], *args[1:], **kwargs) for i in starts], -2)


def attention_scope(sliced: bool) -> Any:
    return _SlicedAttention() if sliced else nullcontext()


class Denoiser(nn.Module):
    """The guided UNet call."""

    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet = unet
        self.slices_attention = False

    def forward(self, held: Conditioning, x: Tensor, row: Tensor) -> Tensor:
        batch, dtype, options = len(x), self.unet.conv_in.weight.dtype, {}
        coefficients = Coefficients.split(row)
        x = x * coefficients.input_scale
        if held.extra_channels is not None:
            x = torch.cat([x, held.extra_channels], 1)
        if held.scale is not None:
            x = torch.cat([x, x])
        if held.vector is not None:  # the sizes are already in it
            vector = held.vector.to(dtype)
            options["added_cond_kwargs"] = {"text_embeds": vector, "time_ids": vector[:, :0]}
        with attention_scope(self.slices_attention):
            out = self.unet(x.to(dtype), coefficients.timestep, held.context.to(dtype), return_dict=False, **options)
        out = out[0].float()
        return out if held.scale is None else out[:batch] + held.scale * (out[batch:] - out[:batch])


class SamplerStep(nn.Module):
    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__()
        self.denoiser = denoiser

    def forward(self, held: Conditioning, x: Tensor, history: Tensor, noise: Tensor, row: Tensor) -> State:
        return advance(held, x, history, noise, row, self.denoiser(held, x, row))


class ForecastStep(nn.Module):
    """A step without the UNet: its answer is extrapolated from the last two that it gave."""

    def forward(
        self, held: Conditioning, x: Tensor, history: Tensor, noise: Tensor, row: Tensor, *estimates: Tensor
    ) -> State:
        older, newer = estimates
        c = Coefficients.split(row)
        clean = newer + c.forecast * (newer - older)
        return advance(held, x, history, noise, row, (clean - c.clean_from_x * x) / c.clean_from_output)


def advance(held: Conditioning, x: Tensor, history: Tensor, noise: Tensor, row: Tensor, out: Tensor) -> State:
    c = Coefficients.split(row)
    d = c.d_from_x * x + c.d_from_output * out
    clean = c.clean_from_x * x + c.clean_from_output * out
    terms = torch.cat([x.unsqueeze(0), d.unsqueeze(0), history, noise.unsqueeze(0)])
    # Multiply and sum: a matrix product would be rounded by TF32 or autocast.
    # The latents are flattened, since Gaudi takes five dimensions at most.
    mixed = (c.mixing.reshape(4, 6, 1) * terms.flatten(1)).sum(1).reshape(4, *x.shape)
    x = mixed[0]
    if held.keep is not None and held.known is not None:
        x = x + held.keep * (held.known + c.sigma_next * held.known_noise - x)
    return x, mixed[1:], clean.contiguous()
