"""One whole sampler step as a pure module: guidance, UNet and solver update. See solvers.py for the row."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

State = tuple[Tensor, Tensor, Tensor]  # x, history, and the estimate of the clean latent

_QUERIES_PER_SLICE = 512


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
    """The guided UNet call.

    `held` stays the same for a whole request: `context`, and as they apply `scale` (then `context`
    has the negative prompts first), `vector`, `extra_channels`, and `keep`, `known` and
    `known_noise` for inpainting on an ordinary model.
    """

    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet = unet
        self.slices_attention = False

    def forward(self, held: dict[str, Tensor], x: Tensor, row: Tensor) -> Tensor:
        batch, dtype, options = len(x), self.unet.conv_in.weight.dtype, {}
        x = x * row[0]
        if "extra_channels" in held:
            x = torch.cat([x, held["extra_channels"]], 1)
        if "scale" in held:
            x = torch.cat([x, x])
        if "vector" in held:  # the sizes are already in it
            vector = held["vector"].to(dtype)
            options["added_cond_kwargs"] = {"text_embeds": vector, "time_ids": vector[:, :0]}
        with attention_scope(self.slices_attention):
            out = self.unet(x.to(dtype), row[1], held["context"].to(dtype), return_dict=False, **options)[0].float()
        return out[:batch] + held["scale"] * (out[batch:] - out[:batch]) if "scale" in held else out


class SamplerStep(nn.Module):
    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__()
        self.denoiser = denoiser

    def forward(self, held: dict[str, Tensor], x: Tensor, history: Tensor, noise: Tensor, row: Tensor) -> State:
        return advance(held, x, history, noise, row, self.denoiser(held, x, row))


class ForecastStep(nn.Module):
    """A step without the UNet: its answer is extrapolated from the last two that it gave."""

    def forward(
        self, held: dict[str, Tensor], x: Tensor, history: Tensor, noise: Tensor, row: Tensor, *estimates: Tensor
    ) -> State:
        older, newer = estimates
        clean = newer + row[7] * (newer - older)
        return advance(held, x, history, noise, row, (clean - row[5] * x) / row[6])


def advance(held: dict[str, Tensor], x: Tensor, history: Tensor, noise: Tensor, row: Tensor, out: Tensor) -> State:
    d, clean = row[2] * x + row[3] * out, row[5] * x + row[6] * out
    terms = torch.cat([x.unsqueeze(0), d.unsqueeze(0), history, noise.unsqueeze(0)])
    # Multiply and sum: a matrix product would be rounded by TF32 or autocast.
    # The latents are flattened, since Gaudi takes five dimensions at most.
    mixed = (row[8:].reshape(4, 6, 1) * terms.flatten(1)).sum(1).reshape(4, *x.shape)
    x = mixed[0]
    if "keep" in held:
        x = x + held["keep"] * (held["known"] + row[4] * held["known_noise"] - x)
    return x, mixed[1:], clean.contiguous()
