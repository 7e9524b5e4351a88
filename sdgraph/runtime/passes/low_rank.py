"""Moves a LoRA out of a layer's weight, where ComfyUI adds it on every call if the weight is quantised or offloaded.

`linear(x, W + s * U @ D)` becomes `linear(x, W) + s * linear(linear(x, D), U)`. The sum of the two matrices is then
never built, and a kernel can read W as it is stored.
"""

from typing import Any, cast

from torch import fx

from .nodes import Info, ancestors, aten, calls, find, info, insert
from .plan import is_quantized_weight, is_weight

_KEEP_VALUES = (aten.to.dtype, aten.to.dtype_layout, aten._to_copy.default, aten.reshape.default, aten.view.default)


def split_low_rank_updates(graph: fx.Graph) -> None:
    for layer in find(graph, aten.linear.default):
        x, weight = cast(tuple[Any, Any], layer.args[:2])
        while calls(weight, aten.add.Tensor) and not weight.kwargs and (update := _low_rank(weight.args[1])):
            base, (up, down, scale) = weight.args[0], update
            has_one_form = isinstance(base, fx.Node) and info(base) == info(weight) == info(weight.args[1])
            if not has_one_form or info(x).dtype != info(weight).dtype or info(layer).dtype != info(weight).dtype:
                break
            if not (isinstance(scale, fx.Node) or any(map(is_quantized_weight, ancestors(base, _is_no_input)))):
                break  # the sum is a constant, which is computed once
            _add_side_path(layer, x, up, down, scale)
            layer.update_arg(1, weight := base)
            graph.eliminate_dead_code()


def _low_rank(update: Any) -> tuple[Any, Any, Any] | None:
    """Match `scale * (up @ down)`. The scale is a number, or a tensor without dimensions."""
    scale: Any = None
    while isinstance(update, fx.Node) and len(info(update).shape) == 2 and info(update).dtype.is_floating_point:
        if calls(update, aten.mm.default, aten.matmul.default):
            up, down = update.args
            rank = info(down).shape[0]
            is_low = len(info(up).shape) == len(info(down).shape) == 2 and 4 * rank <= min(info(update).shape)
            return (up, down, 1.0 if scale is None else scale) if is_low else None
        matrices = [one for one in update.all_input_nodes if info(one).shape == info(update).shape]
        if calls(update, aten.mul.Tensor) and scale is None and len(matrices) == 1:
            scale = update.args[update.args[0] is matrices[0]]
            if isinstance(scale, fx.Node) and info(scale).shape:
                return None
        elif not (calls(update, *_KEEP_VALUES) and matrices == [update.args[0]] and info(update).dtype.itemsize > 1):
            return None
        update = matrices[0]
    return None


def _add_side_path(layer: fx.Node, x: Any, up: Any, down: Any, scale: Any) -> None:
    (shape, dtype), users, after = info(layer), list(layer.users), layer.next
    factors = [insert(after, aten.to.dtype, one, dtype, like=Info(info(one).shape, dtype)) for one in (down, up)]
    narrow = Info((*shape[:-1], info(down).shape[0]), dtype)
    hidden = insert(after, aten.linear.default, x, factors[0], like=narrow)
    hidden = insert(after, aten.mul.Tensor, hidden, scale, like=narrow)
    side = insert(after, aten.linear.default, hidden, factors[1], like=info(layer))
    total = insert(after, aten.add.Tensor, layer, side, like=info(layer))
    for user in users:
        user.replace_input_with(layer, total)


def _is_no_input(node: fx.Node) -> bool:
    return node.op != "placeholder" or is_weight(node) or "input" not in node.meta
