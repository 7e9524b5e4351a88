"""Kernels on rows of channels: GEGLU, a residual sum with its LayerNorm, and the sums after a convolution."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launching

_ROWS, _COLUMNS = 16, 64  # every width in Stable Diffusion is a multiple of the latter
_NORM_TILE = 2048


@triton.jit
def _tile(rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    program, blocks = tl.program_id(0), tl.cdiv(width, COLUMNS)
    row = (program // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit(do_not_specialize=["rows"])
def gate_rows(x, out, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, inside = _tile(rows, width, ROWS, COLUMNS)
    value = tl.load(x + row * 2 * width + column, inside, 0.0).to(tl.float32)
    gate = tl.load(x + row * 2 * width + width + column, inside, 0.0).to(tl.float32)
    result = value * (0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476)))
    tl.store(out + row * width + column, result.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows", "pixels"])
def add_to_rows(
    x, bias, sample_bias, residual, out, rows, width, pixels, sample_stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, inside = _tile(rows, width, ROWS, COLUMNS)
    value = tl.load(x + row * width + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + column, column < width, 0.0).to(tl.float32)
    if sample_bias is not None:
        value += tl.load(sample_bias + row // pixels * sample_stride + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + row * width + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + column, value.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def add_and_normalise(
    x, residual, weight, bias, total, out, rows, width, epsilon, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, inside = _tile(rows, width, ROWS, COLUMNS)
    at = row * width + column
    value = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    rounded = value.to(total.dtype.element_ty)  # eager's norm reads the rounded sum too
    tl.store(total + at, rounded, inside)
    value = rounded.to(tl.float32)
    value = tl.where(inside, value - tl.sum(value, 1)[:, None] / width, 0.0)
    value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / width + epsilon)
    if weight is not None:
        value *= tl.load(weight + column, column < width, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + column, column < width, 0.0).to(tl.float32)
    tl.store(out + at, value.to(out.dtype.element_ty), inside)


def _tiles(rows: int, width: int) -> int:
    return triton.cdiv(rows, _ROWS) * triton.cdiv(width, _COLUMNS)


def geglu(x: Tensor) -> Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], width))
    rows = out.numel() // width
    launching.launch(gate_rows, _tiles(rows, width), x.contiguous(), out, rows, width, ROWS=_ROWS, COLUMNS=_COLUMNS)
    return out


def conv_sums(x: Tensor, bias: Tensor | None, sample_bias: Tensor | None, residual: Tensor | None) -> Tensor:
    x = x.movedim(1, -1).contiguous()
    residual = None if residual is None else residual.movedim(1, -1).contiguous()
    if sample_bias is not None and sample_bias.stride(1) != 1:
        sample_bias = sample_bias.contiguous()
    width, out = x.shape[-1], torch.empty_like(x)
    rows = x.numel() // width
    sizes = rows, width, rows // len(x), 0 if sample_bias is None else sample_bias.stride(0)
    tensors = x, bias, sample_bias, residual, out
    launching.launch(add_to_rows, _tiles(rows, width), *tensors, *sizes, ROWS=_ROWS, COLUMNS=_COLUMNS)
    return out.movedim(-1, 1)


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    width, total, out = x.shape[-1], x.new_empty(x.shape), x.new_empty(x.shape)
    rows, columns = x.numel() // width, triton.next_power_of_2(width)
    height = max(_NORM_TILE // columns, 1)
    tensors = x.contiguous(), residual.contiguous(), weight, bias, total, out
    tile = {"ROWS": height, "COLUMNS": columns}
    launching.launch(add_and_normalise, triton.cdiv(rows, height), *tensors, rows, width, epsilon, **tile)
    return total, out
