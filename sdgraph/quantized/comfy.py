"""The arithmetic of ComfyUI's formats: int8 with or without a rotation, and NVFP4."""

import torch
from torch import Tensor
from torch.nn import functional

from .bits import floats_from_bits, read_floats

_FP4_LIMITS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # halfway between 0, 0.5, 1, 1.5, 2, 3, 4 and 6
_LARGEST_FP4, _LARGEST_FP8 = 6.0, 448.0
NVFP4_BLOCK = 16
_TILE_ROWS, _TILE_COLUMNS = 128, 4


def rotate(x: Tensor, group: int) -> Tensor:
    """Multiply each `group` values of the last axis by a Hadamard matrix. The rotation is its own inverse.

    It spreads a large value over its group, so that one int8 scale suits a whole row.
    """
    if not group:
        return x
    # The matrix is made from `arange`, since a device graph can't copy numbers from the host.
    four = torch.arange(4, device=x.device)
    matrix = seed = torch.where(four[:, None] + four == 3, -0.5, 0.5).to(x.dtype)
    while matrix.shape[0] < group:
        matrix = (matrix[:, None, :, None] * seed[None, :, None, :]).reshape(4 * matrix.shape[0], -1)
    return (x.reshape(-1, group) @ matrix).reshape(x.shape)


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values, still as float32, and the scale of each row."""
    scale = (x.abs().amax(-1, keepdim=True).float() / 127).clamp(min=1e-30)
    return (x.float() / scale).round(), scale


def tiled_shape(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % _TILE_ROWS, columns + -columns % _TILE_COLUMNS


def to_tiles(scales: Tensor) -> Tensor:
    """Arrange NVFP4's block scales as cuBLAS reads them: in tiles of 128 by 4, each with its quarters interleaved."""
    rows, columns = tiled_shape(*scales.shape)
    padded = functional.pad(scales, (0, columns - scales.shape[1], 0, rows - scales.shape[0]))
    return padded.view(rows // _TILE_ROWS, 4, 32, -1, _TILE_COLUMNS).transpose(1, 3).reshape(rows, columns)


def from_tiles(tiles: Tensor, rows: int, columns: int) -> Tensor:
    shape = tiled_shape(rows, columns)
    tiled = tiles.reshape(shape[0] // _TILE_ROWS, -1, 32, 4, _TILE_COLUMNS)
    return tiled.transpose(1, 3).reshape(shape)[:rows, :columns]


def decode_nvfp4(codes: Tensor, block_scales: Tensor, is_portable: bool) -> Tensor:
    """Each byte has two 4-bit floats, the first in its upper half. Each 16 of them share an fp8 scale."""
    rows, blocks = codes.shape[0], 2 * codes.shape[1] // NVFP4_BLOCK
    nibbles = torch.stack([codes >> 4, codes & 15], -1).reshape(rows, blocks, NVFP4_BLOCK)
    scales = read_floats(from_tiles(block_scales, rows, blocks), torch.float8_e4m3fn, is_portable)
    return (floats_from_bits(nibbles, 2, 1, 8) * scales[..., None]).flatten(1)


def encode_nvfp4(weight: Tensor, peak: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, the matrix's scale and the block scales. `peak` is the matrix's largest magnitude."""
    blocks, scale = weight.unflatten(1, (-1, NVFP4_BLOCK)), peak / (_LARGEST_FP4 * _LARGEST_FP8)
    block_scales = (blocks.abs().amax(-1) / (_LARGEST_FP4 * scale)).clamp(max=_LARGEST_FP8).to(torch.float8_e4m3fn)
    values = (blocks / (block_scales.float() * scale)[..., None]).nan_to_num(0.0).flatten(1)
    nibbles = torch.bucketize(values.abs(), torch.tensor(_FP4_LIMITS), out_int32=True) + 8 * (values < 0)
    codes = (nibbles[:, 0::2] * 16 + nibbles[:, 1::2]).to(torch.uint8)
    return codes, scale, to_tiles(block_scales.view(torch.uint8))
