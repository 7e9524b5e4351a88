"""A trace as JSON, for the disk cache. It loads 40 times faster than `torch.export.load`, and holds no code."""

import dataclasses
import operator
import sys
from typing import Any

import torch
from torch import fx

from sdgraph.runtime.guards.scalars import ScalarUse
from sdgraph.runtime.passes.nodes import Info
from sdgraph.runtime.signature import JSON_VALUES, OpaqueValueError, TreeSpec, flatten, is_record_class

from .tracing import Trace

_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_LARGEST_LITERAL = 4096


def to_json(trace: Trace) -> dict[str, Any] | None:
    """Return None for a trace that JSON can't hold."""
    if any(literal.numel() > _LARGEST_LITERAL for literal in trace.literals):
        return None
    try:
        return {
            "nodes": graph_to_json(trace.graph),
            "literals": [_encode([literal.tolist(), literal.dtype, literal.device]) for literal in trace.literals],
            "output_strides": trace.output_strides,
            "scalars": dataclasses.asdict(trace.scalars),
            "result": _spec_to_json(trace.result),
            "aliases": trace.aliases,
            "variables": trace.variables,
        }
    except TypeError:
        return None


def from_json(data: dict[str, Any]) -> Trace:
    parts = [_decode(literal, []) for literal in data["literals"]]
    literals = [torch.tensor(values, dtype=dtype, device=device) for values, dtype, device in parts]
    strides, scalars = list(map(tuple, data["output_strides"])), ScalarUse(**data["scalars"])
    result, aliases = _spec_from_json(data["result"]), tuple(data["aliases"])
    return Trace(graph_from_json(data["nodes"]), literals, strides, scalars, result, aliases, data["variables"])


def _encode(value: Any, positions: dict[fx.Node, int] | None = None) -> Any:
    if isinstance(value, fx.Node) and positions is not None:
        return {"node": positions[value]}
    if isinstance(value, (list, tuple)):
        return [_encode(item, positions) for item in value]
    if isinstance(value, _NAMED):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if type(value) in JSON_VALUES:
        return value
    raise TypeError(f"a {type(value).__name__} can't be stored in a graph")


def _decode(data: Any, nodes: list[fx.Node]) -> Any:
    if isinstance(data, list):
        return [_decode(item, nodes) for item in data]
    if not isinstance(data, dict):
        return data
    if "node" in data:
        return nodes[data["node"]]
    if "device" in data:
        return torch.device(data["device"])
    value = getattr(torch, data["torch"])
    if not isinstance(value, _NAMED):
        raise ValueError(f"unknown constant {data}")
    return value


def graph_to_json(graph: fx.Graph) -> list[Any]:
    positions = {node: position for position, node in enumerate(graph.nodes)}
    rows = []
    for node in graph.nodes:
        name = node.op if node.op != "call_function" else "getitem" if node.target is operator.getitem else node.target
        kwargs = {key: _encode(value, positions) for key, value in node.kwargs.items()}
        meta = {key: _encode(value) for key, value in node.meta.items()}
        rows.append([str(name), _encode(node.args, positions), kwargs, meta])
    return rows


def graph_from_json(rows: list[Any]) -> fx.Graph:
    graph, nodes = fx.Graph(), list[fx.Node]()
    for name, args, kwargs, meta in rows:
        if name == "placeholder":
            node = graph.placeholder(f"p{len(nodes)}")
        elif name == "output":
            node = graph.output(tuple(_decode(args[0], nodes)))
        else:
            named = {key: _decode(value, nodes) for key, value in kwargs.items()}
            node = graph.call_function(_operator(name), tuple(_decode(args, nodes)), named)
        node.meta = dict(meta)
        if "info" in meta:
            shape, dtype = _decode(meta["info"], nodes)
            node.meta["info"] = Info(tuple(shape), dtype)
        nodes.append(node)
    return graph


def _operator(name: str) -> Any:
    if name == "getitem":
        return operator.getitem
    namespace, packet, overload = name.split(".")
    target = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if not isinstance(target, torch._ops.OpOverload):
        raise ValueError(f"unknown operator {name}")
    return target


def _spec_to_json(spec: TreeSpec) -> list[Any]:
    if spec[0] == "tensor":
        return list(spec)
    form, kind, names, content = spec
    if isinstance(content, type):
        return ["class", content.__module__, content.__qualname__]
    if form == "value" and isinstance(content, (torch.dtype, torch.device)):
        return [form, _encode(content)]
    if not all(type(value) in JSON_VALUES for value in ([content] if form == "value" else names)):
        raise OpaqueValueError(f"a {kind.__name__} can't be stored")
    if form == "value":
        return [form, content]
    return [form, kind.__module__, kind.__qualname__, names, [_spec_to_json(child) for child in content]]


def _spec_from_json(data: list[Any]) -> TreeSpec:
    if data[0] == "tensor":
        return ("tensor",)
    if data[0] == "value":
        return flatten(_decode(data[1], []), [])
    if data[0] == "class":
        return flatten(getattr(sys.modules[data[1]], data[2]), [])
    form, module, name, names, children = data
    kind = getattr(sys.modules[module], name)  # looked up, never imported
    if not (issubclass(kind, (tuple, list, dict)) or is_record_class(kind)):
        raise OpaqueValueError(f"{name} is not a container")
    return (form, kind, tuple(names), tuple(_spec_from_json(child) for child in children))
