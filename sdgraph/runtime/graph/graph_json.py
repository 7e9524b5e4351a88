"""A graph as JSON. It loads 40 times faster than `torch.export.load`, and holds no code."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from .nodes import Info

_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def encode(value: Any, positions: dict[fx.Node, int] | None = None) -> Any:
    if isinstance(value, fx.Node) and positions is not None:
        return {"node": positions[value]}
    if isinstance(value, (list, tuple)):
        return [encode(item, positions) for item in value]
    if isinstance(value, _NAMED):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"a {type(value).__name__} can't be stored in a graph")


def decode(data: Any, nodes: list[fx.Node]) -> Any:
    if isinstance(data, list):
        return [decode(item, nodes) for item in data]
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


def dump(graph: fx.Graph) -> list[Any]:
    positions = {node: position for position, node in enumerate(graph.nodes)}
    rows = []
    for node in graph.nodes:
        name = node.op if node.op != "call_function" else "getitem" if node.target is operator.getitem else node.target
        kwargs = {key: encode(value, positions) for key, value in node.kwargs.items()}
        meta = {key: encode(value) for key, value in node.meta.items()}
        rows.append([str(name), encode(node.args, positions), kwargs, meta])
    return rows


def load(rows: list[Any]) -> fx.Graph:
    graph, nodes = fx.Graph(), list[fx.Node]()
    for name, args, kwargs, meta in rows:
        if name == "placeholder":
            node = graph.placeholder(f"p{len(nodes)}")
        elif name == "output":
            node = graph.output(tuple(decode(args[0], nodes)))
        else:
            named = {key: decode(value, nodes) for key, value in kwargs.items()}
            node = graph.call_function(_operator(name), tuple(decode(args, nodes)), named)
        node.meta = dict(meta)
        if "info" in meta:
            shape, dtype = decode(meta["info"], nodes)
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
