"""Reuses the memory of large activations.

malloc returns every large block to the system, and faulting a new one in can take longer than the
convolution that fills it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

SMALLEST = 1 << 23  # elements: glibc itself reuses blocks below 32 MB

_idle_blocks: ContextVar[list[np.ndarray] | None] = ContextVar("idle_blocks", default=None)


class _Spare:
    """The blocks kept between runs. All graphs share one, under the CPU device's lock; it goes with the last."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []

    def borrow(self) -> list[np.ndarray]:
        blocks, self._blocks = self._blocks, []
        return blocks

    def give_back(self, blocks: list[np.ndarray], may_keep: Callable[[int], bool]) -> None:
        if blocks and may_keep(sum(block.nbytes for block in blocks)):
            self._blocks = blocks


_shared: weakref.WeakValueDictionary[None, _Spare] = weakref.WeakValueDictionary()


class Recycler:
    """Stands in for a lowered stage's main graph."""

    def __init__(self, main: Callable[..., Sequence[Tensor]], may_keep: Callable[[int], bool]) -> None:
        self._main, self._may_keep = main, may_keep
        self._spare = _shared.setdefault(None, _Spare())

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        idle = self._spare.borrow()
        outer = _idle_blocks.set(idle)
        try:
            # Only memory on loan can't be resized. A result must not pin a block that may be far larger than itself.
            outputs = [out if out.untyped_storage().resizable() else out.clone() for out in self._main(*tensors)]
        finally:
            _idle_blocks.reset(outer)
        self._spare.give_back(idle, self._may_keep)
        return outputs


def take(count: int, allocate: Callable[[int], Tensor]) -> Tensor:
    """A flat float32 tensor. Inside a Recycler, its block becomes idle when the last view of it is gone."""
    idle = _idle_blocks.get()
    if idle is None:
        return allocate(count)
    if fitting := [place for place, block in enumerate(idle) if len(block) >= count]:
        block = idle.pop(min(fitting, key=lambda place: len(idle[place])))
    else:
        idle.clear()  # all are too small, and would add to the peak
        block = allocate(count).numpy()
    loan = block[:count]
    weakref.finalize(loan, idle.append, block)
    return torch.from_numpy(loan)
