"""GroupNorm on channels-last maps. A tile is [pixels, groups, channels of a group].

Statistics are means and squared deviations, never raw squares: those cancel where the mean is large.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launching

_TILE = 2048
_NARROWEST_READ = 64  # neighbouring channels, so that whole cache lines are used
_PROGRAMS = 1024  # several for each processor of the largest cards
_MOST_CHUNKS = 256  # every program of the second kernel reads one statistic from each


@triton.jit
def _locate(pixels, groups, chunks, SIZE: tl.constexpr, SLOT: tl.constexpr, GROUPS: tl.constexpr):
    program, blocks = tl.program_id(0), tl.cdiv(groups, GROUPS)
    group = program % blocks * GROUPS + tl.arange(0, GROUPS)
    chunk, sample = program // blocks % chunks, (program // blocks // chunks).to(tl.int64)
    within = tl.arange(0, SLOT)[None, None, :]
    channel = group[None, :, None] * SIZE + within
    is_channel = (group[None, :, None] < groups) & (within < SIZE)
    return sample, chunk, group, channel, is_channel, sample * pixels * groups * SIZE + channel


@triton.jit
def _merge(count, mean, deviations):
    """The statistics of each group, from those of its parts on the first and last axes."""
    total = tl.maximum(tl.sum(tl.sum(count, 2), 0), 1.0)
    whole_mean = tl.sum(tl.sum(count * mean, 2), 0) / total
    distance = mean - whole_mean[None, :, None]
    return whole_mean, tl.sum(tl.sum(deviations + count * distance * distance, 2), 0)


@triton.jit
def _measure(x, is_channel, start, stop, channels, ROWS: tl.constexpr, GROUPS: tl.constexpr, SLOT: tl.constexpr):
    """Welford's method, in each place of the tile."""
    mean = tl.zeros((ROWS, GROUPS, SLOT), tl.float32)
    count, deviations = mean, mean
    while start < stop:
        row = start + tl.arange(0, ROWS)[:, None, None]
        inside = (row < stop) & is_channel
        value = tl.load(x + row.to(tl.int64) * channels, inside, 0.0).to(tl.float32)
        count += inside.to(tl.float32)
        step = tl.where(inside, value - mean, 0.0)
        mean += step / tl.maximum(count, 1.0)
        deviations += step * (value - mean)
        start += ROWS
    return _merge(count, mean, deviations)


@triton.jit(do_not_specialize=["pixels", "chunks", "span"])
def measure_chunks(
    x, partials, pixels, groups, chunks, span,
    SIZE: tl.constexpr, SLOT: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    sample, chunk, group, _, is_channel, at = _locate(pixels, groups, chunks, SIZE, SLOT, GROUPS)
    stop = tl.minimum(chunk * span + span, pixels)
    mean, deviations = _measure(x + at, is_channel, chunk * span, stop, groups * SIZE, ROWS, GROUPS, SLOT)
    place = partials + (sample * chunks + chunk) * 2 * groups + group
    tl.store(place, mean, group < groups)
    tl.store(place + groups, deviations, group < groups)


@triton.jit(do_not_specialize=["pixels", "chunks", "span", "activated"])
def normalise(
    x, partials, weight, bias, out, epsilon, activated, pixels, groups, chunks, span,
    SIZE: tl.constexpr, SLOT: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    sample, chunk, group, channel, is_channel, at = _locate(pixels, groups, chunks, SIZE, SLOT, GROUPS)
    start, stop, channels = chunk * span, tl.minimum(chunk * span + span, pixels), groups * SIZE
    if partials is None:
        mean, deviations = _measure(x + at, is_channel, start, stop, channels, ROWS, GROUPS, SLOT)
    else:
        part = tl.arange(0, CHUNKS)[:, None, None]
        exists = (part < chunks) & (group[None, :, None] < groups)
        place = partials + (sample * chunks + part) * 2 * groups + group[None, :, None]
        count = tl.where(exists, tl.minimum(span, pixels - part * span).to(tl.float32) * SIZE, 0.0)
        mean, deviations = _merge(count, tl.load(place, exists, 0.0), tl.load(place + groups, exists, 0.0))
    scale = tl.rsqrt(deviations / pixels / SIZE + epsilon)[None, :, None]
    if weight is not None:
        scale = scale * tl.load(weight + channel, is_channel, 0.0).to(tl.float32)
    shift = 0.0 if bias is None else tl.load(bias + channel, is_channel, 0.0).to(tl.float32)
    while start < stop:
        row = start + tl.arange(0, ROWS)[:, None, None]
        inside, offset = (row < stop) & is_channel, at + row.to(tl.int64) * channels
        value = (tl.load(x + offset, inside, 0.0).to(tl.float32) - mean[None, :, None]) * scale + shift
        if activated != 0:
            value = value * tl.sigmoid(value)
        tl.store(out + offset, value.to(out.dtype.element_ty), inside)
        start += ROWS


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, epsilon: float, activated: bool, split: bool
) -> Tensor:
    """If `split`, two kernels share each group's pixels among many programs. Otherwise one program has a group."""
    x = x.movedim(1, -1).contiguous()
    batch, pixels, size = len(x), math.prod(x.shape[1:-1]), x.shape[-1] // groups
    slot = triton.next_power_of_2(size)
    together = max(_NARROWEST_READ // slot, 1) if split else 1
    rows, blocks = max(_TILE // (together * slot), 1), batch * triton.cdiv(groups, together)
    wanted = min(triton.cdiv(_PROGRAMS, blocks), _MOST_CHUNKS) if split else 1
    span = triton.cdiv(pixels, wanted * rows) * rows
    chunks = triton.cdiv(pixels, span)
    sizes, tile = (pixels, groups, chunks, span), {"SIZE": size, "SLOT": slot, "GROUPS": together, "ROWS": rows}
    partials, out = None, torch.empty_like(x)
    if split:
        partials = x.new_empty((batch, chunks, 2, groups), dtype=torch.float32)
        launching.launch(measure_chunks, blocks * chunks, x, partials, *sizes, **tile)
    tile["CHUNKS"] = 64 if chunks <= 64 else _MOST_CHUNKS  # each value is another build
    launching.launch(
        normalise, blocks * chunks, x, partials, weight, bias, out, epsilon, int(activated), *sizes, **tile
    )
    return out.movedim(-1, 1)
