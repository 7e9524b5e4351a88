"""Bit fields and small floating-point numbers inside tensors of bytes."""

import math

import torch
from torch import Tensor

# For each type: its bits of exponent and of mantissa, and the smallest magnitude that stands for infinity or NaN.
_SMALL_FLOATS = {
    torch.float16: (5, 10, 0x7C00),
    torch.bfloat16: (8, 7, 0x7F80),
    torch.float8_e4m3fn: (4, 3, 0x7F),
    torch.float8_e5m2: (5, 2, 0x7C),
}


def unpack_bits(data: Tensor, bits: int, lanes: int) -> Tensor:
    """Split the bytes of the last axis into values of `bits` bits, in GGML's order.

    Each `lanes` bytes hold that many values in their lowest bits, the next that many above those, and so on.
    """
    groups = data.unflatten(-1, (-1, lanes))
    return torch.stack([(groups >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], -2).flatten(-3)


def pack_bits(values: Tensor, bits: int, lanes: int) -> Tensor:
    """The inverse of `unpack_bits`. Higher bits of the values are dropped."""
    groups = (values.to(torch.uint8) & ((1 << bits) - 1)).unflatten(-1, (-1, 8 // bits, lanes))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (groups << shifts).sum(-2, dtype=torch.uint8).flatten(-2)


def read_floats(data: Tensor, dtype: torch.dtype, is_portable: bool) -> Tensor:
    """Read the bytes of the last axis as little-endian numbers of a small float type, and return float32.

    Lazy devices and compilers can't view bytes as another type. With `is_portable`, only arithmetic is used.
    """
    if not is_portable:
        return data.contiguous().view(dtype).float()
    bits = data.to(torch.int32)
    if dtype.itemsize == 2:
        bits = bits[..., 0::2] + bits[..., 1::2] * 256
    return floats_from_bits(bits, *_SMALL_FLOATS[dtype])


def floats_from_bits(bits: Tensor, exponent_bits: int, mantissa_bits: int, first_special: int) -> Tensor:
    """`bits` holds integers. An infinity becomes NaN."""
    sign_bit, bias = 1 << (exponent_bits + mantissa_bits), (1 << (exponent_bits - 1)) - 1
    size = (bits & (sign_bit - 1)).float()
    exponent = (size / (1 << mantissa_bits)).floor().clamp(min=1)
    value = (size / (1 << mantissa_bits) - (exponent - 1)) * torch.pow(2.0, exponent - bias)
    value = torch.where(size >= first_special, math.nan, value)
    return torch.where(bits >= sign_bit, -value, value)


def signed(data: Tensor, is_portable: bool) -> Tensor:
    """Read unsigned bytes as signed ones."""
    return ((data.to(torch.int32) + 128) & 255) - 128 if is_portable else data.view(torch.int8)
