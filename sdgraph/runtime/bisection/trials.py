"""A trial builds some of a graph's operators on the failing backend, runs them, and says whether that failed too."""

import contextlib
import time
import traceback
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from sdgraph._errors import DeviceLostError
from sdgraph._float32 import HALF_TYPES, widen
from sdgraph.diagnosis.matcher import is_out_of_memory, needs_new_process
from sdgraph.quantized.operators import Unrounded
from sdgraph.reporting.events import Event, TrialEnded, TrialStarted
from sdgraph.reporting.faults import MISCOMPUTES, RAISES, Failure, Fault
from sdgraph.reporting.report import summarise
from sdgraph.runtime import background
from sdgraph.runtime.check import MismatchError, perturbed, relative_errors
from sdgraph.runtime.guards.scalars import ScalarUse
from sdgraph.runtime.passes.nodes import Info, aten, info
from sdgraph.runtime.program import graph_mode
from sdgraph.runtime.signature import Tensors
from sdgraph.runtime.specialization import Backend, Specialization
from sdgraph.runtime.trace.tracing import Trace

from .graphs import evaluate, extract, outputs_of, random_like
from .partition import Partition, SegmentedProgram, SubgraphSpecialization

SIMPLEST_OPERATORS = (aten.add.Tensor, aten.mul.Tensor)  # two, since one of them may be the operator at fault
_LONGEST_DETAILS = 8000  # characters
_EPSILONS_OF_ROUNDING = 2  # in half precision, an error of this size is never a fault


class OutOfTimeError(Exception):
    pass


class Trials:
    """The trials of one bisection.

    If `real_inputs` of the stage are given, each trial gets the values that its operators have for those inputs, and
    its results are compared with eager's. Otherwise it gets random values, and only has to finish without an error.
    """

    def __init__(
        self,
        stage: Specialization,
        backend: Backend,
        trace: Trace,
        seconds: float,
        send: Callable[[Event], None],
        real_inputs: Tensors | None = None,
        earlier_outcomes: Sequence[Failure | None] = (),
    ) -> None:
        """`earlier_outcomes` are those of the first trials, if a process that has since crashed has run them."""
        self.trace, self.device, self.count = trace, stage.device, 0
        self._stage, self._backend, self._send, self._real_inputs = stage, backend, send, real_inputs
        self._deadline, self._earlier_outcomes = time.monotonic() + seconds, earlier_outcomes
        # Where eager computes the reference. For Gaudi and the lazy devices, which are traced on the CPU, it is there.
        self._reference_device = torch.device("cpu") if self.device.placement.traces_on_host else None

    def failure_of(self, nodes: Sequence[fx.Node], faults: Sequence[Fault], compares: bool = False) -> Failure | None:
        """Try these operators, with the workarounds of `faults`. With `compares`, even random values are compared."""

        def attempt() -> Failure | None:
            subgraph = extract(self.trace, nodes)
            inputs = self._values_of(subgraph.inputs)
            return self._build_and_run(subgraph.trace, inputs, faults, compares or self._real_inputs is not None)

        return self._counted(len(nodes), attempt)

    def failure_of_one_operator(self, operator: torch._ops.OpOverload, dtype: torch.dtype) -> Failure | None:
        """Try an operator of two small matrices, which has nothing to do with the stage's graph."""
        graph = fx.Graph()
        x, like = graph.placeholder("x"), {"info": Info((4, 4), dtype)}
        result = graph.call_function(operator, (x, x))
        graph.output((result,))
        x.meta, result.meta = {"input": 0, **like}, dict(like)
        values = torch.arange(16.0, dtype=dtype).view(4, 4).to(self.device.weight_device)
        return self._counted(
            1, lambda: self._build_and_run(Trace(graph, [], [(4, 1)], ScalarUse()), [values], (), True)
        )

    def _counted(self, size: int, attempt: Callable[[], Failure | None]) -> Failure | None:
        self.count += 1
        if self.count <= len(self._earlier_outcomes):
            return self._earlier_outcomes[self.count - 1]
        background.stop_if_abandoned()
        if time.monotonic() > self._deadline:
            raise OutOfTimeError
        self._send(TrialStarted(size))
        with graph_mode():
            failure = attempt()
        self._send(TrialEnded(failure))
        return failure

    def _values_of(self, nodes: Sequence[fx.Node]) -> list[Tensor]:
        if self._real_inputs is not None:
            inputs = [*self._real_inputs, *self._stage.scalars.graph_inputs()]
            return evaluate(self.trace, nodes, inputs, self._stage.weights.tensors(), self._reference_device)
        generator = torch.Generator().manual_seed(0)
        values = [(random_like(info(node), "offloaded" in node.meta, generator), node.meta) for node in nodes]
        return [value.to(self.device.torch_device) if "on_accelerator" in meta else value for value, meta in values]

    def _build_and_run(self, trace: Trace, inputs: Tensors, faults: Sequence[Fault], compares: bool) -> Failure | None:
        stage, device = SubgraphSpecialization(self._stage, trace), self.device
        partition = Partition(trace, faults, device.torch_device)
        example = list(map(perturbed, inputs)) if compares else inputs  # a backend may bake these into its program
        # A device reports an error late, at the next wait. So each trial begins and ends with a wait of its own.
        device.synchronize()
        try:
            with contextlib.closing(SegmentedProgram(partition, self._backend, stage, example)) as program:
                outputs = program(inputs)
                device.synchronize()
                outputs = [output.cpu() for output in outputs]
        except Exception as error:
            if is_out_of_memory(error) or needs_new_process(error):
                raise
            if not device.still_works():
                raise DeviceLostError(summarise(error)) from error
            traceback.clear_frames(error.__traceback__)
            return Failure(RAISES, summarise(error), str(error)[:_LONGEST_DETAILS])
        return self._compare(trace, inputs, outputs, stage) if compares else None

    def _compare(self, trace: Trace, inputs: Tensors, outputs: Tensors, stage: Specialization) -> Failure | None:
        """Compare with eager, using the tolerances of the distance test in check.py."""
        nodes, weights = outputs_of(trace.graph), stage.weights.tensors()
        expected = evaluate(trace, nodes, inputs, weights, self._reference_device)
        if [(one.shape, one.dtype) for one in outputs] != [(one.shape, one.dtype) for one in expected]:
            return Failure(MISCOMPUTES, "an output has another shape or type than eager's")
        of_int16_products = stage.arithmetic.tolerance if stage.arithmetic else 0
        limit = max(self.device.float32_tolerance, of_int16_products)
        limits, types = [limit] * len(nodes), {info(node).dtype for node in trace.graph.nodes if "info" in node.meta}
        if epsilon := max((torch.finfo(dtype).eps for dtype in types.intersection(HALF_TYPES)), default=0):
            with Unrounded():  # computes in float32, whatever the types
                exact = evaluate(trace, nodes, widen(inputs), weights, self._reference_device)
            allowed = [self.device.rounding_allowance * error for error in relative_errors(expected, exact)]
            expected, limits = (
                exact,
                [max(error, _EPSILONS_OF_ROUNDING * epsilon, of_int16_products) for error in allowed],
            )
        for error, limit in zip(relative_errors(outputs, expected), limits, strict=True):
            if not error <= limit:
                distance = f"relative error {error:.2g}, limit {limit:.2g}"
                return Failure(MISCOMPUTES, summarise(MismatchError(f"the output differs from eager: {distance}")))
        return None
