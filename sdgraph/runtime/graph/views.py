"""Keeps a traced graph free of writes: a write to a view becomes a new value of the tensor that owns the memory."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .nodes import Info, aten, info

_RESHAPES = (
    *(aten.view, aten._unsafe_view, aten.reshape, aten.view_as, aten.reshape_as, aten.flatten, aten.unflatten),
    *(aten.squeeze, aten.unsqueeze, aten.alias, aten.detach),
)
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


@dataclass(eq=False)
class Memory:
    owner: str | None = None  # named if it is the caller's, and so may not be written to
    is_known: bool = False  # it depends on no input and no weight, so its real values are at hand
    writes: int = 0


class Value:
    """One tensor's place in the graph."""

    def __init__(self, node: fx.Node, memory: Memory, base: Value | None = None) -> None:
        """A view has a `base`, which is among the arguments of `node`, or of the call that `node` is an item of."""
        self.memory, self._base, self._view = memory, base, node
        self._base_node = base and base.node()
        self._node, self._writes = node, memory.writes

    def node(self) -> fx.Node:
        if self._base and self._writes != self.memory.writes:
            self._node, self._writes = self._view_of(self._base.node()), self.memory.writes
        return self._node

    def write(self, new: fx.Node) -> None:
        if self._base:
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
        """The base, with `new` in this view's place."""
        view, (shape, dtype) = self._view, info(base)
        target: Any = view.target
        if target in _SCATTERS:
            return _call(base, _SCATTERS[target], base, new, *view.args[1:], **view.kwargs)
        if target is not operator.getitem and target.overloadpacket in _RESHAPES and info(view).dtype == dtype:
            return _call(base, aten.reshape.default, new, shape)
        # Any other view: see where it takes each element from.
        size, graph = math.prod(shape), base.graph
        flat = _node(graph, Info((size,), dtype), aten.reshape.default, base, [size])
        long = {"dtype": torch.int64}
        ones = _node(graph, Info((size,), torch.int64), aten.ones_like.default, flat, **long)
        count = _node(graph, info(ones), aten.cumsum.default, ones, 0)
        places = _node(graph, info(ones), aten.sub.Tensor, count, 1)
        taken = self._view_of(_node(graph, Info(shape, torch.int64), aten.reshape.default, places, shape))
        return _call(base, aten.reshape.default, _call(flat, aten.index_put.default, flat, [taken], new), shape)


def _call(like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    return _node(like.graph, info(like), target, *args, **kwargs)


def _node(graph: fx.Graph, like: Info, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(target, args, kwargs)
    node.meta["info"] = like
    return node
