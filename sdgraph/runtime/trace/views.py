"""Keeps a traced graph free of writes: a write to a view becomes a new value of the tensor that owns the memory."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from sdgraph.runtime.passes.nodes import Info, aten, info

_RESHAPES = (
    *(aten.view, aten._unsafe_view, aten.reshape, aten.view_as, aten.reshape_as, aten.flatten, aten.unflatten),
    *(aten.squeeze, aten.unsqueeze, aten.alias, aten.detach),
)
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_MOST_PARTIAL_WRITES = 256  # in a graph, each of them copies the whole tensor


@dataclass(eq=False)
class SymbolicSize:
    """Holds a SymInt or a SymFloat among a node's arguments, where FX takes no bare one."""

    value: Any


def boxed(arguments: Any) -> Any:
    def box(value: Any) -> Any:
        return SymbolicSize(value) if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)) else value

    return fx.node.map_aggregate(arguments, box)


@dataclass(eq=False)
class Memory:
    """A storage, which a tensor shares with its views."""

    owner: str | None = None  # describes the caller's tensor that it belongs to; writing to that is an error
    is_known: bool = False  # it depends on no input and no weight, so its real values are available
    writes: int = 0


class Value:
    """Knows the graph node that holds a tensor's current value."""

    def __init__(self, node: fx.Node, memory: Memory, base: Value | None = None) -> None:
        """For a view, `base` is the tensor that `node` makes the view of."""
        self.memory, self._base, self._view = memory, base, node
        self._base_node = base and base.node()
        self._node, self._writes = node, memory.writes

    def node(self) -> fx.Node:
        if self._base and self._writes != self.memory.writes:
            self._node, self._writes = self._view_of(self._base.node()), self.memory.writes
        return self._node

    def write(self, new: fx.Node) -> None:
        if self._base:
            if self.memory.writes >= _MOST_PARTIAL_WRITES:
                raise RuntimeError(f"graph break: it fills a tensor in more than {_MOST_PARTIAL_WRITES} pieces")
            self._base.write(self._scattered(self._base.node(), new))
        else:
            self.memory.writes += 1
        self._node, self._writes = new, self.memory.writes

    def _view_of(self, base: fx.Node) -> fx.Node:
        def copy(node: fx.Node) -> fx.Node:
            if node is self._base_node:
                return base
            if node is not self._view and node.meta.get("info"):
                return node
            made = base.graph.node_copy(node, copy)
            if "info" in node.meta:
                made.meta = {"info": Info(info(node).shape, info(base).dtype)}
            return made

        if info(self._view).dtype != info(self._base_node).dtype:
            raise RuntimeError("graph break: a tensor is written to while it is viewed as another type")
        return copy(self._view)

    def _scattered(self, base: fx.Node, new: fx.Node) -> fx.Node:
        """Return a node for `base` after `new` was written into this view of it."""
        view, (shape, dtype) = self._view, info(base)
        target: Any = view.target
        if target in _SCATTERS:
            return _call(base, _SCATTERS[target], base, new, *view.args[1:], **view.kwargs)
        if target is not operator.getitem and target.overloadpacket in _RESHAPES and info(view).dtype == dtype:
            return _call(base, aten.reshape.default, new, shape)
        # For any other view, apply it to the base's indices, which shows where each of its elements comes from.
        size, graph = math.prod(shape), base.graph
        flat = _node(graph, Info((size,), dtype), aten.reshape.default, base, [size])
        long = {"dtype": torch.int64}
        ones = _node(graph, Info((size,), torch.int64), aten.ones_like.default, flat, **long)
        count = _node(graph, info(ones), aten.cumsum.default, ones, 0)
        indices = _node(graph, info(ones), aten.sub.Tensor, count, 1)
        taken = self._view_of(_node(graph, Info(shape, torch.int64), aten.reshape.default, indices, shape))
        return _call(base, aten.reshape.default, _call(flat, aten.index_put.default, flat, [taken], new), shape)


def _call(like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    return _node(like.graph, info(like), target, *args, **kwargs)


def _node(graph: fx.Graph, like: Info, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(target, *boxed((args, kwargs)))
    node.meta["info"] = like
    return node
