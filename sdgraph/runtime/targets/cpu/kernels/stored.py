"""The C kernels that read a weight as it is stored (stored.c), as functions of CPU tensors."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdgraph.quantized.formats import FORMATS, HALF_FORMATS
from sdgraph.runtime.weights.weight import release_pages

from .operators import address, check_status, empty, in_use, kernel_of, threads

PLAIN_FORMATS = {torch.float32: "f32", **HALF_FORMATS}
ACTIVATIONS = ("", "silu", "gelu", "gelu_tanh")  # as the enum in simd.h


class StoredWeight(ctypes.Structure):
    """`Stored` of formats.h. It keeps the tensors that it points to alive."""

    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("codes", "scale", "block_scales")),
        *((name, ctypes.c_int64) for name in ("format", "outputs", "depth", "row_bytes", "scale_step", "in_half")),
    ]

    def __init__(self, codes: Tensor, scale: Any, block_scales: Any, format: str, in_half: bool) -> None:
        codes = codes if codes.stride(1) == 1 else codes.contiguous()
        scale = None if scale is None else scale.float().contiguous()
        self.tensors = codes, scale, None if block_scales is None else block_scales.contiguous()
        shape = FORMATS[format].shape_of(codes.shape) if codes.element_size() == 1 else codes.shape
        row_bytes, scale_step = codes.stride(0) * codes.element_size(), scale is not None and scale.numel() > 1
        super().__init__(*map(address, self.tensors), decoder_number(format), *shape, row_bytes, scale_step, in_half)


@functools.cache
def decoder_number(format: str) -> int:
    """-1 if the C kernels can't read this format. A rotated int8 weight is read as it is, without its rotation."""
    name = "int8" if format in FORMATS and FORMATS[format].is_int8 else format
    return int(kernel_of("format_number", "float32")(name.encode()))


# The check in float32 runs graphs under a torch function mode, which would swap half-precision weights for copies.
def _without_modes(function: Any) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call


def pack_tokens(parts: Sequence[Tensor], rotation: int, arithmetic: str) -> Tensor:
    """Lay out a layer's input, `torch.cat(parts, -1)`, for `stored_linear`. Layers with one input share the result."""
    matrices = [part.float().reshape(-1, part.shape[-1]) for part in parts]
    matrices = [matrix if matrix.stride(1) == 1 else matrix.contiguous() for matrix in matrices]
    rows, depth = len(matrices[0]), sum(matrix.shape[1] for matrix in matrices)
    packed = empty(kernel_of("packed_token_floats", arithmetic)(rows, depth))
    starts = (ctypes.c_void_p * len(parts))(*map(address, matrices))
    layout = (ctypes.c_int64 * (2 * len(parts)))(
        *(n for matrix in matrices for n in (matrix.shape[1], matrix.stride(0)))
    )
    check_status(
        kernel_of("pack_tokens", arithmetic)(starts, layout, address(packed), rows, depth, rotation, threads())
    )
    return packed


@_without_modes
def stored_linear(
    tokens: Tensor,
    weight: Sequence[Any],
    bias: Tensor | None,
    shape: Sequence[int],
    arithmetic: str,
    activation: str = "",
    releases_pages: bool = False,
) -> Tensor:
    """`weight` has the arguments of `StoredWeight`, and `shape` is the result's."""
    stored, out = StoredWeight(*weight), empty(*shape)
    bias, rows = None if bias is None else bias.float().contiguous(), math.prod(shape[:-1])
    addresses = address(tokens), ctypes.byref(stored), address(bias), address(out)
    check_status(kernel_of("stored_linear", arithmetic)(*addresses, rows, ACTIVATIONS.index(activation), threads()))
    if releases_pages:
        release_pages(weight[0])
    return out


@_without_modes
def dequantize(*weight: Any) -> Tensor:
    """Takes the arguments of `StoredWeight`, and returns float32."""
    stored = StoredWeight(*weight)
    out = empty(stored.outputs, stored.depth)
    check_status(in_use().dequantize(ctypes.byref(stored), address(out), threads()))
    return out
