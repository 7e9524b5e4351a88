"""Counts the multiplications of matrix products, convolutions and attention, for the report's `captured_share`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from sdgraph.runtime.passes.nodes import info

_LEFT_OPERAND = dict.fromkeys(("linear", "int8_linear", "matmul", "mm", "bmm", "_int_mm", "_scaled_mm"), 0)
_LEFT_OPERAND |= {"addmm": 1, "baddbmm": 1}


def multiplications_in(graph: fx.Graph) -> int:
    return sum(map(multiplications_of, graph.nodes))


def multiplications_of(node: fx.Node) -> int:
    is_operator = hasattr(node.target, "overloadpacket") and "info" in node.meta
    return _count(node.target, node.args, node, lambda operand: info(operand).shape) if is_operator else 0


class WorkCounter(TorchDispatchMode):
    """Counts the multiplications of the operators that run eagerly inside it."""

    multiplications = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and hasattr(func, "overloadpacket") and not first.is_nested:
            self.multiplications += _count(func, args, first, lambda operand: operand.shape)
        return result


def _count(operator: Any, args: Any, result: Any, shape_of: Callable[[Any], Sequence[int]]) -> int:
    name = operator.overloadpacket.__name__
    if name in _LEFT_OPERAND:
        terms = shape_of(args[_LEFT_OPERAND[name]])[-1]
    elif name in ("conv1d", "conv2d", "conv3d", "convolution"):
        terms = math.prod(shape_of(args[1])[1:])
    elif "scaled_dot_product" in name:
        terms = 2 * shape_of(args[1])[-2]
    else:
        return 0
    return terms * math.prod(shape_of(result))
