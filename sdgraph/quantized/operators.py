"""The two operators by which a graph reads quantised weights, and their implementations in PyTorch.

`dequantize` gives a weight's values. `int8_linear` is the product that ComfyUI defines for int8 weights, which rounds
each row of its input to int8 as well. The CPU's passes replace both by C kernels.
"""

import functools
import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sdgraph._float32 import InFloat32, widen
from sdgraph.host.processor import processor_features

from . import comfy
from .formats import FORMATS, INT8_BY_ROTATION, Parts, rows_at_once

_VIEW_BYTES_AS_FLOATS = ("cpu", "cuda", "xpu")  # other devices compute the floats from their bits
_FEWEST_ROWS_FOR_CUBLAS = 17

_library = torch.library.Library("sdgraph", "FRAGMENT")
_library.define(
    "dequantize(Tensor codes, Tensor? scale, Tensor? block_scales, str format, ScalarType dtype, bool in_half=False)"
    " -> Tensor"
)
_library.define("int8_linear(Tensor input, Tensor codes, Tensor scale, Tensor? bias, int rotation) -> Tensor")
dequantize, int8_linear = torch.ops.sdgraph.dequantize.default, torch.ops.sdgraph.int8_linear.default


def portable_dequantize(
    codes: Tensor, scale: Any, block_scales: Any, format: str, dtype: torch.dtype, in_half: bool = False
) -> Tensor:
    """`dequantize` in operators that every compiler and lazy device has."""
    return FORMATS[format].dequantize(Parts(codes, scale, block_scales), in_half, is_portable=True).to(dtype)


def portable_int8_linear(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, rotation: int) -> Tensor:
    """`int8_linear` through a floating-point product."""
    rounded, row_scale = comfy.round_rows(comfy.rotate(x, rotation))
    weight = (codes.float() * scale.reshape(-1, 1)).to(x.dtype)
    return functional.linear((rounded * row_scale).to(x.dtype), weight, None if bias is None else bias.to(x.dtype))


def _dequantize(
    codes: Tensor, scale: Any, block_scales: Any, format: str, dtype: torch.dtype, in_half: bool = False
) -> Tensor:
    kind, parts = FORMATS[format], Parts(codes, scale, block_scales)
    if codes.device.type not in _VIEW_BYTES_AS_FLOATS:
        return portable_dequantize(*parts, format, dtype, in_half)
    if codes.is_cuda and format == "nvfp4" and scale.numel() == 1 and (kitchen := _comfy_kitchen()):
        return kitchen.dequantize_nvfp4(codes, scale, block_scales.view(torch.float8_e4m3fn), dtype)
    if not codes.is_cpu:
        return kind.dequantize(parts, in_half).to(dtype)
    out = codes.new_empty(kind.shape_of(codes.shape), dtype=dtype)
    for start in range(0, len(out), step := rows_at_once(out.shape[1])):
        rows = slice(start, start + step)
        out[rows] = kind.dequantize(parts.rows(rows), in_half)
    return out


def _int8_linear(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, rotation: int) -> Tensor:
    if x.is_cuda and (kitchen := _comfy_kitchen()):
        return kitchen.int8_linear(x.contiguous(), codes, scale, bias, x.dtype, bool(rotation), rotation or 256)
    rows = x.reshape(-1, x.shape[-1])
    suits_cublas = x.is_cuda and len(rows) >= _FEWEST_ROWS_FOR_CUBLAS and not any(side % 8 for side in codes.shape)
    if not (suits_cublas or (x.is_cpu and len(rows) and _has_fast_int8_product())):
        return portable_int8_linear(x, codes, scale, bias, rotation)
    rounded, row_scale = comfy.round_rows(comfy.rotate(rows, rotation))
    out = torch._int_mm(rounded.to(torch.int8), codes.t()).float().mul_(row_scale).mul_(scale.reshape(-1))
    return (out if bias is None else out.add_(bias)).to(x.dtype).reshape(*x.shape[:-1], len(codes))


_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
_library.impl("int8_linear", _int8_linear, "CompositeExplicitAutograd")


@torch.library.register_fake("sdgraph::dequantize", lib=_library)
def _(codes: Tensor, scale: Any, block_scales: Any, format: str, dtype: torch.dtype, in_half: bool = False) -> Tensor:
    return codes.new_empty(FORMATS[format].shape_of(codes.shape), dtype=dtype)


@torch.library.register_fake("sdgraph::int8_linear", lib=_library)
def _(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, rotation: int) -> Tensor:
    torch._check(x.shape[-1] == codes.shape[1], lambda: f"{x.shape[-1]} inputs don't fit a weight of {codes.shape}")
    return x.new_empty(*x.shape[:-1], codes.shape[0])


@functools.cache
def _comfy_kitchen() -> Any:
    """ComfyUI's library of GPU kernels, or None if it isn't installed."""
    return importlib.util.find_spec("comfy_kitchen") and importlib.import_module("comfy_kitchen")


@functools.cache
def _has_fast_int8_product() -> bool:
    """Without these instructions, `torch._int_mm` is a plain loop."""
    return torch.backends.mkldnn.is_available() and "avx512_vnni" in processor_features()


def int8_product_arguments(operator: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    """If this is a call of `int8_linear`, or an equivalent call of comfy-kitchen, return the arguments of the first."""
    name = str(operator).removesuffix(".default")
    if name == "sdgraph.int8_linear":
        return tuple(args)
    if name != "comfy_kitchen.int8_linear":
        return None
    schema = getattr(operator, "default", operator)._schema.arguments
    named = {one.name: one.default_value for one in schema} | kwargs
    named |= {one.name: value for one, value in zip(schema, args, strict=False)}
    rotation = named["convrot_groupsize"] if named["convrot"] else 0
    if named.get("input_act") or named.get("residual") is not None or named.get("weight_tiled"):
        return None
    return (*args[:3], named["bias"], rotation) if rotation in INT8_BY_ROTATION else None


class Unrounded(InFloat32):
    """Also keeps quantised layers from rounding their inputs. What runs in this is the reference for their error."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_operator = isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
        if is_operator and (product := int8_product_arguments(func, args, kwargs or {})):
            x, codes, scale, bias, rotation = widen(product)
            return functional.linear(comfy.rotate(x, rotation), codes.float().mul_(scale.reshape(-1, 1)), bias)
        if func is functional.linear and len(args) > 1 and hasattr(args[1], "__tensor_flatten__"):
            weight = args[1].float()
            args = (args[0], weight.dequantize() if hasattr(weight, "dequantize") else weight, *args[2:])
        return super().__torch_function__(func, types, args, kwargs)
