"""Decides whether a program with int16 products needs a new check, from its weights and the magnitudes of a call."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from .signature import Tensors

_WIDEST_RATIO, _MOST_CHECKED_CALLS = 4.0, 32
_SAMPLED_VALUES = 256
_FEWEST_VALUES = 32  # a smaller input is a timestep or a scale, and no operand of a matrix product


@dataclass
class CheckedRange:
    """The calls for which the check of a program with int16 products still holds.

    The error of such products depends on the values. A UNet's output for a flat picture is tiny, so the usual absolute
    error is a large relative one, and an outlier in an input costs its neighbours their precision. A check therefore
    holds only for the same weights, and for calls whose tensors have about the same magnitudes.
    """

    weight_marks: list[int]  # see `Capture.weight_marks`
    calls: list[Any] = field(default_factory=list)  # each checked call's magnitudes, and how far outputs may shrink
    failures: int = 0  # calls that were too far from eager

    def add(self, inputs: Tensors, outputs: Tensors, headroom: float) -> None:
        call = (*_magnitudes(inputs, outputs), min(headroom, _WIDEST_RATIO))
        self.calls = [*self.calls[1 - _MOST_CHECKED_CALLS :], call]

    def covers(self, inputs: Tensors, outputs: Tensors) -> bool:
        of_inputs, of_outputs = _magnitudes(inputs, outputs)
        is_exact = not all(map(math.isfinite, of_outputs))  # the CPU backend computes such a result again, eagerly
        return is_exact or any(
            _are_near(of_inputs, old_inputs, _WIDEST_RATIO) and _are_near(of_outputs, old_outputs, headroom)
            for old_inputs, old_outputs, headroom in self.calls
        )


def samples_of(weights: Tensors) -> list[int]:
    """Hash a few values of each offloaded CPU weight. That shows another checkpoint or a merged LoRA, and is quick.

    A program reads such weights afresh on every call. So a missed edit only means that no new check is made.
    """
    samples = (weight.detach().flatten()[:: weight.numel() // _SAMPLED_VALUES | 1] for weight in weights)
    return [xxhash.xxh3_64_intdigest(sample.clone().view(torch.uint8).numpy().data) for sample in samples]


def _magnitudes(inputs: Tensors, outputs: Tensors) -> tuple[list[float], list[float]]:
    """For each input its root mean square, and its peak divided by that. For each output its root mean square."""

    def rms(tensor: torch.Tensor) -> float:
        wide = tensor.float() if tensor.dtype == torch.float16 or tensor.element_size() == 1 else tensor
        return float(torch.linalg.vector_norm(wide.detach())) / math.sqrt(tensor.numel()) + 1e-30

    measured = []
    for tensor in inputs:
        if tensor.is_floating_point() and tensor.numel() >= _FEWEST_VALUES:
            measured += [size := rms(tensor), (max(abs(float(bound)) for bound in tensor.aminmax()) + 1e-30) / size]
    return measured, [rms(tensor) for tensor in outputs if tensor.is_floating_point() and tensor.numel()]


def _are_near(values: list[float], checked: list[float], most_shrinkage: float) -> bool:
    pairs = zip(values, checked, strict=True)
    return all(not math.isfinite(new) or old / most_shrinkage <= new <= old * _WIDEST_RATIO for new, old in pairs)
