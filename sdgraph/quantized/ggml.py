"""The block formats of GGUF files.

A block is a run of 32 or 256 values of one row. It is split into groups, and each value is

    d * group_scale * (code - zero) + m * group_minimum

where `d` and `m` are float16 numbers of the block. Blocks of 32 values have one group, whose factors are 1. Blocks of
256, the "K-quants", have small integers as their groups' factors, and subtract the last term. Some formats have no `m`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .bits import pack_bits, read_floats, signed, unpack_bits

_RANGES_TRIED = (1.0, 0.96, 0.92, 0.88, 1.03)  # shares of a group's range that its codes may span


class GroupFactors(NamedTuple):
    """How a K-quant stores its groups' scales and minima in the block's "factors" field."""

    group: int  # values in a group
    lowest: int  # of the integers that a group's scale can be
    highest: int
    read: Callable[[Tensor, bool], tuple[Tensor, Tensor | None]]  # takes the bytes, and `is_portable`
    write: Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class BlockLayout:
    values: int
    fields: dict[str, int]  # the bytes of each, in their order
    # The fields that hold the codes' bits, lowest first. Each has the `bits` and `lanes` of `unpack_bits`.
    planes: tuple[tuple[str, int, int], ...]
    zero: int = 0
    factors: GroupFactors | None = None

    @property
    def nbytes(self) -> int:
        return sum(self.fields.values())

    @property
    def bits(self) -> int:
        return sum(bits for _, bits, _ in self.planes)

    def decode(self, data: Tensor, dtype: torch.dtype, is_portable: bool) -> Tensor:
        """Turn a matrix of bytes into values. Each step of the arithmetic is done in `dtype`.

        With `is_portable`, no bytes are viewed as another type, which compilers and lazy devices can't do.
        """
        blocks, field, start = data.reshape(-1, self.nbytes), {}, 0
        for name, size in self.fields.items():
            field[name], start = blocks[:, start : start + size], start + size
        # IREE crashes on shifts and products of bytes. With wider integers, XLA would skip the roundings to float16.
        if is_portable and dtype == torch.float32:
            field = {name: part.int() for name, part in field.items()}
        scale = read_floats(field["d"], torch.float16, is_portable).to(dtype)
        offset = read_floats(field["m"], torch.float16, is_portable).to(dtype) if "m" in field else None
        if self.factors:
            scales, minima = self.factors.read(field["factors"], is_portable)
            scale = scale * scales.to(dtype)
            offset = None if offset is None or minima is None else -offset * minima.to(dtype)
        codes = self._read_codes(field, is_portable).to(dtype)
        values = (codes - self.zero if self.zero else codes).unflatten(1, (scale.shape[1], -1)) * scale[..., None]
        values = values if offset is None else values + offset[..., None]
        return values.reshape(data.shape[0], data.shape[1] // self.nbytes * self.values)

    def _read_codes(self, field: dict[str, Tensor], is_portable: bool) -> Tensor:
        (name, bits, lanes), *upper = self.planes
        if bits == 8:
            return signed(field[name], is_portable)
        low = unpack_bits(field[name], bits, lanes)
        return low + unpack_bits(field[upper[0][0]], *upper[0][1:]) * (1 << bits) if upper else low

    def encode(self, weight: Tensor) -> Tensor:
        """Turn a float32 matrix into bytes."""
        group = self.factors.group if self.factors else self.values
        groups = weight.reshape(-1, self.values // group, group)
        lowest = -128 if self.bits == 8 else -self.zero
        highest = lowest + (1 << self.bits) - 1
        scale, offset = _fit(groups, lowest, highest, "m" in self.fields, bool(self.factors))
        if self.factors:
            d, scales = _share_factor(scale, self.factors.lowest, self.factors.highest)
            m, minima = _share_factor(-offset, 0, self.factors.highest)
            field = {"factors": self.factors.write(scales[..., 0].int(), minima[..., 0].int())}
            scale, offset = d.float() * scales, -m.float() * minima
        else:
            d, m, field = scale.half(), offset.half(), {}
            scale, offset = d.float(), m.float()
        codes, shift = _nearest(groups, scale, offset, lowest, highest).flatten(1).int() + self.zero, 0
        for name, bits, lanes in self.planes:
            field[name], shift = pack_bits(codes >> shift, bits, lanes), shift + bits
        field |= {name: number.view(-1, 1).view(torch.uint8) for name, number in (("d", d), ("m", m))}
        return torch.cat([field[name] for name in self.fields], 1).view(len(weight), -1)


def _nearest(values: Tensor, scale: Tensor, offset: Tensor | float, lowest: int, highest: int) -> Tensor:
    return (values - offset).div_(torch.where(scale == 0, torch.inf, scale)).round_().clamp_(lowest, highest)


def _fit(groups: Tensor, lowest: int, highest: int, has_offset: bool, is_k_quant: bool) -> tuple[Tensor, Tensor]:
    """Choose each group's scale and offset. A few ranges are tried, each is refined by least squares, and one wins."""
    smallest, largest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    if has_offset:
        start = smallest.clamp(max=0) if is_k_quant else smallest  # a K-quant can't store a positive offset
        step = (largest - start) / highest
    else:  # the value of the largest magnitude gets the lowest code, which has no positive counterpart
        start, step = torch.zeros_like(largest), torch.where(largest > -smallest, largest, smallest) / lowest
    best = step, start, torch.full_like(step, torch.inf)
    for share in _RANGES_TRIED if highest < 127 else (1.0,):
        codes = _nearest(groups, step * share, start + has_offset * step * highest * (1 - share) / 2, lowest, highest)
        mean_code, mean = (part.mean(-1, keepdim=True) * has_offset for part in (codes, groups))
        centred = codes - mean_code
        spread = centred.square().sum(-1, keepdim=True)
        scale = torch.where(spread > 0, (centred * groups).sum(-1, keepdim=True) / spread, step)
        offset = mean - scale * mean_code
        if is_k_quant and has_offset:  # where the offset would be positive, fit the scale alone
            through_zero = (codes * groups).sum(-1, keepdim=True) / codes.square().sum(-1, keepdim=True).clamp(min=1)
            scale, offset = torch.where(offset > 0, through_zero, scale), offset.clamp(max=0)
        error = (codes * scale).add_(offset).sub_(groups).square_().sum(-1, keepdim=True)
        is_better = error < best[2]
        best = tuple(map(torch.where, [is_better] * 3, (scale, offset, error), best))  # type: ignore[assignment]
    return best[0], best[1]


def _share_factor(values: Tensor, lowest: int, highest: int) -> tuple[Tensor, Tensor]:
    """Write the values of a block's groups as one float16 number times small integers."""
    extreme = values.gather(1, values.abs().argmax(1, keepdim=True))
    factor = (extreme / (lowest if lowest < 0 else highest)).half()  # a signed range is longer below 0
    return factor, _nearest(values, factor.float(), 0.0, lowest, highest)


def _read_six_bits(data: Tensor, is_portable: bool) -> tuple[Tensor, Tensor]:
    """The low six bits of bytes 0-3 are the scales of groups 0-3, and those of bytes 4-7 are their minima.

    Groups 4-7 have their low four bits in bytes 8-11, and their high two at the top of bytes 0-7.
    """
    firsts, lows = data[:, :8], unpack_bits(data[:, 8:], 4, 4)
    lasts, firsts = lows + (firsts >> 6) * 16, firsts & 63
    return torch.cat([firsts[:, :4], lasts[:, :4]], 1), torch.cat([firsts[:, 4:], lasts[:, 4:]], 1)


def _write_six_bits(scales: Tensor, minima: Tensor) -> Tensor:
    firsts, lasts = torch.cat([scales[:, :4], minima[:, :4]], 1), torch.cat([scales[:, 4:], minima[:, 4:]], 1)
    return torch.cat([(firsts + (lasts >> 4) * 64).to(torch.uint8), pack_bits(lasts, 4, 4)], 1)


def _read_q3_scales(data: Tensor, is_portable: bool) -> tuple[Tensor, None]:
    return (unpack_bits(data[:, :8], 4, 8) + unpack_bits(data[:, 8:], 2, 4) * 16).to(torch.int32) - 32, None


def _write_q3_scales(scales: Tensor, minima: Tensor) -> Tensor:
    return torch.cat([pack_bits(scales + 32, 4, 8), pack_bits((scales + 32) >> 4, 2, 4)], 1)


_NIBBLES = GroupFactors(16, 0, 15, lambda data, _: (data & 15, data >> 4), lambda s, m: (s + m * 16).to(torch.uint8))
_SIGNED_SIX_BITS = GroupFactors(16, -32, 31, _read_q3_scales, _write_q3_scales)
_SIX_BITS = GroupFactors(32, 0, 63, _read_six_bits, _write_six_bits)
_BYTES = GroupFactors(16, -128, 127, lambda *given: (signed(*given), None), lambda s, _: s.to(torch.uint8))

LAYOUTS = {
    "q8_0": BlockLayout(32, {"d": 2, "low": 32}, (("low", 8, 32),)),
    "q4_0": BlockLayout(32, {"d": 2, "low": 16}, (("low", 4, 16),), 8),
    "q4_1": BlockLayout(32, {"d": 2, "m": 2, "low": 16}, (("low", 4, 16),)),
    "q5_0": BlockLayout(32, {"d": 2, "high": 4, "low": 16}, (("low", 4, 16), ("high", 1, 1)), 16),
    "q5_1": BlockLayout(32, {"d": 2, "m": 2, "high": 4, "low": 16}, (("low", 4, 16), ("high", 1, 1))),
    "q2_k": BlockLayout(256, {"factors": 16, "low": 64, "d": 2, "m": 2}, (("low", 2, 32),), 0, _NIBBLES),
    "q3_k": BlockLayout(
        256, {"high": 32, "low": 64, "factors": 12, "d": 2}, (("low", 2, 32), ("high", 1, 32)), 4, _SIGNED_SIX_BITS
    ),
    "q4_k": BlockLayout(256, {"d": 2, "m": 2, "factors": 12, "low": 128}, (("low", 4, 32),), 0, _SIX_BITS),
    "q5_k": BlockLayout(
        256, {"d": 2, "m": 2, "factors": 12, "high": 32, "low": 128}, (("low", 4, 32), ("high", 1, 32)), 0, _SIX_BITS
    ),
    "q6_k": BlockLayout(
        256, {"low": 128, "high": 64, "factors": 16, "d": 2}, (("low", 4, 64), ("high", 2, 32)), 32, _BYTES
    ),
}
