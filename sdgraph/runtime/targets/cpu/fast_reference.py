"""Shortens the eager run that a graph with int16 products is checked against.

Most of that run goes to 3x3 convolutions, which Winograd's method computes three times as fast in float32. The C kernel
is not taken on trust, since the check is there to test it. Each result is verified against torch by Freivalds' method:
the sum of its output channels, each with a random sign, must equal torch's convolution with the same sum of the
weights. Every pixel and channel counts in that, and it costs as much as one output channel.
"""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .kernels import operators

log = logging.getLogger("sdgraph")

_FEWEST_PIXELS, _FEWEST_CHANNELS = 2048, 64  # with less, packing the weight and changing the layout cost too much
_LARGEST_ERROR = 2e-5  # relative; a 250th of what int16 products are allowed


class VerifiedWinograd(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and not kwargs and _suits_winograd(*args):
            if (result := _verified_convolution(*args[:3])) is not None:
                return result
            log.debug("a convolution failed its verification, so torch computes it for the check")
        return func(*args, **(kwargs or {}))


def _suits_winograd(x: Tensor, weight: Tensor, bias: Tensor | None = None, *geometry: Any) -> bool:
    """`geometry` is the stride, padding, dilation and groups, as nn.Conv2d passes them."""
    tensors = [tensor for tensor in (x, weight, bias) if tensor is not None]
    if not all(type(t) in (Tensor, torch.nn.Parameter) and t.dtype == torch.float32 and t.is_cpu for t in tensors):
        return False
    if geometry != ((1, 1), (1, 1), (1, 1), 1) or x.dim() != 4 or weight.shape[1:] != (x.shape[1], 3, 3):
        return False
    is_large = x.numel() >= _FEWEST_PIXELS * x.shape[1] and min(weight.shape[:2]) >= _FEWEST_CHANNELS
    return is_large and not torch.is_autocast_enabled("cpu")


def _verified_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    pixels = _in_layout(x, torch.channels_last)
    result = operators.winograd_conv(pixels, operators.pack_winograd(weight, side=4), bias, len(weight))

    mix = torch.randint(2, weight.shape[:1], generator=torch.Generator().manual_seed(0), device="cpu").float() * 2 - 1
    mixed_weight, mixed_bias = torch.tensordot(mix, weight, 1)[None], None if bias is None else (mix @ bias)[None]
    expected = functional.conv2d(pixels, mixed_weight, mixed_bias, padding=1)[:, 0]
    if not (result.permute(0, 2, 3, 1) @ mix - expected).norm() <= _LARGEST_ERROR * expected.norm() < torch.inf:
        return None
    # The module's next operators must get the layout that torch gives them.
    is_channels_last = any(t.is_contiguous(memory_format=torch.channels_last) for t in (x, weight))
    del pixels  # before the next copy, to keep the peak memory down
    return result if is_channels_last else _in_layout(result, torch.contiguous_format)


def _in_layout(picture: Tensor, layout: torch.memory_format) -> Tensor:
    """The same as `contiguous`. It copies matrices, for which torch has a transposition three times as fast."""
    if picture.is_contiguous(memory_format=layout):
        return picture
    result = torch.empty_like(picture, memory_format=layout)
    for target, source in zip(result.flatten(2), picture.flatten(2), strict=True):
        target.T.copy_(source.T) if layout == torch.channels_last else target.copy_(source)
    return result
