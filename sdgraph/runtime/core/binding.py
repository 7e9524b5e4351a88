"""The numbers that a program is valid for, and what it needs done with them on each call."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from sdgraph.runtime.graph.numbers import NumberUse, evaluate, places_in

from .device import Device


class Binding:
    def __init__(self, numbers: tuple[Any, ...], free: set[int], device: Device) -> None:
        """Those at the `free` places are the trace's business. The others must stay as they are."""
        self.numbers, self.free, self._device = numbers, free, device
        self.uses: list[NumberUse] = []  # several paths through the code may give one graph
        self.writes: list[tuple[int, Any]] = []
        self._fixed = [(place, number) for place, number in enumerate(numbers) if place not in free]
        self._scalars: list[Any] = []
        self._vector: Tensor | None = None

    def add(self, use: NumberUse) -> None:
        self.uses.append(use)
        self._adopt(self.numbers, use)

    def bind(self, numbers: tuple[Any, ...]) -> bool:
        """Make these the present ones, if they fit."""
        if all(map(is_, numbers, self.numbers)):
            return True
        if self._unfixed(numbers) is None:
            for use in self.uses:
                if use.broken_guard(numbers) is None:
                    return self._adopt(numbers, use)
        return False

    def differs_only_where_free(self, other: Binding) -> bool:
        return self.free == other.free and self._unfixed(other.numbers) is None

    def misfit(self, numbers: tuple[Any, ...]) -> int | None:
        """The place of a number that doesn't fit."""
        guard = self.uses[-1].broken_guard(numbers) if self.uses else None
        return places_in(guard)[-1] if guard else self._unfixed(numbers)

    def vector(self) -> list[Tensor]:
        """The graph's last input, if it has one for numbers."""
        if self._vector is None and self._scalars:
            self._vector = self._device.upload(torch.tensor(self._scalars, dtype=torch.float32, device="cpu"))
        return [] if self._vector is None else [self._vector]

    def _unfixed(self, numbers: Sequence[Any]) -> int | None:
        changed = (
            place for place, old in self._fixed if numbers[place] is not old and repr(numbers[place]) != repr(old)
        )
        return next(changed, None)

    def _adopt(self, numbers: tuple[Any, ...], use: NumberUse) -> bool:
        try:
            scalars = [float(evaluate(expression, numbers)) for expression in use.inputs]
            written = [(place, evaluate(expression, numbers)) for place, expression in use.writes]
        except (ArithmeticError, TypeError):  # eager will raise it
            return False
        self.numbers = (object(),) * len(numbers)  # after Ctrl-C below, no call may take the fast path of `bind`
        if scalars != self._scalars:
            self._vector, self._scalars = None, scalars
        self.writes = [(place, new) for place, new in written if repr(new) != repr(numbers[place])]
        self.numbers = numbers
        return True
