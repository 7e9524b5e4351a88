"""Turns a stage into a flat graph of ATen operators, with its weights as inputs."""

from __future__ import annotations

import dataclasses
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from sdgraph.diagnosis.matcher import is_out_of_memory, needs_new_process

from . import graph_json, structure
from .edits import SideEffectError
from .numbers import NumberUse
from .plan import is_random
from .python_calls import PythonCalls
from .tracer import Tracer

_MACHINERY = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
_LARGEST_STORED_LITERAL = 4096


class TraceError(RuntimeError):
    pass


@dataclass
class Trace:
    """Each placeholder's meta has one of `weight`, `literal` or `input`: an index into that list."""

    graph: fx.Graph
    literals: list[Tensor]  # tensors that the forward code made from Python values
    output_strides: list[tuple[int, ...]]
    numbers: NumberUse
    result: structure.Outline = ()

    def to_json(self) -> dict[str, Any] | None:
        """Return None for a graph that JSON can't hold."""
        if any(literal.numel() > _LARGEST_STORED_LITERAL for literal in self.literals):
            return None
        try:
            return {
                "nodes": graph_json.dump(self.graph),
                "literals": [graph_json.encode([t.tolist(), t.dtype, t.device]) for t in self.literals],
                "output_strides": self.output_strides,
                "numbers": dataclasses.asdict(self.numbers),
                "result": structure.outline_to_json(self.result),
            }
        except TypeError:
            return None

    def has_graph_of(self, other: Trace) -> bool:
        """Whether they differ only in what they do with numbers on the host."""
        forms = [
            (trace.result, trace.output_strides, [(n.format_node(), n.meta) for n in trace.graph.nodes])
            for trace in (self, other)
        ]
        return forms[0] == forms[1] and all(map(torch.equal, self.literals, other.literals))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Trace:
        parts = [graph_json.decode(literal, []) for literal in data["literals"]]
        return cls(
            graph_json.load(data["nodes"]),
            [torch.tensor(values, dtype=dtype, device=device) for values, dtype, device in parts],
            [tuple(strides) for strides in data["output_strides"]],
            NumberUse(**data["numbers"]),
            structure.outline_from_json(data["result"]),
        )


def trace(
    tracer: Tracer, run: Callable[[], list[Tensor]], inputs: list[Tensor], use: NumberUse, device: torch.device
) -> Trace:
    """`run` works on `inputs`, on the tracer's weights, and on numbers that report to `use`."""
    for place, tensor in enumerate(inputs):
        tracer.add_input(tensor, place)
    calls = PythonCalls(tracer, use, len(inputs), device)
    try:
        with torch._C._AutoDispatchBelowAutograd(), tracer, calls:
            outputs = run()
        nodes = tuple(tracer.value(output).node() for output in outputs)
    except (SideEffectError, structure.OpaqueValueError):
        raise
    except Exception as error:
        if is_out_of_memory(error) or needs_new_process(error):
            raise
        raise TraceError(_explained(error)) from error
    calls.finish()
    graph = tracer.graph
    graph.output(nodes)
    for node in reversed(graph.nodes):
        if not (node.users or node.op == "output" or "input" in node.meta or is_random(node)):
            graph.erase_node(node)
    return Trace(graph, tracer.literals, [tuple(output.stride()) for output in outputs], use)


def _explained(error: Exception) -> str:
    """One line, which ends with the last line of code that is neither torch's nor ours."""
    text = "".join(str(error).strip().splitlines()[:1])[:200]
    text = text if text.startswith("graph break") else f"graph break: {type(error).__name__}: {text}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_MACHINERY)]
    if not frames:
        return text
    return f"{text}, at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}: {(frames[-1].line or '')[:100]}"
