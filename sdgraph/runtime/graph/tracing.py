"""Turns a stage into a flat graph of ATen operators, with its weights as inputs."""

from __future__ import annotations

import operator
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from . import graph_json, structure
from .nodes import Info

# Export patches global state while it runs.
EXPORT_LOCK = threading.RLock()
_LARGEST_STORED_LITERAL = 4096


@dataclass
class Trace:
    """Each placeholder's meta has one of `weight`, `literal` or `input`: an index into that list."""

    graph: fx.Graph
    literals: list[Tensor]  # tensors that the forward code made from Python values
    output_strides: list[tuple[int, ...]]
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
                "result": structure.outline_to_json(self.result),
            }
        except TypeError:
            return None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Trace:
        parts = [graph_json.decode(literal, []) for literal in data["literals"]]
        return cls(
            graph_json.load(data["nodes"]),
            [torch.tensor(values, dtype=dtype, device=device) for values, dtype, device in parts],
            [tuple(strides) for strides in data["output_strides"]],
            structure.outline_from_json(data["result"]),
        )


class _Exportable(nn.Module):
    def __init__(self, function: Callable[..., list[Tensor]], modules: list[nn.Module]) -> None:
        super().__init__()
        self.owned = nn.ModuleList(modules)
        self.run = lambda inputs: function(inputs)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.run(inputs))


def trace(
    function: Callable[..., list[Tensor]], example: Sequence[Tensor], modules: list[nn.Module], weights: list[Tensor]
) -> Trace:
    with EXPORT_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exported = torch.export.export(_Exportable(function, modules), tuple(example), strict=False)
        if not all(map(_is_plain, exported.graph.nodes)):
            # Passes rely on values never changing. This is slow, so stock networks are spared it.
            exported = exported.run_decompositions({})
    if any(spec.kind.name != "USER_OUTPUT" for spec in exported.graph_signature.output_specs):
        raise RuntimeError("the stage changes its inputs or buffers in place")
    return _flatten(exported, weights)


def _is_plain(node: fx.Node) -> bool:
    if node.op != "call_function":
        return node.op != "get_attr"
    target = node.target
    return target is operator.getitem or (isinstance(target, torch._ops.OpOverload) and not target._schema.is_mutable)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return (tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)


def _flatten(exported: torch.export.ExportedProgram, weights: list[Tensor]) -> Trace:
    index_of = {_place(weight): index for index, weight in enumerate(weights)}
    stored: dict[Any, Any] = {**exported.state_dict, **exported.constants}
    specs = iter(exported.graph_signature.input_specs)
    graph, copies, literals, inputs = fx.Graph(), dict[fx.Node, fx.Node](), list[Tensor](), 0
    for node in exported.graph.nodes:
        if node.op == "placeholder":
            spec = next(specs)
            if spec.kind.name == "USER_INPUT":
                role, inputs = {"input": inputs}, inputs + 1
            elif not node.users:
                continue
            elif (index := index_of.get(_place(stored[spec.target]))) is not None:
                role = {"weight": index}
            else:
                role = {"literal": len(literals)}
                literals.append(stored[spec.target])
            copy = graph.placeholder(f"p{len(copies)}")
            copy.meta = dict(role)
        elif _is_plain(node):
            copy = graph.node_copy(node, copies.__getitem__)
            copy.meta, copy.type = {}, None
        else:
            raise RuntimeError(f"graph break: {node.target} depends on data or holds a subgraph")
        copies[node] = copy
        if isinstance(value := node.meta.get("val"), Tensor):
            if not all(isinstance(size, int) for size in value.shape):
                raise RuntimeError(f"graph break: the shape that {node.target} returns is data-dependent")
            copy.meta["info"] = Info(tuple(value.shape), value.dtype)
    outputs: Any = next(iter(reversed(exported.graph.nodes))).args[0]
    return Trace(graph, literals, [tuple(output.meta["val"].stride()) for output in outputs])
