"""A stage and the program that was built from it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from sdgraph.runtime.core import aside
from sdgraph.runtime.core.call import Call
from sdgraph.runtime.core.device import graph_mode
from sdgraph.runtime.core.program import Program
from sdgraph.runtime.core.stage import Stage
from sdgraph.runtime.graph import edits, structure
from sdgraph.runtime.graph.structure import Tensors

from .rounding import RoundingGuard


@dataclass
class Account:
    """What a capture cost, and how much use it has had."""

    seconds: float = 0.0
    seconds_a_run: float = 0.0
    replays: int = 0


class Capture:
    def __init__(self, stage: Stage, program: Program) -> None:
        self.program: Program | None = program
        self.stage, self.account = stage, Account()
        self.result: structure.Outline = ()
        self.arithmetic = ""
        self.check = "unchecked"
        self.error: float | None = None
        self.rounding: RoundingGuard | None = None  # if the program multiplies in fewer bits than its tensors have
        self.last_checked: tuple[Tensors, Tensors] | None = None  # inputs and answer, if it may miss writes

    @property
    def is_stale(self) -> bool:
        return self.stage.weights.have_changed

    @property
    def may_miss_writes(self) -> bool:
        return self.stage.device.may_miss_writes or not getattr(self.program, "follows_weights", False)

    def run(self, inputs: Tensors) -> Tensors:
        assert self.program is not None
        with graph_mode():
            return self.program(inputs)

    def run_and_wait(self, inputs: Tensors) -> Tensors:
        device = self.stage.device
        # A device's graphs share their working memory.
        with device.lock if aside.is_aside() and not device.is_host else contextlib.nullcontext():
            outputs = self.run(inputs)
        device.synchronize()
        return outputs

    def answer(self, call: Call, outputs: Tensors) -> Any:
        """Return the call's result, and leave in the caller's objects what the call would have."""
        if self.stage.device.weights_on_host and all(tensor.is_cpu for tensor in call.inputs):
            outputs = [tensor.cpu() for tensor in outputs]
        result, made = structure.rebuild(self.result, iter(outputs))
        edits.apply(made, call.loose.containers)
        for place, number in self.stage.binding.writes:
            call.source.watch.scan.number_slots[place].set(number)
        return result

    def refresh(self) -> None:
        assert self.program is not None
        versions = self.stage.weights.versions()
        with graph_mode():
            self.program.refresh()
        self.stage.weights.seen_versions = versions

    def close(self) -> None:
        program, self.program = self.program, None
        self.last_checked = None
        if program is not None:
            with contextlib.suppress(Exception):  # a broken device must not hide the error that broke it
                program.close()
