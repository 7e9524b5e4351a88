"""One stage at one input signature: its place on the ladder, and its program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from sdgraph.reporting.report import StageRecord
from sdgraph.runtime.core.program import Program
from sdgraph.runtime.core.stage import Stage
from sdgraph.runtime.graph.structure import Tensors
from sdgraph.runtime.rungs import EAGER, HOST


@contextlib.contextmanager
def graph_mode() -> Iterator[None]:
    # Inference tensors break lazy devices, and can't be refreshed outside inference mode.
    with torch.inference_mode(False), torch.no_grad():
        yield


@dataclass(eq=False)
class Entry:
    stage: Stage
    rungs: list[str]  # the present one, then those below
    record: StageRecord
    program: Program | None = None
    stale: bool = False  # the weights' values have changed
    eager_works: bool = False
    distrusts_cache: bool = False  # its next program is checked whatever the disk cache says
    last_checked: tuple[Tensors, Tensors] | None = None  # inputs and answer, of a program that may miss writes

    @property
    def is_eager(self) -> bool:
        return self.rungs[0] in (EAGER, HOST)

    @property
    def may_miss_writes(self) -> bool:
        return self.stage.device.may_miss_writes or not getattr(self.program, "follows_weights", False)

    def run(self, inputs: Tensors) -> Tensors:
        assert self.program is not None
        with graph_mode():
            return self.program(inputs)

    def run_and_wait(self, inputs: Tensors) -> Tensors:
        outputs = self.run(inputs)
        self.stage.device.synchronize()
        return outputs

    def refresh(self) -> None:
        assert self.program is not None
        with graph_mode():
            self.program.refresh()
        self.stale = False

    def close(self) -> None:
        program, self.program = self.program, None
        self.last_checked = None
        if program is not None:
            with contextlib.suppress(Exception):  # a broken device must not hide the error that broke it
                program.close()
