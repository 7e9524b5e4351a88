"""The C kernels as functions of float32 CPU tensors. They take any strides, and return channels-last."""

import ctypes
import math
import weakref
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from sdgraph.runtime.weights.weight import release_pages

from .arithmetics import ARITHMETICS

NO_MEMORY = "out of memory: a CPU kernel can't allocate its working space"
_HUGE_PAGES_FROM = 1 << 20  # elements
_SMALLEST_RECYCLED = 1 << 23  # elements; glibc itself reuses blocks below 32 MB
_PREFIXES = {arithmetic.packed_dtype: arithmetic.prefix for arithmetic in ARITHMETICS.values()}
_Strides = ctypes.c_int64 * 9
_kernels: Any = None
# These two hold for one thread. The first replaces the kernels while a tape is recorded, or a variant is timed.
stand_in: ContextVar[Any] = ContextVar("stand_in", default=None)
idle_blocks: ContextVar[list[np.ndarray] | None] = ContextVar("idle_blocks", default=None)  # for `empty` to reuse


class Threads(int):
    """Marks a kernel's thread count. A tape must not record that, since it can change, as it does in a forked child."""


def threads() -> Threads:
    return Threads(torch.get_num_threads())


def use(library: Any) -> None:
    global _kernels
    _kernels = library


def in_use() -> Any:
    return stand_in.get() or _kernels


def are_called_by(graph: fx.Graph) -> bool:
    return any(str(getattr(node.target, "__module__", "")).startswith(str(__package__)) for node in graph.nodes)


def panel() -> int:
    """How many outputs of a layer are packed side by side."""
    return int(in_use().panel)


def check_status(status: int) -> None:
    if status:
        raise MemoryError(NO_MEMORY)


def empty(*shape: int) -> Tensor:
    """A large tensor borrows one of `idle_blocks`. The block goes back when the last view of the tensor is freed."""
    count, idle = math.prod(shape), idle_blocks.get()
    if idle is None or count < _SMALLEST_RECYCLED:
        return _allocate(*shape)
    if fitting := [index for index, block in enumerate(idle) if len(block) >= count]:
        block = idle.pop(min(fitting, key=lambda index: len(idle[index])))
    else:
        idle.clear()  # all are too small, and keeping them would add to the peak
        block = _allocate(count).numpy()
    loan = block[:count]
    weakref.finalize(loan, idle.append, block)
    return torch.from_numpy(loan).view(shape)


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


def address(tensor: Tensor | None) -> int | None:
    """The caller must keep the tensor alive for as long as the address is used."""
    return None if tensor is None else tensor.data_ptr()


def kernel_of(name: str, arithmetic: str) -> Any:
    return getattr(in_use(), ARITHMETICS[arithmetic].prefix + name)


def _kernel_for(name: str, packed: Tensor) -> Any:
    return getattr(in_use(), _PREFIXES[packed.dtype] + name)


def packed_shape(outputs: int, depth: int, arithmetic: str = "float32") -> tuple[int, int, int]:
    return -(-outputs // panel()), kernel_of("words", arithmetic)(depth), panel()


def _pack(name: str, weight: Tensor, dense: Tensor, points: tuple[int, ...], arithmetic: str) -> Tensor:
    outputs, depth = dense.shape[:2]
    packed = empty(*points, *packed_shape(outputs, depth, arithmetic))
    check_status(kernel_of(name, arithmetic)(address(dense), address(packed), outputs, depth, threads()))
    release_pages(weight)
    return packed.view(ARITHMETICS[arithmetic].packed_dtype)


def pack_linear(weight: Tensor, arithmetic: str = "float32") -> Tensor:
    """Takes a linear weight, or a convolution's for `patch_conv`."""
    return _pack("pack_linear", weight, weight.movedim(1, -1).contiguous().float().flatten(1), (), arithmetic)


def pack_winograd(weight: Tensor, side: int, arithmetic: str = "float32") -> Tensor:
    """`side` is that of an output tile: 2 or 4."""
    return _pack(f"pack_winograd{side}", weight, weight.float().contiguous(), ((side + 2) ** 2,), arithmetic)


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, outputs: int, residual: Tensor | None = None, gated: bool = False
) -> Tensor:
    x, bias, residual = x.contiguous(), _dense(bias), _dense(residual)
    *leading, depth = x.shape
    out = empty(*leading, outputs)
    addresses = address(x), address(packed), address(bias), address(residual), address(out)
    kernel = _kernel_for("linear", packed)
    check_status(kernel(*addresses, math.prod(leading), outputs, depth, gated, threads()))
    return out


def _patches(
    x: Tensor, affine: Tensor | None, activated: bool, doubled: bool, side: int, stride: int, padding: int
) -> Tensor:
    x, (batch, channels, height, width) = _channels_last(x), x.shape
    height, width = height << doubled, width << doubled
    out = empty(batch, *((n + 2 * padding - side) // stride + 1 for n in (height, width)), side * side * channels)
    sizes = batch, height, width, channels
    in_use().patches(
        address(x), address(affine), address(out), *sizes, activated, doubled, side, stride, padding, threads()
    )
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
    """A convolution as a linear layer over patches. `geometry` is the kernel's side, the stride and the padding.

    Before the convolution come `affine` (see `group_affine`), SiLU if `activated`, and a 2x upsampling if `doubled`.
    """
    if tuple(geometry) == (1, 1, 0) and affine is None and not doubled:
        rows = x.permute(0, 2, 3, 1)
    else:
        rows = _patches(x, affine, activated, doubled, *geometry)
    residual = None if residual is None else residual.permute(0, 2, 3, 1)
    return linear(rows, packed, bias, outputs, residual).permute(0, 3, 1, 2)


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
    out = empty(batch, height, width, outputs)
    kernel = _kernel_for("winograd4" if len(packed) == 36 else "winograd2", packed)
    addresses = (
        address(x),
        address(affine),
        address(packed),
        address(bias),
        address(sample_bias),
        address(residual),
        address(out),
    )
    check_status(kernel(*addresses, batch, height, width, channels, outputs, activated, doubled, threads()))
    return out.permute(0, 3, 1, 2)


def group_affine(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    """A group norm's statistics, as a scale and a shift for each sample and channel. A later kernel applies them."""
    x, weight, bias, (batch, channels, *sides) = _channels_last(x), _dense(weight), _dense(bias), x.shape
    affine = empty(batch, 2, channels)
    addresses = address(x), address(weight), address(bias), address(affine)
    check_status(in_use().group_affine(*addresses, batch, math.prod(sides), channels, groups, epsilon, threads()))
    return affine


def apply_affine(x: Tensor, affine: Tensor, activated: bool = False) -> Tensor:
    if x.ndim != 4:
        return apply_affine(x.reshape(*x.shape[:2], -1, 1), affine, activated).reshape(x.shape)
    return _patches(x, affine, activated, False, 1, 1, 0).permute(0, 3, 1, 2)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    x, weight, bias, size = x.contiguous(), _dense(weight), _dense(bias), x.shape[-1]
    out = empty(*x.shape)
    in_use().layer_norm(
        address(x), address(weight), address(bias), address(out), x.numel() // size, size, epsilon, threads()
    )
    return out


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, arithmetic: str = "float32") -> Tensor:
    q, k, v = (part if part.stride(3) == 1 else part.contiguous() for part in (query, key, value))
    batch, heads, queries, size = q.shape
    out, strides = empty(batch, queries, heads, size), _Strides(*q.stride()[:3], *k.stride()[:3], *v.stride()[:3])
    addresses = address(q), address(k), address(v), address(out)
    kernel = kernel_of("attention", arithmetic)
    check_status(kernel(*addresses, strides, batch, heads, queries, k.shape[2], size, scale, threads()))
    return out.transpose(1, 2)
