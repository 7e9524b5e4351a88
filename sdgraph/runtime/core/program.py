"""What a backend is. Policy (keys, checks, retries, eviction, logs) is the runner's alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from sdgraph.runtime.graph.structure import Tensors

from .lowering import Lowered
from .stage import Stage


class Program(Protocol):
    """A program may also have these:

    `fingerprint` lets its verdict be cached; `facts` is a dict for the report; `follows_weights` says that
    `refresh` can't miss a change, so that no new check is needed; `run_unrecorded` launches a recording's kernels
    one by one, on the present weights.
    """

    def __call__(self, inputs: Tensors) -> Tensors:
        """The caller owns the result. It doesn't wait for the device."""

    def refresh(self) -> None:
        """The weights' values changed; their addresses did not."""

    def close(self) -> None: ...


class Backend(Protocol):
    """One is made per runner and device, as `factory(device)`."""

    name: str

    def build(self, stage: Stage, example: Tensors) -> Program:
        """Do all compiling, or raise."""


class LoweredProgram:
    """Runs a lowered stage. `main` stands in for its main graph, such as a compiled copy of it."""

    def __init__(self, lowered: Lowered, main: Callable[..., Tensors] | None = None) -> None:
        self.lowered, self._main = lowered, main or lowered.main.forward
        self.fingerprint, self.follows_weights = lowered.fingerprint, True
        self.facts: dict[str, object] = dict(lowered.facts)

    def __call__(self, inputs: Tensors) -> Tensors:
        arguments = self.lowered.arguments(inputs)
        return self.lowered.own(self._main(*self.lowered.constants, *arguments), arguments)

    def refresh(self) -> None:
        self.lowered.refresh()

    def close(self) -> None:
        del self.lowered, self._main
