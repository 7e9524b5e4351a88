"""The untouched module's answer to one call, which programs are checked against."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from sdgraph.diagnosis.matcher import is_out_of_memory
from sdgraph.runtime.core import verify
from sdgraph.runtime.core.stage import Stage
from sdgraph.runtime.graph import structure
from sdgraph.runtime.graph.structure import Tensors


class EagerCall:
    """It is computed at most once, however many rungs are tried."""

    def __init__(self, stage: Stage, inputs: Tensors) -> None:
        self._stage, self.inputs = stage, inputs
        self.results: list[Any] = []  # empty until eager has answered
        self.failure: Exception | None = None

    def expected(self) -> list[Tensor] | None:
        """Return None if there is no memory to run eagerly."""
        if self.failure is not None and is_out_of_memory(self.failure):
            return None
        if not self.results:
            try:
                self._run()
            except Exception as error:
                if self.results:
                    raise
                self.failure = error
                if not is_out_of_memory(error):
                    raise
                error.__traceback__ = None  # its frames hold the tensors that did fit
                return None
        outputs: list[Tensor] = []
        self._stage.result = structure.flatten(self.results[0], outputs)
        return outputs

    def _run(self) -> None:
        stage, watch = self._stage, self._stage.source.watch
        on_host = stage.device.weights_on_host
        inputs = [tensor.cpu() for tensor in self.inputs] if on_host else self.inputs
        before, random_state = [tensor.clone() for tensor in inputs], stage.device.random_state()
        with stage.source.on_host() if on_host else contextlib.nullcontext():
            result = stage.call_plain(inputs, on_host)
        stage.device.synchronize()
        self.results.append(result)
        if not verify.are_identical(before, inputs) or watch.weights_were_written():
            raise verify.ImpureStageError("the stage changes its inputs or buffers in place")
        if not torch.equal(random_state, stage.device.random_state()):
            raise verify.ImpureStageError("the stage draws random numbers")
