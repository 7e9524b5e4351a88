"""The table of formats in which a weight matrix can be stored. A new format is a row of `FORMATS`.

For speed on a CPU it also needs a decoder of the same name in `runtime/targets/cpu/kernels/formats.c`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import comfy, ggml
from .bits import read_floats

_VALUES_AT_ONCE = 1 << 19  # the temporary tensors of this many values stay in a CPU's cache
_ROWS_AT_ONCE = 128  # or a multiple of that, so that NVFP4's tiles of scales stay whole


class Parts(NamedTuple):
    """The tensors that stand for one matrix of shape (outputs, inputs)."""

    codes: Tensor  # a row of bytes for each output
    scale: Tensor | None = None  # one factor for the matrix, or one for each row
    block_scales: Tensor | None = None  # NVFP4 only

    def rows(self, which: slice | Tensor) -> "Parts":
        codes, scale, tiles = self
        if scale is not None and scale.numel() > 1:
            scale = scale.reshape(-1, 1)[which]
        if tiles is not None and isinstance(which, slice) and not (which.start % 128 or which.stop % 128):
            tiles = tiles[which]
        elif tiles is not None:
            columns = 2 * codes.shape[1] // comfy.NVFP4_BLOCK
            tiles = comfy.to_tiles(comfy.from_tiles(tiles.view(torch.uint8), len(codes), columns)[which])
        return Parts(codes[which], scale, tiles)


@dataclass(frozen=True)
class Format:
    name: str
    block: int  # the number of inputs must be a multiple of this
    block_bytes: int
    file_dtype: torch.dtype  # of `Parts.codes` in a file. In memory, fp8 codes may also be uint8.
    # Gives the values before `Parts.scale` and the rotation. Its other arguments are `in_half` and `is_portable`.
    decode: Callable[[Parts, bool, bool], Tensor]
    encode: Callable[[Tensor, Tensor], Parts]  # takes some float32 rows, and the largest magnitude of the matrix
    rotation: int = 0  # the group size of `comfy.rotate`, if the matrix was rotated before it was rounded

    @property
    def is_int8(self) -> bool:
        return self.file_dtype == torch.int8

    def shape_of(self, codes_shape: Sequence[int]) -> tuple[int, int]:
        return codes_shape[0], codes_shape[1] // self.block_bytes * self.block

    def fault_in(self, parts: Parts) -> str | None:
        """Say why these tensors can't be a matrix of this format. Only their shapes and types are read."""
        codes, scale, tiles = parts
        dtypes = {self.file_dtype, torch.int8 if self.is_int8 else torch.uint8}
        if codes.dim() != 2 or codes.dtype not in dtypes or codes.shape[1] % self.block_bytes:
            return f"its values are {codes.dtype} of shape {tuple(codes.shape)}"
        rows, columns = self.shape_of(codes.shape)
        if scale is not None and not (
            scale.is_floating_point() and scale.shape in ((), (1,), (1, 1), (rows,), (rows, 1))
        ):
            return f"it has {rows} rows, and scales of shape {tuple(scale.shape)}"
        wanted = comfy.tiled_shape(rows, columns // comfy.NVFP4_BLOCK) if self.name == "nvfp4" else None
        if wanted != (None if tiles is None else tiles.shape) or (tiles is not None and tiles.element_size() != 1):
            return f"its block scales should be fp8 of shape {wanted}"
        return None

    def dequantize(self, parts: Parts, in_half: bool = False, is_portable: bool = False) -> Tensor:
        """Return the matrix in float32. With `in_half`, GGML's blocks are computed in float16, as diffusers does.

        With `is_portable` no tensor is viewed as another type, and fp8 parts must be given as uint8.
        """
        values = self.decode(parts, in_half, is_portable).float()
        if parts.scale is not None:
            values = values * parts.scale.float().reshape(-1, 1)
        return comfy.rotate(values, self.rotation)

    def quantize(self, weight: Tensor) -> Parts:
        """The weight may be of any float type. It is read in pieces, so that no float32 copy of it is made."""
        pieces = weight.split(rows_at_once(weight.shape[1]))
        peak = torch.stack([piece.float().abs().max() for piece in pieces]).max().clamp(min=1e-30)
        codes, scales, tiles = zip(*(self.encode(piece.float(), peak) for piece in pieces), strict=True)
        scale = torch.cat(scales) if scales[0] is not None and scales[0].dim() else scales[0]
        return Parts(torch.cat(codes), scale, None if tiles[0] is None else torch.cat(tiles))


def rows_at_once(columns: int) -> int:
    return max(1, _VALUES_AT_ONCE // (columns * _ROWS_AT_ONCE)) * _ROWS_AT_ONCE


def _ggml(name: str, layout: ggml.BlockLayout) -> Format:
    def decode(parts: Parts, in_half: bool, is_portable: bool) -> Tensor:
        return layout.decode(parts.codes, torch.float16 if in_half else torch.float32, is_portable)

    return Format(name, layout.values, layout.nbytes, torch.uint8, decode, lambda rows, _: Parts(layout.encode(rows)))


def _int8(name: str, group: int) -> Format:
    def encode(rows: Tensor, peak: Tensor) -> Parts:
        codes, scale = comfy.round_rows(comfy.rotate(rows, group))
        return Parts(codes.to(torch.int8), scale)

    return Format(name, group or 1, group or 1, torch.int8, lambda parts, *_: parts.codes, encode, group)


def _fp8(name: str, dtype: torch.dtype) -> Format:
    def encode(rows: Tensor, peak: Tensor) -> Parts:
        largest = torch.finfo(dtype).max
        return Parts((rows / (peak / largest)).clamp(-largest, largest).to(dtype).view(torch.uint8), peak / largest)

    return Format(name, 1, 1, dtype, lambda parts, _, is_portable: read_floats(parts.codes, dtype, is_portable), encode)


def _half(name: str, dtype: torch.dtype) -> Format:
    def decode(parts: Parts, in_half: bool, is_portable: bool) -> Tensor:
        return read_floats(parts.codes, dtype, is_portable)

    return Format(name, 1, 2, torch.uint8, decode, lambda rows, _: Parts(rows.to(dtype).view(torch.uint8)))


def _decode_nvfp4(parts: Parts, in_half: bool, is_portable: bool) -> Tensor:
    assert parts.block_scales is not None
    return comfy.decode_nvfp4(parts.codes, parts.block_scales, is_portable)


HALF_FORMATS = {torch.float16: "f16", torch.bfloat16: "bf16"}  # as bytes, which is how diffusers keeps GGUF's BF16
FORMATS = {
    one.name: one
    for one in (
        *(_ggml(name, layout) for name, layout in ggml.LAYOUTS.items()),
        *(_half(name, dtype) for dtype, name in HALF_FORMATS.items()),
        _int8("int8", 0),
        _int8("int8_convrot", 256),
        _int8("int8_convrot64", 64),
        _int8("int8_convrot16", 16),
        _fp8("fp8_e4m3", torch.float8_e4m3fn),
        _fp8("fp8_e5m2", torch.float8_e5m2),
        Format("nvfp4", 16, 8, torch.uint8, _decode_nvfp4, lambda *given: Parts(*comfy.encode_nvfp4(*given))),
    )
}
INT8_BY_ROTATION = {one.rotation: one for one in FORMATS.values() if one.is_int8}
