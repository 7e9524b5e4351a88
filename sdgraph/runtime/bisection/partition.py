"""Builds a program in which some operators have a workaround, and all the others stay on their backend.

An operator that is decomposed or runs in float32 stays in its graph. One that runs eagerly or on the CPU cuts the graph
into consecutive segments. Each segment gets a program of its own, and `SegmentedProgram` runs those in turn.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from sdgraph.host.disk_cache import digest
from sdgraph.reporting.faults import EAGERLY, ON_HOST, Fault
from sdgraph.runtime.backends.device_graph import UnrecordedGraph
from sdgraph.runtime.lowering import LoopInvariants
from sdgraph.runtime.passes.nodes import aten, info, insert
from sdgraph.runtime.program import Program, as_program, copy_with_strides
from sdgraph.runtime.signature import ScalarBinding, Tensors
from sdgraph.runtime.specialization import Backend, Specialization
from sdgraph.runtime.trace.tracing import Trace
from sdgraph.runtime.trace.work import multiplications_in

from .graphs import Subgraph, evaluate, extract, is_operator, outputs_of, patterns_of
from .rewrites import rewritten


class SubgraphSpecialization(Specialization):
    """Presents a part of a stage's trace to a backend as if it were the whole stage. It reads the stage's weights."""

    def __init__(self, stage: Specialization, trace: Trace, invariants: Sequence[int] = (), lowered: Any = None):
        """`invariants` are the indices of its loop-invariant inputs. `lowered` is a dict to keep lowered graphs in."""
        vars(self).update(vars(stage))  # a shallow copy of the stage, in which the following are replaced
        self._trace, self._lowered = trace, {} if lowered is None else lowered
        self._subgraph, self.invariants = trace, LoopInvariants(invariants, stage.invariants.are_compared)
        self.scalars = ScalarBinding(
            (), set(), self.device.upload
        )  # the stage's vector of Python floats is an input here
        self.arithmetic = self.bound = self.on_lower = self._clone = None

    def trace(self, example: Tensors) -> Trace:
        return self._subgraph

    def run_eagerly(self, inputs: Tensors, on_host: bool = False, may_autocast: bool = True) -> list[Tensor]:
        device = self.device.weight_device if self.device.placement.traces_on_host else None
        place = torch.device("cpu") if on_host else device
        return evaluate(self._subgraph, outputs_of(self._subgraph.graph), inputs, self.weights.tensors(), place)


@dataclass
class Segment:
    workaround: str | None  # EAGERLY, ON_HOST, or None for a segment on the backend
    subgraph: Subgraph
    last_reads: list[fx.Node] = field(default_factory=list)  # its inputs that no later segment needs
    lowered: dict[Hashable, Any] = field(default_factory=dict)  # its lowered graphs, which sibling blocks reuse


class Partition:
    """A trace with workarounds for some faults, cut into segments. It holds no weights, so sibling blocks share it."""

    def __init__(self, trace: Trace, faults: Sequence[Fault], device: torch.device) -> None:
        self._faults = faults
        self.applied: dict[Fault, fx.Node] = {}  # the faults that match a node, each with the first such node
        graph = rewritten(trace.graph, self._workaround_of, device)
        _give_each_output_a_node(graph)
        trace = replace(trace, graph=graph)
        self.inputs = {node: node.meta["input"] for node in graph.nodes if "input" in node.meta}
        self.outputs = outputs_of(graph)
        operators = list(filter(is_operator, graph.nodes))  # on fx's own iterator, groupby would never end
        runs = itertools.groupby(operators, self._workaround_off_the_backend)
        self.segments = [Segment(workaround, extract(trace, list(nodes))) for workaround, nodes in runs]
        last_readers = {node: segment for segment in self.segments for node in segment.subgraph.inputs}
        for node, segment in last_readers.items():
            segment.last_reads += [] if node in self.outputs else [node]
        moved = sum(multiplications_in(one.subgraph.trace.graph) for one in self.segments if one.workaround)
        self.share_on_backend = round(1 - moved / max(multiplications_in(graph), 1), 4)

    def _workaround_of(self, node: fx.Node) -> str | None:
        patterns = patterns_of(node) if self._faults else ()
        if fault := next((fault for fault in reversed(self._faults) if fault.pattern in patterns), None):
            self.applied.setdefault(fault, node)
        return fault.workaround if fault else None

    def _workaround_off_the_backend(self, node: fx.Node) -> str | None:
        return workaround if (workaround := self._workaround_of(node)) in (EAGERLY, ON_HOST) else None


def _give_each_output_a_node(graph: fx.Graph) -> None:
    """Clone each output that is an input, a weight or a repeat. Then every output is some segment's own tensor."""
    output, results = next(iter(reversed(graph.nodes))), list[fx.Node]()
    for node in outputs_of(graph):
        needs_copy = node.op == "placeholder" or node in results
        results.append(insert(output, aten.clone.default, node, like=info(node)) if needs_copy else node)
    output.args = (tuple(results),)


class SegmentedProgram(Program):
    def __init__(self, partition: Partition, backend: Backend, stage: Specialization, example: Tensors) -> None:
        self._partition, self._scalars, self._programs = partition, stage.scalars, list[Program]()

        def build_and_run(index: int, inputs: Tensors) -> Tensors:
            self._programs.append(program := self._build(partition.segments[index], backend, stage, inputs))
            return program(inputs)

        try:
            self._run(example, build_and_run)  # each segment's example inputs come from the segments before it
        except BaseException:
            self.close()
            raise
        fingerprints = [program.fingerprint for program in self._programs]
        self.fingerprint = digest(fingerprints) if all(fingerprints) else ""
        self.follows_weights = all(program.follows_weights for program in self._programs)
        self.captured_share = partition.share_on_backend
        operators = sum(program.facts.get("operators", 0) for program in self._programs)
        self.facts = {"operators": operators, "segments": len(self._programs)}

    def _build(self, segment: Segment, backend: Backend, stage: Specialization, example: Tensors) -> Program:
        stage_inputs = [self._partition.inputs.get(node) for node in segment.subgraph.inputs]
        invariants = [index for index, source in enumerate(stage_inputs) if source in stage.invariants.indices]
        part = SubgraphSpecialization(stage, segment.subgraph.trace, invariants, segment.lowered)
        if segment.workaround == ON_HOST:
            return _OnHost(part)
        if segment.workaround == EAGERLY:
            return UnrecordedGraph(stage.device, part.lower(example, copies_weights=False))
        program = as_program(backend.build(part, example))
        stage.arithmetic = part.arithmetic or stage.arithmetic  # the check must allow for any segment's int16 products
        part.bound = None  # only the program may keep the prepacked weights alive
        return program

    def _run(self, inputs: Tensors, run_segment: Callable[[int, Tensors], Tensors]) -> Tensors:
        given = [*inputs, *self._scalars.graph_inputs()]
        values = {node: given[index] for node, index in self._partition.inputs.items()}
        for index, segment in enumerate(self._partition.segments):
            results = run_segment(index, [values[node] for node in segment.subgraph.inputs])
            values.update(zip(segment.subgraph.outputs, results, strict=True))
            for node in segment.last_reads:
                del values[node]
        return [values[node] for node in self._partition.outputs]

    def __call__(self, inputs: Tensors) -> Tensors:
        return self._run(inputs, lambda index, given: self._programs[index](given))

    def run_unrecorded(self, inputs: Tensors) -> Tensors | None:
        unrecorded = []

        def run_segment(index: int, given: Tensors) -> Tensors:
            results = self._programs[index].run_unrecorded(given)
            unrecorded.append(results is not None)
            return self._programs[index](given) if results is None else results

        outputs = self._run(inputs, run_segment)
        return outputs if any(unrecorded) else None

    def refresh(self) -> None:
        for program in self._programs:
            program.refresh()

    def close(self) -> None:
        for program in self._programs:
            with contextlib.suppress(Exception):  # on a broken device, the others must still be closed
                program.close()
        super().close()


class _OnHost(Program):
    """Copies a segment's inputs and weights to the CPU on every call, and its outputs back."""

    follows_weights = True

    def __init__(self, part: SubgraphSpecialization) -> None:
        self._part, self._trace = part, part.trace(())
        self.fingerprint = digest(self._trace.graph.python_code("self").src)

    def __call__(self, inputs: Tensors) -> Tensors:
        device, results = self._part.device, self._part.run_eagerly(inputs, on_host=True)
        outputs = map(copy_with_strides, results, self._trace.output_strides)
        return [
            output.to(device.torch_device)
            if "on_accelerator" in node.meta or device.placement.traces_on_host
            else output
            for node, output in zip(outputs_of(self._trace.graph), outputs, strict=True)
        ]


class BackendWithWorkarounds:
    """Stands in for a backend, for one trace."""

    def __init__(self, backend: Backend, partition: Partition) -> None:
        self.name, self._backend, self._partition = backend.name, backend, partition

    def build(self, specialization: Specialization, example: Tensors) -> Program:
        trace = specialization.trace(example)  # this also sets `result_spec`, the nesting of the outputs
        if specialization.on_lower:
            specialization.on_lower(trace)
        specialization.runs_trace = True
        return SegmentedProgram(self._partition, self._backend, specialization, example)
