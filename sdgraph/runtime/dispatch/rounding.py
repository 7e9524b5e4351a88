"""Decides when a program that multiplies in 16 bits must be compared with eager again.

Its rounding error depends on the values. A UNet's output for a flat picture is tiny, so the usual absolute error is a
large relative one. An outlier in an input costs its neighbours their precision. A check therefore counts only for the
same weights, and for calls whose inputs and outputs have about the same magnitudes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sdgraph.runtime.graph.structure import Tensors

WIDEST_RATIO = 4.0
_FEWEST_VALUES = 32  # a smaller tensor is a timestep or a scale, and is no operand of a 16-bit product
_MOST_CHECKED_CALLS = 32
_TINY = 1e-30


class Magnitudes(NamedTuple):
    inputs: list[float]  # for each floating-point input: its root mean square, then its peak divided by that
    outputs: list[float]  # the root mean square of each floating-point output

    @classmethod
    def of(cls, inputs: Tensors, outputs: Tensors) -> Magnitudes:
        measured = []
        for tensor in inputs:
            if tensor.is_floating_point() and tensor.numel() >= _FEWEST_VALUES:
                measured += [rms := _rms(tensor), (float(tensor.abs().max()) + _TINY) / rms]
        return cls(measured, [_rms(tensor) for tensor in outputs if tensor.is_floating_point() and tensor.numel()])


@dataclass
class RoundingGuard:
    versions: list[int]  # of the weights that the checks were made with
    # The magnitudes of each call that passed, and the factor by which another call's outputs may be smaller.
    checked: list[tuple[list[float], list[float], float]] = field(default_factory=list)
    failures: int = 0  # calls that had to be answered eagerly

    def add(self, call: Magnitudes, headroom: float) -> None:
        self.checked = [*self.checked[1 - _MOST_CHECKED_CALLS :], (*call, min(headroom, WIDEST_RATIO))]

    def covers(self, call: Magnitudes) -> bool:
        """Whether a call with these magnitudes needs no check. One with NaN or infinity is exact: eager answered it."""
        return not all(map(math.isfinite, call.outputs)) or any(
            _are_near(call.inputs, inputs, WIDEST_RATIO) and _are_near(call.outputs, outputs, headroom)
            for inputs, outputs, headroom in self.checked
        )


def _are_near(values: list[float], checked: list[float], most_shrinkage: float) -> bool:
    pairs = zip(values, checked, strict=True)
    return all(not math.isfinite(new) or old / most_shrinkage <= new <= old * WIDEST_RATIO for new, old in pairs)


def _rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().double())) / math.sqrt(tensor.numel()) + _TINY
