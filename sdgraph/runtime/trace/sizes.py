"""A trace with symbolic sizes. It gives the graph for another prompt length without running the module's code again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from sdgraph.runtime.passes.nodes import Info, aten, calls

from .tracing import Trace
from .views import SymbolicSize

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class SymbolicTrace:
    """Make this before the trace, trace on tensors with its `layouts`, and give the result to `finish`.

    torch's ShapeEnv records a guard for whatever the code learns about a size, such as that it equals a weight's.
    """

    def __init__(self, example: Sequence[Tensor]) -> None:
        self.shape_env = ShapeEnv()
        self._forms = list(map(_form, example))
        self._variables = [self._variable(value, index) for index, value in enumerate(_sizes(example))]
        self._symbols = [size.node.expr if isinstance(size, torch.SymInt) else None for size in self._variables]
        self._constants = [None if isinstance(size, torch.SymInt) else size for size in self._variables]
        sizes = iter(self._variables)
        self.layouts = [_layout(tensor.dim(), order, sizes) for tensor, order in zip(example, self._forms, strict=True)]

    def finish(self, trace: Trace) -> None:
        self._trace = trace
        symbolic = [size for size in self._variables if isinstance(size, torch.SymInt)]
        self._guards = self.shape_env.produce_guards_expression(symbolic, ignore_static=False) or "True"

    def accepts(self, inputs: Sequence[Tensor]) -> bool:
        """Whether the module's code would take the same path for these inputs."""
        if list(map(_form, inputs)) != self._forms:
            return False
        pairs = list(zip(_sizes(inputs), self._constants, strict=True))
        if any(size != constant if constant is not None else size < 2 for size, constant in pairs):
            return False
        return self.shape_env.evaluate_guards_expression(self._guards, [size for size, known in pairs if known is None])

    def for_inputs(self, inputs: Sequence[Tensor]) -> Trace:
        """Return the ordinary trace for inputs that `accepts` has accepted."""
        import sympy

        sizes = zip(self._symbols, _sizes(inputs), strict=True)
        values, known = {symbol: sympy.Integer(size) for symbol, size in sizes if symbol is not None}, dict[Any, Any]()

        def concrete(value: Any) -> Any:
            value = value.value if isinstance(value, SymbolicSize) else value
            if not isinstance(value, _SYMBOLIC):
                return value
            expression: Any = value.node._expr
            if expression not in known:
                known[expression] = expression.xreplace(values)
            return value.node.pytype(known[expression])

        old, graph, copies = self._trace, fx.Graph(), dict[fx.Node, fx.Node]()
        for node in old.graph.nodes:
            args, kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda value: copies[value] if isinstance(value, fx.Node) else concrete(value)
            )
            copies[node] = new = graph.create_node(node.op, node.target, args, kwargs, node.name)
            new.meta = dict(node.meta)
            if "info" in node.meta:
                new.meta["info"] = Info(tuple(map(concrete, node.meta["info"].shape)), node.meta["info"].dtype)
        strides = [tuple(map(concrete, output)) for output in old.output_strides]
        return Trace(graph, old.literals, strides, old.scalars, old.result, old.aliases, old.variables)

    @property
    def trace(self) -> Trace:
        return self._trace

    @property
    def is_row_wise(self) -> bool:
        """Whether the graph maps each row of one matrix to a row of another, as an expert's feed-forward layers do."""
        nodes = list(self._trace.graph.nodes)
        if len(self.layouts) != 1 or len(self.layouts[0][0]) != 2 or len(nodes[-1].args[0]) != 1:
            return False
        if self._trace.result[3][0] != ("tensor",):  # the matrix is returned inside a container
            return False
        with_rows = {node for node in nodes if node.meta.get("input") == 0}
        for node in nodes[:-1]:
            if any(
                isinstance(value, SymbolicSize) for value in torch.utils._pytree.tree_leaves((node.args, node.kwargs))
            ):
                return False
            if not with_rows.isdisjoint(node.all_input_nodes):
                is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or calls(node, *_ALSO_POINTWISE)
                is_layer = calls(node, aten.linear.default) and with_rows.isdisjoint(node.all_input_nodes[1:])
                if not (is_pointwise or is_layer) or len(node.meta["info"].shape) != 2:
                    return False
                with_rows.add(node)
        return nodes[-1].args[0][0] in with_rows

    def _variable(self, value: int, index: int) -> Any:
        if value < 2:  # broadcasting and contiguity treat 0 and 1 specially
            return value
        source = ConstantSource(f"size{index}")
        symbol = self.shape_env.create_symbol(value, source, DimDynamic.DYNAMIC)
        return self.shape_env.create_symintnode(symbol, hint=value, source=source)


_ALSO_POINTWISE = (aten.to.dtype, aten.gelu.default, aten.silu.default, aten.dropout.default)


def _form(tensor: Tensor) -> tuple[int, ...] | None:
    """A dense tensor's axes in the order of its memory, outermost first; None for a tensor with gaps or overlaps."""
    order = range(tensor.dim()) if tensor.is_contiguous() else sorted(range(tensor.dim()), key=tensor.stride)[::-1]
    return tuple(order) if tensor.permute(tuple(order)).is_contiguous() else None


def _sizes(tensors: Sequence[Tensor]) -> list[int]:
    """The numbers that decide the tensors' layouts. The strides count only where the sizes don't decide them."""
    return [size for t in tensors for size in (*t.shape, *(t.stride() if _form(t) is None else ()))]


def _layout(rank: int, order: tuple[int, ...] | None, sizes: Any) -> tuple[list[Any], list[Any]]:
    shape = [next(sizes) for _ in range(rank)]
    if order is None:
        return shape, [next(sizes) for _ in range(rank)]
    strides, step = [1] * rank, 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return shape, strides
