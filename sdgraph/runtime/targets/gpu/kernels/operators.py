"""What a tuned graph calls. Each has a `plain` form in torch's own operators, which it is timed and checked against.

Triton is imported only by a call that needs it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from sdgraph.runtime.passes.nodes import aten

WIDEST_ROW = 8192  # a norm's row, or its group's channels, must fit a program's registers


def _in_place_of(plain: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        operator: Any = wrap_torch_function(lambda *arguments: arguments)(function)  # so a mode sees it whole
        operator.plain = plain
        return operator

    return decorate


def _dense(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def plain_group_norm(x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float, activated: bool) -> Tensor:
    result = functional.group_norm(x, groups, weight, bias, epsilon)
    return functional.silu(result) if activated else result


def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float, activated: bool, split: bool) -> Tensor:
    from .group_norm import group_norm

    weight, bias = _dense(weight, bias)
    return group_norm(x, groups, weight, bias, epsilon, activated, split)


@_in_place_of(plain_group_norm)
def whole_group_norm(x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float, activated: bool) -> Tensor:
    return _group_norm(x, groups, weight, bias, epsilon, activated, split=False)


@_in_place_of(plain_group_norm)
def split_group_norm(x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float, activated: bool) -> Tensor:
    return _group_norm(x, groups, weight, bias, epsilon, activated, split=True)


def plain_geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, -1)
    return value * functional.gelu(gate)


@_in_place_of(plain_geglu)
def geglu(x: Tensor) -> Tensor:
    from . import rows

    return rows.geglu(x)


def plain_add_layer_norm(x: Tensor, residual: Tensor, weight: Any, bias: Any, epsilon: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return total, functional.layer_norm(total, total.shape[-1:], weight, bias, epsilon)


@_in_place_of(plain_add_layer_norm)
def add_layer_norm(x: Tensor, residual: Tensor, weight: Any, bias: Any, epsilon: float) -> tuple[Tensor, Tensor]:
    from . import rows

    weight, bias = _dense(weight, bias)
    return rows.add_layer_norm(x, residual, weight, bias, epsilon)


def plain_conv_sums(x: Tensor, bias: Any, sample_bias: Any, residual: Any) -> Tensor:
    for term in (None if bias is None else bias[:, None, None], sample_bias, residual):
        x = x if term is None else x + term
    return x


@_in_place_of(plain_conv_sums)
def conv_sums(x: Tensor, bias: Any, sample_bias: Any, residual: Any) -> Tensor:
    from . import rows

    return rows.conv_sums(x, _dense(bias)[0], sample_bias, residual)


@_in_place_of(torch.conv2d)
def pointwise_conv(x: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor:
    """A 1x1 convolution as a matrix product, which adds its own bias."""
    pixels = x.permute(0, 2, 3, 1)
    result = functional.linear(pixels.flatten(0, 2), weight.flatten(1), bias)
    return result.unflatten(0, pixels.shape[:3]).permute(0, 3, 1, 2)


@_in_place_of(torch.conv2d)
def searched_conv(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    """cuDNN times its algorithms at the first call. `cudnn.benchmark` would do that for the whole process."""
    # torch keeps one plan for a shape, however it was chosen, but another if `deterministic` differs.
    benchmark = deterministic = enabled = True
    geometry = stride, padding, dilation, False, [0, 0], groups
    return aten._convolution(x, weight, bias, *geometry, benchmark, deterministic, enabled, allows_tf32())


def allows_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    try:
        return cudnn.allow_tf32
    except RuntimeError:  # the newer settings are in use, and forbid reading that one
        return cudnn.conv.fp32_precision == "tf32"


def plain_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, scale=scale)


def _aligned(*tensors: Tensor) -> list[Tensor]:
    """The attention kernels read 16 bytes at a time."""

    def is_aligned(tensor: Tensor) -> bool:
        *outer, inner = tensor.stride()
        return inner == 1 and not any(step % 8 for step in (*outer, tensor.storage_offset()))

    return [x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format) for x in tensors]


@_in_place_of(plain_attention)
def flash_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    return aten._scaled_dot_product_flash_attention(*_aligned(query, key, value), scale=scale)[0]


@_in_place_of(plain_attention)
def efficient_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    return aten._scaled_dot_product_efficient_attention(*_aligned(query, key, value), None, False, scale=scale)[0]


@_in_place_of(plain_attention)
def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    return aten._scaled_dot_product_cudnn_attention(*_aligned(query, key, value), None, False, scale=scale)[0]
