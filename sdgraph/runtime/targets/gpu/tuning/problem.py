"""An autotuning problem is one operation at one shape. Its candidates are the implementations that are timed for it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from sdgraph.runtime.device import Device
from sdgraph.runtime.passes.nodes import info

TORCH = "torch"
_PERIOD = 65521  # a prime, so that no two rows are alike


class Operand(NamedTuple):
    """Describes a tensor argument, so that one with random values can be made for the timing."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]  # of the axes in memory, outermost first

    def made_on(self, device: Device, seed: int) -> Tensor:
        count = math.prod(self.shape)
        values = device.upload(_noise(seed)[:count].to(self.dtype)).repeat(-(-count // _PERIOD))[:count]
        stored = values.view([self.shape[axis] for axis in self.order])
        return stored.permute([self.order.index(axis) for axis in range(len(self.order))])


@functools.cache
def _noise(seed: int) -> Tensor:
    return torch.randn(_PERIOD, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def operand(node: fx.Node | None, is_channels_last: bool = False) -> Operand | None:
    if node is None:
        return None
    shape, dtype = info(node)
    return Operand(shape, dtype, (0, *range(2, len(shape)), 1) if is_channels_last else tuple(range(len(shape))))


class Candidate(NamedTuple):
    run: Callable[..., Any]
    is_triton: bool = False
    suits: Callable[..., bool] = lambda *arguments: True


class Problem(NamedTuple):
    operation: str
    arguments: tuple[Any, ...]  # operands and plain values
    candidates: dict[str, Candidate]  # one is named TORCH

    @property
    def key(self) -> str:
        return repr((self.operation, [tuple(part) if isinstance(part, Operand) else part for part in self.arguments]))

    @property
    def shapes(self) -> str:
        return ", ".join("x".join(map(str, part.shape)) for part in self.arguments if isinstance(part, Operand))

    def arguments_on(self, device: Device) -> list[Any]:
        parts = enumerate(self.arguments)
        return [part.made_on(device, index) if isinstance(part, Operand) else part for index, part in parts]
