"""The C kernels as functions of float32 CPU tensors. They take any strides, and return channels-last."""

from __future__ import annotations

import ctypes
import math
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from sdgraph.runtime.weights.mapped_pages import release_pages

from . import recycling

NO_MEMORY = "out of memory: a CPU kernel can't allocate its working space"
_HUGE_PAGES_FROM = 1 << 20  # elements
_Strides = ctypes.c_int64 * 9
_kernels: Any = None
stand_in: ContextVar[Any] = ContextVar("stand_in", default=None)  # for the library, in this thread


class Threads(int):
    """A kernel's thread count, which a tape must not keep: it may change, and in a forked child it has to."""


def _threads() -> Threads:
    return Threads(torch.get_num_threads())


def use(library: Any) -> None:
    global _kernels
    _kernels = library


def in_use() -> Any:
    return stand_in.get() or _kernels


def are_called_by(graph: fx.Graph) -> bool:
    return any(getattr(node.target, "__module__", None) == __name__ for node in graph.nodes)


def panel() -> int:
    return int(in_use().panel)


def _run(status: int) -> None:
    if status:
        raise MemoryError(NO_MEMORY)


def _empty(*shape: int) -> Tensor:
    count = math.prod(shape)
    return _allocate(*shape) if count < recycling.SMALLEST else recycling.take(count, _allocate).view(shape)


def _allocate(*shape: int) -> Tensor:
    tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
    if (count := tensor.numel()) >= _HUGE_PAGES_FROM:
        in_use().prefer_huge_pages(tensor.data_ptr(), 4 * count)
    return tensor


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def _channels_last(tensor: Tensor) -> Tensor:
    if tensor.ndim == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _at(tensor: Tensor | None) -> int | None:
    """The caller must keep the tensor alive for as long as the address is used."""
    return None if tensor is None else tensor.data_ptr()


def _kernel(name: str, narrow: bool) -> Any:
    return getattr(in_use(), f"narrow_{name}" if narrow else name)


def packed_shape(outputs: int, depth: int, narrow: bool = False) -> tuple[int, int, int]:
    return -(-outputs // panel()), _kernels.narrow_words(depth) if narrow else depth, panel()


def _pack(name: str, weight: Tensor, dense: Tensor, points: tuple[int, ...], narrow: bool) -> Tensor:
    """A narrow weight is int32, which tells the kernels what it holds."""
    outputs, depth = dense.shape[:2]
    packed = _empty(*points, *packed_shape(outputs, depth, narrow))
    _run(_kernel(name, narrow)(_at(dense), _at(packed), outputs, depth, _threads()))
    release_pages(weight)
    return packed.view(torch.int32) if narrow else packed


def pack_linear(weight: Tensor, narrow: bool = False) -> Tensor:
    """Takes a linear weight, or a convolution's for `patch_conv`."""
    return _pack("pack_linear", weight, weight.movedim(1, -1).contiguous().float().flatten(1), (), narrow)


def pack_winograd(weight: Tensor, side: int, narrow: bool = False) -> Tensor:
    """`side` is that of an output tile: 2 or 4."""
    return _pack(f"pack_winograd{side}", weight, weight.float().contiguous(), ((side + 2) ** 2,), narrow)


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, outputs: int, residual: Tensor | None = None, gated: bool = False
) -> Tensor:
    x, bias, residual = x.contiguous(), _dense(bias), _dense(residual)
    *leading, depth = x.shape
    out = _empty(*leading, outputs)
    addresses = _at(x), _at(packed), _at(bias), _at(residual), _at(out)
    kernel = _kernel("linear", packed.dtype == torch.int32)
    _run(kernel(*addresses, math.prod(leading), outputs, depth, gated, _threads()))
    return out


def _patches(
    x: Tensor, affine: Tensor | None, activated: bool, doubled: bool, side: int, stride: int, padding: int
) -> Tensor:
    x, (batch, channels, height, width) = _channels_last(x), x.shape
    height, width = height << doubled, width << doubled
    out = _empty(batch, *((n + 2 * padding - side) // stride + 1 for n in (height, width)), side * side * channels)
    sizes = batch, height, width, channels
    in_use().patches(_at(x), _at(affine), _at(out), *sizes, activated, doubled, side, stride, padding, _threads())
    return out


def patch_conv(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    outputs: int,
    geometry: tuple[int, int, int],
    affine: Tensor | None = None,
    activated: bool = False,
    doubled: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """A convolution as a linear layer over patches. `geometry` is the kernel's side, the stride and the padding."""
    if tuple(geometry) == (1, 1, 0) and affine is None and not doubled:
        rows = x.permute(0, 2, 3, 1)
    else:
        rows = _patches(x, affine, activated, doubled, *geometry)
    return linear(rows, packed, bias, outputs, None if residual is None else residual.permute(0, 2, 3, 1)).permute(
        0, 3, 1, 2
    )


def winograd_conv(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    outputs: int,
    affine: Tensor | None = None,
    activated: bool = False,
    doubled: bool = False,
    residual: Tensor | None = None,
    sample_bias: Tensor | None = None,
) -> Tensor:
    x, (batch, channels, height, width) = _channels_last(x), x.shape
    height, width, bias, sample_bias = height << doubled, width << doubled, _dense(bias), _dense(sample_bias)
    residual = None if residual is None else _channels_last(residual)
    out = _empty(batch, height, width, outputs)
    kernel = _kernel("winograd4" if len(packed) == 36 else "winograd2", packed.dtype == torch.int32)
    addresses = _at(x), _at(affine), _at(packed), _at(bias), _at(sample_bias), _at(residual), _at(out)
    _run(kernel(*addresses, batch, height, width, channels, outputs, activated, doubled, _threads()))
    return out.permute(0, 3, 1, 2)


def group_affine(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    x, weight, bias, (batch, channels, *sides) = _channels_last(x), _dense(weight), _dense(bias), x.shape
    affine = _empty(batch, 2, channels)
    addresses = _at(x), _at(weight), _at(bias), _at(affine)
    _run(in_use().group_affine(*addresses, batch, math.prod(sides), channels, groups, epsilon, _threads()))
    return affine


def apply_affine(x: Tensor, affine: Tensor, activated: bool = False) -> Tensor:
    if x.ndim != 4:
        return apply_affine(x.reshape(*x.shape[:2], -1, 1), affine, activated).reshape(x.shape)
    return _patches(x, affine, activated, False, 1, 1, 0).permute(0, 3, 1, 2)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    x, weight, bias, size = x.contiguous(), _dense(weight), _dense(bias), x.shape[-1]
    out = _empty(*x.shape)
    in_use().layer_norm(_at(x), _at(weight), _at(bias), _at(out), x.numel() // size, size, epsilon, _threads())
    return out


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, narrow: bool = False) -> Tensor:
    q, k, v = (part if part.stride(3) == 1 else part.contiguous() for part in (query, key, value))
    batch, heads, queries, size = q.shape
    out, strides = _empty(batch, queries, heads, size), _Strides(*q.stride()[:3], *k.stride()[:3], *v.stride()[:3])
    addresses = _at(q), _at(k), _at(v), _at(out)
    _run(_kernel("attention", narrow)(*addresses, strides, batch, heads, queries, k.shape[2], size, scale, _threads()))
    return out.transpose(1, 2)
