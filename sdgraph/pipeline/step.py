"""One whole sampler step as a pure module: guidance, UNet and solver update. See solvers.py for the row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sdgraph.sampling.solvers import Coefficients

from .cross_attention import Context, accept_contexts

State = tuple[Tensor, Tensor, Tensor]  # x, history, and the estimate of the clean latent

_QUERIES_PER_SLICE = 512


class Steering(NamedTuple):
    """A ControlNet's encoded hint, or an IP-Adapter's tokens."""

    values: Tensor
    scale: Tensor


class Conditioning(NamedTuple):
    """What stays the same over many steps."""

    context: Tensor  # a batch of prompts; with guidance, the negative ones and then a batch for each part of AND
    scale: Tensor | None = None  # with guidance: one for each prompt after the negative ones
    vector: Tensor | None = None  # SDXL's pooled prompt and sizes
    extra_channels: Tensor | None = None  # of an inpainting model
    keep: Tensor | None = None  # inpainting on an ordinary model: 1 where `known` and its noise stay
    known: Tensor | None = None
    known_noise: Tensor | None = None
    padding: Tensor | None = None  # where prompts differ in length: 0 for a token, and far below for none
    rescale: Tensor | None = None
    embedded_scale: Tensor | None = None  # an LCM's
    hints: tuple[Steering | None, ...] = ()  # None is a ControlNet that doesn't run
    pictures: tuple[Steering | None, ...] = ()

    def mapped(self, change: Callable[[str, Tensor], Tensor]) -> Conditioning:
        """`change` gets each tensor, with the name of its field; a Steering's scale is "strength"."""

        def changed(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(one and Steering(change(name, one.values), change("strength", one.scale)) for one in value)
            return None if value is None else change(name, value)

        return Conditioning._make(map(changed, self._fields, self))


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

    def __init__(self, unet: Any, controlnets: Sequence[Any] = (), adapter_layers: Sequence[Any] = ()) -> None:
        super().__init__()
        self.unet = unet
        self.controlnets, self.adapter_layers = nn.ModuleList(controlnets), nn.ModuleList(adapter_layers)
        self.slices_attention = False
        for network in (unet, *controlnets):
            accept_contexts(network)

    def forward(self, held: Conditioning, x: Tensor, row: Tensor) -> Tensor:
        dtype, copies = self.unet.conv_in.weight.dtype, len(held.context) // len(x)
        coefficients = Coefficients.split(row)

        def for_each_prompt(tensor: Tensor) -> Tensor:
            return (torch.cat([tensor] * copies) if copies > 1 else tensor).to(dtype)

        x = x * coefficients.input_scale
        sample = for_each_prompt(x if held.extra_channels is None else torch.cat([x, held.extra_channels], 1))
        shared: dict[str, Any] = {"timestep": coefficients.timestep, "return_dict": False}
        if held.vector is not None:  # the sizes are already in it
            vector = held.vector.to(dtype)
            shared["added_cond_kwargs"] = {"text_embeds": vector, "time_ids": vector[:, :0]}
        with attention_scope(self.slices_attention):
            own = self._residuals(held, for_each_prompt(x), shared) if held.hints else {}
            if held.embedded_scale is not None:
                own["timestep_cond"] = for_each_prompt(held.embedded_scale)
            context = _context(held, dtype, self._pictures(held, dtype))
            (out,) = self.unet(sample, encoder_hidden_states=context, **shared, **own)
        return _guided(held, out.float(), len(x))

    def _residuals(self, held: Conditioning, sample: Tensor, shared: dict[str, Any]) -> dict[str, Any]:
        sums: list[Tensor] = []
        for network, hint in zip(self.controlnets, held.hints, strict=True):
            if hint is None:
                continue
            values, scale = (tensor.to(sample.dtype) for tensor in hint)
            context = _context(held, sample.dtype, [])
            down, middle = network(
                sample, encoder_hidden_states=context, controlnet_cond=values, conditioning_scale=scale, **shared
            )
            sums = list(map(torch.add, sums, [*down, middle])) if sums else [*down, middle]
        return {"down_block_additional_residuals": sums[:-1], "mid_block_additional_residual": sums[-1]}

    def _pictures(self, held: Conditioning, dtype: torch.dtype) -> list[list[tuple[Tensor, Tensor]]]:
        pictures = []
        for layers, picture in zip(self.adapter_layers, held.pictures, strict=False):
            if picture is not None:
                # Attention is linear in its values, so the strength can go there, once for all steps.
                plain, scaled = picture.values.to(dtype), (picture.values * picture.scale).to(dtype)
                pictures.append([(to_key(plain), to_value(scaled)) for to_key, to_value in cast(Any, layers)])
        return pictures


def _context(held: Conditioning, dtype: torch.dtype, pictures: list[list[tuple[Tensor, Tensor]]]) -> Tensor | Context:
    prompt, padding = held.context.to(dtype), None if held.padding is None else held.padding.to(dtype)
    return prompt if padding is None and not pictures else Context(prompt, padding, pictures)


def _guided(held: Conditioning, out: Tensor, batch: int) -> Tensor:
    if held.scale is None:
        return out
    guided = negative = out[:batch]
    for start in range(batch, len(out), batch):
        guided = guided + held.scale[start - batch : start] * (out[start : start + batch] - negative)
    if held.rescale is None:
        return guided
    ratio = _spread(out[batch : 2 * batch]) / _spread(guided)
    return guided * (1 + held.rescale * (ratio - 1))


def _spread(latents: Tensor) -> Tensor:
    centred = latents - latents.mean((1, 2, 3), keepdim=True)
    return (centred * centred).mean((1, 2, 3), keepdim=True).sqrt()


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
    d = torch.addcmul(c.d_from_x * x, c.d_from_output, out)
    clean = torch.addcmul(c.clean_from_x * x, c.clean_from_output, out)
    terms = torch.cat([x.unsqueeze(0), d.unsqueeze(0), history, noise.unsqueeze(0)])
    # Multiply and sum: a matrix product would be rounded by TF32 or autocast.
    # The latents are flattened, since Gaudi takes five dimensions at most.
    mixed = (c.mixing.reshape(4, 6, 1) * terms.flatten(1)).sum(1).reshape(4, *x.shape)
    x = mixed[0]
    if held.keep is not None and held.known is not None:
        x = x + held.keep * (held.known + c.sigma_next * held.known_noise - x)
    return x, mixed[1:], clean.contiguous()
