"""One sampler step as a module without side effects: the UNet call, guidance and the solver's update.

`x` is the noisy latent, and `history` holds three earlier terms for multistep solvers. `coefficients` is one tensor
with the step coefficients, which `Coefficients` in sampling/solvers.py describes. Every sampler runs the same graph.
"""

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

# The values in `step_check_inputs`.
_CHECK_TIMESTEPS = (131.0, 877.0)
_CHECK_GUIDANCE = 2.0  # the negative and the positive prompt both affect the result, by different amounts
_CHECK_STRENGTH = 0.7
_CHECK_MINOR_SCALE = 0.25  # for all terms but the network's output, so that an error in that output shows


class AddOnInput(NamedTuple):
    """A ControlNet's encoded hint or an IP-Adapter's tokens, with its strength."""

    values: Tensor
    scale: Tensor
    layer_scales: Tensor | None = None  # a further factor for each of a ControlNet's residuals
    type_embedding: Tensor | None = None  # a union ControlNet adds this to its timestep's embedding


class Conditioning(NamedTuple):
    """The step's loop-invariant inputs. Whatever depends only on them is computed once for many steps."""

    context: Tensor  # a batch of prompts; with guidance, the negative ones and then a batch for each part of AND
    scale: Tensor | None = None  # with guidance: one for each prompt after the negative ones
    vector: Tensor | None = None  # SDXL's pooled prompt and sizes
    extra_channels: Tensor | None = None  # an inpainting model's mask and masked latent
    keep: Tensor | None = None  # for inpainting with an ordinary model: 1 where the input picture is kept
    known: Tensor | None = None  # the input picture's latent
    known_noise: Tensor | None = None  # the noise that is added to `known`, scaled to each step's level
    padding: Tensor | None = None  # an attention mask for prompts of unequal length: 0 or very negative
    rescale: Tensor | None = None  # the guidance rescale
    embedded_scale: Tensor | None = None  # the guidance scale's embedding, for an LCM
    hints: tuple[AddOnInput | None, ...] = ()  # for each ControlNet; None if it doesn't run
    pictures: tuple[AddOnInput | None, ...] = ()  # for each IP-Adapter

    def mapped(self, change: Callable[[str, Tensor], Tensor]) -> Conditioning:
        """Return a copy with `change(field name, tensor)` for each tensor. An add-on's scales are named "strength"."""

        def changed(name: str, value: Any) -> Any:
            if isinstance(value, AddOnInput):
                return AddOnInput._make(map(changed, (name, "strength", "strength", name), value))
            if isinstance(value, tuple):
                return tuple(changed(name, one) for one in value)
            return None if value is None else change(name, value)

        return Conditioning._make(map(changed, self._fields, self))


class _SlicedAttention(TorchFunctionMode):
    """Computes attention for a slice of the queries at a time, which bounds the memory of any attention kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.scaled_dot_product_attention or kwargs.get("attn_mask") is not None:
            return func(*args, **kwargs)
        starts = range(0, args[0].shape[-2], _QUERIES_PER_SLICE)
        return torch.cat([func(args[0][..., i : i + _QUERIES_PER_SLICE, :], *args[1:], **kwargs) for i in starts], -2)


def attention_scope(sliced: bool) -> Any:
    return _SlicedAttention() if sliced else nullcontext()


class Denoiser(nn.Module):
    """The UNet call with classifier-free guidance, ControlNets and IP-Adapters."""

    def __init__(self, unet: Any, controlnets: Sequence[Any] = (), adapter_layers: Sequence[Any] = ()) -> None:
        super().__init__()
        self.unet = unet
        self.controlnets, self.adapter_layers = nn.ModuleList(controlnets), nn.ModuleList(adapter_layers)
        self.slices_attention = False
        for network in (unet, *controlnets):
            accept_contexts(network)

    def forward(self, conditioning: Conditioning, x: Tensor, coefficients: Tensor) -> Tensor:
        dtype, copies = self.unet.conv_in.weight.dtype, len(conditioning.context) // len(x)
        c = Coefficients.split(coefficients)

        def for_each_prompt(tensor: Tensor) -> Tensor:
            return (torch.cat([tensor] * copies) if copies > 1 else tensor).to(dtype)

        x = x * c.input_scale
        sample = for_each_prompt(
            x if conditioning.extra_channels is None else torch.cat([x, conditioning.extra_channels], 1)
        )
        shared: dict[str, Any] = {"timestep": c.timestep, "return_dict": False}
        if conditioning.vector is not None:  # the vector already has the sizes' embeddings, so `time_ids` is empty
            vector = conditioning.vector.to(dtype)
            shared["added_cond_kwargs"] = {"text_embeds": vector, "time_ids": vector[:, :0]}
        with attention_scope(self.slices_attention):
            unet_only = self._residuals(conditioning, for_each_prompt(x), shared) if conditioning.hints else {}
            if conditioning.embedded_scale is not None:
                unet_only["timestep_cond"] = for_each_prompt(conditioning.embedded_scale)
            context = _context(conditioning, dtype, self._pictures(conditioning, dtype))
            (out,) = self.unet(sample, encoder_hidden_states=context, **shared, **unet_only)
        return _guided(conditioning, out.float(), len(x))

    def _residuals(self, conditioning: Conditioning, sample: Tensor, shared: dict[str, Any]) -> dict[str, Any]:
        sums: list[Tensor] = []
        for network, hint in zip(self.controlnets, conditioning.hints, strict=True):
            if hint is None:
                continue
            values, scale, layer_scales, embedding = (one if one is None else one.to(sample.dtype) for one in hint)
            context = _context(conditioning, sample.dtype, [])
            inputs = {"controlnet_cond": values, "conditioning_scale": scale, "class_labels": embedding}
            down, middle = network(sample, encoder_hidden_states=context, **inputs, **shared)
            residuals = [*down, middle]
            if layer_scales is not None:
                residuals = [residual * layer_scales[layer] for layer, residual in enumerate(residuals)]
            sums = list(map(torch.add, sums, residuals)) if sums else residuals
        return {"down_block_additional_residuals": sums[:-1], "mid_block_additional_residual": sums[-1]}

    def _pictures(self, conditioning: Conditioning, dtype: torch.dtype) -> list[list[tuple[Tensor, Tensor]]]:
        pictures = []
        for layers, picture in zip(self.adapter_layers, conditioning.pictures, strict=False):
            if picture is not None:
                # Attention is linear in its values, so scaling them once applies the strength at every step.
                plain, scaled = picture.values.to(dtype), (picture.values * picture.scale).to(dtype)
                pictures.append([(to_key(plain), to_value(scaled)) for to_key, to_value in cast(Any, layers)])
        return pictures


def _context(
    conditioning: Conditioning, dtype: torch.dtype, pictures: list[list[tuple[Tensor, Tensor]]]
) -> Tensor | Context:
    prompt, padding = (
        conditioning.context.to(dtype),
        None if conditioning.padding is None else conditioning.padding.to(dtype),
    )
    return prompt if padding is None and not pictures else Context(prompt, padding, pictures)


def _guided(conditioning: Conditioning, out: Tensor, batch: int) -> Tensor:
    if conditioning.scale is None:
        return out
    guided = negative = out[:batch]
    for start in range(batch, len(out), batch):
        guided = guided + conditioning.scale[start - batch : start] * (out[start : start + batch] - negative)
    if conditioning.rescale is None:
        return guided
    ratio = _std(out[batch : 2 * batch]) / _std(guided)
    return guided * (1 + conditioning.rescale * (ratio - 1))


def _std(latents: Tensor) -> Tensor:
    centred = latents - latents.mean((1, 2, 3), keepdim=True)
    return (centred * centred).mean((1, 2, 3), keepdim=True).sqrt()


class SamplerStep(nn.Module):
    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__()
        self.denoiser = denoiser

    def forward(
        self, conditioning: Conditioning, x: Tensor, history: Tensor, noise: Tensor, coefficients: Tensor
    ) -> State:
        return advance(conditioning, x, history, noise, coefficients, self.denoiser(conditioning, x, coefficients))


class ForecastStep(nn.Module):
    """A step without the UNet: the clean latent is extrapolated from the UNet's last two estimates."""

    def forward(
        self,
        conditioning: Conditioning,
        x: Tensor,
        history: Tensor,
        noise: Tensor,
        coefficients: Tensor,
        *estimates: Tensor,
    ) -> State:
        older, newer = estimates
        c = Coefficients.split(coefficients)
        clean = newer + c.forecast * (newer - older)
        return advance(
            conditioning, x, history, noise, coefficients, (clean - c.clean_from_x * x) / c.clean_from_output
        )


def advance(
    conditioning: Conditioning, x: Tensor, history: Tensor, noise: Tensor, coefficients: Tensor, out: Tensor
) -> State:
    """Apply the solver's update, given the denoiser's output."""
    c = Coefficients.split(coefficients)
    d = torch.addcmul(c.d_from_x * x, c.d_from_output, out)
    clean = torch.addcmul(c.clean_from_x * x, c.clean_from_output, out)
    terms = torch.cat([x.unsqueeze(0), d.unsqueeze(0), history, noise.unsqueeze(0)])
    # This multiplies and sums, since a matrix product would be rounded by TF32 or autocast.
    # The latents are flattened, since Gaudi takes five dimensions at most.
    mixed = (c.mixing.reshape(4, 6, 1) * terms.flatten(1)).sum(1).reshape(4, *x.shape)
    x = mixed[0]
    if conditioning.keep is not None and conditioning.known is not None:
        x = x + conditioning.keep * (conditioning.known + c.sigma_next * conditioning.known_noise - x)
    return x, mixed[1:], clean.contiguous()


def step_check_inputs(conditioning: Conditioning, x: Tensor, *others: Tensor) -> list[tuple[Any, ...]]:
    """Return the CPU arguments on which a captured step is compared with eager, shaped like the given ones.

    The first tuple is the main case. Each of the others changes one thing: the timestep, prompt, hints or pictures.

    A request's own first step would be a poor check. There an eps model returns its input whatever the prompt, the
    clean estimate is a difference of two near-equal terms, and guidance multiplies the rounding errors. These inputs
    depend on no request, and every result is mostly the network's output.
    """
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def latent(like: Tensor) -> Tensor:
        """Return a smooth latent, like a picture's. Given pure noise, the network would just return its input."""
        smooth = nn.functional.interpolate(noise(*like.shape[:2], 3, 3), like.shape[2:], mode="bilinear")
        return smooth + 0.1 * noise(*like.shape)

    def prompt(like: Tensor) -> Tensor:
        """Attention would average independent tokens away, so each prompt's tokens share a part."""
        return 1.5 * (noise(*like.shape) + noise(len(like), 1, like.shape[2]))

    def check_value(name: str, like: Tensor) -> Tensor:
        if name == "scale":
            return torch.full(like.shape, _CHECK_GUIDANCE)
        if name in ("strength", "rescale"):
            return torch.full(like.shape, _CHECK_STRENGTH)
        if name in ("context", "pictures"):
            return prompt(like)
        if name == "padding":
            return 2 * noise(*like.shape)
        return noise(*like.shape) * (_CHECK_MINOR_SCALE if like.dim() == 4 else 1)

    conditioning = conditioning.mapped(check_value)
    state = [latent(x), *(_CHECK_MINOR_SCALE * noise(*like.shape) for like in others[:-1])]
    mixing = _CHECK_MINOR_SCALE * noise(4, 6)
    mixing[:, 1] = 1
    first = Coefficients(
        input_scale=1,
        timestep=_CHECK_TIMESTEPS[0],
        d_from_x=_CHECK_MINOR_SCALE,
        d_from_output=1,
        sigma_next=0.5,
        clean_from_x=-_CHECK_MINOR_SCALE,
        clean_from_output=1,
        forecast=0,
        mixing=mixing.flatten().tolist(),
    )
    coefficients, later = (torch.tensor(first._replace(timestep=timestep).joined()) for timestep in _CHECK_TIMESTEPS)

    def with_other(varied: str) -> Conditioning:
        return conditioning.mapped(lambda name, tensor: check_value(name, tensor) if name == varied else tensor)

    varied = ["context", *(name for name in ("hints", "pictures") if getattr(conditioning, name))]
    return [
        (conditioning, *state, coefficients),
        (conditioning, *state, later),
        *((with_other(name), *state, coefficients) for name in varied),
    ]
