"""Turns a module's call into a flat graph of ATen operators, with the weights as inputs."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from sdgraph.diagnosis.matcher import is_out_of_memory, needs_new_process
from sdgraph.runtime.guards.scalars import ScalarUse, SymbolicFloat, real_value
from sdgraph.runtime.guards.trusted_globals import Variables
from sdgraph.runtime.guards.unread import OptionReadError
from sdgraph.runtime.passes.nodes import Info
from sdgraph.runtime.passes.plan import is_random
from sdgraph.runtime.signature import OpaqueValueError, SideEffectError, TreeSpec

from .tracer import Tracer

_FRAMEWORK_FOLDERS = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
_METHOD_FORMS = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
_ARITHMETIC = {form.format(name) for name in ("add", "sub", "mul", "div", "truediv") for form in _METHOD_FORMS}
_CONVERSIONS = ("array", "bool", "int", "float", "index", "repr")
_READS = {"item", "tolist", "numpy", "data_ptr", *(f"__{name}__" for name in _CONVERSIONS)}
_SCALAR_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOST_SCALARS = 1 << 20


class TraceError(RuntimeError):
    pass


@dataclass
class Trace:
    """Each placeholder's meta has one of `weight`, `literal` or `input`: an index into that list."""

    graph: fx.Graph
    literals: list[Tensor]  # the tensors that are neither weights nor inputs, such as a result of `torch.tensor`
    output_strides: list[tuple[int, ...]]
    scalars: ScalarUse
    result: TreeSpec = ()
    aliases: tuple[int, ...] = ()  # see `Specialization.output_aliases`
    variables: Variables = field(default_factory=dict)  # the globals of trusted packages that it depends on

    def outside_literals(self) -> list[int]:
        """The indices of the literals that the traced code found somewhere, and did not make itself."""
        return [node.meta["literal"] for node in self.graph.nodes if node.meta.get("shared")]

    def has_graph_of(self, other: Trace) -> bool:
        """Whether the two traces differ only in their guards, and in what the host computes from floats."""
        forms = [
            (trace.result, trace.aliases, trace.output_strides, [(n.format_node(), n.meta) for n in trace.graph.nodes])
            for trace in (self, other)
        ]
        return forms[0] == forms[1] and all(map(torch.equal, self.literals, other.literals))


def trace(
    tracer: Tracer,
    run: Callable[[], list[Tensor]],
    inputs: list[Tensor],
    use: ScalarUse,
    device: torch.device,
    weight_count: int = 0,
) -> Trace:
    """Record `run`, which works on the fake `inputs`, on the tracer's weights, and on floats that report to `use`.

    The last `weight_count` inputs are offloaded weights.
    """
    for index, tensor in enumerate(inputs):
        tracer.add_input(tensor, index, is_weight=index >= len(inputs) - weight_count)
    calls = ScalarMode(tracer, use, len(inputs), device)
    try:
        with torch._C._AutoDispatchBelowAutograd(), tracer, calls:
            outputs = run()
        nodes = tuple(tracer.value(output).node() for output in outputs)
    except (SideEffectError, OpaqueValueError, OptionReadError):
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
    """Describe an error in one line, which ends with the innermost line of code outside torch and this runtime."""
    text = "".join(str(error).strip().splitlines()[:1])[:200]
    text = text if text.startswith("graph break") else f"graph break: {type(error).__name__}: {text}"
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if not frame.filename.startswith(_FRAMEWORK_FOLDERS)]
    if not frames:
        return text
    return f"{text}, at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}: {(frames[-1].line or '')[:100]}"


class ScalarMode(TorchFunctionMode):
    """Turns each SymbolicFloat that meets a tensor into an element of one vector, which is the graph's last input.

    It also stops the trace when the code reads a tensor's value in Python.
    """

    def __init__(self, tracer: Tracer, use: ScalarUse, input_index: int, device: torch.device) -> None:
        super().__init__()
        self._tracer, self._use = tracer, use
        self._vector = tracer.fake(torch.empty(_MOST_SCALARS, dtype=torch.float32, device="meta"), device)
        self._node = tracer.add_input(self._vector, input_index)

    def finish(self) -> None:
        self._node.meta["info"] = Info((len(self._use.inputs),), torch.float32)
        if not self._use.inputs:
            self._tracer.graph.erase_node(self._node)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS and not self._tracer.value(args[0]).memory.is_known:
            raise RuntimeError(f"graph break: {name.strip('_')}() reads a tensor's value, which is data-dependent")
        if name in _ARITHMETIC and len(args) == 2 and not kwargs:
            args = (self._as_input(*args), self._as_input(*args[::-1]))
        if name != "__get__" and _has_scalars([args, list(kwargs.values())]):
            args, kwargs = fx.node.map_aggregate((args, kwargs), real_value)
        if self._tracer.has_subclass_weights and types and all(map(_only_keeps_its_class, types)):
            with torch._C.DisableTorchFunctionSubclass():  # a fake tensor can't be given that class
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _as_input(self, scalar: Any, other: Any) -> Any:
        """Return the element that stands for `scalar`, unless a tensor would change the result's type or precision."""
        if type(scalar) is not SymbolicFloat or not isinstance(other, Tensor):
            return scalar
        if other.dtype not in _SCALAR_TYPES or other.device != self._vector.device or not other.dim():
            return scalar
        self._use.inputs.append(scalar.expression)
        return self._vector[len(self._use.inputs) - 1]


def _only_keeps_its_class(kind: Any) -> bool:
    """Whether a subclass has torch's default `__torch_function__`, which only gives each result the same class."""
    return getattr(kind.__torch_function__, "__func__", None) is vars(Tensor)["__torch_function__"].__func__


def _has_scalars(value: Any) -> bool:
    return any(map(_has_scalars, value)) if type(value) in (list, tuple) else type(value) is SymbolicFloat
